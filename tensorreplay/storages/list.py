"""Storages that keep each row as a Python object."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.arena.devices import indexed
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.arena.part import Savepoint
from tensorreplay.checkpoint.checkpointers import ListStorageCheckpointer, StorageCheckpointerBase
from tensorreplay.checkpoint.journal import OBJECTS
from tensorreplay.checks import Count, is_overridden
from tensorreplay.errors import SchemaError
from tensorreplay.interrupts import interruptible
from tensorreplay.journal import CURSOR, LENGTH
from tensorreplay.schema import Path, as_key, show_key
from tensorreplay.schema.batches import moved_to, split_rows, stack_rows, walk_leaves
from tensorreplay.schema.copies import copy_rows, have_one_frame
from tensorreplay.schema.private_api import entries, lazy_stack, set_entry, sparse_parts
from tensorreplay.schema.transfers import send
from tensorreplay.storages import indexing, labels
from tensorreplay.storages.base import Storage
from tensorreplay.transaction import Pending


class RowCountError(SchemaError, ValueError):
    """More or fewer rows than indices, which is a ValueError in TorchRL."""


class ListStorage(Storage):
    """A storage for any objects, unbounded if `max_size` is None.

    Tensors, arrays, TensorDicts with all that they hold, and the containers around them are
    copied on write and into samples. Other objects are kept by reference, and with `copy=False`
    so is every tensor, as in TorchRL: an edit in place then reaches the stored row.

    >>> rb = ReplayBuffer(storage=ListStorage(4))
    >>> rb.extend(["a", {"b": 1}])
    tensor([0, 1])
    >>> rb[-1]
    {'b': 1}
    """

    default_collate = staticmethod(stack_rows)
    _default_checkpointer: type[StorageCheckpointerBase] = ListStorageCheckpointer
    copies = True
    _caches = ("_items",)
    _items: np.ndarray = np.empty(0, object)

    def __init__(
        self,
        max_size: Count | None = None,
        *,
        compilable: bool = False,
        device: torch.device | str | int | None = None,
        copy: bool = True,
    ) -> None:
        super().__init__(1 if max_size is None else max_size, compilable=compilable)
        if max_size is None:
            vars(self)["max_size"] = self._first_size = sys.maxsize
        self.device, self.copies = device, copy

    def _bind(self) -> None:
        super()._bind()
        self._items = self._arena.array("items") if "items" in self._arena else np.empty(0, object)

    @property
    def _storage(self) -> list[Any]:
        """The stored objects themselves, in a new list."""
        return self._items[: len(self)].tolist()

    @property
    def nbytes(self) -> int:
        """The bytes of the rows' tensors, arrays and byte strings, and of their bookkeeping."""
        with self.mutex:
            return payload(self._storage) + sum(spec.nbytes for spec in self._arena.specs.values())

    def get(self, index: Any) -> Any:
        """Return the stored object for an int, and a list of them for any other index."""
        with self.mutex:
            length = len(self)
            slots = indexing.resolve(index, (length,), length)
            return self._fetch(slots.reshape(-1)).reshape(slots.shape).tolist()

    @property
    def keeps_rows_as(self) -> str:
        return OBJECTS

    def gather_rows(self, index: indexing.Index, label: bool = True) -> Any:
        return self._fetch(self.grid.slots_of(index).numpy(force=True)).tolist()

    def overlaps_rows(self, tensors: Sequence[torch.Tensor]) -> bool:
        spots = set(map(_memory_of, tensors)) - {0}
        return any(_memory_of(leaf) in spots for _, leaf in walk_leaves(self._storage))

    def _fetch(self, slots: np.ndarray) -> np.ndarray:
        """Return the rows in `slots`, as an array of objects."""
        return self._items[: len(self)][slots]

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        with self.mutex:
            self._prepare_set(cursor, data, set_cursor).commit()

    def _prepare_set(self, cursor: Any, data: Any, set_cursor: bool) -> Pending[None]:
        length = len(self)
        open_slice = isinstance(cursor, slice) and set_cursor
        if open_slice:
            data = self._own_rows(data, True)
        extent = min(self.max_size, length + len(data)) if open_slice else length
        try:
            slots = indexing.resolve(cursor, (extent,), self.max_size)
        except indexing.IndexTypeError:
            raise
        except IndexError as error:
            raise indexing.RangeError(*error.args) from None
        if slots.ndim > 1:
            raise IndexError(f"{type(self).__name__} is written along one dimension")
        rows = data if open_slice else self._own_rows(data, slots.ndim > 0)
        slots = slots.reshape(-1)
        if len(rows) != len(slots):
            raise RowCountError(f"expected {len(slots)} rows, got {len(rows)}")
        beyond = np.unique(slots[slots >= length])
        if len(beyond) and (not set_cursor or beyond[-1] != length + len(beyond) - 1):
            raise indexing.RangeError(f"index {beyond[-1]} is out of range for {length} rows")
        kept, edits = indexing.last_of_each(slots), None
        chosen = slice(None) if kept is None else kept
        if self.shows_index:
            edits = labels.written_back(data, slots, self.journal, self.grid.shape)
        edits = None if edits is None else edits[chosen]
        pending = self._prepare_rows(slots, rows)
        return pending.then(lambda _: self.record_write(slots[chosen], set_cursor, edits))

    def prepare_append(self, data: Any, batched: bool) -> Pending[tuple[int, int]]:
        if self._custom_set:
            return super().prepare_append(data, batched)
        start, rows = self._header[CURSOR], self._own_rows(data, batched)
        slots = self.grid.ring(start, len(rows))
        if not rows:
            return Pending(lambda: (start, 0))
        return self._prepare_rows(slots, rows).then(lambda _: self._record_ring(start, len(rows)))

    def _prepare_rows(self, slots: np.ndarray, rows: list[Any]) -> Pending[None]:
        """Prepare to keep `rows`, which are our own copies."""
        if not rows:
            return Pending(lambda: None)
        with for_keeps(), interruptible():
            if self.device is not None:
                rows = list(map(self._moved, rows))
            if self.shows_index:
                label_rows(rows, slots)
            rows = self._encode(rows)
        self.begin_write()
        savepoint = None if slots.max() < len(self._items) else self._grow(int(slots.max()) + 1)

        def commit() -> None:
            if savepoint is not None:
                savepoint.keep()
            items = self._items
            for slot, row in zip(slots.tolist(), rows, strict=True):
                items[slot] = row

        return Pending(commit) if savepoint is None else Pending(commit, savepoint.roll_back)

    def _grow(self, size: int) -> Savepoint:
        savepoint, old = Savepoint(self), self._items
        try:
            self.journal.reserve(size, self.max_size)
            self._arena.allocate({"items": ArraySpec((self.journal.size,), None, Role.ROWS)})
        except BaseException:
            savepoint.roll_back()
            raise
        self._items = self._arena.array("items")
        self._items[: len(old)] = old
        return savepoint

    def _prepare_keys(self, values: dict[Path, Any], slots: np.ndarray) -> Pending[None]:
        with for_keeps(), interruptible():
            rows = copy_rows(ListStorage.get(self, slots.reshape(-1)), self.copies)
        for path, value in values.items():
            each_its_own = slots.ndim and hasattr(value, "shape") and value.ndim
            column = self._own_rows(value if each_its_own else [value] * len(rows), True)
            if len(column) != len(rows):
                raise SchemaError(f"{show_key(path)}: expected {len(rows)} rows, got {len(column)}")
            for row, entry in zip(rows, column, strict=True):
                row[as_key(path)] = entry
        return self._prepare_rows(slots.reshape(-1), rows)

    def _own_rows(self, data: Any, batched: bool) -> list[Any]:
        rows = [data] if not batched else data if type(data) in (list, tuple) else None
        if rows is None and type(data) is LazyStackedTensorDict and data.stack_dim == 0:
            rows = data.tensordicts
        with for_keeps(), interruptible():
            if rows is None:
                return split_rows(data, self.copies)
            return copy_rows(rows, self.copies) if self.copies or self.shows_index else list(rows)

    def _encode(self, rows: list[Any]) -> list[Any]:
        """Return the objects to keep for `rows`."""
        return rows

    def _moved(self, value: Any) -> Any:
        return moved_to(value, indexed(self.device))

    def show_index(self) -> None:
        if not self.shows_index and not is_overridden(self, "get"):
            label_rows(self._storage, np.arange(len(self)))
        super().show_index()

    def _empty(self) -> None:
        with self.mutex:
            length = self._header[LENGTH]
            super()._empty()
            self._items[:length] = None


