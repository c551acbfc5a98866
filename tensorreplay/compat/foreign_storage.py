"""One of TorchRL's storages behind our interface. The rows stay where they are."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDictBase

from tensorreplay.schema import Path
from tensorreplay.storages import Storage
from tensorreplay.storages.journal import CURSOR, LAST, LENGTH


class ForeignStorage(Storage):
    """Reads and writes `original`, and keeps the journal that our indexes need."""

    def __init__(self, original: Any) -> None:
        self._wrapped, self.ndim = original, original.ndim
        self.checkpointer = None

    def _original(self) -> Any:
        return self._wrapped

    @property
    def max_size(self) -> int:  # type: ignore[override]
        return int(self._original().max_size)

    @property
    def _grid(self) -> tuple[int, ...]:
        inner = tuple(self._original().shape[1:]) if self.ndim > 1 and len(self) else ()
        return (self.max_size // math.prod(inner), *inner)

    def __len__(self) -> int:
        return len(self._original())

    def get(self, index: Any) -> Any:
        if type(index) is tuple and len(index) == 1:
            index = index[0]
        return self._original().get(index)

    def _column(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        rows = getattr(self._original(), "_storage", None)
        if isinstance(rows, TensorDictBase):  # A dataset's images need not be read for its flags.
            return rows[path][self._index_of(slots)]
        return super()._column(path, slots)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> Any:
        return self._original().set(cursor, data, set_cursor=set_cursor)

    def _check_shareable(self) -> None:
        raise TypeError("one of TorchRL's storages cannot be shared through tensorreplay")

    def follow(self) -> None:
        """Journal the rows that have come or gone since the last call, and find the cursor."""
        journal, length = self._journal, len(self)
        if length < journal.header[LENGTH]:
            journal.clear()
        if length > journal.header[LENGTH]:
            journal.reserve(length, self.max_size)
            journal.header[CURSOR] = journal.header[LENGTH]
            journal.append(length - journal.header[LENGTH], self.max_size)
        if length == self.max_size:
            take_cursor(self, self._original())


def take_cursor(storage: Storage, original: Any) -> None:
    """Go on writing a full storage after the newest row of `original`, one of TorchRL's."""
    newest, header = original._last_cursor_index, storage._header
    header[LAST] = len(storage) if newest is None else (newest + 1) * math.prod(storage._grid[1:])
    header[CURSOR] = header[LAST] % len(storage)
