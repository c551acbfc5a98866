"""The rows that a user names, in a buffer where not every stored row may be drawn.

Integers are always slots. Slices count the rows that may be drawn, as `len` does. A mask has a
flag for each of those, or for each stored row. The caller holds the lock.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from tensorreplay.buffers.parts import BufferParts
from tensorreplay.indexes import updates
from tensorreplay.indexes.drawable import Drawable
from tensorreplay.kernels.contract import slot_error
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages import Storage, indexing
from tensorreplay.storages.labels import GENERATION, INDEX


def has_keys(data: object) -> bool:
    """Tell a sample, or its info, from a bare index."""
    return isinstance(data, Mapping) or is_tensor_collection(data)


def named_slots(parts: BufferParts, rows: Any) -> np.ndarray:
    """Return the stored slots of an index, a slice, a mask, or a sample or its info."""
    storage = parts.storage
    if has_keys(rows):
        index = get_entry(rows, INDEX)
        if index is None or has_keys(index):
            raise KeyError(
                f"the sample has no {INDEX!r} of this buffer's, so its rows cannot be found. "
                "An ensemble's sample goes to the ensemble."
            )
        return sampled_slots(storage, index, get_entry(rows, GENERATION))
    if (slots := counted_slots(parts, parts.sampler.drawable(storage), rows)) is not None:
        return slots
    index = list(rows) if isinstance(rows, set) else rows
    slots = updates.as_slots(index, storage).numpy(force=True).reshape(-1)
    if len(slots) and slots.min() < 0:
        raise IndexError("an index is negative, and so names no row. Use a slice, or a mask.")
    if len(slots) and slots.max() >= len(storage):
        raise slot_error(int(slots.max()), len(storage))
    return slots


def sampled_slots(storage: Storage, index: Any, generation: Any) -> np.ndarray:
    """Return a sample's slots, less padding and any rows that are known to be overwritten."""
    given = updates.as_slots(index, storage, late=generation is not None)
    slots = given.numpy(force=True).reshape(-1)
    kept = (slots >= 0) & (slots < len(storage))
    if generation is not None and kept.any():
        sampled = indexing.as_array(generation).reshape(-1)
        if len(sampled) != len(slots):
            raise ValueError(f"{GENERATION!r} and {INDEX!r} differ in size")
        now = storage.generations_at(torch.from_numpy(slots[kept]))
        kept[kept] = now.numpy() == sampled[kept]
    return slots[kept]


def counted_slots(parts: BufferParts, drawable: Drawable | None, index: Any) -> np.ndarray | None:
    """Return the slots of a slice or a mask that may be drawn, or None for any other index."""
    storage = parts.storage
    is_slice = isinstance(index, slice) or index is ...
    if not is_slice:
        flags = None if isinstance(index, tuple | set) else indexing.as_array(index)
        if flags is None or flags.dtype.kind != "b":
            return None
    slots = np.arange(len(storage)) if drawable is None else drawable.slots()
    if is_slice:
        return slots[index]
    assert flags is not None
    shape, dim = list(storage.live_shape()), parts.dim_extend * (storage.ndim > 1)
    shape[0], shape[dim] = shape[dim], shape[0]
    if list(flags.shape[: len(shape)]) == shape and flags.size == len(storage):
        return slots[flags.reshape(shape).swapaxes(0, dim).reshape(-1)[slots]]
    if (
        flags.shape[:1] == slots.shape
        and flags.size == len(slots)
        and (drawable or len(shape) == 1)
    ):
        return slots[flags.reshape(-1)]
    fewer = "" if drawable is None else f", or of the {len(slots)} that may be drawn"
    raise IndexError(
        f"a mask needs one flag for each of the {shape} stored rows{fewer}, got {list(flags.shape)}"
    )


def require_drawable(drawable: Drawable, slots: np.ndarray, advice: str) -> None:
    """Refuse stored slots whose rows may not be drawn."""
    if len(barred := slots[~drawable.flags[slots]]):
        raise IndexError(f"row {barred[0]} is removed, or is outside this subset. {advice}")
