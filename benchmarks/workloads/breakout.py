"""100,000 real Breakout steps, with 4x84x84 stacks under `pixels` and `next`: 5.6 GB if plain.

A memory row fails unless every step reads back bit for bit. Batches have 32 rows, and TorchRL's
storage is a plain one.
"""

from functools import partial
from types import ModuleType
from typing import Any

import tensorreplay
from benchmarks.breakout import breakout
from benchmarks.harness.memory import MEGABYTE, resident_bytes
from benchmarks.harness.rows import Call, Limit, Peer, Reading, Size, Workload, on_torchrl

STEPS = 100_000
FEW_STEPS = 40
BATCH_SIZE = 32
DEDUPLICATED = {"deduplicate": {"pixels": 4}}
ZSTD = {**DEDUPLICATED, "compress": "pixels"}
LZ4 = {**DEDUPLICATED, "compress": {"pixels": "lz4"}}


def played(lib: ModuleType, steps: int, **options: Any) -> Any:
    storage = lib.LazyTensorStorage(steps, **options)
    buffer = lib.TensorDictReplayBuffer(storage=storage, batch_size=BATCH_SIZE)
    for chunk in breakout(steps):
        buffer.extend(chunk)
    return buffer


def sample(lib: ModuleType, size: Size, **options: Any) -> Call:
    return played(lib, size.pick(STEPS, small=FEW_STEPS), **options).sample


def check_exact(buffer: Any) -> None:
    start = 0
    for chunk in breakout(len(buffer)):
        stored, start = buffer[start : start + len(chunk)], start + len(chunk)
        if not (stored.exclude("index") == chunk).all():
            raise AssertionError(f"the steps before {start} did not read back as they were written")


def memory(options: dict[str, Any], at_most: float, size: Size) -> Reading:
    """The larger of what the storage has allocated, and what the process has grown by."""
    warm = played(tensorreplay, FEW_STEPS, **options)
    check_exact(warm)
    if not size.full:
        return Reading(warm.storage.nbytes / MEGABYTE, at_most, "MB")
    next(breakout(STEPS))
    before = resident_bytes()
    buffer = played(tensorreplay, STEPS, **options)
    used = max(resident_bytes() - before, buffer.storage.nbytes)
    check_exact(buffer)
    return Reading(used / MEGABYTE, at_most, "MB")


def beside_plain(name: str, options: dict[str, Any], must_reach: float | None = None) -> Workload:
    ours = partial(sample, tensorreplay, **options)
    return Workload(name, ours, [Peer("TorchRL", on_torchrl(sample), must_reach)])


ROWS = [
    beside_plain("sample_deduplicated", DEDUPLICATED, must_reach=4),
    beside_plain("sample_zstd", ZSTD),
    beside_plain("sample_lz4", LZ4),
    Limit("memory_deduplicated", partial(memory, DEDUPLICATED, 800)),
    Limit("memory_zstd", partial(memory, ZSTD, 150)),
    Limit("memory_lz4", partial(memory, LZ4, 150)),
]
