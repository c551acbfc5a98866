"""Find the shards that a write goes to, and those of the rows that an index or a sample names."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from tensorreplay.ensemble.labels import BUFFER_IDS, is_container
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.errors import PriorityError
from tensorreplay.indexes import updates
from tensorreplay.kernels.contract import check_update
from tensorreplay.schema import as_path
from tensorreplay.schema.batches import Rows, join_rows, take_rows
from tensorreplay.schema.private_api import get_entry, make_tensordict, pytree
from tensorreplay.storages import indexing
from tensorreplay.storages.labels import DONE, ENV_IDS, EPISODE_IDS, INDEX

_LONGEST_PIECE = 4096


class Places:
    """The shard and slot of each of some rows, in one dimension.

    Rows with batch dimensions of their own, such as trajectories, repeat their place along them.
    Those dimensions are not part of `shape`.
    """

    def __init__(self, where: Any, shards: int, ndim: int) -> None:
        ids, index = (torch.as_tensor(where[key]).cpu() for key in (BUFFER_IDS, INDEX))
        if index.shape[: ids.ndim] != ids.shape:
            raise IndexError(f"shards of shape {list(ids.shape)} do not fit {list(index.shape)}")
        if index.ndim > ids.ndim and index.shape[-1] == ndim == 1:
            index = index[..., 0]
        while ids.ndim > 1 and ids.numel():
            last = ids.ndim - 1
            if not all((part == part.narrow(last, 0, 1)).all() for part in (ids, index)):
                break
            ids, index = ids.select(last, 0), index.select(last, 0)
        self.shape = tuple(ids.shape)
        self.ids, self.index = ids.numpy().reshape(-1), self.flat(index)
        if len(self.ids) and self.ids.max() >= shards:
            raise IndexError(f"shard {self.ids.max()} is out of range for {shards} shards")

    @classmethod
    def of_positions(cls, index: Any, lengths: Mapping[int, int], shards: int) -> Places:
        """Count through the rows of the shards in `lengths`, one shard after another."""
        ends = np.cumsum(list(lengths.values()))
        total = int(ends[-1])
        positions = indexing.resolve(index, (total,), total)
        which = np.searchsorted(ends, positions.reshape(-1), "right")
        slots = positions.reshape(-1) - np.concatenate([[0], ends])[which]
        places = cls({BUFFER_IDS: np.array(list(lengths))[which], INDEX: slots}, shards, 1)
        places.shape = positions.shape
        return places

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each shard with the numbers of its rows. Negative shards are skipped."""
        for shard in np.unique(self.ids).tolist():
            if shard >= 0:
                yield shard, np.flatnonzero(self.ids == shard)

    def flat(self, data: Any) -> Any:
        """Merge the leading dimensions of `data`, which are `shape`, into one."""
        dims = len(self.shape)
        if dims == 1:
            return data

        def merge(leaf: Any) -> Any:
            leaf = leaf if is_tensor_collection(leaf) else torch.as_tensor(leaf)
            return leaf.reshape(math.prod(self.shape), *leaf.shape[dims:])

        return pytree.tree_map(merge, data, is_leaf=is_tensor_collection)

    def gathered(self, parts: list[Any]) -> Any:
        """Join what the shards gave for their rows, in the order and shape that was asked for."""
        order = np.argsort(np.argsort(self.ids, kind="stable"))
        rows = take_rows(join_rows(parts, fill=True), order)
        if len(self.shape) == 1:
            return rows
        if type(rows) is list and not self.shape:
            return rows[0]
        return pytree.tree_map(
            lambda leaf: leaf.reshape((*self.shape, *leaf.shape[1:])) if self.shape else leaf[0],
            rows,
            is_leaf=is_tensor_collection,
        )

    def priorities(self, priority: Any) -> torch.Tensor:
        """Return checked priorities with a first dimension that counts the rows."""
        values, count = checked(priority), len(self.ids)
        if values.numel() == 1:
            return values.reshape(1).expand(count)
        if count not in np.cumprod((1, *values.shape)):
            raise PriorityError(
                f"expected one priority for each of {count} rows, got shape {list(values.shape)}"
            )
        return values.reshape(count, -1) if values.numel() > count else values.reshape(count)


def checked(priority: Any) -> torch.Tensor:
    """Refuse bad priorities here, so that no shard takes its part of them."""
    values = updates.as_values(priority).cpu()
    if values.numel():
        check_update(sys.float_info.max, 0, values.double().numpy())
    return values


def location(index: Any) -> Any:
    """Return the shards and slots in a sample, its info or its `index`, or None for positions."""
    if not is_container(index):
        return None
    where = index if get_entry(index, BUFFER_IDS) is not None else get_entry(index, INDEX)
    if not is_container(where):
        raise KeyError(f"the sample has no {(INDEX, BUFFER_IDS)} key, so its rows cannot be found")
    return where


def per_row(values: Sequence[Any], counts: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    """Return a tensor of `shape` that holds each part's value in all of that part's rows."""
    column = np.repeat(values, counts).reshape(-1, *(1,) * (len(shape) - 1))
    return torch.from_numpy(column if len(shape) == 1 else np.broadcast_to(column, shape).copy())


def located(ids: torch.Tensor, index: torch.Tensor, device: Any = None) -> TensorDictBase:
    """Return where rows are, laid out as in an ensemble's sample."""
    return make_tensordict({BUFFER_IDS: ids.to(index.device), INDEX: index}, ids.shape, device)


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
        groups: dict[int, Rows | None] = dict(group_rows(shards))
        return groups if len(groups) > 1 else dict.fromkeys(groups)

    def _ids(self, data: Any, count: int | None) -> np.ndarray | None:
        if self._id_key is not None:
            return _column(data, self._id_key, count, 0)
        for key in (ENV_IDS,) if self._by_ends else (*EPISODE_IDS, ENV_IDS):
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
        if not is_container(data):
            return None
        data = data.get(name, None)
    if isinstance(data, torch.Tensor):
        data = data.numpy(force=True)
    if not isinstance(data, (np.ndarray, np.number, np.bool_, int)) or not np.size(data):
        return None
    return np.reshape(data, (count or 1, -1))[:, element]
