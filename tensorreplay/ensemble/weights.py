"""How much each member of an ensemble counts, and what it has to give."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Part
from tensorreplay.ensemble.parts import StorageEnsemble
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.indexes.priority import PriorityIndex, pool_highest
from tensorreplay.samplers.base import Mass, traits_of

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
        given = given.cpu() if isinstance(given, torch.Tensor) else given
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


def _as_text(label: Label) -> str:
    return label if isinstance(label, str) else f"#{label}"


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

    def _restored(self) -> None:
        self._store(self._table, self._steps, self.kind)

    def described(self, labels: Sequence[Label]) -> Any:
        """Return them as plain JSON that names each member: shares, or (step, shares) pairs."""
        if self.kind != FIXED:
            return self.rule
        lines = [
            dict(zip(map(_as_text, labels), tempered(line, 1).round(12).tolist(), strict=True))
            for line in self._table
        ]
        return (
            [list(pair) for pair in zip(self._steps.tolist(), lines, strict=True)]
            if len(lines) > 1
            else lines[0]
        )

    def follow_description(self, described: Any, labels: Sequence[Label]) -> None:
        """Undo `described`, at the same step. A member that it lacks gets an even share."""
        if not isinstance(described, list | dict):
            return self.set(described, labels)
        steps, lines = zip(
            *(described if isinstance(described, list) else [(0, described)]), strict=True
        )
        table = [[line.get(_as_text(label), 1 / len(line)) for label in labels] for line in lines]
        self._store(np.array(table), steps, FIXED)

    @property
    def kind(self) -> int:
        return self._state[_KIND]

    @property
    def constant(self) -> bool:
        """Whether `bounds` is all there is to know."""
        return self._state[_KIND] <= FIXED and len(self._steps) == 1

    @property
    def scheduled(self) -> bool:
        """Whether they change from step to step."""
        return len(self._steps) > 1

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


class Sources:
    """The samplers of a `SamplerEnsemble` and their storages. A member is known by its place."""

    repeats = 1
    """How many batches in a row an outer ensemble asks about."""

    def __init__(self, owner: Any, storage: StorageEnsemble) -> None:
        if len(owner) != len(storage):
            raise ValueError(f"got {len(owner)} samplers for {len(storage)} storages")
        self.owner, self.samplers, self.storages = (
            owner,
            owner.member_samplers,
            storage.member_storages,
        )
        self.nested = [place for place, each in enumerate(self.storages) if each.member_storages]
        traits = list(map(traits_of, self.samplers))
        self._any_row = [each.independent and each.flat_info for each in traits]
        """Whether a member can serve any count from a single row."""
        self.dry = [each.runs_dry for each in traits]
        """Whether each member's rows run out, so that its parts of a batch have to share them."""
        for place in self.nested:
            self.dry[place] = any(self.inner(place).dry)
        self._slices = [each.slices for each in traits]
        self._slicers = [s for s, each in zip(self.samplers, traits, strict=True) if each.slices]

    def inner(self, place: int) -> Sources:
        """Return the sources of a member that is itself an ensemble."""
        return self.samplers[place].sources_over(self.storages[place])

    def unit(self) -> int:
        """Return the fewest rows that are whole slices for every member."""
        if not (self._slicers or self.nested):
            return 1
        inner = (self.inner(place).unit() for place in self.nested)
        return math.lcm(*(sampler.draw_traits.unit for sampler in self._slicers), *inner)

    def stored(self) -> np.ndarray:
        """Return how many rows each member stores."""
        sizes = np.fromiter(map(len, self.storages), np.int64, len(self.storages))
        for place in self.nested:
            sizes[place] = self.inner(place).stored().sum()
        return sizes

    def size(self, place: int) -> int:
        """Return how many of a member's rows may be drawn."""
        if place in self.nested:
            return int(self.inner(place).sizes().sum())
        return self.samplers[place].drawable_count(self.storages[place])

    def sizes(self) -> np.ndarray:
        """Return that for every member."""
        return np.fromiter(map(self.size, range(len(self.storages))), np.int64, len(self.storages))

    def allows(self, stored: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Tell which `rows`, counted through that many of each member's, may be drawn."""
        allowed, ends = np.ones(len(rows), np.bool_), stored.cumsum()
        for place, at in group_rows(ends.searchsorted(rows, side="right")):
            own = rows[at] - (ends[place] - stored[place])
            if place in self.nested:
                allowed[at] = self.inner(place).allows(self.inner(place).stored(), own)
            elif (drawable := self.samplers[place].drawable(self.storages[place])) is not None:
                allowed[at] = drawable.flags[own]
        return allowed

    def fault(self, place: int, count: int, times: int = 1) -> str | None:
        """Say why a member cannot serve `count` rows that many `times`, or return None."""
        sampler, storage, least = self.samplers[place], self.storages[place], self.owner.min_rows
        if self._any_row[place] and sampler.drawable_count(storage) >= least:
            return None
        with storage.mutex:
            inner = self.inner(place) if place in self.nested else None
            if not (size := self.size(place)):
                return "has no row that may be drawn" if self.stored()[place] else "is empty"
            if size < least:
                return f"has {size} rows, and min_rows is {least}"
            times = times * self.repeats if self.dry[place] else 1
            if inner is not None:
                if times > 1:
                    inner = copy.copy(inner)
                    inner.repeats = times
                ready = sampler.mixer.can_fill(inner, count, nested=True)
            elif times > 1:
                ready = sampler.can_fill_each(storage, count, times)
            else:
                ready = sampler.can_fill(storage, count)
        return None if ready else f"cannot serve {count * times} rows from the {size} that it has"

    def require(self, places: Sequence[int], counts: Sequence[int]) -> None:
        """Raise if one of these members is short, so that no other draws in vain."""
        asked: dict[int, list[int]] = {}
        for place, count in zip(places, counts, strict=True):
            own = asked.setdefault(id(self.samplers[place]), []) if self.dry[place] else []
            own.append(count)
            alike = own.count(count) == len(own)
            fault = self.fault(place, count, len(own)) if alike else self.fault(place, sum(own))
            if fault is not None:
                raise RuntimeError(
                    f"Cannot sample: member {self.owner.member_labels[place]!r} {fault}. "
                    "With on_short='skip' the ensemble goes on without it."
                )

    def short(self, counts: np.ndarray) -> np.ndarray:
        """Tell for each member whether it cannot serve its count. A count of 0 is not asked."""
        asked = enumerate(counts.tolist())
        return np.array(
            [count and self.fault(place, count) is not None for place, count in asked], bool
        )

    def sampleable(self, count: int) -> np.ndarray:
        """Return how many rows or slices each member chooses among, or 0 if it is short."""
        found = np.zeros(len(self.samplers))
        for place, (sampler, storage) in enumerate(zip(self.samplers, self.storages, strict=True)):
            with storage.mutex:
                if self.fault(place, count) is None:
                    found[place] = sampler._sampleable_count(storage, count)
        return found

    def shares(self, count: int) -> np.ndarray:
        """Return each member's share by the weights, if it would be asked for `count` rows."""
        weights = self.owner.member_weights
        if weights.kind == SIZE:
            return tempered(self.sizes(), weights.temperature)
        if weights.kind == SAMPLEABLE:
            return tempered(self.sampleable(count), weights.temperature)
        return weights.shares()

    def mass(self, place: int) -> Mass | None:
        """Return a member's priority mass, or None unless it draws by one. Needs its lock."""
        return self.samplers[place].priority_mass(self.storages[place])

    def masses(self) -> list[Mass]:
        """Return the mass that each member draws from, if all have one. Short ones have none."""
        skips, unit, found = self.owner.on_short == "skip", self.unit(), []
        for place, (sampler, storage) in enumerate(zip(self.samplers, self.storages, strict=True)):
            length = sampler.draw_traits.unit if self._slicers else None
            short = skips and self.fault(place, unit)
            found.append((None if short else sampler.priority_mass(storage, length)) or Mass())
        return found

    def scales(
        self, shares: np.ndarray, counts: Mapping[int, int], union: bool
    ) -> tuple[list[float], float]:
        """Return what makes each member's own importance weights comparable, and the highest such.

        These correct for the priorities within members, and with `union` for their `shares` too.
        `counts` are the rows that some members are asked for, which can set their slices' length.
        """
        scales, peaks, sizes = ([0.0] * len(shares) for _ in range(3))
        places = shares.nonzero()[0].tolist()
        for place in places:
            sampler, storage = self.samplers[place], self.storages[place]
            count, slices = counts.get(place) or max(counts.values()), self._slices[place]
            length = sampler.split_batch(count)[0] if slices else None
            mass = sampler.priority_mass(storage, length)
            if mass is not None:
                scales[place] = mass.weight(mass.least)
                peaks[place], sizes[place] = mass.weight(mass.lightest or mass.least), mass.rows
                continue
            scales[place] = peaks[place] = 1.0
            if place in self.nested:
                inner = self.inner(place)
                peak = inner.scales(inner.shares(inner.unit()), {-1: inner.unit()}, union)[1]
                scales[place] = peaks[place] = peak
            if union:
                sizes[place] = (
                    sampler._sampleable_count(storage, count) if slices else self.size(place)
                )
        if union:
            beta, total = getattr(self.owner, "beta", 0.0), sum(sizes) or 1
            for place in places:
                factor = (sizes[place] / total / shares[place]) ** beta
                scales[place], peaks[place] = scales[place] * factor, peaks[place] * factor
        return scales, max(peaks)

    def pool_highest(self) -> None:
        """Have a new row in any member start at the highest priority that one of them has seen."""
        pool_highest(list(self.priority_indexes()))

    def priority_indexes(self) -> Iterator[PriorityIndex]:
        """Yield the priorities of every member that has any, however deeply it is nested."""
        for place, sampler in enumerate(self.samplers):
            if place in self.nested:
                yield from self.inner(place).priority_indexes()
            elif sampler.priority_index is not None:
                yield sampler.priority_index
