"""The keys that mean something to every part: a sample's metadata, and the marks of episodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.journal import LENGTH, Journal
from tensorreplay.schema import Path

INDEX, GENERATION, WEIGHT = "index", "index_generation", "priority_weight"
RESERVED = frozenset({INDEX, GENERATION, WEIGHT})
"""Keys that describe a sample and not a row. TensorDict buffers never store them."""
PADDED = -3
"""Padding has this less the generation of the row that it repeats, which is -1 or more."""
NEXT = "next"
DONE: Path = (NEXT, "done")
END_NAMES = ("done", "terminated", "truncated")
"""The flags that end an episode, under `next` or else beside the other keys."""
IS_INIT: Path = ("is_init",)
STEPS = "steps_to_next_obs"
"""How many steps a row spans, where that can be more than one."""
EPISODE_IDS: tuple[Path, ...] = (("collector", "traj_ids"), ("episode",))
"""Where episode ids are looked for, in order, unless the user names a key."""
BY_ID = "episodes_by_id"
"""The entry of a storage's `about` which says that its end flags are data, and end no episode."""
ENV_IDS: Path = ("collector", "env_ids")
"""Tells apart the environments whose steps lie interleaved in a flat storage."""
RECORDED = (IS_INIT, ENV_IDS)
"""What the library's own writers of steps add. A declared schema need not list these."""

StandIn = bool | int | float | Callable[[TensorDictBase], torch.Tensor]
"""What a key that a sampler or a view adds is for another member's rows, or how they give it."""


def spread(value: torch.Tensor, dims: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Repeat a value, whose first `dims` dimensions are those of `shape`, over the rest of it."""
    if dims == len(shape):
        return value
    own, extra = value.shape[dims:], (1,) * (len(shape) - dims)
    return value.reshape((*shape[:dims], *extra, *own)).expand((*shape, *own)).contiguous()


def with_index(data: TensorDictBase, index: torch.Tensor) -> TensorDictBase:
    """Return a shallow copy of `data` whose only metadata is `index`."""
    labelled = data.exclude(*RESERVED).unlock_()
    return labelled.set(INDEX, spread(index, index.ndim, labelled.batch_size))


def written_back(data: Any, slots: np.ndarray, journal: Journal, grid: tuple[int, ...]) -> Any:
    """Tell for each row of `data` whether it was read from the very row that it now overwrites.

    Such a write edits the row, which keeps its generation and priority. None means no row is.
    """
    index = data.get(INDEX, None) if isinstance(data, TensorDictBase) else None
    if not isinstance(index, torch.Tensor) or not slots.size or index.numel() % slots.size:
        return None
    source = index.numpy(force=True).reshape(slots.size, -1)
    if len(grid) > 1 and source.shape[1] < len(grid):
        return None
    places = np.stack(np.unravel_index(slots, grid), 1) if len(grid) > 1 else slots[:, None]
    same = (source[:, : len(grid)] == places).all(1) & (slots < journal.header[LENGTH])
    generation = data.get(GENERATION, None)
    if isinstance(generation, torch.Tensor) and same.any() and not generation.numel() % slots.size:
        sampled = generation.numpy(force=True).reshape(slots.size, -1)[:, 0]
        sampled = np.maximum(sampled, PADDED - sampled)
        same &= sampled == journal.writes.take(slots, mode="clip") - 1
    return same if same.any() else None
