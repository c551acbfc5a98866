"""The usual steps in Stable-Baselines3, which stores 6 leaves and takes NumPy arrays."""

import itertools
from typing import Any

import numpy as np
from tensordict import TensorDict

from benchmarks.harness.rows import Call, Size
from benchmarks.usual import BATCH_SIZE, POOL_WRITES, steps

NAME = "Stable-Baselines3"
KEY_OF_ARRAY = {
    "observations": "observation",
    "next_observations": ("next", "observation"),
    "actions": "action",
    "rewards": ("next", "reward"),
    "dones": ("next", "done"),
    "timeouts": ("next", "truncated"),
}


def six_leaf_steps(count: int) -> TensorDict:
    return steps(count).select(*KEY_OF_ARRAY.values())


def full_buffer(size: Size) -> Any:
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    rows = steps(POOL_WRITES)
    spaces = (Box(-np.inf, np.inf, rows[key].shape[1:]) for key in ("observation", "action"))
    buffer = ReplayBuffer(size.rows(), *spaces, device="cpu")
    # It has no batched write, and a million single ones would take longer than the timing.
    for name, key in KEY_OF_ARRAY.items():
        array = getattr(buffer, name)
        array[:] = np.resize(rows[key].numpy(), array.shape)
    buffer.full = True
    return buffer


def add_arguments(step: TensorDict) -> tuple[object, ...]:
    """One step as a vector environment of size 1 reports it."""
    following = step["next"]
    return (
        step["observation"].numpy()[None],
        following["observation"].numpy()[None],
        step["action"].numpy()[None],
        following["reward"].numpy(),
        following["done"].numpy(),
        [{"TimeLimit.truncated": bool(following["truncated"])}],
    )


def add(size: Size) -> Call:
    buffer = full_buffer(size)
    pool = itertools.cycle([add_arguments(step.clone()) for step in steps(POOL_WRITES).unbind(0)])
    return lambda: buffer.add(*next(pool))


def sample(size: Size) -> Call:
    buffer = full_buffer(size)
    return lambda: buffer.sample(BATCH_SIZE)
