"""The usual work: steps as a TorchRL collector yields them, and full buffers of those."""

import itertools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDict

BATCH_SIZE = 256
EPISODE_STEPS = 1_000
CHUNK_ROWS = 10 * EPISODE_STEPS
POOL_WRITES = 1_000
ALPHA = 0.7
BETA = 0.5

MakeRows = Callable[[int], TensorDict]


def steps(count: int, observation_size: int = 17, action_size: int = 6) -> TensorDict:
    """Consecutive steps with 11 leaves."""
    time = torch.arange(count)
    last = ((time + 1) % EPISODE_STEPS == 0).unsqueeze(-1)
    return TensorDict(
        {
            "observation": torch.randn(count, observation_size),
            "action": torch.randn(count, action_size),
            "done": torch.zeros_like(last),
            "terminated": torch.zeros_like(last),
            "truncated": torch.zeros_like(last),
            "collector": {"traj_ids": time // EPISODE_STEPS},
            "next": {
                "observation": torch.randn(count, observation_size),
                "reward": torch.randn(count, 1),
                "done": last,
                "terminated": torch.zeros_like(last),
                "truncated": last.clone(),
            },
        },
        batch_size=[count],
    )


def chunks(rows: int, make: MakeRows = steps) -> Iterator[TensorDict]:
    """Yield `rows` steps a chunk at a time, each episode under a new id."""
    chunk = make(min(rows, CHUNK_ROWS))
    for start in range(0, rows, CHUNK_ROWS):
        part = chunk[: rows - start].copy()
        if "collector" in part:
            part["collector", "traj_ids"] = part["collector", "traj_ids"] + start // EPISODE_STEPS
        yield part


def step_pool(make: MakeRows = steps) -> Iterator[TensorDict]:
    """Cycle through distinct single steps, so that no library gains from seeing one object."""
    return itertools.cycle([step.clone() for step in make(POOL_WRITES).unbind(0)])


def batch_pool(rows: int) -> Iterator[TensorDict]:
    """Cycle through distinct batches of `rows` consecutive steps."""
    return itertools.cycle([batch.clone() for batch in steps(POOL_WRITES * rows).split(rows)])


def error_pool() -> Iterator[torch.Tensor]:
    """Cycle through distinct batches of TD errors."""
    return itertools.cycle([torch.rand(BATCH_SIZE) for _ in range(POOL_WRITES)])


def filled(buffer: Any, rows: int, make: MakeRows = steps) -> Any:
    for chunk in chunks(rows, make):
        buffer.extend(chunk)
    return buffer


def uniform_buffer(
    lib: ModuleType,
    rows: int,
    make: MakeRows = steps,
    batch_size: int | None = BATCH_SIZE,
    **options: Any,
) -> Any:
    storage = lib.LazyTensorStorage(rows, **options)
    return filled(lib.TensorDictReplayBuffer(storage=storage, batch_size=batch_size), rows, make)


def prioritized_buffer(lib: ModuleType, rows: int, **options: Any) -> Any:
    """A full buffer whose priorities differ, as they do once training is under way."""
    buffer = lib.TensorDictPrioritizedReplayBuffer(
        alpha=ALPHA,
        beta=BETA,
        storage=lib.LazyTensorStorage(rows, **options),
        batch_size=BATCH_SIZE,
    )
    for chunk in chunks(rows):
        index = buffer.extend(chunk)
        buffer.update_priority(index, torch.rand(len(index)))
    return buffer
