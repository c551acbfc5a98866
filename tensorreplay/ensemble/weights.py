"""How much each member of an ensemble counts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Part

EQUAL, FIXED, SAMPLEABLE, SIZE = range(4)
_NAMED = {"sampleable": SAMPLEABLE, "size": SIZE}
_KIND, _STEP = range(2)

Label = str | int


def checked_weights(given: Any, labels: Sequence[Label], what: str = "p") -> np.ndarray:
    """Return one weight for each of `labels`, from a sequence or a mapping that may omit some."""
    if isinstance(given, Mapping):
        known = set(labels)
        for label in given:
            if label not in known:
                raise ValueError(f"{what} has the unknown member {label!r}; they are {labels}")
        given = [given.get(label, 0.0) for label in labels]
    try:
        weights = torch.as_tensor(given, dtype=torch.float64).numpy(force=True).copy()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{what} must be one number for each member, got {given!r}") from None
    if weights.shape != (len(labels),):
        raise ValueError(
            f"{what} has the wrong length: shape {list(weights.shape)} for {len(labels)} members"
        )
    faults = {"NaN": np.isnan(weights), "negative": weights < 0, "infinite": np.isinf(weights)}
    for fault, where in faults.items():
        if where.any():
            raise ValueError(f"{what} is {fault} for member {labels[int(where.argmax())]!r}")
    if not weights.any():
        raise ValueError(f"{what} is all zero")
    return weights


def tempered(weights: np.ndarray, temperature: float) -> np.ndarray:
    """Return shares in proportion to weights ** (1 / temperature). Zeros stay zeros."""
    top = weights.max()
    if not top:
        return np.zeros(len(weights))
    if temperature == 1:
        shares = np.ldexp(weights, -math.frexp(top)[1])  # Exact, and the sum cannot overflow.
    else:
        shares = np.where(weights > 0, (weights / top) ** (1 / temperature), 0.0)
    return shares / shares.sum()


class Weights(Part):
    """Equal or given weights, a schedule of them, or the rule that they follow.

    Given weights are a `table` with one line for each of `steps`: a schedule has several.
    """

    _caches = ("_state", "_temperature", "_table", "_steps", "_shares", "bounds")

    def __init__(self, count: int) -> None:
        self._arena.counters("temperature", 1, torch.float64)[0] = 1.0
        self._store(np.ones((1, count)), [0], EQUAL)

    def _bind(self) -> None:
        arena = self._arena
        self._state = arena.counters("state", 2)
        self._temperature = arena.counters("temperature", 1, torch.float64)
        self._table, self._steps = arena.array("table"), arena.array("steps")
        self._shares, self.bounds = arena.array("shares")[0], arena.array("shares")[1]
        """Those of the table's first line, and their running sum: a draw need not visit all."""

    def _store(self, table: np.ndarray, steps: Any, kind: int) -> None:
        if "table" not in self._arena or self._table.shape != table.shape:
            self._arena.allocate(
                {
                    "table": ArraySpec(table.shape, torch.float64),
                    "steps": ArraySpec(table.shape[:1], torch.int64),
                    "shares": ArraySpec((2, table.shape[1]), torch.float64),
                }
            )
            self._bind()
        self._table[:], self._steps[:], self._state[_KIND] = table, steps, kind
        self._shares[:] = tempered(table[0], self.temperature)
        self._shares.cumsum(out=self.bounds)

    @property
    def kind(self) -> int:
        return self._state[_KIND]

    @property
    def constant(self) -> bool:
        """Whether `bounds` is all there is to know."""
        return self._state[_KIND] <= FIXED and len(self._steps) == 1

    @property
    def rule(self) -> str | None:
        """The name of the rule that the weights follow, if they do."""
        return next((name for name, kind in _NAMED.items() if kind == self.kind), None)

    @property
    def step(self) -> int:
        """The position in the schedule."""
        return self._state[_STEP]

    @step.setter
    def step(self, value: int) -> None:
        self._state[_STEP] = value

    def advance(self) -> None:
        """Count a batch."""
        self._state[_STEP] += 1

    @property
    def temperature(self) -> float:
        return self._temperature[0]

    @temperature.setter
    def temperature(self, value: float) -> None:
        if not value > 0:
            raise ValueError(f"temperature must be above 0, got {value!r}")
        self._temperature[0] = float(value)
        self._store(self._table, self._steps, self.kind)

    def set(self, p: Any, labels: Sequence[Label]) -> None:
        """Follow `p` from now on, in place of any schedule."""
        if isinstance(p, str) and p not in _NAMED:
            raise ValueError(f"p must be weights, 'sampleable' or 'size', got {p!r}")
        if p is None or isinstance(p, str):
            self._store(np.ones((1, len(labels))), [0], EQUAL if p is None else _NAMED[p])
        else:
            self._store(checked_weights(p, labels)[None], [0], FIXED)

    def schedule(self, points: Any, labels: Sequence[Label]) -> None:
        """Follow (step, weights) pairs from step 0 on."""
        try:
            pairs = points.items() if isinstance(points, Mapping) else points
            steps, lines = zip(*pairs, strict=True)
            whole = all(int(step) == step >= 0 for step in steps)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"schedule must be (step, weights) pairs, got {points!r}") from None
        if not whole or (np.diff(steps) <= 0).any():
            raise ValueError(f"the schedule's steps must be whole, from 0 up, and rise: {steps}")
        table = [
            checked_weights(line, labels, f"the schedule at step {step}")
            for step, line in zip(steps, lines, strict=True)
        ]
        self._store(np.stack(table), steps, FIXED)
        self.step = 0

    def shares(self) -> np.ndarray:
        """Return the table's shares at this step, between its two nearest lines."""
        steps = self._steps
        if len(steps) == 1:
            return self._shares
        step = self.step
        after = int(steps.searchsorted(step, side="right"))
        if not after:
            return self._shares
        shares = tempered(self._table[after - 1], self.temperature)
        if after == len(steps):
            return shares
        along = (step - steps[after - 1]) / (steps[after] - steps[after - 1])
        return (1 - along) * shares + along * tempered(self._table[after], self.temperature)

    def append(self, weight: float | None, label: Label) -> None:
        """Add a last member. Without a `weight` it gets the mean of the others."""
        column = self._table.mean(1)
        if weight is not None:
            if self.kind > FIXED:
                raise ValueError(f"a weight cannot be given while p is {self.rule!r}")
            column[:] = 0 if weight == 0 else checked_weights([weight], [label], "the weight")
        kind = self.kind if weight is None else FIXED
        self._store(np.column_stack([self._table, column]), self._steps.copy(), kind)

    def take(self, other: Weights, places: Sequence[int]) -> None:
        """Become `other`, cut down to the members at `places`."""
        table = other._table[:, places]
        if not table.any(1).all():
            raise ValueError("the weights of the members that remain are all zero")
        self._temperature[0], self.step = other.temperature, other.step
        self._store(table, other._steps.copy(), other.kind)
