"""The little language of questions about an episode, and the search for those that pass."""

from __future__ import annotations

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.episodes.trajectory import (
    Trajectory,
    iter_trajectories,
)
from tensorreplay.kernels.scores import WIDE
from tensorreplay.schema import NestedKey, as_path

Keys = frozenset[Any] | None
Predicate = Callable[[Trajectory], object]


class TrajectoryPredicate:
    """A test of a `Trajectory`, which combines with others through `&`, `|` and `~`.

    `keys` are all that `fn` reads, if that is known. A query then reads only those at first.

    >>> short = TrajectoryPredicate(lambda episode: episode.length < 3)
    >>> wanted = short & (traj.reward > 0).any()
    >>> wanted(Trajectory(TensorDict(reward=torch.tensor([0.0, 1.0]), batch_size=[2])))
    True
    """

    def __init__(
        self, fn: Callable[[Trajectory], Any], description: str = "predicate", keys: Keys = None
    ) -> None:
        self._fn, self._description, self._keys = fn, description, keys

    def required_keys(self) -> Keys:
        """Return the keys that the test reads, or None if it may read any."""
        return self._keys

    def __call__(self, trajectory: Trajectory) -> bool:
        return bool(self._fn(trajectory))

    def _joined(self, other: Any, sign: str, combine: Any) -> TrajectoryPredicate:
        check_predicate(other)
        if not isinstance(other, TrajectoryPredicate):
            other = TrajectoryPredicate(other)
        return TrajectoryPredicate(
            lambda episode: combine(test(episode) for test in (self, other)),
            f"({self._description} {sign} {other._description})",
            None if self._keys is None or other._keys is None else self._keys | other._keys,
        )

    def __and__(self, other: Any) -> TrajectoryPredicate:
        return self._joined(other, "&", all)

    def __or__(self, other: Any) -> TrajectoryPredicate:
        return self._joined(other, "|", any)

    def __invert__(self) -> TrajectoryPredicate:
        text = f"~{self._description}"
        return TrajectoryPredicate(lambda episode: not self(episode), text, self._keys)

    def __repr__(self) -> str:
        return f"TrajectoryPredicate({self._description})"


class _Term:
    """Something computed from an episode."""

    def __init__(self, read: Callable[[Trajectory], Any], text: str, keys: Keys) -> None:
        self._read, self._text, self._keys = read, text, keys

    def _then(self, kind: Any, step: Callable[[Any], Any], suffix: str) -> Any:
        return kind(lambda episode: step(self._read(episode)), self._text + suffix, self._keys)

    def __repr__(self) -> str:
        return self._text


class _Mask(_Term):
    """One truth value per step."""

    def any(self) -> TrajectoryPredicate:
        return self._then(TrajectoryPredicate, torch.any, ".any()")

    def all(self) -> TrajectoryPredicate:
        return self._then(TrajectoryPredicate, torch.all, ".all()")

    def __call__(self, trajectory: Trajectory | None = None) -> None:
        check_predicate(self)


def _is_whole(value: Any) -> bool:
    """Tell a tensor of integers, which torch would compare with a float as float32."""
    if not isinstance(value, torch.Tensor):
        return False
    return not (value.is_floating_point() or value.is_complex() or value.dtype is torch.bool)


def _tested(test: Callable[[Any, Any], Any], *sides: Any) -> Any:
    if not any(_is_whole(side) or type(side) is Fraction for side in sides):
        return test(*sides)
    listed = (side.tolist() if hasattr(side, "tolist") else side for side in sides)
    return torch.from_numpy(np.array(test(*(np.array(side, object) for side in listed)), bool))


def _comparison(test: Callable[[Any, Any], Any], sign: str) -> Any:
    def compare(self: _Number, other: Any) -> Any:
        def read(episode: Trajectory) -> Any:
            bound = other._read(episode) if isinstance(other, _Term) else other  # noqa: SLF001
            return _tested(test, self._read(episode), bound)

        keys = frozenset().union(self._keys or (), getattr(other, "_keys", None) or ())
        kind = _Mask if isinstance(other, _Column) else self._compared
        return kind(read, f"({self._text} {sign} {other!r})", keys)

    return compare


class _Number(_Term):
    """One value per episode."""

    _compared: Any = TrajectoryPredicate
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")


def _reduction(
    step: Callable[[torch.Tensor], Any], name: str, exact: Callable[[list[int]], Any] | None = None
) -> Any:
    def reduce(values: torch.Tensor) -> Any:
        return exact(values.flatten().tolist()) if exact and _is_whole(values) else step(values)

    return lambda self: self._then(_Number, reduce, f".{name}()")


def _mean(values: list[int]) -> float | Fraction:
    total = sum(values)
    return total / len(values) if abs(total) < WIDE else Fraction(total, len(values))


class _Column(_Number):
    """One value per step."""

    _compared = _Mask
    sum = _reduction(torch.sum, "sum", sum)
    mean = _reduction(lambda x: (x if x.itemsize > 4 else x.float()).mean(), "mean", _mean)
    max, min = _reduction(torch.max, "max", max), _reduction(torch.min, "min", min)
    first, last = _reduction(lambda x: x[0], "first"), _reduction(lambda x: x[-1], "last")


class _Episode:
    """Stands for the episode in a predicate: `traj.length`, `traj.reward`, `traj["a", "b"]`.

    Reduce a key with `sum`, `mean`, `max`, `min`, `first` or `last` and compare it, or compare
    it and reduce with `any` or `all`.
    """

    length = _Number(lambda episode: episode.length, "traj.length", frozenset())

    @property
    def total_reward(self) -> Any:
        return self["reward"].sum()

    def __getitem__(self, key: NestedKey) -> _Column:
        def read(episode: Trajectory) -> Any:
            value = episode.get(key)
            if value is None:
                raise KeyError(f"key {key!r} is not found in the trajectory, nor under 'next'")
            return value

        if isinstance(key, str):
            return _Column(read, f"traj.{key}", frozenset([key]))
        return _Column(read, f"traj[{key!r}]", frozenset([as_path(key)]))

    def __getattr__(self, name: str) -> _Column:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __repr__(self) -> str:
        return "traj"


traj = _Episode()


def check_predicate(predicate: Any) -> None:
    """Refuse what does not give one truth value for an episode."""
    if isinstance(predicate, _Mask):
        raise TypeError(
            f"{predicate!r} has a value for each step, which is ambiguous as a filter: "
            "add .any() or .all()"
        )
    if not callable(predicate):
        raise TypeError(f"a predicate must be a comparison or a callable, got {predicate!r}")


def filter_trajectories(
    data: TensorDictBase,
    predicate: Predicate | None = None,
    *,
    trajectory_key: NestedKey | None = None,
) -> list[Trajectory]:
    """Return the episodes of a flat batch that pass `predicate`.

    >>> steps = TensorDict(episode=torch.tensor([4, 4, 9]), batch_size=[3])
    >>> [found.episode for found in filter_trajectories(steps, traj.length > 1)]
    [tensor([4, 4])]
    """
    if predicate is not None:
        check_predicate(predicate)
    episodes = iter_trajectories(data, trajectory_key)
    return [episode for episode in episodes if predicate is None or predicate(episode)]
