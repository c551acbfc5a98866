"""Changes that are checked first and made later, so that several succeed or fail as one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from tensorreplay import interrupts

T = TypeVar("T")
U = TypeVar("U")


def _nothing() -> None:
    pass


class Pending(Generic[T]):
    """A change that has passed every check and has its memory, and that nobody can see yet.

    Whoever prepared it holds the storage's lock until it has called `commit`, which cannot fail,
    or `abandon`. The exception is a `fallible` one, whose commit runs the user's own code.
    """

    __slots__ = ("abandon", "commit", "fallible")

    def __init__(
        self,
        commit: Callable[[], T],
        abandon: Callable[[], None] = _nothing,
        fallible: bool = False,
    ) -> None:
        self.commit, self.abandon, self.fallible = commit, abandon, fallible

    def then(self, after: Callable[[T], U]) -> Pending[U]:
        """Return this change, with `after` as the end of its commit."""
        commit = self.commit
        return Pending(lambda: after(commit()), self.abandon, self.fallible)


def unchecked(call: Callable[[], T]) -> Pending[T]:
    """Return a change by the user's code, which cannot be split into a check and a commit."""

    def commit() -> T:
        with interrupts.interruptible():
            return call()

    return Pending(commit, fallible=True)


class Step(NamedTuple, Generic[T]):
    """One change of several. Those with the same `target`, unless it is None, affect each other."""

    prepare: Callable[[], Pending[T]]
    target: int | None = None
    rehearse: Callable[[], Pending[T]] | None = None
    """What checks it beside the earlier steps on its target, if `prepare` cannot."""


def carry_out(steps: Sequence[Step[T]]) -> list[T]:
    """Make every change or none, and return their results. The caller holds all their locks.

    A plan holds only until its target next changes. So several steps on one target are rehearsed
    together, taken back, and each prepared again when its turn comes.
    """
    if len(steps) == 1:
        return [steps[0].prepare().commit()]
    targets = sorted(step.target for step in steps if step.target is not None)
    shared = {one for one, other in itertools.pairwise(targets) if one == other}
    repeated = [step for step in steps if step.target in shared]
    rehearsed = _prepared([step.rehearse or step.prepare for step in repeated])
    _abandon(rehearsed)
    risky = {step.target for step, seen in zip(repeated, rehearsed, strict=True) if seen.fallible}
    alone = [place for place, step in enumerate(steps) if step.target not in shared]
    waiting = dict(zip(alone, _prepared([steps[place].prepare for place in alone]), strict=True))
    results: dict[int, T] = {}

    def commit(place: int) -> None:
        results[place] = (waiting.pop(place, None) or steps[place].prepare()).commit()

    try:
        # The user's code goes first, so that a refusal of its own finds nothing else changed.
        for place, step in enumerate(steps):
            if step.target in risky or (place in waiting and waiting[place].fallible):
                commit(place)
        with interrupts.atomic:
            for place in range(len(steps)):
                if place not in results:
                    commit(place)
    finally:
        _abandon(list(waiting.values()))
    return [results[place] for place in range(len(steps))]


def _prepared(calls: Sequence[Callable[[], Pending[T]]]) -> list[Pending[T]]:
    found: list[Pending[T]] = []
    try:
        for prepare in calls:
            found.append(prepare())
    except BaseException:
        _abandon(found)
        raise
    return found


def _abandon(changes: Sequence[Pending[T]]) -> None:
    for pending in reversed(changes):
        pending.abandon()
