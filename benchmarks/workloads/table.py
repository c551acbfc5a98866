"""The 27 cases that TorchRL's own benchmarks track: 3 operations x 3 storages x 3 samplers."""

import itertools
from functools import partial
from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDict

from benchmarks.harness.rows import Call, Peer, Size, Workload, beside_torchrl
from benchmarks.peers import bare
from benchmarks.usual import BATCH_SIZE

STORAGES = {"list": "ListStorage", "memmap": "LazyMemmapStorage", "tensor": "LazyTensorStorage"}
SAMPLERS = {
    "random": lambda lib, rows: lib.RandomSampler(),
    "without_replacement": lambda lib, rows: lib.SamplerWithoutReplacement(),
    "prioritized": lambda lib, rows: lib.PrioritizedSampler(rows, alpha=1, beta=0.9),
}
POPULATE_ROWS = 400
POPULATE_POOL = 8


def image_rows(count: int) -> TensorDict:
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return TensorDict({"a": torch.randn(count, 5), ("b", "c"): images}, batch_size=[count])


def stored_rows(storage: str, size: Size) -> int:
    return size.rows(4_000 if storage == "list" else 10_000)


def buffer_holding(rows: TensorDict, storage: str, sampler: str, lib: ModuleType) -> Any:
    buffer = lib.TensorDictReplayBuffer(
        storage=getattr(lib, STORAGES[storage])(len(rows)),
        sampler=SAMPLERS[sampler](lib, len(rows)),
        batch_size=BATCH_SIZE,
    )
    buffer.extend(rows)
    return buffer


def sample(storage: str, sampler: str, lib: ModuleType, size: Size) -> Call:
    return buffer_holding(image_rows(stored_rows(storage, size)), storage, sampler, lib).sample


def iterate(storage: str, sampler: str, lib: ModuleType, size: Size) -> Call:
    buffer = buffer_holding(image_rows(stored_rows(storage, size)), storage, sampler, lib)
    epoch_after_epoch = itertools.chain.from_iterable(itertools.repeat(buffer))
    return partial(next, epoch_after_epoch)


def populate(storage: str, sampler: str, lib: ModuleType, size: Size) -> Call:
    pool = itertools.cycle([image_rows(POPULATE_ROWS) for _ in range(POPULATE_POOL)])
    return lambda: buffer_holding(next(pool), storage, sampler, lib)


def table_row(operation: Any, storage: str, sampler: str) -> Workload:
    bare_copy = Peer(bare.NAME, lambda size: bare.sample(stored_rows(storage, size), image_rows))
    return beside_torchrl(
        f"{operation.__name__}_{storage}_{sampler}",
        partial(operation, storage, sampler),
        must_reach=1.5 if operation is populate or storage == "list" else 6,
        also=[bare_copy] if operation is sample else [],
    )


ROWS = [
    table_row(*case) for case in itertools.product((sample, iterate, populate), STORAGES, SAMPLERS)
]
