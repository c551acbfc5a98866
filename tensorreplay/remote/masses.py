"""How much of a batch is due to one shard, and how the shard draws its share."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.samplers import Sampler
from tensorreplay.samplers.slices import SliceSampler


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
    traits = sampler.draw_traits
    if not (traits.independent and (traits.uniform or traits.slices or sampler.draws_by_priority)):
        raise TypeError(
            f"{type(sampler).__name__} cannot be sharded: shards draw independently, so rows or "
            "slices must be drawn with replacement, uniformly or by priority. Use RayReplayBuffer."
        )


def mass_of(buffer: ReplayBuffer, batch_size: int) -> Mass:
    """Return the standing of `buffer` in a batch of `batch_size` from all shards."""
    sampler, storage = buffer.sampler, buffer.storage
    length, draws = sampler.split_batch(batch_size)
    with storage.mutex:
        ready = sampler.can_sample(storage, batch_size)
        mass = sampler.priority_mass(storage, length if ready else None)
        if mass is None:
            return Mass(draws, sampler.population(storage, length) if ready else 0.0)
    return Mass(draws, mass.total if ready else 0.0, mass.least, mass.beta)


def draw_share(buffer: ReplayBuffer, batch_size: int, draws: int) -> tuple[Any, Any]:
    """Return a sample of `draws` of a batch's rows or slices, and its info."""
    sampler = buffer.sampler
    if not isinstance(sampler, SliceSampler):
        return buffer.sample(draws, True)
    length, whole = sampler.split_batch(batch_size)[0], sampler.num_slices
    sampler.num_slices = whole and draws
    try:
        return buffer.sample(draws * length, True)
    finally:
        sampler.num_slices = whole
