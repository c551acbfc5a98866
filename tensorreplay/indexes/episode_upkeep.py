"""Keep a table of episodes current, from the storage's journal."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.indexes.base import Index
from tensorreplay.indexes.boundaries import Boundaries, Reader, as_ids
from tensorreplay.kernels.episodes import episode_kernels
from tensorreplay.kernels.episodes import table as layout
from tensorreplay.kernels.episodes.editing import DONE
from tensorreplay.kernels.episodes.table import (
    ADJACENT,
    ARRIVAL,
    MODE,
    OTHER_SEAM,
    ROWS,
    SEAM,
    TICK,
    TIERS,
    WIDTH,
    Table,
)
from tensorreplay.storages import Storage
from tensorreplay.storages.journal import CLOCK, CURSOR, LAST, LENGTH
from tensorreplay.storages.lookup import Lookup

ORIGIN, _KEYS, FLOOR, EVICTIONS = range(TICK + 1, TICK + 5)
"""More positions in the table's head: the oldest slot, a checksum of the keys in use, the tick
before which the log says nothing, and how many tiers have given way to another."""
_CHUNK = 1 << 16


class EpisodeUpkeep(Index):
    """The half of `EpisodeIndex` that writes its table, which is always on the host."""

    _caches = ("table", "_head", "_reader")
    table: Table
    """Only there once the storage has had rows."""
    _head: memoryview[Any]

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
        if all(name in self._arena for name in Table._fields):
            self.table = Table(*map(self._arena.array, Table._fields))
            self._head = self.table.head.data
        else:
            self._seen[0] = -1

    def _restored(self) -> None:
        self._seen[0] = -1

    def catch_up(self) -> None:
        storage = self.storage
        header = storage._header
        if not header[LENGTH]:
            return
        checksum = self._reader.get(storage, self._find_keys).checksum
        seen = self._seen[0]
        usable = seen >= 0 and self._head[_KEYS] == checksum
        if usable and seen == header[CLOCK] and self._head[SEAM] == header[CURSOR] % header[LENGTH]:
            return
        self._seen[0] = -1  # Whoever comes after an error or a killed process starts afresh.
        entries = storage._journal.since(seen) if usable else None
        if entries is None or not self.apply(entries):
            self.rebuild()
        self._seen[0] = header[CLOCK]

    def _find_keys(self, storage: Storage) -> Reader:
        """A write may have brought a better key, and a load other rows."""
        if self._reader.was_used:
            self._seen[0] = -1
        return Reader(self.boundaries.find(storage), storage)

    def _seams(self) -> tuple[int, int, int]:
        """Return two seams and the oldest slot. A user's writer moves `LAST`, not the cursor."""
        header = self.storage._header
        rows, cursor = header[LENGTH], header[CURSOR]
        if rows < self.storage.max_size:
            return cursor % rows, 0, 0
        width = self._head[WIDTH]
        last = -(-header[LAST] // width) * width % rows
        return cursor, last, cursor or last

    def apply(self, entries: np.ndarray) -> bool:
        head, rows = self._head, self.storage._header[LENGTH]
        seam, other, origin = self._seams()
        if not head[ROWS] <= rows <= len(self.table.owner) or 2 * len(entries) > rows + 64:
            return False
        slots = np.empty(len(entries), np.int64)
        slots = slots[: episode_kernels().stored_slots(entries, rows, slots)]
        fresh = 0
        if head[MODE] == ARRIVAL:
            if head[ROWS] < min(rows, origin):
                return False
            passed = np.arange(head[ORIGIN], origin + rows * (origin < head[ORIGIN])) % rows
            fresh = rows - head[ROWS] + len(passed)
            slots = np.concatenate([np.arange(head[ROWS], rows), passed, slots])
        head[ROWS], head[ORIGIN] = rows, origin
        return self._take_in(slots, fresh, (seam, other))

    def rebuild(self) -> None:
        storage = self.storage
        reader = self._reader.get(storage, self._find_keys)
        self._reset(reader.mode)
        head, rows = self._head, storage._header[LENGTH]
        head[MODE], head[WIDTH], head[ROWS] = reader.mode, math.prod(storage._grid[1:]), rows
        head[SEAM], head[OTHER_SEAM], head[ORIGIN] = seam, other, origin = self._seams()
        for first, end in ((origin, rows), (0, origin)):
            for start in range(first, end, _CHUNK):
                self._take_in(np.arange(start, min(start + _CHUNK, end)), -1, (seam, other))
        head[TICK] += 1
        head[_KEYS], head[FLOOR] = reader.checksum, head[TICK]

    def _reset(self, mode: int) -> None:
        size = max(self.storage._journal.size, self.storage._header[LENGTH])
        apart, number = size * (mode != ADJACENT), torch.int32 if size < 2**31 - 1 else torch.int64
        shapes = {
            "head": ((EVICTIONS + 1,), torch.int64),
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
        old = self.table if "head" in self._arena else None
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

    def _take_in(self, slots: np.ndarray, fresh: int, seams: tuple[int, int]) -> bool:
        ids, ends, steps = self._reader.get(self.storage, self._find_keys).read(slots)
        if self._fixed_ids is not None:
            ids = self._fixed(self._fixed_ids)[slots]
        if self._fixed_ends is not None:
            ends = self._fixed(self._fixed_ends)[slots]
        outcome = episode_kernels().update(self.table, slots, ids, ends, steps, fresh, seams)
        if outcome >= 0:
            raise RuntimeError(
                f"Found duplicate records for trajectory {ids[outcome]} at step {steps[outcome]}: "
                "with fragmented=True, no two stored rows may share both"
            )
        return outcome == DONE

    def _fixed(self, values: np.ndarray) -> np.ndarray:
        if len(values) < self._head[ROWS]:
            raise RuntimeError(
                f"the given boundaries cover {len(values)} rows, but {self._head[ROWS]} are stored"
            )
        return values
