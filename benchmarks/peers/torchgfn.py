"""Scored final states in torchgfn's top-k and diversity buffers."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from benchmarks.harness.rows import Call, Size

NAME = "torchgfn"
CAPACITY = 10_000
BATCH_SIZE = 16
CUTOFF = 1.0
DIMS = 4
Wrap = Callable[[torch.Tensor, torch.Tensor], Any]


def scored_states(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(1_000, (count, DIMS)), torch.rand(count)


def offers(wrap: Wrap) -> Iterator[Any]:
    """Yield batches of new states, of which half beat the worst stored one, for ever.

    A full buffer would reject a pool that repeats, so each batch moves on before it is used.
    """
    pool = [scored_states(BATCH_SIZE) for _ in range(64)]
    gains = (torch.arange(BATCH_SIZE) % 2).float()
    for _, scores in pool:
        scores -= 1 - gains
    for states, scores, batch in itertools.cycle([(*pair, wrap(*pair)) for pair in pool]):
        states += 1
        scores += gains
        yield batch


def add(size: Size, diverse: bool) -> Call:
    reason = "needs torchgfn: pip install --no-deps -r benchmarks/peers/requirements.txt"
    containers = pytest.importorskip("gfn.containers", reason=reason, exc_type=ImportError)
    gym = pytest.importorskip("gfn.gym", reason=reason, exc_type=ImportError)
    env, capacity = gym.HyperGrid(ndim=DIMS, height=8), size.rows(CAPACITY)

    def wrap(states: torch.Tensor, scores: torch.Tensor) -> Any:
        final = torch.ones(len(states), dtype=torch.bool)
        return containers.StatesContainer(
            env, states=env.States(states), is_terminating=final, log_rewards=scores
        )

    if diverse:
        buffer = containers.NormBasedDiversePrioritizedReplayBuffer(env, capacity, CUTOFF)
    else:
        buffer = containers.ReplayBuffer(env, capacity, prioritized_capacity=True)
    buffer.add(wrap(*scored_states(capacity)))
    batches = offers(wrap)
    return lambda: buffer.add(next(batches))
