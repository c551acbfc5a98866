"""Draw exactly as many rows as a member is asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.ensemble.sources import slice_unit
from tensorreplay.samplers.base import Info
from tensorreplay.storages.labels import INDEX


def draw_exactly(member: ReplayBuffer, count: int, generations: bool) -> Info:
    """Draw `count` rows, or anchors for its views, even if an epoch ends or slices are short."""
    if not member._views:
        return _filled(member, functools.partial(member._draw, generations=generations), count)

    def draw_anchors(count: int) -> Info:
        index, info = member._sampler.sample(member._storage, count)
        info[INDEX] = index if type(index) is tuple else torch.as_tensor(index)
        return info

    info = _filled(member, draw_anchors, count)
    return member._expand(info.pop(INDEX), info, generations)


def _filled(member: ReplayBuffer, draw: Callable[[int], Info], count: int) -> Info:
    info, sampler = draw(count), member._sampler
    while (missing := count - member._rows_in(info)) > 0:
        unit = slice_unit(sampler)
        more = draw(count if getattr(sampler, "num_slices", None) else -(-missing // unit) * unit)
        rows = member._rows_in(more)
        if not rows:
            raise RuntimeError(f"{type(sampler).__name__} drew no rows")
        most = missing if sampler._batch_dims == 1 else missing // more[INDEX][0].shape[1]
        info = {key: _joined(value, more[key], most) for key, value in info.items()}
        if rows > missing and sampler._batch_dims == 1:  # The last slice was cut, so it ends here.
            for key in (getattr(sampler, "truncated_key", None), ("next", "done")):
                if key in info:
                    info[key][-1] = True
    return info


def _joined(first: Any, second: Any, most: int) -> Any:
    if isinstance(first, tuple):
        return tuple(_joined(a, b, most) for a, b in zip(first, second, strict=True))
    return torch.cat([first, second[:most]]) if getattr(first, "ndim", 0) else second


def picked(member: ReplayBuffer, slots: torch.Tensor, said: Info, generations: bool) -> Info:
    """Return what a draw would, had the member's sampler chosen `slots` and `said` that of them."""
    storage = member._storage
    return member._expand(storage._index_of(slots.to(storage._slot_device)), said, generations)
