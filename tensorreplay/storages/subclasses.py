"""What lets a storage that was written for TorchRL work: its attributes, and a journalled `set`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensorreplay.checks import is_overridden, row_count
from tensorreplay.interrupts import interruptible
from tensorreplay.journal import CLOCK, LAST
from tensorreplay.storages import indexing


class Capacity:
    """`max_size`, which is read as any attribute is, and only changes where no row is at risk."""

    def __set__(self, storage: Any, size: int) -> None:
        known = vars(storage).get("max_size", size)
        if size != known:
            size = row_count("max_size", size)
            with storage.mutex:
                storage.check_capacity(size)
        vars(storage)["max_size"] = size
        vars(storage).pop("grid", None)


class Derived:
    """One of TorchRL's attributes: it follows from the writes, unless a subclass keeps its own."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, storage: Any, owner: type | None = None) -> Any:
        if storage is None:
            return self
        return vars(storage)[self._name] if self._name in vars(storage) else self._read(storage)

    def __set__(self, storage: Any, value: Any) -> None:
        if self._name == "_len" and not is_overridden(storage, "__len__"):
            storage.set_length(value)
        elif self._name == "_lock" or is_overridden(storage, "__len__", "set"):
            vars(storage)[self._name] = value
        else:
            raise AttributeError(f"{self._name} follows from the writes, and cannot be set")


def last_step(storage: Any) -> int | None:
    """Return the time step of the newest row, if there is one."""
    last = storage.journal.header[LAST]
    return (last - 1) // storage.grid.width if last else None


def journalled(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's `set`, so that it signals its write even if it never calls ours."""

    @functools.wraps(method)
    def set(self: Any, cursor: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        with self.mutex:
            self.begin_write()
            clock = self.journal.header[CLOCK]
            with interruptible():
                result = method(self, cursor, data, *args, **kwargs)
            if self.journal.header[CLOCK] == clock:
                slots = indexing.resolve(cursor, self.live_shape(), self.grid.shape[0]).reshape(-1)
                kept = indexing.last_of_each(slots)
                slots = slots if kept is None else slots[kept]
                self.record_write(slots, kwargs.get("set_cursor", True))
            return result

    return set
