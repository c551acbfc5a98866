"""Hold the locks of several storages at once, without deadlock."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorreplay.storages import Storage


class Held:
    """Holds the locks of `storages` and of all storages within them, in one fixed order.

    An ensemble's own lock comes before those of its members.
    """

    __slots__ = ("_locks",)

    def __init__(self, storages: Iterable[Storage]) -> None:
        ranked: dict[Any, Any] = {}
        _rank(storages, ranked)
        self._locks = sorted(ranked, key=ranked.__getitem__)

    def __enter__(self) -> None:
        for taken, lock in enumerate(self._locks):
            try:
                lock.__enter__()
            except BaseException:
                del self._locks[taken:]
                self.__exit__(None, None, None)
                raise

    def __exit__(self, *outcome: Any) -> None:
        for lock in reversed(self._locks):
            lock.__exit__(*outcome)


def _rank(storages: Iterable[Storage], ranked: dict[Any, Any]) -> int:
    """Give each lock its rank, and return how deeply the storages are nested."""
    depth = 0
    for storage in storages:
        inner, lock = getattr(storage, "_storages", None), storage._lock
        height = 0 if inner is None else 1 + _rank(inner, ranked)
        ranked[lock] = (-height, id(lock))
        if height > depth:
            depth = height
    return depth
