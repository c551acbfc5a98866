"""One of TorchRL's storages behind our interface. The rows stay where they are.

Our samplers and writers meet one when a program gives them to one of TorchRL's own buffers, such
as a dataset from `torchrl.data.datasets`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.arena import Part
from tensorreplay.journal import CURSOR, LAST, LENGTH
from tensorreplay.schema import Path
from tensorreplay.storages.base import Storage
from tensorreplay.storages.indexing import Grid
from tensorreplay.transaction import Pending


class ForeignStorage(Storage):
    """Reads and writes `original`, and keeps the journal that our indexes need."""

    def __init__(self, original: Any) -> None:
        self._wrapped, self.ndim = original, original.ndim
        self.checkpointer = None

    def original(self) -> Any:
        """Return TorchRL's storage."""
        return self._wrapped

    @property
    def max_size(self) -> int:  # type: ignore[override]
        return int(self.original().max_size)

    @property
    def grid(self) -> Grid:
        inner = tuple(self.original().shape[1:]) if self.ndim > 1 and len(self) else ()
        return Grid((self.max_size // math.prod(inner), *inner), self.ndim)

    def __len__(self) -> int:
        return len(self.original())

    def get(self, index: Any) -> Any:
        if type(index) is tuple and len(index) == 1:
            index = index[0]
        return self.original().get(index)

    def read_column(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        rows = getattr(self.original(), "_storage", None)
        if isinstance(rows, TensorDictBase):  # A dataset's images need not be read for its flags.
            return rows[path][self.grid.index_of(slots)]
        return super().read_column(path, slots)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> Any:
        return self.original().set(cursor, data, set_cursor=set_cursor)

    def check_shareable(self) -> None:
        raise TypeError("one of TorchRL's storages cannot be shared through tensorreplay")

    def generations_at(self, slots: torch.Tensor) -> torch.Tensor:
        self.follow()
        return super().generations_at(slots)

    def follow(self) -> None:
        """Journal the rows that have come or gone since the last call, and find the cursor."""
        journal, length = self.journal, len(self)
        if length < journal.header[LENGTH]:
            journal.clear()
        if length > journal.header[LENGTH]:
            journal.reserve(length, self.max_size)
            journal.header[CURSOR] = journal.header[LENGTH]
            journal.append(length - journal.header[LENGTH], self.max_size)
        if length == self.max_size:
            take_cursor(self, self.original())


def take_cursor(storage: Storage, original: Any) -> None:
    """Go on writing a full storage after the newest row of `original`, one of TorchRL's."""
    newest, header = original._last_cursor_index, storage.journal.header
    header[LAST] = len(storage) if newest is None else (newest + 1) * storage.grid.width
    header[CURSOR] = header[LAST] % len(storage)


class HostStorage(ForeignStorage):
    """Hears of writes through `mark_update`, and tells TorchRL's buffers of its own likewise."""

    def hear(self, slots: np.ndarray) -> None:
        """Journal the rows that TorchRL's buffer says it has written."""
        self.record_write(np.unique(slots[(slots >= 0) & (slots < len(self))]), False)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        super().set(cursor, data, set_cursor=set_cursor)
        width = self.grid.width
        slots = (torch.as_tensor(cursor).reshape(-1, 1) * width + torch.arange(width)).reshape(-1)
        self.follow()
        self.hear(slots.numpy())
        for buffer in self.original()._attached_entities_iter():
            buffer.mark_update(self.grid.stacked_index_of(slots))

    def prepare_append(self, data: Any, batched: bool) -> Pending[tuple[int, int]]:
        self.follow()
        return super().prepare_append(data, batched)


def as_storage(part: object, storage: Any) -> Storage:
    """Return the storage that was handed to a sampler or a writer, or a stand-in for TorchRL's."""
    if isinstance(storage, Part):  # Far sooner asked than of an abstract class.
        return storage  # type: ignore[return-value]
    host: HostStorage | None = vars(part).get("_host")
    if host is None or host.original() is not storage:
        host = vars(part)["_host"] = HostStorage(storage)
    host.follow()
    return host
