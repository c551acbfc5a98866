"""Where each stored episode begins and ends."""

from __future__ import annotations

import math
import weakref
import zlib
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.indexes.base import Index
from tensorreplay.indexes.boundaries import Boundaries, Source, as_ids, one_per_row
from tensorreplay.kernels.episodes import episode_kernels
from tensorreplay.kernels.episodes import table as layout
from tensorreplay.kernels.episodes.table import ADJACENT, ARRIVAL, ROWS, TICK, TIERS, Table
from tensorreplay.storages import Storage
from tensorreplay.storages.journal import CLOCK, CURSOR, LAST, LENGTH

Array = np.ndarray
_ORIGIN, _SOURCE, _FLOOR, _EVICTIONS = range(TICK + 1, TICK + 5)
"""More positions in the table's head: the oldest slot, a checksum of the keys in use, the tick
before which the log says nothing, and how many tiers have given way to another."""
_CHUNK = 1 << 16
_SHARED: weakref.WeakValueDictionary[Any, EpisodeIndex] = weakref.WeakValueDictionary()


class EpisodeIndex(Index):
    """The episodes of a storage: runs of rows in time order, within one lane, that stop at the
    write cursor. Answers depend only on the rows and the cursor, never on how they came about.

    Call `follow(storage)` first, and hold the storage's lock. Every query catches up by itself.
    Slots are flat int64 NumPy arrays. `ids` or `ends` give one fixed value per slot, in place of
    stored keys.
    """

    _caches = ("table", "_head", "_found")

    def __init__(
        self,
        boundaries: Boundaries,
        *,
        ids: torch.Tensor | None = None,
        ends: torch.Tensor | None = None,
    ) -> None:
        self.boundaries = boundaries
        self._fixed_ids = None if ids is None else as_ids(one_per_row(ids.reshape(-1), ()))
        self._fixed_ends = None if ends is None else ends.reshape(-1).bool().numpy(force=True)
        super().__init__()

    def _bind(self) -> None:
        super()._bind()
        self._found: tuple[Any, int, Source, int] | None = None
        self.table: Any = None
        if all(name in self._arena for name in Table._fields):
            self.table = Table(*map(self._arena.array, Table._fields))
            self._head = self.table.head.data

    def _restored(self) -> None:
        self._seen[0] = -1

    # Queries.

    def count(self, least: int = 1) -> int:
        """Return how many episodes have at least `least` rows."""
        tier = self.tier(least)
        return 0 if tier is None else int(self.table.tiers[tier, layout.EPISODES])

    def windows(self, length: int) -> int:
        """Return how many runs of `length` rows lie within an episode."""
        tier = self.tier(length)
        return 0 if tier is None else int(self.table.tiers[tier, layout.WINDOWS])

    def select(self, ranks: Array | None = None, least: int = 1) -> Array:
        """Return runs, as [first slots, lengths], of the episodes with at least `least` rows.

        They are ranked by lane and last slot. `ranks`, modulo their count, default to all.
        """
        tier = self.tier(least)
        count = 0 if tier is None else self.table.tiers[tier, layout.EPISODES]
        ranks = np.arange(count) if ranks is None else ranks
        runs = np.empty((2, len(ranks)), np.int64)
        if len(ranks):
            if not count:
                raise IndexError(f"no stored episode has {least} or more rows")
            episode_kernels().select(self.table, tier, ranks, runs)
        return runs

    def in_time_order(self) -> Array:
        """Return every episode's run, ordered by when its oldest stored row was written."""
        runs = self.select()
        if runs.size:
            runs = runs[:, np.argsort((runs[0] - self._head[_ORIGIN]) % self._head[ROWS])]
        return np.ascontiguousarray(runs)

    def lay_out(self, runs: Array, padded: int = 0) -> tuple[Array, Array]:
        """Return the slots of `runs` end to end, and flags [real, first, last] for each.

        The runs must come from this table as it is now. Each is padded to `padded` with its last.
        """
        count = sum((np.maximum(runs[1], padded) if padded else runs[1]).tolist())
        slots, flags = np.empty(count, np.int64), np.empty((3, count), np.bool_)
        if count:
            episode_kernels().lay_out(self.table, runs, padded, slots, flags)
        return slots, flags

    def locate(self, slots: Array) -> Array:
        """Return [before, after]: how many rows of its episode precede and follow each slot."""
        out = np.empty((2, len(slots)), np.int64)
        episode_kernels().locate(self._filled(), np.ascontiguousarray(slots), out)
        return out

    def shift(self, slots: Array, offsets: Array) -> Array:
        """Return the slots `offsets` steps away, held within each episode.

        `offsets` has the shape [len(slots)], [len(slots), K] or [1, K].
        """
        columns = 1 if offsets.ndim == 1 else offsets.shape[1]
        out = np.empty((len(slots), columns), np.int64)
        out[:] = offsets.reshape(-1, columns)
        episode_kernels().shift(self._filled(), np.ascontiguousarray(slots), out, out)
        return out[:, 0] if offsets.ndim == 1 else out

    def changes_since(self, tick: int) -> tuple[Array | None, int]:
        """Return the slots whose row or links changed after `tick`, if known, and the tick now."""
        log, now = self._filled().log, self._head[TICK]
        if not max(self._head[_FLOOR], now - len(log)) <= tick <= now:
            return None, now
        return log.take(np.arange(tick, now), mode="wrap"), now

    def _filled(self) -> Any:
        self.catch_up()
        if not self.storage._header[LENGTH]:
            raise IndexError("an index is out of range: the storage is empty")
        return self.table

    def tier(self, least: int) -> int | None:
        """Return the tier for a length, if there are rows. A new one visits every episode."""
        self.catch_up()
        if not self.storage._header[LENGTH]:
            return None
        head = self._head
        known = self.table.tiers[: head[TIERS], layout.LEAST].tolist()
        if least in known:
            return known.index(least)  # type: ignore[no-any-return]
        seen, self._seen[0] = self._seen[0], -1
        tier: int = head[TIERS]
        if tier < layout.MAX_TIERS:
            head[TIERS] += 1
        else:
            tier = head[_EVICTIONS] % layout.MAX_TIERS
            head[_EVICTIONS] += 1
        episode_kernels().recount(self.table, tier, least)
        self._seen[0] = seen
        return tier

    # Keeping up.

    def catch_up(self) -> None:
        storage = self.storage
        header = storage._header
        if not header[LENGTH]:
            return
        checksum, clock, seen = self._source()[1], header[CLOCK], self._seen[0]
        usable = seen >= 0 and self.table is not None and self._head[_SOURCE] == checksum
        if usable and seen == clock and self._head[layout.SEAM] == self._seams()[0]:
            return
        self._seen[0] = -1  # Whoever comes after an error or a killed process starts afresh.
        entries = storage._journal.since(seen) if usable else None
        if entries is None or not self.apply(entries):
            self.rebuild()
        self._seen[0] = clock

    def _source(self) -> tuple[Source, int]:
        """Return the keys in use and their checksum. A write may have brought a better key."""
        storage, found = self.storage, self._found
        if found is None or found[0] is not storage or found[1] != storage._arena.version:
            source = self.boundaries.find(storage)
            if found is not None:  # Arrays were replaced, perhaps by a load.
                self._seen[0] = -1
            checksum = zlib.crc32(repr(tuple(source)).encode())
            found = self._found = (storage, storage._arena.version, source, checksum)
        return found[2], found[3]

    def _seams(self) -> tuple[int, int, int]:
        """Return two seams and the oldest slot. A user's writer moves `LAST`, not the cursor."""
        storage = self.storage
        header = storage._header
        rows = header[LENGTH]
        if rows < storage.max_size:
            return header[CURSOR] % rows, 0, 0
        width = 1 if storage.ndim == 1 else math.prod(storage._grid[1:])
        cursor, last = header[CURSOR], -(-header[LAST] // width) * width % rows
        return cursor, last, cursor or last

    def apply(self, entries: Array) -> bool:
        head, rows = self._head, self.storage._header[LENGTH]
        seam, other, origin = self._seams()
        if not head[ROWS] <= rows <= len(self.table.owner) or 2 * len(entries) > rows + 64:
            return False
        slots = np.maximum(entries, ~entries)
        if rows < self.storage.max_size:
            slots = slots[slots < rows]
        fresh = 0
        if head[layout.MODE] == ARRIVAL:
            if head[ROWS] < min(rows, origin):
                return False
            passed = np.arange(head[_ORIGIN], origin + rows * (origin < head[_ORIGIN])) % rows
            fresh = rows - head[ROWS] + len(passed)
            slots = np.concatenate([np.arange(head[ROWS], rows), passed, slots])
        head[ROWS], head[_ORIGIN] = rows, origin
        return self._take_in(slots, fresh, np.array((seam, other)))

    def rebuild(self) -> None:
        source, checksum = self._source()
        self._reset(source.mode)
        head, rows, seams = self._head, self.storage._header[LENGTH], self._seams()
        head[layout.MODE], head[layout.WIDTH] = source.mode, math.prod(self.storage._grid[1:])
        head[ROWS], head[layout.SEAM], head[layout.OTHER_SEAM], head[_ORIGIN] = rows, *seams
        for start in range(0, rows, _CHUNK):
            slots = (np.arange(start, min(start + _CHUNK, rows)) + seams[2]) % rows
            self._take_in(slots, -1, np.array(seams))
        head[_SOURCE], head[_FLOOR] = checksum, head[TICK]

    def _reset(self, mode: int) -> None:
        size = max(self.storage._journal.size, self.storage._header[LENGTH])
        apart, number = size * (mode != ADJACENT), torch.int32 if size < 2**31 - 1 else torch.int64
        shapes = {
            "head": ((_EVICTIONS + 1,), torch.int64),
            "ids": ((size,), torch.int64),
            "ends": ((size,), torch.bool),
            "steps": ((apart or 1,), torch.int64),
            "cells": ((3 * apart + 1,), number),
            "owner": ((size,), number),
            "records": ((size + 2, 3), torch.int64),
            "tiers": ((layout.MAX_TIERS, 3), torch.int64),
            "marks": ((size,), torch.uint8),
            "counts": ((layout.MAX_TIERS, size // layout.BLOCK + 2), torch.int64),
            "log": ((max(4096, size // 16),), torch.int64),
        }
        specs = {name: ArraySpec(*form, Role.DERIVED) for name, form in shapes.items()}
        old = self.table
        if old is None or any(self._arena.specs[name] != specs[name] for name in specs):
            tick = 0 if old is None else self._head[TICK]
            self._arena.allocate(specs)
            self._bind()
            self._head[TICK] = tick
            return
        head = self._head
        # Only what was used, so that the rest of a large capacity stays untouched.
        old.records[: head[layout.USED] + 2] = old.owner[: head[ROWS]] = 0
        old.marks[np.flatnonzero(old.marks)] = old.cells[:] = old.counts[: head[TIERS]] = 0
        head[layout.USED] = head[layout.FREE] = head[TIERS] = 0

    def _take_in(self, slots: Array, fresh: int, seams: Array) -> bool:
        source, where = self._source()[0], torch.from_numpy(slots)
        ids = steps = np.zeros(len(slots), np.int64)
        ends = np.zeros(len(slots), np.bool_)
        if len(slots):
            column = self.storage._column
            if source.id_key is not None:
                ids = as_ids(one_per_row(column(source.id_key, where), source.id_key))
            for path in source.end_keys:
                np.logical_or(ends, one_per_row(column(path, where), path), ends)
            if source.step_key is not None:
                steps = _as_steps(one_per_row(column(source.step_key, where), source.step_key))
            ids = ids if self._fixed_ids is None else self._fixed(self._fixed_ids)[slots]
            ends = ends if self._fixed_ends is None else self._fixed(self._fixed_ends)[slots]
        outcome = episode_kernels().update(self.table, slots, ids, ends, steps, fresh, seams)
        if outcome >= 0:
            raise RuntimeError(
                f"Found duplicate records for trajectory {ids[outcome]} at step {steps[outcome]}: "
                "with fragmented=True, no two stored rows may share both"
            )
        return bool(outcome == layout.DONE)

    def _fixed(self, values: Array) -> Array:
        if len(values) < self._head[ROWS]:
            raise RuntimeError(
                f"the given boundaries cover {len(values)} rows, but {self._head[ROWS]} are stored"
            )
        return values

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


def _as_steps(values: Array) -> Array:
    if values.dtype.kind not in "iu":
        raise TypeError(f"step_key must hold integers, got {values.dtype}")
    return values.astype(np.int64, copy=False)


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
    index, device = torch.from_numpy(slots), storage._slot_device
    return storage._index_of(index if device.type == "cpu" else index.to(device))
