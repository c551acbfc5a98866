"""Slices of 8 steps from one full buffer, with and without writes between."""

from types import ModuleType
from typing import Any

from benchmarks.harness.rows import Call, Size, beside_torchrl
from benchmarks.usual import ALPHA, BATCH_SIZE, BETA, batch_pool, error_pool, filled
from benchmarks.workloads.growth import growth_row

SLICE_LEN = 8


def _buffer(lib: ModuleType, rows: int, sampler: Any) -> Any:
    storage = lib.LazyTensorStorage(rows)
    return filled(
        lib.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=BATCH_SIZE), rows
    )


def slices(lib: ModuleType, size: Size) -> Call:
    """With `cache_values`, which spares TorchRL its scan while nothing is written."""
    sampler = lib.SliceSampler(slice_len=SLICE_LEN, cache_values=True)
    return _buffer(lib, size.rows(), sampler).sample


def extend_and_slices(lib: ModuleType, size: Size) -> Call:
    buffer, pool = _buffer(lib, size.rows(), lib.SliceSampler(slice_len=SLICE_LEN)), batch_pool(8)

    def call() -> None:
        buffer.extend(next(pool))
        buffer.sample()

    return call


def extend_and_prioritized_slices(lib: ModuleType, size: Size) -> Call:
    sampler = lib.PrioritizedSliceSampler(size.rows(), ALPHA, BETA, slice_len=SLICE_LEN)
    buffer, pool, errors = _buffer(lib, size.rows(), sampler), batch_pool(8), error_pool()

    def call() -> None:
        buffer.extend(next(pool))
        batch = buffer.sample()
        batch.set("td_error", next(errors))
        buffer.update_tensordict_priority(batch)

    return call


ROWS = [
    beside_torchrl("slices", slices, must_reach=6, goal=15),
    beside_torchrl("extend_and_slices", extend_and_slices, must_reach=20, goal=50),
    beside_torchrl(
        "extend_and_prioritized_slices", extend_and_prioritized_slices, must_reach=30, goal=200
    ),
    growth_row("extend_and_slices_at_10x", extend_and_slices),
    growth_row("extend_and_prioritized_slices_at_10x", extend_and_prioritized_slices),
]
