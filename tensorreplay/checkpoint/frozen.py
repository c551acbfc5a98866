"""Read a storage's arrays as they were, while writers go on changing them.

Before a write, the storage tells its arena which rows will change. Those are first copied to a
nameless file, a few neighbours at a time, and readers lay the copies over the live arrays.
"""

from __future__ import annotations

import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay import interrupts
from tensorreplay.arena import Arena
from tensorreplay.checkpoint import journal
from tensorreplay.checkpoint.sources import BYTE, PIECE, Source
from tensorreplay.checks import is_ours

_GROUP_BYTES = 1 << 17


def tells_of_writes(part: Any) -> bool:
    """Tell whether every write to a part's rows is announced by `Arena.changing`."""
    plain = journal.is_storage(part) and part.keeps_rows_as == journal.COLUMNS
    return plain and is_ours(type(part)) and not part.is_shared


def wait_for_saves(parts: list[tuple[str, Any]]) -> None:
    """Return once no save is reading the arrays of any of these parts."""
    for _, part in parts:
        keeper = part._arena.keeper
        if keeper is not None:
            keeper.wait()


class Keeper:
    """Freezes some of an arena's `Role.ROWS` arrays until it is closed. Make it under the lock."""

    def __init__(self, arena: Arena, live: dict[str, Source], folder: Path) -> None:
        self._arena, self._folder, self._process = arena, folder, os.getpid()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._file: Any = None
        self._failure: Exception | None = None
        self.group = max(1, _GROUP_BYTES // max(1, sum(s.row_bytes for s in live.values())))
        """How many neighbouring rows are kept together."""
        rows = max((source.shape[0] for source in live.values()), default=0)
        self._pending = np.ones(-(-rows // self.group), bool)
        self.frozen = {name: Frozen(self, source) for name, source in live.items()}
        arena.keeper = self

    def keep(self, rows: np.ndarray | slice, names: tuple[str, ...] | None) -> None:
        """Copy rows that are about to change. A failure is the save's, and not the writer's."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self._pending) * self.group)
            groups = np.arange(start // self.group, -(-stop // self.group))
        else:
            groups = rows // self.group
            groups = groups[groups < len(self._pending)]
        groups = groups[self._pending[groups]]
        if not len(groups) or os.getpid() != self._process:
            return
        groups = np.unique(groups)
        with self._lock:
            if self._closed.is_set() or self._failure is not None:
                return
            try:
                self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
                for name in self.frozen.keys() & (names or self.frozen.keys()):
                    self.frozen[name].keep(groups, self._file)
            except OSError as error:
                self._failure = error
        if names is None:
            self._pending[groups] = False

    def read_into(self, out: np.ndarray, offset: int) -> None:
        """Fill `out` with what was kept at `offset`."""
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(out.data)

    def wait(self) -> None:
        """Return once the save is done with the arrays."""
        if os.getpid() == self._process:
            interrupts.wait(self._closed.wait)

    def close(self) -> None:
        """Let the arrays go. Raises if a row could not be kept."""
        with self._lock:
            self._arena.keeper = None
            self._closed.set()
            if self._file is not None:
                self._file.close()
        if self._failure is not None:
            raise self._failure


class Frozen(Source):
    """An array as it was when its `Keeper` was made.

    A reader looks for kept rows after it has read the live ones, and a writer keeps rows before
    it changes them. So neither waits for the other.
    """

    def __init__(self, keeper: Keeper, live: Source) -> None:
        self._keeper, self._live = keeper, live
        self.shape, self.dtype = live.shape, live.dtype
        self._size = max(1, keeper.group * live.row_bytes)
        self._offsets = np.full(-(-self.nbytes // self._size), -1)
        self._any_kept = False

    def keep(self, groups: np.ndarray, file: Any) -> None:
        """Append to `file` those of some ascending groups of rows that it lacks."""
        groups = groups[groups < len(self._offsets)]
        groups, size = groups[self._offsets[groups] < 0], self._size
        for run in np.split(groups, np.flatnonzero(np.diff(groups) != 1) + 1):
            if len(run):
                offset, end = file.seek(0, os.SEEK_END), min(self.nbytes, (run[-1] + 1) * size)
                start = int(run[0]) * size
                while start < end:
                    start += file.write(self._live.read(start, min(end, start + PIECE)).data)
                self._offsets[run] = offset + np.arange(len(run)) * size
                self._any_kept = True

    def _kept(self, start: int, stop: int) -> list[int]:
        if not self._any_kept:
            return []
        first = start // self._size
        return (first + np.flatnonzero(self._offsets[first : -(-stop // self._size)] >= 0)).tolist()

    def read(self, start: int, stop: int) -> np.ndarray:
        out = np.empty(stop - start, BYTE)
        self.read_into(out, start)
        return out

    def read_into(self, out: np.ndarray, start: int) -> None:
        self._live.read_into(out, start)
        size, stop = self._size, start + len(out)
        for group in self._kept(start, stop):
            low, high = max(start, group * size), min(stop, (group + 1) * size)
            offset = int(self._offsets[group]) + low - group * size
            self._keeper.read_into(out[low - start : high - start], offset)

    def checksums(self, start: int, stop: int, block: int) -> list[int]:
        sums = self._live.checksums(start, stop, block)
        return super().checksums(start, stop, block) if self._kept(start, stop) else sums
