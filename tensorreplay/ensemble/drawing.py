"""Draw from the chosen members, and lay their metadata out as [parts, rows]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.samplers.base import Info
from tensorreplay.storages import TensorStorage
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.labels import INDEX, WEIGHT

BUFFER_IDS = "buffer_ids"


def draw_exactly(member: ReplayBuffer, count: int, generations: bool) -> Info:
    """Draw `count` rows, going on into the next epoch if the member's ends first."""
    info = member._draw(count, generations)
    while (missing := count - member._rows_in(info)) > 0:
        more = member._draw(missing, generations)
        if not member._rows_in(more):
            raise RuntimeError(f"{type(member._sampler).__name__} drew no rows")
        info = {key: _joined(value, more[key]) for key, value in info.items()}
    return info


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, tuple):
        return tuple(map(_joined, first, second))
    return torch.cat([first, second]) if getattr(first, "ndim", 0) else second


def plain_columns(member: ReplayBuffer) -> Columns | None:
    """Return the member's columns if its batches are nothing but copies of their rows."""
    storage = member._storage
    busy = member._views or member._transform.reads or member._collate_fn is not None
    if busy or not member._own_reads or not isinstance(storage, TensorStorage):
        return None
    columns = storage._columns
    return columns if columns is not None and columns.form is not None else None


def stacked_info(members: Sequence[int], infos: Sequence[Info], weighted: bool) -> Info:
    """Stack what all parts report. Uniform members beside prioritized ones get weight 1."""
    indices = [_index_tensor(info[INDEX]) for info in infos]
    count, device = len(indices[0]), indices[0].device
    ids = torch.from_numpy(np.array(members)[:, None].repeat(count, 1)).to(device)
    stacked: Info = {(INDEX, BUFFER_IDS): ids, (INDEX, INDEX): _stack(indices)}
    keys = {key: None for info in infos for key in info if key != INDEX}
    for key in {WEIGHT: None, **keys} if weighted else keys:
        values = [info.get(key) for info in infos]
        if key == WEIGHT:
            values = [torch.ones(count, device=device) if v is None else v for v in values]
        if all(getattr(value, "ndim", 0) for value in values):
            stacked[key] = _stack(values)
    return stacked


def _index_tensor(index: Any) -> torch.Tensor:
    if not isinstance(index, tuple):
        return index  # type: ignore[no-any-return]
    return index[0] if len(index) == 1 else torch.stack(index, -1)  # type: ignore[no-any-return]


def _stack(values: Sequence[Any]) -> torch.Tensor:
    try:
        return torch.stack(list(values))
    except RuntimeError:
        if len({value.shape for value in values}) > 1:
            raise RuntimeError(
                "the members' storages must all have the same ndim, and draw equally many rows"
            ) from None
        return torch.stack([value.to(values[0].device) for value in values])
