"""Draw each part's rows, and join what the samplers say about them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.ensemble.membership import Needs
from tensorreplay.ensemble.sources import slice_unit
from tensorreplay.samplers.base import Info
from tensorreplay.storages.labels import GENERATION, INDEX, WEIGHT

BUFFER_IDS, INNER_IDS = "buffer_ids", "inner_ids"
IDS, SLOTS, INNER = (INDEX, BUFFER_IDS), (INDEX, INDEX), (INDEX, INNER_IDS)
COMMON = frozenset({INDEX, IDS, SLOTS, INNER, GENERATION, WEIGHT})
"""The keys that every part gets if one does. Any others stay with the sampler's own part."""


def draw_exactly(member: ReplayBuffer, count: int, generations: bool) -> Info:
    """Draw `count` rows, going on if an epoch ends first or slices come out short."""
    info = member._draw(count, generations)
    if member._views:  # They decide how many rows a draw becomes.
        return info
    while (missing := count - member._rows_in(info)) > 0:
        sampler = member._sampler
        unit = slice_unit(sampler)
        asked = count if getattr(sampler, "num_slices", None) else -(-missing // unit) * unit
        more = member._draw(asked, generations)
        if not member._rows_in(more):
            raise RuntimeError(f"{type(sampler).__name__} drew no rows")
        info = {key: _joined(value, more[key], missing) for key, value in info.items()}
        if member._rows_in(more) > missing:  # The last slice was cut, so it ends here.
            for key in (getattr(sampler, "truncated_key", None), ("next", "done")):
                if key in info:
                    info[key][-1] = True
    return info


def _joined(first: Any, second: Any, most: int) -> Any:
    if isinstance(first, tuple):
        return tuple(_joined(a, b, most) for a, b in zip(first, second, strict=True))
    return torch.cat([first, second[:most]]) if getattr(first, "ndim", 0) else second


def picked(member: ReplayBuffer, slots: torch.Tensor, generations: bool) -> Info:
    """Return what `_draw` would, had the member's sampler chosen `slots`."""
    storage = member._storage
    index = storage._index_of(slots.to(storage._slot_device))
    info: Info = {}
    for view in member._views:
        index, info = view.expand(index, info, storage)
    info[INDEX] = index
    if generations:
        info[GENERATION] = storage._journal.generations(storage._slots_of(index))
    return info


def index_tensor(info: Info) -> torch.Tensor:
    """Return a part's index as [rows], or as [rows, ndim]. A nested ensemble's is that already."""
    index = info[SLOTS] if SLOTS in info else info[INDEX]
    if type(index) is not tuple:
        return index  # type: ignore[no-any-return]
    return index[0] if len(index) == 1 else torch.stack(index, -1)  # type: ignore[no-any-return]


def joined_info(
    ids: np.ndarray,
    infos: Sequence[Info],
    needs: Needs,
    scales: Sequence[float] | None,
    stacked: bool,
) -> tuple[Info, list[int]]:
    """Return the metadata of all parts, stacked or end to end, and each part's number of rows."""
    indices = [index_tensor(info) for info in infos]
    counts, device = [index.shape[0] for index in indices], indices[0].device
    if stacked and len(set(counts)) > 1:
        raise RuntimeError(
            f"the members drew {counts} rows, which cannot be stacked: use mix='exact'"
        )

    def join(values: Sequence[Any]) -> torch.Tensor:
        if any(value.device != device for value in values):
            values = [value.to(device) for value in values]
        return torch.stack(list(values)) if stacked else torch.cat(list(values))

    def per_row(values: np.ndarray) -> torch.Tensor:
        values = values.repeat(counts)
        return torch.from_numpy(values.reshape(len(counts), -1) if stacked else values).to(device)

    if needs.width > 1:
        indices = [_widened(index, needs.width) for index in indices]
    joined: Info = {IDS: per_row(ids), SLOTS: join(indices)}
    if needs.depth:
        paths = zip(infos, counts, strict=True)
        joined[INNER] = join([_widened(_path(*pair), needs.depth) for pair in paths])
    keys = {key: None for info in infos for key in info}
    for key in {WEIGHT: None, **keys} if needs.weights else keys:
        values = [info.get(key) for info in infos]
        if key == WEIGHT:
            pairs = zip(values, counts, strict=True)
            values = [torch.ones(n, device=device) if v is None else v for v, n in pairs]
        if key in (INDEX, IDS, SLOTS, INNER) or not all(getattr(v, "ndim", 0) for v in values):
            continue
        if key in COMMON or len({value.shape[1:] for value in values}) == 1:  # type: ignore[union-attr]
            joined[key] = join(values)
    if scales is not None and WEIGHT in joined:
        joined[WEIGHT].mul_(per_row(np.array(scales)))
    return joined, counts


def _path(info: Info, count: int) -> torch.Tensor:
    """Return the ids that lead from a nested ensemble down to each row's buffer."""
    if IDS not in info:
        return torch.zeros(count, 0, dtype=torch.int64)
    top = info[IDS][:, None]
    return torch.cat([top, info[INNER]], 1) if INNER in info else top  # type: ignore[no-any-return]


def _widened(index: torch.Tensor, width: int) -> torch.Tensor:
    index = index[:, None] if index.ndim == 1 else index
    return torch.nn.functional.pad(index, (0, width - index.shape[1]), value=-1)
