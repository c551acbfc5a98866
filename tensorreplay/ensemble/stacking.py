"""Join the members' batches, and give every row its metadata."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensor_collection

from tensorreplay.buffers import metadata
from tensorreplay.ensemble.drawing import BUFFER_IDS, IDS, INNER, INNER_IDS, SLOTS
from tensorreplay.samplers.base import Info
from tensorreplay.schema.batches import stack_alike, stack_rows
from tensorreplay.schema.private_api import lazy_stack, make_tensordict, pytree, set_entry
from tensorreplay.storages.labels import INDEX, spread


def stack_parts(parts: Sequence[Any], lazy: bool) -> Any:
    """Stack densely if the parts agree in keys and shapes and `lazy` is off, else lazily."""
    if not all(type(part) is TensorDict or isinstance(part, TensorDictBase) for part in parts):
        return stack_rows(parts)
    dense = None if lazy else stack_alike(parts)
    if dense is not None:
        return dense
    if len({(part.batch_size, part.device) for part in parts}) == 1:
        return lazy_stack(parts)
    if len({part.device for part in parts}) > 1:
        parts = [part.copy().clear_device_() for part in parts]
    return LazyStackedTensorDict(*parts)


def chain(parts: Sequence[Any]) -> Any:
    """Put batches of one structure end to end."""
    if all(type(part) is list for part in parts):
        return [row for part in parts for row in part]
    return pytree.tree_map(lambda *leaves: torch.cat(leaves), *parts, is_leaf=is_tensor_collection)


def take(batch: Any, rows: torch.Tensor) -> Any:
    """Return some rows of a batch of any structure."""
    if type(batch) is list:
        return [batch[row] for row in rows.tolist()]
    return pytree.tree_map(lambda leaf: leaf[rows], batch, is_leaf=is_tensor_collection)


def label(batch: TensorDictBase, info: Info, dims: int) -> None:
    """Set `info`, whose first `dims` dimensions are the batch's. A lazy stack stays lazy."""
    plain = type(batch) is TensorDict
    if not plain and isinstance(batch, LazyStackedTensorDict) and batch.stack_dim == 0 and dims:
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
    shape = info[IDS].shape
    result = make_tensordict({}, shape, None)
    label(result, info, len(shape))
    return result


def places_in(batch: TensorDictBase, info: Info, before: torch.Size) -> torch.Tensor:
    """Return which row of `info`, flattened, each element of a transformed batch came from."""
    ids = info[IDS]
    drawn = _identities(ids, info[SLOTS], info.get(INNER)).reshape(-1)
    carried: Any = batch.get(INDEX, None)
    if isinstance(carried, TensorDictBase):
        carried = _identities(*(carried.get(key, None) for key in (BUFFER_IDS, INDEX, INNER_IDS)))
    flat = (
        torch.Size([len(drawn), *before[ids.ndim :]]) if before[: ids.ndim] == ids.shape else before
    )
    return metadata.trace(drawn, carried, flat, batch.batch_size)  # type: ignore[no-any-return]


def moved(info: Info, places: torch.Tensor) -> Info:
    """Return `info` with its rows where `places` says."""
    dims = info[IDS].ndim
    return {key: value.flatten(0, dims - 1)[places] for key, value in info.items()}


def _identities(ids: Any, *coordinates: Any) -> Any:
    """Return one number per row that tells rows of different members and slots apart."""
    if ids is None or coordinates[0] is None:
        return None
    for index in (index for index in coordinates if index is not None):
        for coordinate in index.unbind(-1) if index.ndim > ids.ndim else (index,):
            ids = ids * (2**40 + 15) + coordinate
    return ids
