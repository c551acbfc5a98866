"""Ragged keys beside TorchRL's `LazyStackStorage`, on the rows of `lists`.

TorchRL's sample is followed by `torch.cat`, and its write takes the batch's rows apart, which is
what it needs to get from and to flat values.
"""

from types import ModuleType
from typing import Any

from tensordict import TensorDict

import tensorreplay
from benchmarks.harness.rows import Call, Limit, Reading, Size, beside_torchrl
from benchmarks.usual import BATCH_SIZE
from benchmarks.workloads import lists
from benchmarks.workloads.lists import KEYS, token_rows


def _ragged(rows: list[TensorDict]) -> Any:
    room = sum(len(row["ids"]) for row in rows)
    storage = tensorreplay.LazyTensorStorage(len(rows), ragged=dict.fromkeys(KEYS, room))
    buffer = tensorreplay.ReplayBuffer(storage=storage, batch_size=BATCH_SIZE)
    buffer.extend(rows)
    return buffer


def sample(lib: ModuleType, size: Size) -> Call:
    if lib is not tensorreplay:
        return lists.sample_and_cat(lib, size, copy=True)
    return _ragged(token_rows(size.pick(2048, small=16))).sample


def extend(lib: ModuleType, size: Size) -> Call:
    rows = token_rows(size.pick(2048, small=16))
    batch = _ragged(rows)[: size.pick(BATCH_SIZE, small=8)]
    if lib is tensorreplay:
        buffer = _ragged(rows)
        return lambda: buffer.extend(batch)
    buffer = lib.ReplayBuffer(storage=lib.LazyStackStorage(len(rows)))
    buffer.extend(rows)
    return lambda: buffer.extend(batch)


def memory(size: Size) -> Reading:
    rows = token_rows(size.pick(2048, small=16))
    payload = sum(row[key].nbytes for row in rows for key in KEYS)
    return Reading(_ragged(rows).storage.nbytes / payload, 1.15, "x")


ROWS = [
    beside_torchrl("ragged_sample", sample, must_reach=3, goal=6),
    beside_torchrl("ragged_extend", extend, must_reach=3, goal=8),
    Limit("ragged_memory", memory),
]
