"""Locks that Ctrl-C cannot leave held, and that a fork waits for."""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from tensorreplay.interrupts import Guard, deferred, interruptible

_LIVE: weakref.WeakValueDictionary[int, Mutex] = weakref.WeakValueDictionary()
_HELD_FOR_FORK = threading.local()
_PATIENCE = 0.1
_rank = operator.attrgetter("rank")


class Lock(Protocol):
    """A re-entrant lock. Ctrl-C waits while it is held, but not while it is awaited."""

    rank: int
    """Its place in the one order in which every thread and process takes several."""

    def __enter__(self) -> None: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: object = None, trace: object = None, /
    ) -> None: ...


class Mutex(Guard):
    """A `Lock` among this process's threads. With `delays_forks`, a fork waits for it."""

    __slots__ = ("__weakref__", "delays_forks", "rank")
    threads: threading.RLock

    def __init__(self, delays_forks: bool = True) -> None:
        super().__init__(threading.RLock())
        self.rank, self.delays_forks = id(self), delays_forks
        _LIVE[id(self)] = self


class Lent:
    """A lock in the hands of the user, whose own code under it stays interruptible."""

    def __init__(self, lock: Lock) -> None:
        self._lock, self._openings = lock, list[interruptible]()

    def __enter__(self) -> None:
        self._lock.__enter__()
        self._openings.append(opening := interruptible())
        try:
            opening.__enter__()
        except BaseException:
            self.__exit__(None)
            raise

    def __exit__(self, *outcome: object) -> None:
        try:
            self._openings.pop().__exit__()
        finally:
            self._lock.__exit__(None)


class Guarded(Protocol):
    """A storage, as far as locking goes."""

    @property
    def mutex(self) -> Lock: ...
    @property
    def member_storages(self) -> Sequence[Guarded]: ...


class Held:
    """Holds the locks of `storages`, and of the storages within them, without deadlock.

    An ensemble comes before its members, and otherwise locks go by their rank.
    """

    __slots__ = ("_locks", "_releases")

    def __init__(self, storages: Iterable[Guarded]) -> None:
        storages = list(storages)
        locks = [storage.mutex for storage in storages if not storage.member_storages]
        if len(locks) == len(storages):
            self._locks = sorted(locks, key=_rank)
        else:
            ranked: list[tuple[int, int, Lock]] = []
            _list_by_height(storages, ranked)
            self._locks = [entry[2] for entry in sorted(ranked)]

    def __enter__(self) -> None:
        deferred.__enter__()
        releases: list[Callable[[], object]] = []
        self._releases = releases
        try:
            for lock in self._locks:
                if type(lock) is Mutex and lock.threads.acquire(
                    False
                ):  # Ctrl-C is put off already.
                    releases.append(lock.threads.release)
                else:
                    lock.__enter__()
                    releases.append(functools.partial(lock.__exit__, None))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *outcome: object) -> None:
        try:
            for release in reversed(self._releases):
                release()
        finally:
            deferred.__exit__()


def _list_by_height(storages: Iterable[Guarded], ranked: list[tuple[int, int, Lock]]) -> int:
    """List each lock behind what sorts it, and return how deeply the storages are nested."""
    depth = 0
    for storage in storages:
        inner = storage.member_storages
        height = 1 + _list_by_height(inner, ranked) if inner else 0
        depth = max(depth, height)
        ranked.append((-height, storage.mutex.rank, storage.mutex))
    return depth


def hold_for_fork() -> None:
    """Take every lock, so that the child sees no step half done.

    The user's code may nest locks in any order, so we let all go whenever one takes long.
    """
    held = _HELD_FOR_FORK.locks = []
    while True:
        for reference in _LIVE.valuerefs():
            mutex = reference()
            if mutex is not None and mutex.delays_forks:
                if not mutex.threads.acquire(timeout=_PATIENCE):
                    break
                held.append(mutex.threads)
        else:
            return
        release_after_fork()


def release_after_fork() -> None:
    """In the parent."""
    while held := getattr(_HELD_FOR_FORK, "locks", None):
        held.pop().release()


def renew_after_fork() -> None:
    """In the child, where no thread is left to release what it held."""
    _HELD_FOR_FORK.locks = []
    for mutex in list(_LIVE.values()):
        mutex.threads = threading.RLock()
