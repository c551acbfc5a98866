"""Buffers, which wire a storage, a writer, a sampler and views under one lock."""

from tensorreplay.buffers.base import ReplayBuffer
from tensorreplay.buffers.presets import (
    PrioritizedReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)

__all__ = [
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
]
