"""End the episodes that some buffers are recording, as when their producers restart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.schema import Path, as_path
from tensorreplay.storages import TensorStorage
from tensorreplay.storages.journal import CURSOR
from tensorreplay.writers import RoundRobinWriter


def end_streams(
    buffers: Sequence[ReplayBuffer], end_key: Any, terminated_key: Any, truncated_key: Any
) -> None:
    """Flag the newest row of every buffer, or of none. Their locks are held."""
    end = as_path(end_key)
    terminated, truncated = (
        None if k is None else as_path(k) for k in (terminated_key, truncated_key)
    )
    given = [path for path in (end, terminated, truncated) if path is not None]
    if len(set(given)) != len(given):
        raise ValueError("the end, terminated and truncated keys must be distinct")
    edits = []
    for buffer in buffers:
        storage = buffer._storage
        flat = isinstance(storage, TensorStorage) and storage.ndim == 1
        if not (flat and isinstance(buffer._writer, RoundRobinWriter)):
            raise RuntimeError(
                "end_streams requires one-dimensional tensor storages and round-robin writers"
            )
        _check_sampler(buffer, end)
        if len(storage):
            last = torch.tensor([(storage._header[CURSOR] - 1) % len(storage)])
            edits.append((storage, _flags(storage.get(last), end, terminated, truncated), last))
    for storage, flags, last in edits:
        storage._edit(flags, last)


def _check_sampler(buffer: ReplayBuffer, end: Path) -> None:
    """Refuse a slice sampler that would not see the flag."""
    sampler: Any = buffer._sampler
    if not hasattr(sampler, "slice_len"):
        return
    ends = getattr(sampler, "end_keys", None) or [getattr(sampler, "end_key", None)]
    if end not in [as_path(key) for key in ends]:
        raise RuntimeError(f"end_streams requires slice samplers whose end_key is {end}")
    if getattr(sampler, "traj_key", None) is not None:
        raise RuntimeError(
            "end_streams requires slice samplers that go by their end_key, not by a traj_key: "
            "a restarted producer may use its trajectory ids again"
        )


def _flags(row: Any, end: Path, terminated: Path | None, truncated: Path | None) -> dict[Path, Any]:
    done = row[end]
    if done.dtype is not torch.bool:
        raise TypeError(f"end_streams requires a boolean end_key, got {done.dtype}")
    flags = {end: torch.ones_like(done)}
    if truncated is not None and row.get(truncated, None) is not None:
        natural = None if terminated is None else row.get(terminated, None)
        flags[truncated] = row[truncated] | ~(done if natural is None else done | natural)
    return flags