class LazyStackStorage(ListStorage):
    """A list of TensorDicts, of any keys and shapes, read as a lazy stack along `stack_dim`.

    >>> rb = ReplayBuffer(storage=LazyStackStorage(4))
    >>> rb.extend([TensorDict(x=torch.zeros(1)), TensorDict(x=torch.zeros(3))])
    tensor([0, 1])
    >>> [len(row["x"]) for row in rb[:]]
    [1, 3]
    """

    default_collate = None  # type: ignore[assignment]

    def __init__(
        self,
        max_size: Count | None = None,
        *,
        compilable: bool = False,
        stack_dim: int = 0,
        device: torch.device | str | int | None = None,
        copy: bool = True,
    ) -> None:
        super().__init__(max_size, compilable=compilable, device=device, copy=copy)
        self.stack_dim = stack_dim

    def get(self, index: Any) -> Any:
        rows = super().get(index)
        return self._stacked(rows) if isinstance(rows, list) else rows

    def gather_rows(self, index: indexing.Index, label: bool = True) -> Any:
        return self._stacked(copy_rows(super().gather_rows(index), self.copies))

    def _stacked(self, rows: list[Any]) -> Any:
        if not rows:
            return LazyStackedTensorDict()
        if not self.stack_dim and have_one_frame(rows):
            return lazy_stack(rows)
        return LazyStackedTensorDict.lazy_stack(rows, self.stack_dim)


