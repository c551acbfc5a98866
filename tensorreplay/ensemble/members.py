"""What may be a member of an ensemble."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorreplay.buffers import ReplayBuffer

ADAPTERS: list[Callable[[Any], ReplayBuffer | None]] = []
"""Each turns some foreign object into a buffer of ours, and returns None for anything else."""


def as_member(candidate: Any) -> ReplayBuffer:
    """Return `candidate` if it is one of our buffers, or else what an adapter makes of it."""
    if isinstance(candidate, ReplayBuffer):
        return candidate
    for adapter in ADAPTERS:
        adapted = adapter(candidate)
        if adapted is not None:
            return adapted
    raise TypeError(f"expected a tensorreplay ReplayBuffer, got {type(candidate).__name__}")
