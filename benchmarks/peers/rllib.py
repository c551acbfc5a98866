"""Joint steps in RLlib's multi-agent prioritized buffer, which runs without starting Ray."""

import itertools
from typing import Any

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from benchmarks.harness.rows import Call, Size
from benchmarks.usual import BATCH_SIZE, POOL_WRITES

NAME = "RLlib"
POLICIES = ("red", "green", "blue", "yellow")
COLUMNS = {
    "obs": "observation",
    "actions": "action",
    "new_obs": ("next", "observation"),
    "rewards": ("next", "reward"),
    "terminateds": ("next", "terminated"),
    "truncateds": ("next", "truncated"),
}


def capacity(size: Size) -> int:
    return size.pick(10_000, small=BATCH_SIZE)


def joint_steps(count: int) -> TensorDict:
    """One agent per policy, with the six leaves that RLlib's Q-learners store."""

    def agent() -> dict[str, Any]:
        flags = {name: torch.zeros(count, dtype=torch.bool) for name in ("terminated", "truncated")}
        after = {"observation": torch.randn(count, 17), "reward": torch.randn(count), **flags}
        return {
            "observation": torch.randn(count, 17),
            "action": torch.randn(count, 6),
            "next": after,
        }

    return TensorDict({policy: agent() for policy in POLICIES}, batch_size=[count])


def as_batch(steps: TensorDict) -> Any:
    from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

    batches = {
        policy: SampleBatch({name: steps[policy][key].numpy() for name, key in COLUMNS.items()})
        for policy in POLICIES
    }
    return MultiAgentBatch(batches, len(steps))


def full_buffer(size: Size) -> Any:
    buffers = pytest.importorskip(
        "ray.rllib.utils.replay_buffers",
        reason="needs RLlib: pip install -e .[benchmark]",
        exc_type=ImportError,
    )
    buffer = buffers.MultiAgentPrioritizedReplayBuffer(capacity(size))
    buffer.add(as_batch(joint_steps(capacity(size))))
    return buffer


def add(size: Size) -> Call:
    buffer = full_buffer(size)
    pool = itertools.cycle([as_batch(joint_steps(1)) for _ in range(POOL_WRITES)])
    return lambda: buffer.add(next(pool))


def sample_and_update(size: Size) -> Call:
    buffer, errors = full_buffer(size), np.random.default_rng(0).normal(size=BATCH_SIZE)

    def call() -> None:
        batches = buffer.sample(BATCH_SIZE).policy_batches
        buffer.update_priorities(
            {p: (each["batch_indexes"], errors) for p, each in batches.items()}
        )

    return call
