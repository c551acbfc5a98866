"""How much of a batch is due to one shard, and how the shard draws its share."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.samplers import PrioritizedSampler, RandomSampler, Sampler
from tensorreplay.samplers.prioritized_slices import PrioritizedSliceSampler
from tensorreplay.samplers.slices import SliceSampler

_INDEPENDENT = (RandomSampler, PrioritizedSampler, SliceSampler, PrioritizedSliceSampler)


class Mass(NamedTuple):
    """A shard's standing in the draw of one batch."""

    draws: int
    """The rows or slices in a whole batch."""
    total: float
    """The shard gets each draw in proportion to this."""
    least: float = 0.0
    """The mass that has weight 1 within the shard, or 0 if there is none."""
    beta: float = 0.0


def check_sampler(sampler: Sampler) -> None:
    """Refuse a sampler whose distribution cannot be put together from shards."""
    kinds = (kind for kind in type(sampler).__mro__ if kind.__module__.startswith("tensorreplay."))
    if next(kinds, None) not in _INDEPENDENT:
        raise TypeError(
            f"{type(sampler).__name__} cannot be sharded: shards draw independently, so rows or "
            "slices must be drawn with replacement, uniformly or by priority. Use RayReplayBuffer."
        )


def mass_of(buffer: ReplayBuffer, batch_size: int) -> Mass:
    """Return the standing of `buffer` in a batch of `batch_size` from all shards."""
    sampler, storage = buffer.sampler, buffer.storage
    sliced = isinstance(sampler, SliceSampler)
    length, draws = sampler._adjusted_batch_size(batch_size) if sliced else (1, batch_size)  # type: ignore[attr-defined]
    if not sampler.can_sample(storage, batch_size):
        total = 0.0
    elif isinstance(sampler, SliceSampler):
        total = sampler._episodes.count(length if sampler.strict_length else 1)
    else:
        total = len(storage)
    tree = sampler._index.current() if isinstance(sampler, PrioritizedSampler) else None
    if tree is None or not len(storage):
        return Mass(draws, total)
    summed, least = tree.nodes[:2, tree.levels[-2]].tolist()
    if sliced and total:
        summed = sampler._mass_of_starts(length)  # type: ignore[attr-defined]
    return Mass(draws, summed if total else 0.0, least, sampler.beta)  # type: ignore[attr-defined]


def draw_share(buffer: ReplayBuffer, batch_size: int, draws: int) -> tuple[Any, Any]:
    """Return a sample of `draws` of a batch's rows or slices, and its info."""
    sampler = buffer.sampler
    if not isinstance(sampler, SliceSampler):
        return buffer.sample(draws, True)
    length, whole = sampler._adjusted_batch_size(batch_size)[0], sampler.num_slices
    sampler.num_slices = whole and draws
    try:
        return buffer.sample(draws * length, True)
    finally:
        sampler.num_slices = whole
