"""A storage's record of its writes: how indexes learn what changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import CPU, Arena, ArraySpec, Role
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.kernels import backend_for
from tensorreplay.schema.transfers import fetch_all, send, send_all

LENGTH, CURSOR, CLOCK, FLOOR, CLEARED, APPENDED, LAST = range(7)
"""Positions in `Journal.header`, which the checkpoint format fixes.

LENGTH   rows stored; they fill the slots below it
CURSOR   the ring's next slot, which equals LENGTH until the ring is full
CLOCK    ticks once per journal entry, and never goes back
FLOOR    the log says nothing about ticks up to this one
CLEARED  the tick of the last `clear`
APPENDED rows ever written at the cursor, through clears too
LAST     one past the slot that was last written as the newest row, or 0
"""
MARK, TALLY, REMOVED = "mark ", "tally ", "removed"
"""How the names of a mark's two arrays begin, and the mark of the rows that nobody may draw."""
ENDED, ENDS_OWN, ENDS_ALL = "ended", 1, 2
"""The mark of `end_episodes`, and its values: the row ends its episode, or all in its lane."""

_MIN_LOG = 1024
_ROWS_PER_LOG_ENTRY = 16
_FEW = 16
"""Slots up to which a Python loop beats NumPy."""
_IMPLIED = -1
"""The first number of `writes` or `stamps` while that array is not filled in."""
_PIECE = 1 << 16
_ONE = np.array(1)
"""NumPy adds this in half the time that it takes for a Python number."""


