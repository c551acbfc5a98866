"""The usual steps in cpprb, which takes and returns flat dicts of NumPy arrays."""

import itertools
from typing import Any

import numpy as np
from tensordict import TensorDict

from benchmarks.harness.rows import Call, Size
from benchmarks.usual import (
    ALPHA,
    BATCH_SIZE,
    BETA,
    POOL_WRITES,
    chunks,
    error_pool,
    step_pool,
    steps,
)

NAME = "cpprb"


def arrays(rows: TensorDict) -> dict[str, np.ndarray]:
    return {key: leaf.numpy() for key, leaf in rows.flatten_keys("_").items()}


def full_buffer(size: Size, prioritized: bool) -> Any:
    import cpprb

    layout = {
        key: {"shape": leaf.shape[1:] or 1, "dtype": leaf.dtype}
        for key, leaf in arrays(steps(1)).items()
    }
    if prioritized:
        buffer = cpprb.PrioritizedReplayBuffer(size.rows(), layout, alpha=ALPHA)
    else:
        buffer = cpprb.ReplayBuffer(size.rows(), layout)
    random = np.random.default_rng(0)
    for chunk in chunks(size.rows()):
        extra = {"priorities": random.random(len(chunk))} if prioritized else {}
        buffer.add(**arrays(chunk), **extra)
    return buffer


def add(size: Size, prioritized: bool = False) -> Call:
    buffer = full_buffer(size, prioritized)
    pool = itertools.cycle([arrays(step) for step in itertools.islice(step_pool(), POOL_WRITES)])
    return lambda: buffer.add(**next(pool))


def add_prioritized(size: Size) -> Call:
    return add(size, prioritized=True)


def sample(size: Size) -> Call:
    buffer = full_buffer(size, prioritized=False)
    return lambda: buffer.sample(BATCH_SIZE)


def sample_and_update(size: Size) -> Call:
    buffer = full_buffer(size, prioritized=True)
    errors = itertools.cycle([each.numpy() for each in itertools.islice(error_pool(), POOL_WRITES)])

    def call() -> None:
        batch = buffer.sample(BATCH_SIZE, beta=BETA)
        buffer.update_priorities(batch["indexes"], next(errors))

    return call
