"""Hold the locks of several storages at once, without deadlock."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorreplay.arena.space import Space, lock_order


class Held:
    """Holds the locks of `storages`, and of the storages within them, in one fixed order.

    The order is the same in every thread and process. An ensemble comes before its members.
    """

    __slots__ = ("_locks",)

    def __init__(self, storages: Iterable[Any]) -> None:
        storages = list(storages)
        locks = [storage._lock for storage in storages if not hasattr(storage, "_storages")]
        if len(locks) == len(storages) and Space not in map(type, locks):
            self._locks = sorted(locks, key=id)  # The same order, without ranking each.
            return
        ranked: list[tuple[int, int, Any]] = []
        _rank(storages, ranked)
        ranked.sort()
        self._locks = [entry[2] for entry in ranked]

    def __enter__(self) -> None:
        taken = 0
        try:
            for lock in self._locks:
                lock.__enter__()
                taken += 1
        except BaseException:
            del self._locks[taken:]
            self.__exit__()
            raise

    def __exit__(self, *outcome: object) -> None:
        for lock in reversed(self._locks):
            lock.__exit__(None, None, None)


def _rank(storages: Iterable[Any], ranked: list[tuple[int, int, Any]]) -> int:
    """List each lock behind what sorts it, and return how deeply the storages are nested."""
    depth = 0
    for storage in storages:
        lock, inner, height = storage._lock, getattr(storage, "_storages", None), 0
        if inner is not None:
            height = 1 + _rank(inner, ranked)
            depth = max(depth, height)
        ranked.append((-height, lock_order(lock), lock))
    return depth
