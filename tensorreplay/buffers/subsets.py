"""What a subset takes over from the buffer that it is a part of."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensorreplay.buffers.parts import BufferParts
from tensorreplay.buffers.selection import named_slots
from tensorreplay.episodes.listing import boundaries_for
from tensorreplay.episodes.predicates import TrajectoryPredicate
from tensorreplay.indexes.boundaries import Boundaries
from tensorreplay.indexes.chosen import Chosen
from tensorreplay.indexes.drawable import Drawable
from tensorreplay.indexes.splits import Side, checked_fractions
from tensorreplay.samplers import Sampler


def chosen_by(parts: BufferParts, where: Any) -> Chosen:
    """Return the index of the rows that `where` names. The caller holds the lock."""
    if isinstance(where, TrajectoryPredicate):
        raise TypeError(
            "a predicate here judges single rows. For the episodes that pass this one now, pass "
            "Episodes(rb).index_of(predicate)."
        )
    chosen = Chosen(where if callable(where) else None, parts.sampler.subset_index)
    chosen.follow(parts.storage)
    if callable(where):
        chosen.catch_up()
    else:
        chosen.choose(named_slots(parts, where))
    return chosen


def sides_of(
    parts: BufferParts, fractions: Sequence[float], seed: int, end_key: Any, traj_key: Any
) -> list[Drawable]:
    """Return the index of each side of a split, having dealt the stored episodes."""
    if not parts.writer.keeps_order or parts.sampler.consumption_index is not None:
        raise ValueError(
            "this buffer does not keep consecutive steps together, so it has no episodes to split. "
            "Use subset()."
        )
    fractions, boundaries = checked_fractions(fractions), boundaries_for(end_key, traj_key, None)
    table = parts.sampler.episode_index
    if boundaries is None:
        keyed = table is not None and table.boundaries != Boundaries()
        boundaries = (
            table.boundaries if table and keyed else Boundaries.of_views(None, end_key, None)
        )
    within = parts.sampler.subset_index
    sides: list[Drawable] = [
        Side(number, fractions, seed, tuple(boundaries), within) for number in range(len(fractions))
    ]
    for side in sides:
        side.follow(parts.storage)
        side.catch_up()
    return sides


def arguments(parts: BufferParts, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a subset's arguments: its `options`, and else what these parts say."""
    paced = parts.limiter is not None and parts.limiter.tolerance is not None
    return {
        "sampler": functools.partial(fresh_like, parts.sampler),
        "views": () if "sample_unit" in options else parts.views,
        "collate_fn": parts.collate_fn,
        "transform": parts.transforms or None,
        "pin_memory": parts.pin_memory,
        "dim_extend": parts.dim_extend,
        "rate_limiter": parts.limiter if paced else None,  # Or writers would wait for it in vain.
        **options,
        "storage": parts.storage,
        "writer": parts.writer,
        "delayed_init": True,
    }


def fresh_like(sampler: Sampler) -> Sampler:
    """Return a sampler that is made as `sampler` was, with the settings that it has now."""
    args, kwargs = sampler._recipe()
    fresh = type(sampler)(*map(_fresh, args), **{key: _fresh(v) for key, v in kwargs.items()})
    for name in sampler._given_settings:
        fresh._apply_setting(name, getattr(sampler, name))
    return fresh


def _fresh(argument: Any) -> Any:
    return fresh_like(argument) if isinstance(argument, Sampler) else argument


def inherit_priorities(parent: BufferParts, child: BufferParts) -> None:
    """Start a subset's rows at the priorities that they have in its buffer."""
    source, target = parent.sampler.priority_index, child.sampler.priority_index
    if source is not None and target is not None:
        values = source.values()
        slots = torch.nonzero(values >= 0)[:, 0]
        target.update(slots, values[slots])
