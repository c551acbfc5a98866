"""Changes that are checked first and made later, so that several succeed or fail as one."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from tensorreplay import interrupts

T = TypeVar("T")
U = TypeVar("U")


def _nothing() -> None:
    pass


class Pending(Generic[T]):
    """A change that has passed every check and has its memory, and that nobody can see yet.

    Whoever prepared it holds the storage's lock until it has called `commit`, which cannot fail,
    or `abandon`. The exception is a `fallible` one, whose commit runs the user's own code. A
    `steady` one stays valid while other steady changes are made to its storage.
    """

    __slots__ = ("_afters", "_make", "abandon", "fallible", "steady")

    def __init__(
        self,
        make: Callable[[], T],
        abandon: Callable[[], None] = _nothing,
        fallible: bool = False,
        steady: bool = False,
    ) -> None:
        self._make, self.abandon, self.fallible, self.steady = make, abandon, fallible, steady
        self._afters: tuple[Callable[[Any], Any], ...] = ()

    def then(self: Any, after: Callable[[T], U]) -> Pending[U]:
        """Make `after` the end of the commit, and return this change."""
        self._afters += (after,)
        return self

    def commit(self) -> T:
        """Make the change."""
        result = self._make()
        for after in self._afters:
            result = after(result)
        return result


def unchecked(call: Callable[[], T]) -> Pending[T]:
    """Return a change by the user's code, which cannot be split into a check and a commit."""

    def commit() -> T:
        with interrupts.interruptible():
            return call()

    return Pending(commit, fallible=True)


class Change(Protocol[T]):
    """One change of several. Those with the same `target`, unless it is None, affect each other."""

    @property
    def target(self) -> object: ...
    @property
    def prepare(self) -> Callable[[], Pending[T]]: ...
    @property
    def rehearse(self) -> Callable[[], Pending[T]] | None:
        """What checks it beside the earlier steps on its target, if `prepare` cannot."""


class Step(NamedTuple, Generic[T]):
    """A `Change` that is made of a function."""

    prepare: Callable[[], Pending[T]]
    target: object = None
    rehearse: None = None


def carry_out(steps: Sequence[Change[T]]) -> list[T]:
    """Make every change or none, and return their results. The caller holds all their locks.

    A plan holds only until its target next changes. So unless they are steady, several steps on
    one target are rehearsed together, taken back, and each prepared again when its turn comes.
    """
    if len(steps) == 1:
        return [steps[0].prepare().commit()]
    shared = _repeated([step.target for step in steps if step.target is not None])
    waiting: list[Pending[T] | None] = []
    results: list[Any] = [None] * len(steps)
    try:
        risky = False
        for step in steps:
            crowded = step.target in shared
            pending = step.rehearse() if crowded and step.rehearse else step.prepare()
            waiting.append(pending)
            risky = risky or pending.fallible or (crowded and not pending.steady)
        rest = _settle_risks(steps, shared, waiting, results) if risky else range(len(steps))
        with interrupts.atomic:
            for place in rest:
                ready, waiting[place] = waiting[place], None
                results[place] = (ready or steps[place].prepare()).commit()
    except BaseException:
        for left in filter(None, reversed(waiting)):
            left.abandon()
        raise
    return results


def _repeated(targets: list[object]) -> Collection[object]:
    if len(set(targets)) == len(targets):
        return ()
    return {target for target, count in collections.Counter(targets).items() if count > 1}


def _settle_risks(
    steps: Sequence[Change[T]], shared: Collection[object], waiting: list[Any], results: list[Any]
) -> list[int]:
    """Take the rehearsals back, and run the users' code while nothing else has changed.

    Returns the places of the steps that are left.
    """
    places, fallible = range(len(steps)), [pending.fallible for pending in waiting]
    first = {step.target for step, risky in zip(steps, fallible, strict=True) if risky} & {*shared}
    early = [fallible[place] or steps[place].target in first for place in places]
    for place in reversed(places):
        if steps[place].target in shared:
            rehearsed, waiting[place] = waiting[place], None
            rehearsed.abandon()
    for place in filter(early.__getitem__, places):
        ready, waiting[place] = waiting[place], None
        results[place] = (ready or steps[place].prepare()).commit()
    return [place for place in places if not early[place]]
