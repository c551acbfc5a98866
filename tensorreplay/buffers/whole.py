"""What concerns all of a buffer's rows at once: forgetting them, moving them, handing them out."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import Dataset, Subset

from tensorreplay.buffers.parts import BufferParts
from tensorreplay.checkpoint import resizing
from tensorreplay.interrupts import atomic
from tensorreplay.journal import LENGTH
from tensorreplay.schema import as_path, show_key
from tensorreplay.storages import Storage
from tensorreplay.storages.dataset import StorageDataset


def empty(parts: BufferParts, empty_write_count: bool) -> None:
    """Have each part forget every row."""
    storage = parts.storage
    with storage.mutex, atomic:
        storage.begin_write()  # First, as a read-only storage refuses here.
        parts.writer._empty(empty_write_count=empty_write_count)
        parts.sampler._empty()
        storage._empty()
        if parts.limiter is not None:
            parts.limiter._empty()
        if storage.journal.header[LENGTH]:  # A user's `_empty` that does not call ours.
            storage.journal.clear()


def resize(parts: BufferParts, size: int) -> None:
    """Change the capacity, for every buffer on the storage."""
    storage = parts.storage
    parts.writer.check_writable()
    buffers = [listener.buffer for listener in storage.listeners]
    tables = (buffer.sampler.episode_index for buffer in buffers)
    if any(table is not None and table.is_fixed for table in tables):
        raise ValueError("a slice sampler's ends or trajectories are by slot, so rows cannot move")
    if not len(storage):  # Only a private one can be resized without rows.
        storage.take_back()
    resizing.resize(storage, buffers, size, parts.in_ring, parts.writer)


def exported(parts: BufferParts, trajectory_key: Any, step_key: Any) -> Dataset[Any]:
    """Return the rows by slot, or with the two keys by episode and then step. Hold the lock."""
    storage, drawable = parts.storage, parts.sampler.drawable(parts.storage)
    if (trajectory_key is None) != (step_key is None):
        raise ValueError("Supply trajectory_key and step_key together.")
    if not len(storage):
        return Subset((), [])  # type: ignore[arg-type]
    dataset = StorageDataset(storage.flatten(), share_memory=False)
    if trajectory_key is None:
        return dataset if drawable is None else Subset(dataset, drawable.slots().tolist())
    ids, steps = _integers(storage, trajectory_key), _integers(storage, step_key)
    order = steps.argsort(stable=True)
    if drawable is not None:
        order = order[torch.from_numpy(drawable.flags)[order]]
    order = order[ids[order].argsort(stable=True)]
    if ((ids[order].diff() == 0) & (steps[order].diff() == 0)).any():
        raise RuntimeError("Found duplicate records: two rows share a trajectory and a step")
    return Subset(dataset, order.tolist())


def _integers(storage: Storage, key: Any) -> torch.Tensor:
    path = as_path(key)
    values = storage.read_column(path, torch.arange(len(storage))).cpu()
    if values.numel() != len(values):
        raise RuntimeError(f"{show_key(path)}: expected scalars, got {list(values.shape[1:])}")
    if values.is_floating_point() or values.is_complex() or values.dtype is torch.bool:
        raise TypeError(f"{show_key(path)}: expected integers, got {values.dtype}")
    return values.reshape(-1)
