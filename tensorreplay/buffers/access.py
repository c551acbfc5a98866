"""A buffer's `[]`. Indices follow the layout of written data: [env, time] with `ndim=2`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.buffers.parts import BufferParts
from tensorreplay.buffers.selection import counted_slots, require_drawable
from tensorreplay.indexes.drawable import Drawable, is_restricted
from tensorreplay.schema import Path, as_path
from tensorreplay.schema.batches import copy_row, pinned, transposed
from tensorreplay.storages.indexing import Index, is_single


def read(parts: BufferParts, index: Any) -> Any:
    """Return rows, transformed, or one key of all rows."""
    storage, sampler = parts.storage, parts.sampler
    if storage.is_shared or is_restricted(storage, sampler.subset_index):
        with storage.mutex:
            if (drawable := sampler.drawable(storage)) is not None:
                return _read_among(parts, drawable, index)
    return _read(parts, index)


def latest(parts: BufferParts, count: int) -> Any:
    """Return copies of the newest rows, transformed."""
    storage = parts.storage
    with storage.mutex:
        if (drawable := parts.sampler.drawable(storage)) is None:
            index, swap = torch.from_numpy(_newest_steps(parts, count)), parts.dim_extend
        else:
            slots = torch.from_numpy(_newest_among(parts, drawable, count))
            index, swap = storage.grid.index_of(slots), 0
        rows = storage[index]
        if storage.current_columns() is None:  # They may be the stored objects themselves.
            rows = copy_row(rows)
    return _finished(parts, transposed(rows, swap), False)


def _newest_steps(parts: BufferParts, count: int) -> np.ndarray:
    """Return the places along the first dimension of the last `count` steps, oldest first."""
    storage = parts.storage
    width, length = storage.grid.width, storage.live_shape()[0]
    count = min(count, length)
    if parts.in_ring or not count:
        return (storage.oldest_slot() // width + np.arange(length - count, length)) % max(length, 1)
    stamps = storage.journal.stamps[: length * width].reshape(length, width).max(1)
    steps = np.flatnonzero(stamps >= np.partition(stamps, length - count)[length - count])
    return steps[np.argsort(stamps[steps], kind="stable")][-count:]


def _newest_among(parts: BufferParts, drawable: Drawable, count: int) -> np.ndarray:
    """Return the slots of each lane's last `count` rows that may be drawn, oldest first."""
    width, reach = parts.storage.grid.width, count
    while True:
        slots = _newest_steps(parts, reach)[:, None] * width + np.arange(width)
        flags = drawable.flags[slots].astype(bool)
        if len(slots) < reach or flags.sum(0).min() >= count:
            return slots[flags & (flags[::-1].cumsum(0)[::-1] <= count)]
        reach *= 8


def _read_among(parts: BufferParts, drawable: Drawable, index: Any) -> Any:
    storage = parts.storage
    busy = parts.transforms.reads or parts.collate_fn is not None or parts.pin_memory
    columns = None if busy or not is_key(index) else storage.current_columns()
    if columns is not None and columns.holds(as_path(index)):
        return storage.read_column(as_path(index), torch.from_numpy(drawable.slots()))
    if is_key(index) or _reaches_into_rows(index, storage.ndim):
        return _read_among(parts, drawable, slice(None))[index]
    if (own := _index_among(parts, drawable, index)) is not None:
        return _finished(parts, storage[own], False)
    slots = storage.stored_slots(storage_index(index, parts.dim_extend, storage.ndim)[0])
    require_drawable(drawable, slots.reshape(-1), "rb.storage[index] reads any stored row.")
    return _read(parts, index)


def _index_among(parts: BufferParts, drawable: Drawable, index: Any) -> Index | None:
    """Return the storage's index for a slice or a mask of the rows that may be drawn, flat."""
    partial = isinstance(index, slice) and index != slice(None) and parts.storage.ndim > 1
    slots = None if partial else counted_slots(parts, drawable, index)
    return None if slots is None else parts.storage.grid.index_of(torch.from_numpy(slots))


def as_column(parts: BufferParts, value: Any) -> Any:
    """Return the value of `rb[key] = value` in the storage's own layout."""
    turned = _written_index(parts, slice(None)) is None and getattr(value, "ndim", 0) > 0
    return transposed(value, parts.dim_extend * turned)


def to_overwrite(parts: BufferParts, index: Any, value: Any) -> tuple[Any, Any] | None:
    """Return the storage's index and rows for `rb[index] = value`, unless transforms drop them."""
    among = _written_index(parts, index)
    if parts.transforms.writes and (value := parts.transforms.inv(value)) is None:
        return None
    index, swap = storage_index(index, parts.dim_extend, parts.storage.ndim)
    if among is not None:
        return among, value
    if swap == 1 and isinstance(value, TensorDictBase) and value.ndim == 1:
        steps, lanes, *more = parts.storage.stored_slots(index).shape
        if len(value) == steps and not more:  # One environment's steps go to each.
            value = value.expand(lanes, steps)
    return index, transposed(value, swap)


def edit(parts: BufferParts, values: dict[Path, Any], index: Any) -> None:
    """Overwrite some keys of the rows at an index in the storage's own layout."""
    with parts.storage.mutex:
        among = _written_index(parts, index)
        parts.storage.prepare_edit(values, index if among is None else among).commit()


def _written_index(parts: BufferParts, index: Any) -> Index | None:
    """Return `_index_among` for a write, or None if `index` means what it does in any buffer."""
    with parts.storage.mutex:
        drawable = parts.sampler.drawable(parts.storage)
        return None if drawable is None else _index_among(parts, drawable, index)


def _reaches_into_rows(index: Any, ndim: int) -> bool:
    several = isinstance(index, tuple) and len(index) > 1
    return several and (len(index) != ndim or any(at is ... or at is None for at in index))


def _read(parts: BufferParts, index: Any) -> Any:
    storage = parts.storage
    if is_key(index):
        busy = parts.transforms.reads or parts.collate_fn is not None or parts.pin_memory
        leaf = None if busy else storage.read_key(as_path(index))
        return (
            read(parts, slice(None))[index] if leaf is None else transposed(leaf, parts.dim_extend)
        )
    if _reaches_into_rows(index, storage.ndim):
        return read(parts, slice(None))[index]
    index, swap = storage_index(index, parts.dim_extend, storage.ndim)
    return _finished(parts, transposed(storage[index], swap), is_single(index))


def _finished(parts: BufferParts, data: Any, single: bool) -> Any:
    if not single:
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
