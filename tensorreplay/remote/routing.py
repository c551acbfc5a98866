"""Choose the shards that a write goes to."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from tensorreplay.schema import as_path
from tensorreplay.schema.batches import Rows
from tensorreplay.storages.labels import DONE, EPISODE_IDS

_LONGEST_PIECE = 4096


class Router:
    """Goes by episode id if rows have one, else to the next shard at an episode's or write's end.

    A shard takes a sixteenth of its capacity in one piece, so that one large write is spread too.
    """

    def __init__(
        self, shards: int, first: int, capacity: int, id_key: Any, end_keys: Sequence[Any]
    ) -> None:
        self._shards, self._turn = shards, first % shards
        self._piece = min(max(capacity // 16, 1), _LONGEST_PIECE)
        self._id_key, self._end_keys = id_key, end_keys or (DONE,)
        self._by_ends = id_key is None and any(as_path(key) != DONE for key in end_keys)

    def route(
        self, data: Any, count: int | None, alive: Sequence[int], episodes: bool
    ) -> dict[int, Rows | None]:
        """Return each shard's rows, None meaning all. `count` is None for a single row."""
        ids = self._ids(data, count) if episodes else None
        if ids is not None:
            return self._by_id(ids, alive)
        ends = self._ends(data, count) if episodes else None
        count = 1 if count is None else count
        pieces = min(-(-count // self._piece), len(alive))
        wanted = [count * piece // pieces for piece in range(1, pieces + 1)]
        cuts = wanted
        if ends is not None:  # Move each cut back to the end of an episode.
            places = np.searchsorted(ends, wanted, "right")
            cuts = sorted({int(ends[place - 1]) for place in places if place})
        routes: dict[int, Any] = {}
        for start, end in itertools.pairwise([0, *cuts, count]):
            if start < end:
                self._turn = self.next_alive(self._turn, alive)
                routes.setdefault(self._turn, []).append((start, end))
                self._turn += end in cuts
        if len(routes) < 2:
            return {next(iter(routes), alive[0]): None}
        return {
            shard: slice(*runs[0])
            if len(runs) == 1
            else np.concatenate([np.arange(*run) for run in runs])
            for shard, runs in routes.items()
        }

    def next_alive(self, shard: int, alive: Sequence[int]) -> int:
        """Return `shard`, or if it is dead the next one that is not."""
        shard %= self._shards
        return next((other for other in alive if other >= shard), alive[0])

    def _by_id(self, ids: np.ndarray, alive: Sequence[int]) -> dict[int, Rows | None]:
        # Each run of as many ids as there are shards covers all of them, from a scrambled start.
        size = np.uint64(self._shards)
        turns, places = np.divmod(ids.astype(np.int64).view(np.uint64), size)
        scrambled = turns * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)
        shards = ((places + scrambled) % size).astype(np.int64)
        if len(alive) < self._shards:
            shards = np.array([self.next_alive(s, alive) for s in range(self._shards)])[shards]
        if (shards == shards[0]).all():
            return {int(shards[0]): None}
        return {int(shard): np.flatnonzero(shards == shard) for shard in np.unique(shards)}

    def _ids(self, data: Any, count: int | None) -> np.ndarray | None:
        if self._id_key is not None:
            return _column(data, self._id_key, count, 0)
        for key in () if self._by_ends else EPISODE_IDS:
            if (ids := _column(data, key, count, 0)) is not None:
                return ids
        return None

    def _ends(self, data: Any, count: int | None) -> np.ndarray | None:
        """Return the position after each episode's last row."""
        found = [_column(data, key, count, -1) for key in self._end_keys]
        flags = [column for column in found if column is not None]
        return np.flatnonzero(np.any(flags, 0)) + 1 if flags else None


def _column(data: Any, key: Any, count: int | None, element: int) -> np.ndarray | None:
    """Return one element of `key` for each row, or None if rows do not have it."""
    if count == 0:
        return None
    if count is not None and type(data) is list:
        rows = [_column(row, key, None, element) for row in data]
        return None if any(row is None for row in rows) else np.concatenate(rows)  # type: ignore[arg-type]
    for name in as_path(key):
        if not (isinstance(data, Mapping) or is_tensor_collection(data)):
            return None
        data = data.get(name, None)
    if isinstance(data, torch.Tensor):
        data = data.numpy(force=True)
    if not isinstance(data, (np.ndarray, np.number, np.bool_, int)) or not np.size(data):
        return None
    return np.reshape(data, (count or 1, -1))[:, element]
