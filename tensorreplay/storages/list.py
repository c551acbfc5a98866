"""Storages that keep each row as a Python object."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.checks import is_overridden
from tensorreplay.errors import SchemaError
from tensorreplay.schema import Path, show_key
from tensorreplay.schema.batches import copy_row, split_rows, stack_rows
from tensorreplay.schema.private_api import entries, pytree, set_entry
from tensorreplay.storages import indexing, labels
from tensorreplay.storages.base import Storage
from tensorreplay.storages.journal import CURSOR, LENGTH


class ListStorage(Storage):
    """A storage for any objects, unbounded if `max_size` is None.

    Tensors, arrays, TensorDicts and the containers around them are copied on write. Other
    objects are kept by reference.

    >>> rb = ReplayBuffer(storage=ListStorage(4))
    >>> rb.extend(["a", {"b": 1}])
    tensor([0, 1])
    >>> rb[-1]
    {'b': 1}
    """

    _collate = staticmethod(stack_rows)
    _caches = ("_items",)
    _items: np.ndarray = np.empty(0, object)

    def __init__(
        self,
        max_size: int | None = None,
        *,
        compilable: bool = False,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__(1 if max_size is None else max_size, compilable=compilable)
        if max_size is None:
            self.max_size = sys.maxsize
        self.device = device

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
        with self._lock:
            return payload(self._storage) + sum(spec.nbytes for spec in self._arena.specs.values())

    def get(self, index: Any) -> Any:
        """Return the stored object for an int, and a list of them for any other index."""
        with self._lock:
            length = len(self)
            slots = indexing.resolve(index, (length,), length)
            return self._fetch(slots.reshape(-1)).reshape(slots.shape).tolist()

    def _gather(self, index: Any, label: bool = True) -> Any:
        return self._fetch(self._slots_of(index).numpy(force=True)).tolist()

    def _fetch(self, slots: np.ndarray) -> np.ndarray:
        """Return the rows in `slots`, as an array of objects."""
        return self._items[: len(self)][slots]

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        with self._lock:
            length = len(self)
            open_slice = isinstance(cursor, slice) and set_cursor
            if open_slice:
                data = split_rows(data)
            extent = min(self.max_size, length + len(data)) if open_slice else length
            slots = indexing.resolve(cursor, (extent,), self.max_size)
            if slots.ndim > 1:
                raise IndexError(f"{type(self).__name__} is written along one dimension")
            rows = split_rows(data) if slots.ndim else [copy_row(data)]
            slots = slots.reshape(-1)
            if len(rows) != len(slots):
                raise SchemaError(f"expected {len(slots)} rows, got {len(rows)}")
            beyond = np.unique(slots[slots >= length])
            if len(beyond) and (not set_cursor or beyond[-1] != length + len(beyond) - 1):
                raise IndexError(f"index {beyond[-1]} is out of range for {length} rows")
            edits = None
            if self._labelled:
                edits = labels.written_back(data, slots, self._journal, self._grid)
            self._put(slots, rows)
            kept = indexing.last_of_each(slots)
            if kept is not None:
                slots, edits = slots[kept], None if edits is None else edits[kept]
            self._record(slots, set_cursor, edits)

    def _append(self, data: Any, batched: bool) -> tuple[int, int]:
        if self._custom_set:
            return super()._append(data, batched)
        start, rows = self._header[CURSOR], split_rows(data) if batched else [copy_row(data)]
        if rows:
            slots = np.arange(start, start + len(rows)) % self.max_size
            self._put(slots, rows)
            self._journal.append(len(rows), self.max_size)
            if self._eager:
                self._announce(torch.from_numpy(slots))
        return start, len(rows)

    def _put(self, slots: np.ndarray, rows: list[Any]) -> None:
        if not rows:
            return
        if self.device is not None:
            rows = [pytree.tree_map(self._moved, row, is_leaf=is_tensor_collection) for row in rows]
        if self._labelled:
            label_rows(rows, slots)
        rows = self._encode(rows)
        self._settle()
        self._journal.reserve(int(slots.max()) + 1, self.max_size)
        if len(self._items) < self._journal.size:
            if "items" in self._arena:
                self._arena.grow("items", self._journal.size)
            else:
                self._arena.allocate({"items": ArraySpec((self._journal.size,), None, Role.ROWS)})
            self._items = self._arena.array("items")
        items = self._items
        for slot, row in zip(slots.tolist(), rows, strict=True):
            items[slot] = row

    def _write_keys(self, values: dict[Path, Any], slots: np.ndarray) -> None:
        rows = [copy_row(row) for row in ListStorage.get(self, slots.reshape(-1))]
        for path, value in values.items():
            column = (
                split_rows(value)
                if slots.ndim and hasattr(value, "shape") and value.ndim
                else [copy_row(value) for _ in rows]
            )
            if len(column) != len(rows):
                raise SchemaError(f"{show_key(path)}: expected {len(rows)} rows, got {len(column)}")
            for row, entry in zip(rows, column, strict=True):
                row[path[0] if len(path) == 1 else path] = entry
        self._put(slots.reshape(-1), rows)

    def _encode(self, rows: list[Any]) -> list[Any]:
        """Return the objects to keep for `rows`."""
        return rows

    def _moved(self, value: Any) -> Any:
        return value.to(self.device) if hasattr(value, "to") else value

    def _label(self) -> None:
        if not self._labelled and not is_overridden(self, "get"):
            label_rows(self._storage, np.arange(len(self)))
        super()._label()

    def _empty(self) -> None:
        with self._lock:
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

    _collate = None  # type: ignore[assignment]

    def __init__(
        self,
        max_size: int | None = None,
        *,
        compilable: bool = False,
        stack_dim: int = 0,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__(max_size, compilable=compilable, device=device)
        self.stack_dim = stack_dim

    def get(self, index: Any) -> Any:
        rows = super().get(index)
        return self._stacked(rows) if isinstance(rows, list) else rows

    def _gather(self, index: Any, label: bool = True) -> Any:
        return self._stacked([copy_row(row) for row in super()._gather(index)])

    def _stacked(self, rows: list[Any]) -> Any:
        if not rows:
            return LazyStackedTensorDict()
        return LazyStackedTensorDict.lazy_stack(rows, self.stack_dim)


def payload(value: Any) -> int:
    """Count the bytes of the tensors, arrays and byte strings in any nesting of containers."""
    if isinstance(value, (torch.Tensor, np.ndarray, memoryview)):
        return value.nbytes
    if isinstance(value, (bytes, bytearray)):
        return len(value)
    if isinstance(value, LazyStackedTensorDict):
        return payload(value.tensordicts)
    if isinstance(value, dict) or (is_tensor_collection(value) and not isinstance(value, type)):
        return 0 if is_non_tensor(value) else sum(map(payload, value.values()))
    return sum(map(payload, value)) if isinstance(value, (list, tuple)) else 0


def label_rows(rows: list[Any], slots: np.ndarray) -> None:
    """Put each TensorDict's slot in it, in place of any metadata that it came with."""
    for row, slot in zip(rows, torch.from_numpy(slots.copy()).unbind(0), strict=True):
        if type(row) is TensorDict or isinstance(row, TensorDictBase):
            keys = entries(row) if type(row) is TensorDict else row.keys()
            if labels.GENERATION in keys or labels.WEIGHT in keys:
                row.exclude(labels.GENERATION, labels.WEIGHT, inplace=True)
            shape, device = row.batch_size, row.device
            index = labels.spread(slot, 0, shape) if shape else slot
            set_entry(row, labels.INDEX, index if device is None else index.to(device))
