"""The elements of one ragged key, in a ring that each write continues.

A row's span is its position and its length. Positions only rise, and are taken modulo the ring's
size, so a row may straddle the end. Rows that are still there when the writes come round are
moved to the front, which closes the holes between them. Under a round-robin writer none is.

Elements are copied before a span names them, so a killed writer leaves every span right. Only the
old rows that `Undo` brings back may have been written over, and their positions show it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import Arena, ArraySpec
from tensorreplay.arena.dtypes import to_array
from tensorreplay.schema import Leaf, Path
from tensorreplay.schema.ragged import Ragged
from tensorreplay.storages.ragged.queue import OUT, Queue

SPAN = Leaf(torch.int64, (2,))
START, COUNT = range(2)
_HEAD, _FLOOR, _USED, _SWEPT, _MOVING, _TO, _DONE = range(7)
"""The state, which the checkpoint format fixes.

HEAD    the next position
FLOOR   what lay below this position may have been written over
USED    the sum of all lengths
SWEPT   the tally of removed rows when none of them last had elements
MOVING  one past the slot of a row that is on its way `TO` a position, with so many elements `DONE`
"""
_FAR = 1 << 62


def _names(path: Path) -> tuple[str, str]:
    return f"ragged{list(path)!r}/values", f"ragged{list(path)!r}/state"


def _gap(room: int) -> int:
    """Return how much always stays free at the front, so that rows can move there."""
    return room // 128 + 1


def ring_specs(path: Path, leaf: Leaf, room: int, device: torch.device) -> dict[str, ArraySpec]:
    """Return a ring's arrays. What it has beyond `room` pays for closing the holes."""
    values, state = _names(path)
    size = room + room // 32 + _gap(room)
    return {
        values: ArraySpec((size, *leaf.shape[1:]), leaf.dtype, device=device),
        state: ArraySpec((_DONE + 1,), torch.int64),
    }


class Ring:
    """It holds rows of `room` elements in all, whatever their lengths and their order."""

    def __init__(self, arena: Arena, path: Path, spans: np.ndarray, room: int) -> None:
        values, state = _names(path)
        self.values, self._state = arena.tensor(values), arena.array(state).data
        self._held, self._gather = arena.arrays[values], kernels.run_gather(self.values.device)
        self.spans, self.lengths = spans, spans[:, COUNT]
        self.room, self._size, self._queue = room, len(self.values), Queue()
        self._reach = self._size - _gap(room)
        """How far behind the front a row may lie."""

    @property
    def free(self) -> int:
        """How many more elements fit."""
        return self.room - self._state[_USED]

    def read(self, spans: np.ndarray) -> torch.Tensor:
        """Return a copy of some rows' elements, end to end."""
        return self._gather(self.values, spans)

    def release(self, slots: np.ndarray) -> None:
        """Make the rows in distinct slots empty."""
        self._state[_USED] -= int(self.lengths[slots].sum())
        self.lengths[slots] = 0

    def sweep(self, removed: np.ndarray, tally: int) -> None:
        """Release the removed rows, unless none has been since the last time."""
        if self._state[_SWEPT] != tally:
            self.release(np.flatnonzero(np.logical_and(removed, self.lengths)))
            self._state[_SWEPT] = tally

    def count_swept(self, before: int, tally: int) -> None:
        """Hear that the rows which were removed since the tally was `before` are released."""
        if self._state[_SWEPT] == before:
            self._state[_SWEPT] = tally

    def append(self, rows: Ragged) -> np.ndarray:
        """Store flat rows that fit, and return their spans."""
        total, state = len(rows.values), self._state
        if total:
            self._make_way(total)
            self._put(state[_HEAD], rows.values)
        spans = np.empty((len(rows.lengths), 2), np.int64)
        spans[:, START] = state[_HEAD] + rows.lengths.cumsum() - rows.lengths
        spans[:, COUNT] = rows.lengths
        state[_HEAD] += total
        state[_USED] += total
        return spans

    def _put(self, position: int, values: torch.Tensor) -> None:
        start, count = position % self._size, len(values)
        self._state[_FLOOR] = max(self._state[_FLOOR], position + count - self._size)
        new: Any = to_array(values) if isinstance(self._held, np.ndarray) else values
        if (over := start + count - self._size) > 0:
            self._held[:over], new = new[-over:], new[:-over]
        self._held[start : start + count] = new

    def _positions(self, slots: np.ndarray | slice) -> np.ndarray:
        return np.where(self.lengths[slots], self.spans[slots, START], OUT)

    def _make_way(self, total: int) -> None:
        """Move the rows that `total` more elements would come too close to."""
        state, count = self._state, 1
        while self._queue.bound < (limit := state[_HEAD] + total - self._reach):
            slots = self._queue.first(count, self._positions)
            if not len(slots) or self._queue.bound >= limit:
                return
            spans, head = self.spans[slots], state[_HEAD]
            ends = spans[:, COUNT].cumsum()
            before, gap = ends - spans[:, COUNT], spans[0, START] + self._size - head
            count = int(np.count_nonzero((spans[:, START] < limit + before) & (ends <= gap)))
            if count:
                self._put(head, self.read(spans[:count]))
                self.spans[slots[:count], START] = head + before[:count]
                state[_HEAD] = head + int(ends[count - 1])
            else:
                state[_TO], state[_DONE] = head, 0
                state[_MOVING] = int(slots[0]) + 1
                self._finish_move()
            count = 2 * count + 1

    def _finish_move(self) -> None:
        """Move a row onto itself, in steps that can each be done again."""
        state, slot = self._state, self._state[_MOVING] - 1
        start, length = self.spans[slot].tolist()
        while (done := state[_DONE]) < length:
            step = min(length - done, start + self._size - state[_TO])
            self._put(state[_TO] + done, self.read(np.array([[start + done, step]])))
            state[_DONE] = done + step
        self.spans[slot, START], state[_HEAD] = state[_TO], state[_TO] + length
        state[_MOVING] = 0

    def recount(self, written: np.ndarray) -> None:
        """Start from the spans of the slots that are `written`, and make the others empty."""
        self.lengths[np.logical_and(self.lengths, ~written)] = 0
        self._state[_USED], self._state[_SWEPT] = int(self.lengths.sum()), -1
        self._queue = Queue()

    def repair(self) -> np.ndarray:
        """Finish what a killed writer began, and return the slots of the rows that it spoiled."""
        state = self._state
        if 0 < state[_MOVING] <= len(self.spans):
            self._finish_move()
        held = np.flatnonzero(self.lengths)
        state[_HEAD] = int(self.spans[held].sum(1).max(initial=state[_HEAD]))
        return held[self.spans[held, START] < max(state[_FLOOR], state[_HEAD] - self._reach)]

    def is_sound(self) -> bool:
        """Tell whether all rows lie apart, within the ring and within the room."""
        state, spans = self._state, self.spans[self.lengths != 0]
        starts, lengths = spans[spans[:, START].argsort()].T
        head, low = state[_HEAD], max(0, state[_FLOOR], state[_HEAD] - self._reach)
        return bool(
            not state[_MOVING]
            and low <= head < _FAR
            and ((lengths > 0) & (lengths <= self.room) & (starts >= low) & (starts < head)).all()
            and (starts + lengths <= np.append(starts[1:], head)).all()
            and lengths.sum() <= self.room
        )

    def clear(self) -> None:
        """Make every row empty. Positions go on rising, as other processes have queues."""
        state = self._state
        self.recount(np.zeros(len(self.spans), bool))
        state[_MOVING], state[_FLOOR], state[_HEAD] = 0, 0, state[_HEAD] % _FAR
