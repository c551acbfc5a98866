"""A buffer's `[]`. Indices follow the layout of written data: [env, time] with `ndim=2`."""

from __future__ import annotations

from typing import Any

from tensorreplay.buffers.parts import BufferParts
from tensorreplay.schema import as_path
from tensorreplay.schema.batches import copy_row, pinned, transposed
from tensorreplay.storages.indexing import is_single


def read(parts: BufferParts, index: Any) -> Any:
    """Return rows, transformed, or one key of all rows."""
    storage = parts.storage
    if is_key(index):
        busy = parts.transforms.reads or parts.collate_fn is not None or parts.pin_memory
        leaf = None if busy else storage.read_key(as_path(index))
        return (
            read(parts, slice(None))[index] if leaf is None else transposed(leaf, parts.dim_extend)
        )
    several = isinstance(index, tuple) and len(index) > 1
    if several and (len(index) != storage.ndim or any(at is ... or at is None for at in index)):
        return read(parts, slice(None))[index]
    index, swap = storage_index(index, parts.dim_extend, storage.ndim)
    data = transposed(storage[index], swap)
    if not is_single(index):
        data = parts.collate(data)
    if parts.transforms.reads:
        data = parts.transforms(copy_row(data))
    return pinned(data) if parts.pin_memory else data


def storage_index(index: Any, dim: int, ndim: int) -> tuple[Any, int]:
    """Return the storage's index, and the dimension to swap with the first of what it gives."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not 0 < dim < ndim:
        return (parts[0] if len(parts) == 1 else tuple(parts)), (0 if is_single(parts[0]) else dim)
    parts = [slice(None) if part is ... else part for part in parts]
    parts += [slice(None)] * (ndim - len(parts))
    parts[0], parts[dim] = parts[dim], parts[0]
    ends = (parts[0], parts[dim])
    kept = not any(map(is_single, ends)) and any(isinstance(end, slice) for end in ends)
    return tuple(parts), sum(not is_single(part) for part in parts[:dim]) if kept else 0


def is_key(index: Any) -> bool:
    """Tell whether an index names a key, and not rows."""
    if isinstance(index, tuple):
        return bool(index) and all(map(is_key, index))
    return isinstance(index, str)
