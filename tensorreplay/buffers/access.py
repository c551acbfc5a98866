"""Reading and writing a buffer by index or by key."""

from __future__ import annotations

from typing import Any, Self

import torch
from tensordict import TensorDictBase, is_tensor_collection

from tensorreplay.buffers.write_back import WriteBack
from tensorreplay.errors import SchemaError
from tensorreplay.schema import as_path
from tensorreplay.schema.batches import copy_row
from tensorreplay.schema.private_api import pytree
from tensorreplay.storages import indexing


class Access(WriteBack):
    """A buffer's `[]`. Indices follow the layout of written data: [env, time] with `ndim=2`."""

    def __len__(self) -> int:
        return len(self._storage)

    def __getitem__(self, index: Any) -> Any:
        """Return rows, transformed, or one key of all rows. Ints and slices give live views."""
        if _is_key(index):
            busy = self._transform.reads or self._collate_fn is not None or self._pin_memory
            leaf = None if busy else self._storage._one_key(as_path(index))
            return self[:][index] if leaf is None else transposed(leaf, self._dim_extend)
        if isinstance(index, tuple) and len(index) > 1 and not self._is_coordinates(index):
            return self[:][index]
        index, swap = self._storage_index(index)
        data = self._storage[index]
        if swap:
            data = transposed(data, swap)
        if not _is_single(index):
            data = self._collate(data)
        if self._transform.reads:
            data = self._transform(copy_row(data))
        return pinned(data) if self._pin_memory else data

    def __setitem__(self, index: Any, value: Any) -> None:
        """Overwrite rows, or one key of all rows. The length stays."""
        if _is_key(index):
            self.set_(
                index, transposed(value, self._dim_extend if getattr(value, "ndim", 0) else 0)
            )
            return
        if self._transform.writes:
            value = self._transform.inv(value)
            if value is None:
                return
        storage = self._storage
        index, swap = self._storage_index(index)
        value = transposed(value, swap)
        with storage._lock:
            priorities = slots = None
            if self._prioritized and self.priority_key is not None and len(storage):
                slots = indexing.resolve(index, storage._live_shape(), storage._grid[0])
                priorities = self._given_priorities(value, slots.size)
            storage[index] = value
            if slots is not None:
                self._prioritize(slots.reshape(-1), priorities)

    def _is_coordinates(self, index: tuple[Any, ...]) -> bool:
        return len(index) == self._storage.ndim and not any(p is ... or p is None for p in index)

    def _storage_index(self, index: Any) -> tuple[Any, int]:
        """Return the storage's index, and the dimension to swap with the first of what it gives."""
        parts = list(index) if isinstance(index, tuple) else [index]
        dim = self._dim_extend
        if not 0 < dim < self._storage.ndim:
            return (parts[0] if len(parts) == 1 else tuple(parts)), (
                0 if _is_single(parts[0]) else dim
            )
        parts = [slice(None) if part is ... else part for part in parts]
        parts += [slice(None)] * (self._storage.ndim - len(parts))
        parts[0], parts[dim] = parts[dim], parts[0]
        ends = (parts[0], parts[dim])
        kept = not any(map(_is_single, ends)) and any(isinstance(end, slice) for end in ends)
        return tuple(parts), sum(not _is_single(part) for part in parts[:dim]) if kept else 0

    def _collate(self, rows: Any) -> Any:
        collate = self._collate_fn or self._storage._collate
        return rows if collate is None else collate(rows)

    def set_(self, key: Any, value: Any) -> Self:
        """Overwrite one key of all rows, given in the storage's own layout."""
        return self.set_at_(key, value, slice(None))

    def set_at_(self, key: Any, value: Any, index: Any) -> Self:
        """Overwrite one key of the rows at `index`, given in the storage's own layout."""
        self._storage._edit({as_path(key): value}, index)
        return self

    def update_(
        self, input_dict_or_td: Any, clone: bool = False, *, keys_to_update: Any = None
    ) -> Self:
        """Overwrite some keys of all rows. Values are always copied, whatever `clone` says."""
        data = input_dict_or_td
        if keys_to_update is None:
            keys_to_update = data.keys(True, True) if isinstance(data, TensorDictBase) else data
        self._storage._edit({as_path(key): data[key] for key in keys_to_update}, slice(None))
        return self


def transposed(data: Any, dim: int) -> Any:
    """Swap the first dimension of every leaf with `dim`."""
    if not dim:
        return data

    def swap(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) or is_tensor_collection(value)):
            value = torch.as_tensor(value)
        if value.ndim <= dim:
            raise SchemaError(
                f"expected at least {dim + 1} batch dimensions, got {list(value.shape)}"
            )
        return value.transpose(0, dim)

    return pytree.tree_map(swap, data, is_leaf=is_tensor_collection)


def pinned(data: Any) -> Any:
    """Copy the CPU tensors of `data` into page-locked memory."""
    return pytree.tree_map(
        lambda leaf: leaf.pin_memory() if isinstance(leaf, torch.Tensor) and leaf.is_cpu else leaf,
        data,
    )


def _is_key(index: Any) -> bool:
    if isinstance(index, tuple):
        return bool(index) and all(map(_is_key, index))
    return isinstance(index, str)


def _is_single(index: Any) -> bool:
    return isinstance(index, indexing.INTEGERS) or getattr(index, "ndim", None) == 0
