"""The episodes that a storage holds, with the pieces of interleaved ones put together."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tensorreplay.datasets.arrays import Key, spans
from tensorreplay.storages import Storage
from tensorreplay.storages.journal import CURSOR

ID_KEYS: tuple[Key, ...] = (("collector", "traj_ids"), ("episode",))
FLAGS = ("done", "terminated", "truncated")


class StoredEpisodes(NamedTuple):
    """Episode `i` is `slots[starts[i] : starts[i + 1]]`, and is `finished[i]` if it has its end."""

    slots: np.ndarray
    starts: np.ndarray
    finished: np.ndarray


def per_row(
    storage: Storage, key: Key, reduce: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> np.ndarray | None:
    """Return one value for each stored row, or None if rows have no such value.

    `reduce` makes one value of several.
    """
    pieces = []
    for start, stop in spans(0, len(storage), 1 << 10):
        try:
            values = storage._column(key, torch.arange(start, stop)).reshape(stop - start, -1)
        except (LookupError, TypeError, AttributeError):
            return None
        if values.shape[1] != 1 and reduce is None:
            return None
        values = values[:, 0] if reduce is None else reduce(values)
        pieces.append((values.double() if values.is_floating_point() else values).numpy(force=True))
    return np.concatenate(pieces) if pieces else None


def stored_episodes(storage: Storage) -> StoredEpisodes | None:
    """Return the episodes, or None if rows are not steps with an episode id or an end flag."""
    flags = [flag for name in FLAGS if (flag := per_row(storage, ("next", name))) is not None]
    ids = next((ids for key in ID_KEYS if (ids := per_row(storage, key)) is not None), None)
    if not flags and ids is None:
        return None
    length, lanes = len(storage), math.prod(storage._grid[1:])
    by_time = np.roll(np.arange(length), -storage._header[CURSOR])
    slots = by_time.reshape(-1, lanes).T.reshape(-1)
    owners = slots % lanes
    if ids is not None:
        # Episodes keep the order in which they began, whatever their ids.
        _, first, number = np.unique(ids[slots], return_index=True, return_inverse=True)
        owners = first[number] * lanes + owners
        order = np.argsort(owners, kind="stable")
        slots, owners = slots[order], owners[order]
    done = np.any(flags, axis=0)[slots] if flags else np.zeros(length, bool)
    last = np.flatnonzero(done | (np.diff(owners, append=-1) != 0))
    return StoredEpisodes(slots, np.concatenate([[0], last + 1]), done[last])
