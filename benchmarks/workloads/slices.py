"""Slices and sequences of 8 steps, and hindsight goals, from one full buffer."""

from types import ModuleType
from typing import Any

from tensordict import TensorDict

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


def _after_writes(buffer: Any) -> Call:
    pool = batch_pool(8)

    def call() -> None:
        buffer.extend(next(pool))
        buffer.sample()

    return call


def extend_and_slices(lib: ModuleType, size: Size) -> Call:
    return _after_writes(_buffer(lib, size.rows(), lib.SliceSampler(slice_len=SLICE_LEN)))


def extend_and_prioritized_slices(lib: ModuleType, size: Size) -> Call:
    sampler = lib.PrioritizedSliceSampler(size.rows(), ALPHA, BETA, slice_len=SLICE_LEN)
    buffer, pool, errors = _buffer(lib, size.rows(), sampler), batch_pool(8), error_pool()

    def call() -> None:
        buffer.extend(next(pool))
        batch = buffer.sample()
        batch.set("td_error", next(errors))
        buffer.update_tensordict_priority(batch)

    return call


def extend_and_sequences(lib: ModuleType, size: Size) -> Call:
    unit, storage = lib.Sequence(SLICE_LEN), lib.LazyTensorStorage(size.rows())
    options = {"sample_unit": unit, "batch_size": BATCH_SIZE // SLICE_LEN}
    return _after_writes(
        filled(lib.TensorDictReplayBuffer(storage=storage, **options), size.rows())
    )


def _closeness(rows: TensorDict) -> Any:
    return -(rows["next", "observation"] - rows["observation"]).norm(dim=-1, keepdim=True)


def hindsight(lib: ModuleType, size: Size) -> Call:
    """The observation stands for the goal. TorchRL's buffer fails if writes come between."""
    keys = {"goal_key": "observation", "achieved_goal_key": "observation"}
    storage = lib.LazyTensorStorage(size.rows())
    buffer = lib.HERReplayBuffer(_closeness, storage=storage, batch_size=BATCH_SIZE, **keys)
    return filled(buffer, size.rows()).sample


ROWS = [
    beside_torchrl("slices", slices, must_reach=6, goal=15),
    beside_torchrl("extend_and_slices", extend_and_slices, must_reach=20, goal=50),
    beside_torchrl(
        "extend_and_prioritized_slices", extend_and_prioritized_slices, must_reach=30, goal=200
    ),
    beside_torchrl("extend_and_sequences", extend_and_sequences, must_reach=1),
    beside_torchrl("hindsight", hindsight, must_reach=1),
    growth_row("extend_and_slices_at_10x", extend_and_slices),
    growth_row("extend_and_prioritized_slices_at_10x", extend_and_prioritized_slices),
]
