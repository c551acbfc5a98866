"""A buffer holds little beyond its payload, leaks nothing, and leaves mapped rows on disk."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorreplay
from benchmarks.harness.memory import MEGABYTE, peak_extra_anonymous_bytes, resident_bytes
from benchmarks.harness.rows import USUAL_ROWS, Limit, Reading, Size
from benchmarks.usual import (
    BATCH_SIZE,
    CHUNK_ROWS,
    error_pool,
    filled,
    prioritized_buffer,
    step_pool,
    steps,
    uniform_buffer,
)

ADDS_PER_CYCLE = 8
CALLS_PER_CYCLE = ADDS_PER_CYCLE + 2
# Leaves the allocator some slack, yet one leaked Python float per cycle exceeds it.
GROWTH_ALLOWED_MB = 2


def memmap_buffer(rows: int) -> Any:
    storage = tensorreplay.LazyMemmapStorage(rows)
    return filled(tensorreplay.TensorDictReplayBuffer(storage=storage, batch_size=BATCH_SIZE), rows)


def used(buffer: Any) -> Any:
    """Sample a few times, so that lazily built state and compiled code exist."""
    for _ in range(10):
        buffer.sample()
    return buffer


def resident(build: Callable[..., Any], size: Size) -> Reading:
    used(build(tensorreplay, size.rows(CHUNK_ROWS)))
    before = resident_bytes()
    buffer = used(build(tensorreplay, size.rows()))
    per_row = (resident_bytes() - before) / len(buffer)
    return Reading(per_row, at_most=1.1 * steps(1).bytes() + 48, unit="bytes a row")


def slice_bookkeeping(size: Size) -> Reading:
    """Rows of an episode id alone, so that their 8 bytes hide nothing."""

    def build(rows: int) -> Any:
        sampler = tensorreplay.SliceSampler(slice_len=8, truncated_key=None)
        buffer = tensorreplay.ReplayBuffer(
            storage=tensorreplay.LazyTensorStorage(rows), sampler=sampler, batch_size=BATCH_SIZE
        )
        return used(filled(buffer, rows, lambda count: steps(count).select("collector")))

    build(size.rows(USUAL_ROWS))
    before = resident_bytes()
    buffer = build(size.rows(10 * USUAL_ROWS))
    return Reading((resident_bytes() - before) / len(buffer) - 8, at_most=16, unit="bytes a row")


def growth_over_a_million_calls(size: Size) -> Reading:
    buffer, pool, errors = prioritized_buffer(tensorreplay, size.rows()), step_pool(), error_pool()

    def train(calls: int) -> None:
        for _ in range(calls // CALLS_PER_CYCLE):
            for _ in range(ADDS_PER_CYCLE):
                buffer.add(next(pool))
            buffer.update_tensordict_priority(buffer.sample().set("td_error", next(errors)))

    train(size.pick(20_000, small=10))
    before = resident_bytes()
    train(size.pick(1_000_000, small=10))
    return Reading((resident_bytes() - before) / MEGABYTE, at_most=GROWTH_ALLOWED_MB, unit="MB")


def memmap_extra(size: Size) -> Reading:
    """Fill and sample 1.8 GB of mapped rows: seven times the limit."""
    used(memmap_buffer(size.rows(CHUNK_ROWS)))
    extra = peak_extra_anonymous_bytes(lambda: used(memmap_buffer(size.rows(10 * USUAL_ROWS))))
    return Reading(extra / MEGABYTE, at_most=256, unit="MB")


ROWS = [
    Limit("resident_uniform", partial(resident, uniform_buffer)),
    Limit("resident_prioritized", partial(resident, prioritized_buffer)),
    Limit("slice_bookkeeping", slice_bookkeeping),
    Limit("growth_over_a_million_calls", growth_over_a_million_calls),
    Limit("memmap_peak_anonymous", memmap_extra),
]
