"""Join the members' batches, and give every row its metadata."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from tensorreplay.arena import CPU
from tensorreplay.ensemble.drawing import BUFFER_IDS
from tensorreplay.samplers.base import Info
from tensorreplay.schema.batches import stack_alike, stack_rows
from tensorreplay.schema.private_api import lazy_stack, make_tensordict, set_entry
from tensorreplay.storages.labels import INDEX, spread


def stack_parts(parts: Sequence[Any], lazy: bool) -> Any:
    """Stack densely if the parts agree in keys and shapes and `lazy` is off, else lazily."""
    if not all(isinstance(part, TensorDictBase) for part in parts):
        return stack_rows(parts)
    dense = None if lazy else stack_alike(parts)
    if dense is not None:
        return dense
    return stack_lazily(parts)


def stack_lazily(parts: Sequence[Any]) -> Any:
    """Stack TensorDicts without copying them."""
    if len({(part.batch_size, part.device) for part in parts}) == 1:
        return lazy_stack(parts)
    if len({part.device for part in parts}) > 1:
        parts = [part.copy().clear_device_() for part in parts]
    return LazyStackedTensorDict(*parts)


def label(batch: TensorDictBase, info: Info, dims: int = 2) -> None:
    """Set `info`, whose first `dims` dimensions are the batch's. A lazy stack stays lazy."""
    if isinstance(batch, LazyStackedTensorDict) and batch.stack_dim == 0 and dims:
        parts = batch.tensordicts
        if dims == 2 and len(info) == 2 and batch.device in (None, CPU) and batch.ndim == 2:
            ids, index = info[INDEX, BUFFER_IDS], info[INDEX, INDEX]
            if index.is_cpu and not batch.is_locked:
                shape, device = parts[0].batch_size, batch.device
                for part, a, b in zip(parts, ids.unbind(0), index.unbind(0), strict=True):
                    set_entry(
                        part, INDEX, make_tensordict({BUFFER_IDS: a, INDEX: b}, shape, device)
                    )
                return
        lines = zip(*(value.unbind(0) for value in info.values()), strict=True)
        for part, line in zip(batch.tensordicts, lines, strict=True):
            label(part, dict(zip(info, line, strict=True)), dims - 1)
        return
    shape, device = batch.batch_size, batch.device
    index = {}
    if batch.is_locked:
        batch.unlock_()
    for key, value in info.items():
        if dims != len(shape):
            value = spread(value, dims, shape)
        if device is not None and value.device != device:
            value = value.to(device)
        if type(key) is str:
            set_entry(batch, key, value)
        elif key[0] == INDEX:
            index[key[1]] = value
        else:
            batch.set(key, value)
    set_entry(batch, INDEX, make_tensordict(index, shape, device))


def info_tensordict(info: Info) -> TensorDict:
    """Return `info` as the TensorDict that `return_info` gives."""
    result = make_tensordict({}, info[INDEX, BUFFER_IDS].shape, None)
    label(result, info, len(result.batch_size))
    return result


def identities(ids: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Return one number per row that tells rows of different members and slots apart."""
    for coordinate in index.unbind(-1) if index.ndim > ids.ndim else (index,):
        ids = ids * (2**40 + 15) + coordinate
    return ids
