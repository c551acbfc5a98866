"""Where each stored episode begins and ends."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch

from tensorreplay.indexes.boundaries import Boundaries
from tensorreplay.indexes.episode_upkeep import EVICTIONS, FLOOR, ORIGIN, EpisodeUpkeep
from tensorreplay.kernels.episodes import episode_kernels
from tensorreplay.kernels.episodes import table as layout
from tensorreplay.kernels.episodes.table import ROWS, TICK, TIERS, Table
from tensorreplay.storages import Storage
from tensorreplay.storages.journal import LENGTH
from tensorreplay.storages.lookup import on_device

Array = np.ndarray
_SHARED: weakref.WeakValueDictionary[Any, EpisodeIndex] = weakref.WeakValueDictionary()


class EpisodeIndex(EpisodeUpkeep):
    """The episodes of a storage: runs of rows in time order, within one lane, that stop at the
    write cursor. Answers depend only on the rows and the cursor, never on how they came about.

    Call `follow(storage)` first, and hold the storage's lock. Every query catches up by itself.
    Slots are flat int64 NumPy arrays. `ids` or `ends` give one fixed value per slot, in place of
    stored keys.
    """

    def count(self, least: int = 1) -> int:
        """Return how many episodes have at least `least` rows."""
        return self._tally(least, layout.EPISODES)

    def windows(self, length: int) -> int:
        """Return how many runs of `length` rows lie within an episode."""
        return self._tally(length, layout.WINDOWS)

    def _tally(self, least: int, column: int) -> int:
        if not self.storage._header[LENGTH]:
            return 0
        tier = self.tier(least)
        return int(self.table.tiers[tier, column])

    def select(self, ranks: Array | None = None, least: int = 1) -> Array:
        """Return runs, as [first slots, lengths], of the episodes with at least `least` rows.

        They are ranked by lane and last slot. `ranks`, modulo their count, default to all.
        """
        count = self.count(least)
        ranks = np.arange(count) if ranks is None else ranks
        runs = np.empty((2, len(ranks)), np.int64)
        if len(ranks):
            if not count:
                raise IndexError(f"no stored episode has {least} or more rows")
            runs[0] = ranks
            episode_kernels().select(self.table, self.tier(least), runs)
        return runs

    def in_time_order(self) -> Array:
        """Return every episode's run, ordered by when its oldest stored row was written."""
        runs = self.select()
        if runs.size:
            runs = runs[:, np.argsort((runs[0] - self._head[ORIGIN]) % self._head[ROWS])]
        return np.ascontiguousarray(runs)

    def lay_out(self, runs: Array, padded: int = 0) -> tuple[Array, Array]:
        """Return the slots of `runs` end to end, and flags [real, first, last] for each.

        The runs must come from this table as it is now. With `padded`, which none may exceed, each
        is padded to that length with its last row.
        """
        count = padded * runs.shape[1] or sum(runs[1].tolist())
        slots, flags = np.empty(count, np.int64), np.empty((3, count), np.bool_)
        if count:
            episode_kernels().lay_out(self.table, runs, padded, slots, flags)
        return slots, flags

    def locate(self, slots: Array) -> Array:
        """Return [before, after]: how many rows of its episode precede and follow each slot."""
        out = np.empty((2, len(slots)), np.int64)
        episode_kernels().locate(self.current(), np.ascontiguousarray(slots), out)
        return out

    def shift(self, slots: Array, offsets: Array) -> Array:
        """Return the slots `offsets` steps away, held within each episode.

        `offsets` has the shape [len(slots)], [len(slots), K] or [1, K].
        """
        columns = 1 if offsets.ndim == 1 else offsets.shape[1]
        out = np.empty((len(slots), columns), np.int64)
        out[:] = offsets.reshape(-1, columns)
        episode_kernels().shift(self.current(), np.ascontiguousarray(slots), out, out)
        return out[:, 0] if offsets.ndim == 1 else out

    def changes_since(self, tick: int) -> tuple[Array | None, int]:
        """Return the slots whose row or links changed after `tick`, if known, and the tick now."""
        log, now = self.current().log, self._head[TICK]
        if not max(self._head[FLOOR], now - len(log)) <= tick <= now:
            return None, now
        start = tick % len(log)
        end = start + now - tick
        return log[start:end] if end <= len(log) else np.r_[log[start:], log[: end - len(log)]], now

    def current(self) -> Table:
        """Return the table, caught up. The storage must have rows."""
        if not self.storage._header[LENGTH]:
            raise IndexError("an index is out of range: the storage is empty")
        self.catch_up()
        return self.table

    def tier(self, least: int) -> int:
        """Return the tier for a length. A new one visits every episode."""
        table, head = self.current(), self._head
        for tier in range(head[TIERS]):
            if table.tiers.item(tier, layout.LEAST) == least:
                return tier
        seen, self._seen[0] = self._seen[0], -1
        if head[TIERS] < layout.MAX_TIERS:
            tier, head[TIERS] = head[TIERS], head[TIERS] + 1
        else:
            tier, head[EVICTIONS] = head[EVICTIONS] % layout.MAX_TIERS, head[EVICTIONS] + 1
        episode_kernels().recount(table, tier, least)
        self._seen[0] = seen
        return tier

    def check(self) -> None:
        fresh = EpisodeIndex(self.boundaries)
        fresh._fixed_ids, fresh._fixed_ends = self._fixed_ids, self._fixed_ends
        fresh.follow(self.storage)
        for least in (1, 2, 3):
            assert np.array_equal(self.select(least=least), fresh.select(least=least))
            assert self.windows(least) == fresh.windows(least)
        slots = self.lay_out(self.select())[0]
        assert np.array_equal(slots, fresh.lay_out(fresh.select())[0])
        assert np.array_equal(np.sort(slots), np.arange(len(self.storage)))
        assert not len(slots) or np.array_equal(self.locate(slots), fresh.locate(slots))


def shared_table(storage: Storage, boundaries: Boundaries) -> EpisodeIndex:
    """Return this process's table for a storage and a definition. It lives while it is held."""
    table = _SHARED.get((id(storage), boundaries))
    if table is None:
        table = _SHARED[id(storage), boundaries] = EpisodeIndex(boundaries)
        table.follow(storage)
    return table


def flat_slots(storage: Storage, index: Any) -> Array:
    """Return a sampler's index as flat slots on the host."""
    slots = storage._slots_of(index if isinstance(index, tuple) else torch.as_tensor(index))
    return slots.numpy(force=True).astype(np.int64, copy=False).reshape(-1)


def as_index(storage: Storage, slots: Array) -> Any:
    """Undo `flat_slots`."""
    return storage._index_of(on_device(slots, storage._slot_device))
