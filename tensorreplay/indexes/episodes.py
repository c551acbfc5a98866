"""Where each stored episode begins and ends."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import CPU, ArraySpec, Role
from tensorreplay.indexes import arrays
from tensorreplay.indexes.boundaries import Boundaries, Reader, as_ids
from tensorreplay.indexes.continuity import watch_continuity
from tensorreplay.indexes.drawable import Drawable, Sifted, is_restricted
from tensorreplay.indexes.lanes import Lanes, seams_of
from tensorreplay.journal import CLOCK, CURSOR, ENDED, LENGTH
from tensorreplay.kernels import episode_kernels
from tensorreplay.kernels.episodes import table as layout
from tensorreplay.kernels.episodes.editing import DONE, REORDERED
from tensorreplay.kernels.episodes.table import (
    ADJACENT,
    ARRIVAL,
    EVICTIONS,
    FLOOR,
    KEYS,
    MODE,
    NUMBERED,
    ORIGIN,
    OTHER_SEAM,
    ROWS,
    SEAM,
    TICK,
    TIERS,
    WIDTH,
    Table,
)
from tensorreplay.schema import Path
from tensorreplay.schema.transfers import send
from tensorreplay.storages import Storage
from tensorreplay.storages.lookup import Lookup

Array = np.ndarray
_CHUNK = 1 << 16
_ALL_ALLOWED = np.zeros(0, np.bool_)
_SHARED: weakref.WeakValueDictionary[Any, EpisodeIndex] = weakref.WeakValueDictionary()


class EpisodeIndex(Sifted):
    """The episodes of a storage: runs of rows in time order, within one stream, that stop at the
    write cursor and at rows that may not be drawn. Answers depend only on the rows and the
    cursor, never on how they came about.

    Call `follow(storage)` first, and hold the storage's lock. Every query catches up by itself.
    Slots are flat int64 NumPy arrays. `ids` or `ends` give one fixed value per slot, in place of
    stored keys.
    """

    _caches = ("table", "_head", "_reader", "_lanes")
    table: Table
    """Only there once the storage has had rows."""
    _head: memoryview[Any]
    id_key: Path | None = None
    """Where the episode ids were last found, if there were any."""

    def __init__(
        self,
        boundaries: Boundaries,
        *,
        ids: torch.Tensor | None = None,
        ends: torch.Tensor | None = None,
    ) -> None:
        self.boundaries = boundaries
        self._fixed_ids = None if ids is None else as_ids(ids.reshape(-1).numpy(force=True))
        self._fixed_ends = None if ends is None else ends.reshape(-1).bool().numpy(force=True)
        super().__init__()

    def _bind(self) -> None:
        super()._bind()
        self._reader: Lookup[Reader] = Lookup()
        self._lanes: Lookup[Lanes | None] = Lookup()
        if all(name in self._arena for name in Table._fields):
            self.table = Table(*map(self._arena.array, Table._fields))
            self._head = self.table.head.data
        else:
            self.seen[0] = -1

    @property
    def is_fixed(self) -> bool:
        """Whether the episodes were given slot by slot."""
        return self._fixed_ids is not None or self._fixed_ends is not None

    def _restored(self) -> None:
        self.seen[0], self._lanes = -1, Lookup()

    def catch_up(self) -> None:
        storage = self.storage
        header = storage.journal.header
        if not header[LENGTH]:
            return
        checksum = self._reader.get(storage, self._find_keys).checksum
        seen = self.seen[0]
        usable = seen >= 0 and self._head[KEYS] == checksum
        if usable and seen == header[CLOCK] and self._head[SEAM] == header[CURSOR] % header[LENGTH]:
            return
        self.seen[0] = -1  # Whoever comes after an error or a killed process starts afresh.
        entries = storage.journal.since(seen) if usable else None
        if entries is None or not self.apply(entries):
            self.rebuild()
        self.seen[0] = header[CLOCK]
        watch_continuity(self)

    def _find_keys(self, storage: Storage) -> Reader:
        """A write may have brought a better key, and a load other rows."""
        if self._reader.was_used:
            self.seen[0] = -1
        source, known = self.boundaries.find(storage, not self.is_fixed), self.boundaries
        ids = known.id_keys + known.spare_ids
        self.id_key = next(
            (path for path in (source.id_key, source.label_key) if path in ids), None
        )
        return Reader(source, storage, lend=True)

    def redefine(self, boundaries: Boundaries) -> None:
        """Go by other keys from now on."""
        self.boundaries = boundaries
        self._bind()
        self._restored()

    def lanes(self) -> Lanes | None:
        """Return these episodes as the rows' device finds them, or None if only this table can."""
        storage = self.storage
        if storage.grid.device == CPU or self.is_fixed or is_restricted(storage, self.subset):
            return None
        header, width = storage.journal.header, storage.grid.width
        if not header[LENGTH] or header[LENGTH] % width or header[CURSOR] % width:
            return None
        return self._lanes.get(storage, self._find_lanes)

    def _find_lanes(self, storage: Storage) -> Lanes | None:
        lanes = Lanes.of(storage, self._reader.get(storage, self._find_keys))
        if lanes is not None:
            watch_continuity(self, lanes)
        return lanes

    def apply(self, entries: np.ndarray) -> bool:
        head, rows = self._head, self.storage.journal.header[LENGTH]
        seam, other, origin = seams_of(self.storage)
        if not head[ROWS] <= rows <= len(self.table.owner) or 2 * len(entries) > rows + 64:
            return False
        slots = np.empty(len(entries), np.int64)
        slots = slots[: episode_kernels().stored_slots(entries, rows, slots)]
        fresh = 0
        if head[MODE] == ARRIVAL:
            if head[ROWS] < min(rows, origin) or len(slots) >= rows:
                return False
            passed = np.arange(head[ORIGIN], origin + rows * (origin < head[ORIGIN])) % rows
            fresh = rows - head[ROWS] + len(passed)
            slots = np.concatenate([np.arange(head[ROWS], rows), passed, slots])
        head[ROWS], head[ORIGIN] = rows, origin
        return self._take_in(slots, fresh, (seam, other)) == DONE

    def rebuild(self) -> None:
        reader = self._reader.get(self.storage, self._find_keys)
        if reader.mode == NUMBERED:
            self._build_numbered(reader)
        else:
            self._build(reader, reader.mode)
        head = self._head
        head[TICK] += 1
        head[KEYS], head[FLOOR] = reader.checksum, head[TICK]

    def _build_numbered(self, reader: Reader) -> None:
        """Only arrival tells a reused id's episodes apart, so go by step only if need be."""
        wary = ENDED not in self.storage.journal.marks
        if self._build(reader, ARRIVAL, wary) == DONE:
            return
        slot = self._build(reader, NUMBERED)
        if slot == DONE:  # A step may have come before the one that it follows.
            head = self._head
            firsts = self.table.records[1 : head[layout.USED] + 1, layout.FIRST]
            self._take_in(firsts.copy(), 0, (head[SEAM], head[OTHER_SEAM]))
        elif self.table.ends[slot] & layout.BEGIN or self._restarts(slot):
            self._build(reader, ARRIVAL)
        else:
            raise RuntimeError(
                f"Found duplicate records for trajectory {self.table.ids[slot]} at step "
                f"{self.table.steps[slot]}: with fragmented=True, no two rows of an episode may "
                "share a step. Call end_episodes() before ids are used again."
            )

    def _restarts(self, slot: int) -> bool:
        """Tell whether a row has step 0, and the row of its id that came last has a later one."""
        table, head = self.table, self._head
        if table.steps[slot]:
            return False
        earlier = (head[ORIGIN] + np.arange((slot - head[ORIGIN]) % head[ROWS])) % head[ROWS]
        return bool(table.steps[earlier[table.ids[earlier] == table.ids[slot]][-1]] > 0)

    def _build(self, reader: Reader, mode: int, wary: bool = False) -> int:
        storage = self.storage
        copies_ids = reader.copies_ids or self._fixed_ids is not None
        self._reset(mode, copies_ids, reader.copies_labels and mode == ARRIVAL)
        head, rows = self._head, storage.journal.header[LENGTH]
        head[MODE], head[WIDTH], head[ROWS] = mode, storage.grid.width, rows
        head[layout.STRIDE], head[layout.WARY] = (
            reader.mode == NUMBERED,
            wary and len(self.table.owner) > 1,
        )
        head[SEAM], head[OTHER_SEAM], head[ORIGIN] = seam, other, origin = seams_of(self.storage)
        for first, end in ((origin, rows), (0, origin)):
            for start in range(first, end, _CHUNK):
                slots = np.arange(start, min(start + _CHUNK, end))
                if (outcome := self._take_in(slots, None, (seam, other))) != DONE:
                    return outcome
        return DONE

    def _reset(self, mode: int, copies_ids: bool, copies_labels: bool) -> None:
        size = max(self.storage.journal.size, self.storage.journal.header[LENGTH])
        apart, number = size * (mode != ADJACENT), torch.int32 if size < 2**31 - 1 else torch.int64
        shapes = {
            "head": ((layout.FENCES + self.storage.grid.width,), torch.int64),
            "ids": ((size if copies_ids else 1,), torch.int64),
            "labels": ((size if copies_labels else 1,), torch.int64),
            "ends": ((size,), torch.uint8),
            "barred": ((size,), torch.bool),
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
        old = self.table if "labels" in self._arena else None
        if old is None or any(self._arena.specs[name] != specs[name] for name in specs):
            tick = self._arena.array("head").item(TICK) if "head" in self._arena else 0
            self._arena.allocate(specs)
            self._bind()
            self._head[TICK] = tick
            return
        head = self._head
        # Only what was used, so that the rest of a large capacity stays untouched.
        old.records[: head[layout.USED] + 2] = old.owner[: head[ROWS]] = 0
        old.marks[np.flatnonzero(old.marks)] = old.cells[:] = old.counts[: head[TIERS]] = 0
        head[layout.USED] = head[layout.FREE] = head[TIERS] = old.head[layout.FENCES :] = 0

    def _take_in(self, slots: np.ndarray, fresh: int | None, seams: tuple[int, int]) -> int:
        """Update the table, or with `fresh=None` go on building it.

        Return `DONE`, `REORDERED`, or the slot of a row whose id and step are taken.
        """
        reader, table = self._reader.get(self.storage, self._find_keys), self.table
        ids, ends, steps = reader.read(slots)
        if self._fixed_ids is not None:
            ids = self._fixed(self._fixed_ids)[slots]
        elif reader.live_ids is not None:
            table = Table(table.head, reader.live_ids, *table[2:])
        elif reader.live_labels is not None and self._head[MODE] == NUMBERED:
            steps = reader.live_labels[slots]
        elif reader.live_labels is not None:
            table = Table(table.head, table.ids, reader.live_labels, *table[3:])
        if self._fixed_ends is not None:
            fixed = self._fixed(self._fixed_ends)[slots].view(np.uint8)
            ends = fixed | ends if len(ends) else fixed
        flags = _ALL_ALLOWED if (allowed := self.allowed()) is None else allowed
        if fresh is None:
            outcome = episode_kernels().build(table, slots, ids, ends, steps, flags)
        else:
            outcome = episode_kernels().update(table, slots, ids, ends, steps, flags, fresh, seams)
        return outcome if outcome in (DONE, REORDERED) else int(slots[outcome])

    def _fixed(self, values: np.ndarray) -> np.ndarray:
        if len(values) < self._head[ROWS]:
            raise RuntimeError(
                f"the given boundaries cover {len(values)} rows, but {self._head[ROWS]} are stored"
            )
        return values

    # Queries.

    def count(self, least: int = 1) -> int:
        """Return how many episodes have at least `least` rows."""
        return self._tally(least, layout.EPISODES)

    def windows(self, length: int) -> int:
        """Return how many runs of `length` rows lie within an episode."""
        return self._tally(length, layout.WINDOWS)

    def _tally(self, least: int, column: int) -> int:
        if not self.storage.journal.header[LENGTH]:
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
        lines = offsets[:, None] if offsets.ndim == 1 else offsets
        out = self.window(slots, np.array(lines, np.int64, order="C"))[0]
        return out[:, 0] if offsets.ndim == 1 else out

    def window(self, slots: Array, offsets: Array) -> tuple[Array, Array]:
        """Return what `shift` does for offsets in two dimensions, and where it held one back."""
        shape = len(slots), offsets.shape[1]
        out, held = np.empty(shape, np.int64), np.empty(shape, np.bool_)
        episode_kernels().shift(self.current(), np.ascontiguousarray(slots), offsets, out, held)
        return out, held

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
        if not self.storage.journal.header[LENGTH]:
            raise IndexError("an index is out of range: the storage is empty")
        self.catch_up()
        return self.table

    def tier(self, least: int) -> int:
        """Return the tier for a length. A new one visits every episode."""
        table, head = self.current(), self._head
        for tier in range(head[TIERS]):
            if table.tiers.item(tier, layout.LEAST) == least:
                return tier
        seen, self.seen[0] = self.seen[0], -1
        if head[TIERS] < layout.MAX_TIERS:
            tier, head[TIERS] = head[TIERS], head[TIERS] + 1
        else:
            tier, head[EVICTIONS] = head[EVICTIONS] % layout.MAX_TIERS, head[EVICTIONS] + 1
        episode_kernels().recount(table, tier, least)
        self.seen[0] = seen
        return tier

    def check(self) -> None:
        ids, ends = (
            None if a is None else torch.tensor(a) for a in (self._fixed_ids, self._fixed_ends)
        )
        fresh = EpisodeIndex(self.boundaries, ids=ids, ends=ends)
        fresh.follow(self.storage)
        fresh.narrow(self.subset)
        for least in (1, 2, 3):
            assert np.array_equal(self.select(least=least), fresh.select(least=least))
            assert self.windows(least) == fresh.windows(least)
        slots = self.lay_out(self.select())[0]
        assert np.array_equal(slots, fresh.lay_out(fresh.select())[0])
        drawable = np.arange(len(self.storage))
        if (allowed := self.allowed()) is not None:
            drawable = np.flatnonzero(allowed)
        assert np.array_equal(np.sort(slots), drawable)
        assert not len(slots) or np.array_equal(self.locate(slots), fresh.locate(slots))


def shared_table(
    storage: Storage, boundaries: Boundaries, subset: Drawable | None = None
) -> EpisodeIndex:
    """Return this process's table for a definition. It lives while it, or its subset, is held."""
    tables: Any = _SHARED if subset is None else subset.tables
    table = tables.get((id(storage), boundaries))
    if table is None:
        table = tables[id(storage), boundaries] = EpisodeIndex(boundaries)
        table.follow(storage)
        table.narrow(subset)
    return table


def flat_slots(storage: Storage, index: Any) -> Array:
    """Return a sampler's index as flat slots on the host."""
    if storage.ndim == 1 and type(index) is torch.Tensor and index.dtype is torch.int64:
        return index.numpy(force=not index.is_cpu).ravel()
    slots = storage.grid.slots_of(index if isinstance(index, tuple) else torch.as_tensor(index))
    return slots.numpy(force=True).astype(np.int64, copy=False).reshape(-1)


def device_slots(storage: Storage, index: torch.Tensor | tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Return the index of one of our samplers, which is in range, as slots beside the rows."""
    return send(storage.grid.drawn_slots(index).reshape(-1), storage.grid.device)


def as_index(storage: Storage, slots: arrays.Array) -> Any:
    """Undo `flat_slots`, or `device_slots`."""
    return storage.grid.index_of(arrays.placed(slots, storage.grid.device))


def read_rows(storage: Storage, slots: np.ndarray) -> Any:
    """Return a copy of the rows in `slots`, as one batch."""
    rows = storage.gather_rows(as_index(storage, slots), False)
    return rows if storage.default_collate is None else storage.default_collate(rows)
