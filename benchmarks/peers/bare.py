"""A reference without a replay library: NumPy draws row numbers and copies those rows."""

import numpy as np

from benchmarks.harness.rows import Call
from benchmarks.usual import BATCH_SIZE, CHUNK_ROWS, MakeRows, steps

NAME = "bare copy"


def sample(rows: int, make: MakeRows = steps, batch_size: int = BATCH_SIZE) -> Call:
    """Draw from one array per leaf: no lock, no metadata, no TensorDict."""
    leaves = make(min(rows, CHUNK_ROWS)).values(include_nested=True, leaves_only=True)
    columns = [np.resize(leaf.numpy(), (rows, *leaf.shape[1:])) for leaf in leaves]
    random = np.random.default_rng(0)

    def call() -> object:
        index = random.integers(rows, size=batch_size)
        return [column.take(index, axis=0) for column in columns]

    return call


def sample_members(rows: int, members: list[MakeRows], draws: int) -> Call:
    """Draw equal shares of a batch from `draws` members, or from each if that is all of them."""
    samplers = [sample(rows, make, BATCH_SIZE // draws) for make in members]
    if draws == len(members):
        return lambda: [sampler() for sampler in samplers]
    random = np.random.default_rng(0)
    return lambda: [samplers[i]() for i in random.integers(len(members), size=draws)]