def payload(value: Any) -> int:
    """Count the bytes of the tensors, arrays and byte strings in any nesting of containers."""
    leaves = [leaf for _, leaf in walk_leaves(value)]
    arrays = (leaf for leaf in leaves if isinstance(leaf, (torch.Tensor, np.ndarray, memoryview)))
    strings = (leaf for leaf in leaves if isinstance(leaf, (bytes, bytearray)))
    return sum(map(_size, arrays)) + sum(map(len, strings))


def _size(leaf: torch.Tensor | np.ndarray | memoryview) -> int:
    parts = sparse_parts(leaf) if isinstance(leaf, torch.Tensor) else None
    return sum(part.nbytes for part in parts) if parts else leaf.nbytes


def _memory_of(leaf: Any) -> int:
    dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    return leaf.untyped_storage().data_ptr() if dense else 0


def label_rows(rows: list[Any], slots: np.ndarray) -> None:
    """Put each TensorDict's slot in it, in place of any metadata that it came with."""
    for row, slot in zip(rows, torch.from_numpy(slots.copy()).unbind(0), strict=True):
        if type(row) is TensorDict or isinstance(row, TensorDictBase):
            keys = entries(row) if type(row) is TensorDict else row.keys()
            if labels.GENERATION in keys or labels.WEIGHT in keys:
                row.exclude(labels.GENERATION, labels.WEIGHT, inplace=True)
            shape, device = row.batch_size, row.device
            index = labels.spread(slot, 0, shape) if shape else slot
            set_entry(row, labels.INDEX, index if device is None else send(index, device))
