"""Check a write to one buffer now, and carry it out later."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.access import transposed
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.storages import TensorStorage
from tensorreplay.storages.labels import GENERATION, INDEX
from tensorreplay.writers import ImmutableDatasetWriter

Pending = Callable[[], Any]
"""Writes, and returns the metadata of the rows."""


def prepare(buffer: ReplayBuffer, rows: Any, update_priority: bool | None) -> Pending:
    """Raise what `buffer.extend(rows)` would for bad rows. Its lock is held until the write."""
    storage = buffer._storage
    if isinstance(buffer._writer, ImmutableDatasetWriter):
        raise RuntimeError(buffer._writer.WRITING_ERR)
    if storage.ndim > 1:
        raise RuntimeError(f"routed rows are flat, but the storage has ndim={storage.ndim}")
    if type(buffer).extend.__module__ not in _PLAIN:  # It must see the rows as they came.
        options = {} if update_priority is None else {"update_priority": update_priority}
        return lambda: _receipt(buffer, buffer.extend(rows, **options))
    if buffer._transform.writes:
        rows = buffer._transform.inv(rows)
    if rows is None:
        return dict
    rows = transposed(rows, buffer._dim_extend)
    lead = leading_shape(rows, 1)
    if isinstance(storage, TensorStorage) and lead[0]:
        with warnings.catch_warnings():  # The write itself warns.
            warnings.simplefilter("ignore")
            storage._check(rows, lead, None)
    if update_priority is not False and buffer._prioritized and buffer._brings_priorities(rows):
        buffer._given_priorities(rows, math.prod(lead))
    return lambda: _receipt(buffer, buffer._write(rows, True, update_priority is not False))


_PLAIN = ("tensorreplay.buffers.base", "tensorreplay.buffers.tensordict")


def _receipt(buffer: ReplayBuffer, index: Any) -> dict[str, torch.Tensor]:
    """Return the written rows' index and generation. A row may have been overwritten at once."""
    slots = torch.as_tensor(index).numpy(force=True).reshape(-1)
    order = slots.argsort(kind="stable")
    later = np.empty_like(slots)
    later[order] = slots[order].searchsorted(slots[order], side="right") - 1 - np.arange(len(slots))
    writes = buffer._storage._journal.writes
    generations = writes.take(slots, mode="clip") - 1 - later if len(writes) else slots
    generations = np.where(slots < 0, -1, generations)
    return {INDEX: torch.from_numpy(slots), GENERATION: torch.from_numpy(generations)}
