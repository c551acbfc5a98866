"""Rows of unlike length in a `LazyStackStorage`, which copies them unless `copy=False`.

2,048 rows of three per-token leaves, with lengths that are log-normal around 1,000 and at most
8,192. TorchRL always hands out references.
"""

from functools import partial
from types import ModuleType

import torch
from tensordict import TensorDict

from benchmarks.harness.rows import Call, Size, beside_torchrl
from benchmarks.usual import BATCH_SIZE

KEYS = ("ids", "log_probs", "mask")


def token_rows(count: int) -> list[TensorDict]:
    random = torch.Generator().manual_seed(0)
    lengths = (1000 * (0.7 * torch.randn(count, generator=random)).exp()).clamp(1, 8192).long()
    return [
        TensorDict(
            ids=torch.randint(50_000, (n,)), log_probs=torch.randn(n), mask=torch.rand(n) > 0.3
        )
        for n in lengths.tolist()
    ]


def _buffer(lib: ModuleType, size: Size, copy: bool) -> object:
    count, options = size.pick(2048, small=16), {}
    if not copy and lib.__name__ == "tensorreplay":
        options["copy"] = False
    buffer = lib.ReplayBuffer(storage=lib.LazyStackStorage(count, **options), batch_size=BATCH_SIZE)
    buffer.extend(token_rows(count))
    return buffer


def sample_and_cat(lib: ModuleType, size: Size, copy: bool) -> Call:
    buffer = _buffer(lib, size, copy)

    def call() -> object:
        rows = buffer.sample().tensordicts
        return [torch.cat([row[key] for row in rows]) for key in KEYS]

    return call


def sample(lib: ModuleType, size: Size) -> Call:
    return _buffer(lib, size, False).sample


def extend(lib: ModuleType, size: Size) -> Call:
    return partial(_buffer(lib, size, False).extend, token_rows(size.pick(BATCH_SIZE, small=8)))


ROWS = [
    beside_torchrl("sample_and_cat", partial(sample_and_cat, copy=True), must_reach=0.6, goal=1),
    beside_torchrl("sample_uncopied", sample, must_reach=1, goal=2),
    beside_torchrl("extend_uncopied", extend, must_reach=1, goal=2),
]
