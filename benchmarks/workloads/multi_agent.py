"""Four prioritized policies, beside RLlib."""

import itertools
from types import ModuleType
from typing import Any

import torch

from benchmarks.harness.rows import Call, Peer, Size, Workload, on_tensorreplay
from benchmarks.peers import rllib
from benchmarks.usual import BATCH_SIZE, POOL_WRITES


def full_buffer(lib: ModuleType, size: Size) -> Any:
    rows = rllib.capacity(size)
    rings = {policy: lib.PolicyReplayBuffer(rows, prioritized=True) for policy in rllib.POLICIES}
    buffer = lib.MultiAgentReplayBuffer(rings)
    buffer.extend(rllib.joint_steps(rows))
    return buffer


def add(lib: ModuleType, size: Size) -> Call:
    buffer = full_buffer(lib, size)
    pool = itertools.cycle([step.clone() for step in rllib.joint_steps(POOL_WRITES)])
    return lambda: buffer.add(next(pool))


def sample_and_update(lib: ModuleType, size: Size) -> Call:
    buffer = full_buffer(lib, size)
    errors = dict.fromkeys(rllib.POLICIES, torch.randn(BATCH_SIZE))
    return lambda: buffer.update_priority(buffer.sample(BATCH_SIZE), errors)


ROWS = [
    Workload("add", on_tensorreplay(add), [Peer(rllib.NAME, rllib.add, must_reach=4)]),
    Workload(
        "sample_and_update",
        on_tensorreplay(sample_and_update),
        [Peer(rllib.NAME, rllib.sample_and_update, must_reach=40)],
    ),
]