class Journal:
    """Counters, a bounded log of changed slots, and two numbers per slot.

    `writes` counts a slot's rows so far: a row's generation is that count less one. `stamps`
    holds the tick of its last write, so that a reader who fell behind the log can still find
    the new rows. The log holds `slot` for a new row, and `~slot` for an edit of a stored row.

    As long as a ring has only been appended to, the clock implies all three, and their memory
    stays untouched. Reading `writes` fills that in. Reading `stamps`, or any other change, fills
    in everything.

    `marks` are bytes that readers put on stored rows, and that a new row starts without. Each
    comes with one number, its `tally`.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self.header = arena.counters("header", 7)
        self.derived: dict[str, Any] = {}
        """What this process has worked out from the marks, by their names."""
        self._bind()

    def _bind(self) -> None:
        self._mirror: tuple[int, torch.Tensor] | None = None
        self._carried: tuple[int, torch.Tensor, torch.Tensor] | None = None
        if "writes" not in self._arena:
            self.size = 0
            self._writes = self._stamps = self._log = np.zeros(0, np.int64)
        else:
            self._writes, self._stamps, self._log = map(
                self._arena.array, ("writes", "stamps", "log")
            )
            self.size = len(self._writes)
        self.marks = {
            name.removeprefix(MARK): self._arena.array(name)
            for name in self._arena.specs
            if name.startswith(MARK)
        }
        self.removed = self.marks.get(REMOVED)
        with for_keeps():
            self._writes_tensor = torch.from_numpy(self._writes)
        arrays = (self._writes, self._stamps) if self.size else np.zeros((2, 1), np.int64)
        self._cells = arrays[0].data, arrays[1].data, self._log.data, len(self._log)
        if self._arena.is_shared:  # Other processes read without the lock.
            self._fill_in()

    @property
    def is_implied(self) -> bool:
        """Whether `stamps` and the log are yet to be filled in."""
        return self._cells[1][0] == _IMPLIED

    @property
    def writes(self) -> np.ndarray:
        """For each slot, how many rows it has had."""
        if self._cells[0][0] == _IMPLIED:
            self._fill("writes", lambda ticks: ticks // self.size + 1)
        return self._writes

    @property
    def stamps(self) -> np.ndarray:
        """For each slot, the tick of its last write."""
        self._fill_in()
        return self._stamps

    def _fill_in(self) -> None:
        if self.is_implied:
            clock, room = self.header[CLOCK], len(self._log)
            ticks = np.arange(max(0, clock - room), clock)
            self._log[ticks % room] = ticks % len(self.writes)
            self._fill("stamps", lambda ticks: ticks + 1)

    def _fill(self, name: str, value_at: Callable[[np.ndarray], np.ndarray]) -> None:
        """Work out an array from the tick before each slot's last write, its first number last."""
        clock, array = self.header[CLOCK], self._arena.array(name)
        used = max(1, min(clock, self.size))
        self._arena.changing(slice(used), (name,))
        for start in reversed(range(0, used, _PIECE)):
            slots = np.arange(start, min(start + _PIECE, used))
            values = value_at(clock - 1 - (clock - 1 - slots) % self.size)
            array[start : start + len(slots)] = np.maximum(values, 0)

    @staticmethod
    def specs(size: int) -> dict[str, ArraySpec]:
        """Return the arrays for `size` slots, for a storage to allocate along with its rows."""
        per_slot = ArraySpec((size,), torch.int64, Role.ROWS)
        log = ArraySpec((max(_MIN_LOG, size // _ROWS_PER_LOG_ENTRY),), torch.int64)
        return {"writes": per_slot, "stamps": per_slot, "log": log}

    def reserve(self, size: int, capacity: int) -> None:
        """Make room for `size` slots in a storage that grows as it goes."""
        if size > self.size:
            self._fill_in()
            size = min(capacity, max(size, 2 * self.size, _MIN_LOG))
            marks = {MARK + name: ArraySpec((size,), torch.uint8, Role.ROWS) for name in self.marks}
            old = {name: self._arena.arrays.get(name, ()) for name in ("writes", "stamps", *marks)}
            self._arena.allocate(self.specs(size) | marks)
            self._bind()
            for name, values in old.items():
                self._arena.array(name)[: len(values)] = values
            self.header[FLOOR] = self.header[CLOCK]

    def mark(self, name: str) -> np.ndarray:
        """Return a mark's byte for each slot, which are made on first use. There must be rows."""
        if name not in self.marks:
            per_slot = ArraySpec((self.size,), torch.uint8, Role.ROWS)
            self._arena.allocate(
                {MARK + name: per_slot, TALLY + name: ArraySpec((1,), torch.int64)}
            )
            self._bind()
        return self.marks[name]

    def put_mark(self, name: str, slots: np.ndarray, values: np.ndarray | int, count: int) -> None:
        """Set a mark on stored rows, and add `count` to its tally."""
        marks = self.mark(name)
        self._arena.changing(slots, (MARK + name,))
        marks[slots] = values
        self._arena.array(TALLY + name)[0] += count

    def tally(self, name: str) -> int:
        """Return the number that comes with a mark."""
        return self._arena.array(TALLY + name).item() if name in self.marks else 0

    def remove(self, slots: np.ndarray) -> int:
        """Take stored rows out of every draw, and return how many were not out yet."""
        slots = np.unique(slots if self.removed is None else slots[self.removed[slots] == 0])
        if len(slots):
            self.edit(slots)  # First, so that no process can die with a mark that nobody hears of.
            self.put_mark(REMOVED, slots, 1, len(slots))
        return len(slots)

    def end(self, slots: np.ndarray, how: int) -> None:
        """Record that no row which is written later continues these distinct ones."""
        slots = slots[self.marks[ENDED][slots] < how] if ENDED in self.marks else slots
        if len(slots):
            self.mark(ENDED)
            self.edit(slots)
            self.put_mark(ENDED, slots, how, len(slots))

    def append(self, count: int, capacity: int) -> None:
        """Record `count` new rows from the cursor on, and advance it.

        One row is counted without a call or a loop, which is where Python delivers Ctrl-C.
        """
        header = self.header
        start, clock = header[CURSOR], header[CLOCK]
        writes, stamps, log, room = self._cells
        end, implied = start + count, stamps[0] == _IMPLIED
        if implied or not clock:
            if start != clock % capacity or not count <= capacity == self.size:
                self._fill_in()
                implied = False
            elif not (implied or header[LENGTH] or self._arena.is_shared):
                writes[0] = stamps[0] = _IMPLIED
                implied = True
        if self.marks:
            for marks in self.marks.values():
                marks[start:end] = marks[: max(0, end - capacity)] = 0
        if count == 1:
            if not implied:
                writes[start] += 1
                stamps[start], log[clock % room] = clock + 1, start
            elif writes[0] != _IMPLIED:
                writes[start] += 1
            header[CLOCK], header[LAST] = clock + 1, end
        else:
            if implied:
                if writes[0] != _IMPLIED:
                    counts = self._writes[start:end]
                    counts += _ONE
                    if end > capacity:
                        self._writes[: end - capacity] += 1
                header[CLOCK] = clock + count
            elif end <= capacity:
                backend_for(CPU).mark_run(self._writes, self._stamps, self._log, start, end, clock)
                header[CLOCK] = clock + count
            else:
                self._wrap_around(start, end, capacity)
            header[LAST] = (end - 1) % capacity + 1
        header[CURSOR] = end % capacity
        header[APPENDED] += count
        if end > header[LENGTH]:
            header[LENGTH] = end if end < capacity else capacity

    def _wrap_around(self, start: int, end: int, capacity: int) -> None:
        laps, rest = divmod(end - start, capacity)
        if laps:
            self._writes[:capacity] += laps
        self._writes[np.arange(start, start + rest) % capacity] += 1
        slots = np.arange(max(start, end - capacity), end) % capacity
        self._stamp(slots, slots)

    def replace(self, slots: np.ndarray) -> None:
        """Record new rows in distinct `slots`, away from the cursor."""
        self._fill_in()
        for marks in self.marks.values():
            marks[slots] = 0
        if len(slots) > _FEW:
            self.writes[slots] += 1
            self._stamp(slots, slots)
            return
        writes, stamps, log, room = self._cells
        clock = self.header[CLOCK]
        for slot in slots.tolist():
            writes[slot] += 1
            log[clock % room] = slot
            stamps[slot] = clock = clock + 1
        self.header[CLOCK] = clock

    def edit(self, slots: np.ndarray) -> None:
        """Record that stored rows changed in place. They keep their generation and priority."""
        self._fill_in()
        self._push(~slots)

    def edit_all(self) -> None:
        """Record that any stored row may have changed in place."""
        self._fill_in()
        self.header[FLOOR] = self.header[CLOCK] = self.header[CLOCK] + 1

    def lengthen(self, capacity: int) -> None:
        """Count as stored the written slots that directly follow the last row."""
        header = self.header
        end = start = header[LENGTH]
        while end < self.size:
            written = self.stamps[end : 2 * end - start + 16] > header[CLEARED]
            if not written.all():
                end += int(written.argmin())
                break
            end += len(written)
        if end > start:
            self._arena.changing(slice(start, end), ("stamps",))
            self._stamp(slice(start, end), np.arange(start, end))
            header[LENGTH], header[CURSOR] = end, end % capacity
            header[APPENDED] += end - start

    def shrink(self, length: int) -> None:
        """Record that the rows from `length` on are gone. Every index rebuilds itself."""
        header = self.header
        self._arena.changing(slice(length, header[LENGTH]), ("writes", "stamps"))
        self.writes[length : header[LENGTH]] += 1
        self.stamps[length : header[LENGTH]] = 0
        self.edit_all()
        header[LENGTH] = header[CURSOR] = length
        header[LAST] = min(header[LAST], length)

    def clear(self) -> None:
        """Record that no row is stored. Samples taken before now are stale."""
        header = self.header
        self._arena.changing(slice(header[LENGTH]), ("writes",))
        self.writes[: header[LENGTH]] += 1
        self.edit_all()
        header[CLEARED] = header[CLOCK]
        header[LENGTH] = header[CURSOR] = header[LAST] = 0

    def since(self, tick: int) -> np.ndarray | None:
        """Return the entries after `tick`, oldest first, or None if the log has lost some."""
        clock, room = self.header[CLOCK], len(self._log)
        if not max(self.header[FLOOR], clock - room) <= tick <= clock:
            return None
        if self.is_implied:
            start = tick % self.size
            slots = np.arange(start, start + clock - tick)
            return slots if start + clock - tick <= self.size else slots % self.size
        start = tick % max(room, 1)
        end = start + clock - tick
        if end <= room:
            return self._log[start:end]
        return np.concatenate([self._log[start:], self._log[: end - room]])

    def written_since(self, tick: int) -> np.ndarray:
        """Return the stored slots that got a new row after `tick`, by a scan."""
        clock, length = self.header[CLOCK], self.header[LENGTH]
        if tick < 0:
            return np.arange(length)
        if self.is_implied:
            slots = np.arange(max(tick, clock - self.size), clock) % self.size
            return np.sort(slots[slots < length], kind="stable")
        return np.flatnonzero(self._stamps[:length] > tick)

    def writes_on(self, device: torch.device) -> torch.Tensor:
        """Return `writes` as a tensor on `device`, so that it is read without a round trip."""
        writes = self.writes
        if device is CPU or device == CPU:
            return self._writes_tensor
        if self._mirror is None or self._mirror[1].device != device:
            with for_keeps():
                self._mirror = (self.header[CLOCK], send(writes, device))
        tick, mirror = self._mirror
        if tick != self.header[CLOCK]:
            changed = self.since(tick)
            if changed is None:
                mirror.copy_(send(writes, device))
            else:
                slots = changed[changed >= 0]
                mirror.index_copy_(0, *send(np.stack([slots, writes[slots]]), device))
            self._mirror = (self.header[CLOCK], mirror)
        return mirror

    def generations(self, slots: torch.Tensor) -> torch.Tensor:
        """Return the generation of the rows in `slots`."""
        if slots.is_cpu and slots.stride() == (1,) and slots.dtype is torch.int64:
            return backend_for(CPU).generations(self.writes, slots)
        carried, self._carried = self._carried, None
        if carried is not None and carried[1] is slots and carried[0] == self.header[CLOCK]:
            return carried[2]
        return self.writes_on(slots.device)[slots].sub_(1)

    def carry(
        self, device: torch.device, slots: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Move a draw to its rows' device in one copy, which also answers `generations` for it."""
        if slots.device == device:
            return slots, weights
        if device == CPU:
            slots, weights = fetch_all([slots, weights])
            return slots.clone(), weights.clone()
        if not slots.is_cpu:
            return slots.to(device), weights.to(device)
        slots, weights, generations = send_all([slots, weights, self.generations(slots)], device)
        self._carried = self.header[CLOCK], slots, generations
        return slots, weights

    def _stamp(self, where: slice | np.ndarray, slots: np.ndarray) -> None:
        first = self.header[CLOCK] + 1
        self._stamps[where] = np.arange(first, first + len(slots))
        self._push(slots)

    def _push(self, entries: np.ndarray) -> None:
        clock, room = self.header[CLOCK], len(self._log)
        self.header[CLOCK] = clock + len(entries)
        if 0 < len(entries) <= room:
            start = clock % room
            head = min(len(entries), room - start)
            self._log[start : start + head] = entries[:head]
            if head < len(entries):
                self._log[: len(entries) - head] = entries[head:]
