"""Whole episodes of a buffer, in time order."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tensorreplay.episodes.predicates import check_predicate
from tensorreplay.episodes.trajectory import Trajectory
from tensorreplay.indexes.boundaries import Boundaries
from tensorreplay.indexes.episodes import EpisodeIndex, as_index, shared_table
from tensorreplay.journal import CLOCK, CURSOR
from tensorreplay.schema import NestedKey
from tensorreplay.schema.batches import copy_row
from tensorreplay.storages import indexing
from tensorreplay.storages.labels import DONE


def boundaries_for(end_key: Any, traj_key: Any, fragmented: bool | None) -> Boundaries | None:
    """Return the episodes that these arguments define, or None if they are the defaults."""
    boundaries = Boundaries.of_views(traj_key, end_key, fragmented)
    return None if boundaries == Boundaries.of_views(None, DONE, None) else boundaries


class Episodes:
    """A live list of a buffer's episodes, ordered by when their oldest stored row was written.

    Each is a copy of its stored rows in time order, after the buffer's transforms. Without
    arguments, episodes are those of the buffer's slice sampler if it has one.

    Args:
        end_key: Flags each episode's last row, as do its siblings `terminated` and `truncated`.
        traj_key: Holds episode ids. By default a slice sampler's usual keys do, if stored.
        fragmented: Follows those ids through interleaved rows; by default, if `ndim` is 1.

    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4))
    >>> _ = rb.extend(TensorDict(episode=[0, 1, 0, 1, 0], time=[0, 0, 1, 1, 2], batch_size=[5]))
    >>> [episode["time"].tolist() for episode in Episodes(rb)]
    [[0, 1], [1, 2]]
    """

    def __init__(
        self,
        buffer: Any,
        *,
        end_key: NestedKey = DONE,
        traj_key: NestedKey | None = None,
        fragmented: bool | None = None,
    ) -> None:
        if getattr(buffer, "_part_kind", None) != "buffer" or buffer.storage.member_storages:
            raise TypeError(f"expected a buffer with rows of its own, got {type(buffer).__name__}")
        self._buffer, self._storage = buffer, buffer.storage
        boundaries = Boundaries.of_views(traj_key, end_key, fragmented)
        table = buffer.sampler.episode_index
        if table is None or boundaries_for(end_key, traj_key, fragmented) is not None:
            table = shared_table(self._storage, boundaries, buffer.sampler.subset_index)
        self._table: EpisodeIndex = table
        self._ordered: tuple[Any, np.ndarray] | None = None

    def _runs(self) -> np.ndarray:
        storage = self._storage
        now = (
            storage.journal.header[CLOCK],
            storage.journal.header[CURSOR],
            storage._arena.version,
        )
        if self._ordered is None or self._ordered[0] != now:
            self._ordered = (now, self._table.in_time_order())
        return self._ordered[1]

    @property
    def lengths(self) -> torch.Tensor:
        """How many rows of each episode are stored."""
        with self._storage.mutex:
            return torch.from_numpy(self._runs()[1].copy())

    def __len__(self) -> int:
        with self._storage.mutex:
            return self._table.count()

    def __getitem__(self, position: int) -> Any:
        with self._storage.mutex:
            firsts, position = self._runs()[0], operator.index(position)
            if not -len(firsts) <= position < len(firsts):
                raise IndexError(f"episode {position} is out of range for {len(firsts)} episodes")
            rows = self._around(firsts[position])
        return self._transformed(rows)

    def containing(self, index: Any) -> Any:
        """Return the episode of one row, given by its `index` as a sample reports it."""
        storage = self._storage
        with storage.mutex:
            shape, place = storage.live_shape(), indexing.as_array(index).reshape(-1).tolist()
            if len(place) != storage.ndim:
                raise IndexError(f"expected the index of one row, got {index!r}")
            slot = indexing.resolve(tuple(place), shape, shape[0]).item()
            if not self._is_listed(slot):
                raise IndexError(f"row {index} is removed, or is outside this subset")
            rows = self._around(slot)
        return self._transformed(rows)

    def index_of(self, which: Any) -> torch.Tensor:
        """Return the index of every row of some episodes, for `subset` or `remove`.

        `which` is positions in this list, a mask, or a predicate on a `Trajectory`.
        """
        with self._storage.mutex:
            runs = self._runs()
            if callable(which):
                check_predicate(which)
                episodes = (self._transformed(self._around(slot)) for slot in runs[0])
                which = np.array([bool(which(Trajectory(each))) for each in episodes], np.bool_)
            places = indexing.positions(which, runs.shape[1], runs.shape[1]).reshape(-1)
            slots = self._table.lay_out(np.ascontiguousarray(runs[:, places]))[0]
            return self._storage.grid.stacked_index_of(torch.from_numpy(slots))

    def remove(self, which: Any) -> int:
        """Remove the episodes that `index_of` finds, and return how many rows that is.

        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4))
        >>> _ = rb.extend(TensorDict(episode=[0, 0, 1], reward=[0.0, -1.0, 1.0], batch_size=[3]))
        >>> Episodes(rb).remove(traj.reward.sum() < 0), rb["episode"]
        (2, tensor([1]))
        """
        with self._storage.mutex:
            return int(self._buffer.remove(self.index_of(which)))

    def _is_listed(self, slot: int) -> bool:
        allowed = self._table.allowed()
        return allowed is None or bool(allowed[slot])

    def __iter__(self) -> Iterator[Any]:
        """Yield the episodes that are stored now, less any that go meanwhile."""
        storage = self._storage
        with storage.mutex:
            firsts, lengths = self._runs()
            lasts = self._table.shift(firsts, lengths - 1) if len(firsts) else firsts
            writes = storage.journal.writes[lasts]
        for slot, count in zip(lasts, writes, strict=True):
            with storage.mutex:
                if (
                    slot >= len(storage)
                    or storage.journal.writes[slot] != count
                    or not self._is_listed(slot)
                ):
                    continue
                rows = self._around(slot)
            yield self._transformed(rows)

    def _around(self, slot: int) -> Any:
        table, slots = self._table, np.array([slot])
        before, after = table.locate(slots)[:, 0]
        slots = table.shift(slots, np.arange(-before, after + 1)[None])[0]
        rows = self._storage.gather_rows(as_index(self._storage, slots))
        return self._buffer._own_port.parts.collate(
            rows if self._storage.default_collate is None else copy_row(rows)
        )

    def _transformed(self, rows: Any) -> Any:
        return self._buffer.transform(rows)

    def __repr__(self) -> str:
        return f"Episodes({len(self)} stored)"
