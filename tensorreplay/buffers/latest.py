"""Which rows are the newest. The caller holds the lock."""

from __future__ import annotations

import numpy as np

from tensorreplay.buffers.parts import BufferParts
from tensorreplay.indexes.drawable import Drawable


def newest_steps(parts: BufferParts, count: int) -> np.ndarray:
    """Return the places along the first dimension of the last `count` steps, oldest first."""
    storage = parts.storage
    width, length = storage.grid.width, storage.live_shape()[0]
    count = min(count, length)
    if parts.in_ring or not count:
        return (storage.oldest_slot() // width + np.arange(length - count, length)) % max(length, 1)
    stamps = storage.journal.stamps[: length * width].reshape(length, width).max(1)
    steps = np.flatnonzero(stamps >= np.partition(stamps, length - count)[length - count])
    return steps[np.argsort(stamps[steps], kind="stable")][-count:]


def newest_among(parts: BufferParts, drawable: Drawable, count: int) -> np.ndarray:
    """Return the slots of each lane's last `count` rows that may be drawn, oldest first."""
    width, reach = parts.storage.grid.width, count
    while True:
        slots = newest_steps(parts, reach)[:, None] * width + np.arange(width)
        flags = drawable.flags[slots].astype(bool)
        if len(slots) < reach or flags.sum(0).min() >= count:
            return slots[flags & (flags[::-1].cumsum(0)[::-1] <= count)]
        reach *= 8
