"""Uniform batches are copied out of a shared buffer without its lock, and checked under it.

A write changes its rows before it enters the journal, and no write is under way while we hold the
lock. So the journal then names every row that may have changed during the copy.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorreplay.checks import is_overridden
from tensorreplay.samplers import RandomSampler
from tensorreplay.storages.journal import CLOCK, Journal
from tensorreplay.storages.labels import INDEX

_FEW = 16
"""Up to this many rows are copied again one by one."""


def suits(buffer: Any) -> bool:
    """Tell whether a buffer's samples are just uniformly drawn rows of a shared storage."""
    uniform = type(buffer._sampler) is RandomSampler and not buffer._writer.tracks_generations
    plain = buffer._own_reads and not (buffer._views or is_overridden(buffer, "_sample"))
    alone = buffer._limiter is None and buffer._prefetcher is None
    return uniform and plain and alone and buffer._storage._undo is not None


def sample(buffer: Any, size: int) -> tuple[Any, Any] | None:
    """Return a batch and its info, and count it. None if it has to be drawn under the lock."""
    storage = buffer._storage
    with storage._lock.threads:  # This process's threads share the mover.
        columns, tick = storage._columns, storage._header[CLOCK]
        if columns is None or columns.form is None or storage._adopted is not None:
            return None
        info = buffer._draw(size)
        slots, mover = storage._slots_of(info[INDEX]), columns.mover
        leaves = mover.allocate((size,))
        mover.gather_into(leaves, 0, slots, columns.capacity)
        with storage._lock:
            if storage._columns is not columns:
                return None
            if storage._header[CLOCK] != tick:
                changed = _changed(storage._journal, tick, slots.numpy())
                if changed is None:
                    return None
                if len(changed) > _FEW:
                    mover.gather_into(leaves, 0, slots, len(storage))
                else:
                    for row in changed.tolist():
                        mover.gather_into(leaves, row, slots[row : row + 1], len(storage))
            buffer._count(info)
    rows = columns.schema.build(leaves, (size,), columns.layout.shown_device)
    if not buffer._plain or buffer._transform.reads:
        rows = storage._labelled_rows(rows, slots.clone())
    return buffer._finish(rows, info)


def _changed(journal: Journal, tick: int, slots: np.ndarray) -> np.ndarray | None:
    """Return the places in `slots` that may have been written since `tick`, or None if unknown."""
    entries = journal.since(tick)
    if entries is None or (low := entries.min()) < 0:
        return None
    return ((slots >= low) & (slots <= entries.max())).nonzero()[0]
