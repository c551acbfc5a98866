"""Large copies in a shared buffer go piece by piece, so that other processes get in between."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import is_tensor_collection

from tensorreplay.arena import CPU
from tensorreplay.samplers import PrioritizedSampler, RandomSampler
from tensorreplay.schema import Schema
from tensorreplay.schema.conform import conform
from tensorreplay.schema.flatten import flatten, leading_shape
from tensorreplay.storages.labels import INDEX
from tensorreplay.writers import RoundRobinWriter

PIECE_BYTES = 1 << 22


def write(buffer: Any, data: Any, batched: bool, with_priorities: bool) -> Any:
    """Write as `buffer._write` does. A batch stays contiguous: other writers wait for its end."""
    storage = buffer._storage
    if storage._undo is None:
        return buffer._write(data, batched, with_priorities)
    space = storage._lock
    split = _split(buffer, data, with_priorities) if batched else None
    if split is None:
        with space:
            if not space.turn_taken:
                return buffer._write(data, batched, with_priorities)
    with space.turn():
        if split is None:
            return buffer._write(data, batched, with_priorities)
        indices = []
        for piece in split:
            indices.append(buffer._write(piece, True, with_priorities))
            space.let_others_in()
    return torch.cat(indices)


def _split(buffer: Any, data: Any, with_priorities: bool) -> list[Any] | None:
    """Cut a large batch, having checked whatever its first piece would not show. Else None."""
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
    cuts = [slice(start, start + step) for start in range(0, lead[0], step)]
    if is_tensor_collection(data):
        return [data[cut] for cut in cuts]
    schema = Schema(root)
    return [schema.build([found[path][cut] for path in schema.paths], (), None) for cut in cuts]


def sample(buffer: Any, size: int) -> tuple[Any, Any] | None:
    """Draw a large batch of independent rows piece by piece. None for any other batch."""
    storage = buffer._storage
    columns = getattr(storage, "_columns", None)
    if storage._undo is None or columns is None or columns.row_bytes * size <= PIECE_BYTES:
        return None
    independent = type(buffer._sampler) in (RandomSampler, PrioritizedSampler)
    if not (independent and buffer._own_reads) or buffer._views or columns.form is None:
        return None
    space, step = storage._lock, max(1, PIECE_BYTES // columns.row_bytes)
    leaves, infos = columns.mover.allocate((size,)), []
    for start in range(0, size, step):
        with space:
            if storage._current() is not columns:
                return None
            infos.append(buffer._draw(min(step, size - start)))
            slots = storage._slots_of(infos[-1][INDEX])
            columns.mover.gather_into(leaves, start, slots, len(storage))
        space.let_others_in()
    info = {key: _joined([each[key] for each in infos]) for key in infos[0]}
    rows = columns.schema.build(leaves, (size,), columns.layout.shown_device)
    return buffer._finish(storage._labelled_rows(rows, storage._slots_of(info[INDEX])), info)  # type: ignore[no-any-return]


def _joined(values: list[Any]) -> Any:
    if isinstance(values[0], tuple):
        return tuple(map(torch.cat, zip(*values, strict=True)))
    return torch.cat(values)
