"""Large copies in a shared buffer go piece by piece, so that other processes get in between."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from tensorreplay.arena import CPU
from tensorreplay.checks import is_overridden
from tensorreplay.samplers import PrioritizedSampler, RandomSampler
from tensorreplay.samplers.slices import SliceSampler
from tensorreplay.schema import Path, Schema
from tensorreplay.schema.conform import conform
from tensorreplay.schema.flatten import flatten, leading_shape
from tensorreplay.storages.labels import INDEX
from tensorreplay.writers import RoundRobinWriter

PIECE_BYTES = 1 << 22
_DONE = ("next", "done")


def write(buffer: Any, data: Any, batched: bool, with_priorities: bool) -> Any:
    """Write as `buffer._write` does. Readers get in between pieces, and writers between runs."""
    storage = buffer._storage
    if storage._undo is None:
        return buffer._write(data, batched, with_priorities)
    space = storage._lock
    runs = _split(buffer, data, with_priorities) if batched else None
    if runs is None:
        with space:
            if not space.turn_taken:
                return buffer._write(data, batched, with_priorities)
    if space.held:
        return buffer._write(data, batched, with_priorities)
    if runs is None:
        with space.turn():
            return buffer._write(data, batched, with_priorities)
    indices = []
    for run in runs:
        with space.turn():
            for piece in run:
                indices.append(buffer._write(piece, True, with_priorities))
                space.let_others_in()
    return torch.cat(indices)


def _split(buffer: Any, data: Any, with_priorities: bool) -> Iterator[list[Any]] | None:
    """Cut a large batch into runs of pieces, having checked what the first would not show."""
    storage = buffer._storage
    lead = leading_shape(data, storage.ndim)
    columns = storage._columns
    if lead[0] < 2 or (columns is not None and columns.row_bytes * math.prod(lead) <= PIECE_BYTES):
        return None
    if storage._packs:  # A later piece could hold a value that a narrow dtype refuses.
        return None
    if type(data) is list or not isinstance(buffer._writer, RoundRobinWriter):
        return None
    root, found = flatten(data, len(lead), storage._skip)
    if any(leaf.shape[: len(lead)] != lead for leaf in found.values()):
        return None
    step = max(1, PIECE_BYTES * lead[0] // max(1, sum(leaf.nbytes for leaf in found.values())))
    if step >= lead[0]:
        return None
    with storage._lock:
        columns = storage._columns
    if columns is not None:
        for path, leaf in zip(columns.schema.paths, columns.schema.leaves, strict=True):
            if path in found and found[path].dtype != leaf.dtype and path not in storage._optional:
                conform(found[path], leaf, lead, CPU, path)
    if with_priorities and buffer.priority_key is not None:
        buffer._given_priorities(data, math.prod(lead))
    schema = Schema(root)

    def piece(rows: slice) -> Any:
        if is_tensor_collection(data):
            return data[rows]
        return schema.build([found[path][rows] for path in schema.paths], (), None)

    return (
        [piece(slice(start, min(start + step, end))) for start in range(first, end, step)]
        for first, end in itertools.pairwise(_breaks(buffer, found, lead[0], step))
    )


def _breaks(buffer: Any, found: dict[Path, Any], count: int, step: int) -> list[int]:
    """Return where, at most about every `step` rows, other writers' rows would cut no episode."""
    wanted = np.arange(step, count, step)
    if buffer._storage.ndim > 1 or buffer._views or isinstance(buffer._sampler, SliceSampler):
        wanted = wanted[:0]  # These have their own ideas of which rows belong together.
    elif isinstance(done := found.get(_DONE), torch.Tensor) and done.numel():
        ends = np.flatnonzero(done.reshape(count, -1).bool().all(1).numpy(force=True)) + 1
        wanted = np.append(0, ends)[np.searchsorted(ends, wanted, "right")]
    return sorted({0, *wanted.tolist(), count})


def is_large(buffer: Any, size: int) -> bool:
    """Tell whether a batch is large, and made of independent rows, so that `sample` suits it."""
    storage = buffer._storage
    columns = getattr(storage, "_columns", None)
    if storage._undo is None or columns is None or columns.row_bytes * size <= PIECE_BYTES:
        return False
    independent = type(buffer._sampler) in (RandomSampler, PrioritizedSampler)
    custom = buffer._views or is_overridden(buffer, "_sample")
    return independent and buffer._own_reads and not custom and columns.form is not None


def sample(buffer: Any, size: int) -> tuple[Any, Any]:
    """Draw a batch that `is_large` piece by piece."""
    storage = buffer._storage
    columns = storage._columns
    space, step = storage._lock, max(1, PIECE_BYTES // columns.row_bytes)
    leaves, infos = columns.mover.allocate((size,)), []
    for start in range(0, size, step):
        with space:
            if storage._current() is not columns:  # Another process has added a key.
                break
            infos.append(buffer._draw(min(step, size - start)))
            slots = storage._slots_of(infos[-1][INDEX])
            columns.mover.gather_into(leaves, start, slots, len(storage))
        space.let_others_in()
    if len(infos) * step < size:
        return sample(buffer, size)
    info = {key: _joined([each[key] for each in infos]) for key in infos[0]}
    rows = columns.schema.build(leaves, (size,), columns.layout.shown_device)
    return buffer._finish(storage._labelled_rows(rows, storage._slots_of(info[INDEX])), info)


def _joined(values: list[Any]) -> Any:
    if isinstance(values[0], tuple):
        return tuple(map(torch.cat, zip(*values, strict=True)))
    return torch.cat(values)
