"""Which rows may still be drawn, and which have been used up."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.indexes.drawable import Sifted
from tensorreplay.journal import CLEARED

_LIVE, _HEAD, _TAIL = range(3)
_ARRAYS = ("uses", "places", "pool", "queue")


class ConsumptionIndex(Sifted):
    """`pool` lists the live slots, and `queue` the spent ones, oldest first.

    A slot's `places` entry is 1 + its position in the pool, -1 - its position in the queue, or 0
    if it is in neither. A queue entry that `places` does not point to has been written again.
    """

    carried = ("uses",)
    _caches = ("_state", "_uses", "_places", "_pool", "_queue")
    limit = 0
    """The draws after which a row stays retired, even if an edit brings it into the subset."""

    def _bind(self) -> None:
        super()._bind()
        self._state = self._arena.counters("state", 3)
        arrays = (self._array(name, np.int64) for name in _ARRAYS)
        self._uses, self._places, self._pool, self._queue = arrays

    def live(self) -> int:
        """Return how many rows may be drawn."""
        self.catch_up()
        return 0 if self._early[0] else self._state[_LIVE]

    def draws_of_live_rows(self) -> int:
        """Return how often the rows that may be drawn have been already, in all."""
        return int(self._uses[self._pool[: self.live()]].sum())

    def use(self, positions: np.ndarray, limit: int) -> np.ndarray:
        """Count a draw of distinct positions below `live()`, and return their slots."""
        slots = self._pool[positions]
        self._uses[slots] += 1
        spent = self._uses[slots] >= limit
        self._retire(slots[spent], positions[spent])
        return slots

    def are_live(self, slots: np.ndarray) -> np.ndarray:
        """Tell which of some stored rows may be drawn."""
        self.catch_up()
        return self._places[slots] > 0

    def count_draws(self, slots: np.ndarray, times: int) -> None:
        """Count draws of distinct live slots, and journal those that this retires."""
        if len(slots):
            spent = slots[self._uses[slots] + times >= self.limit]
            self.storage.journal.edit(spent)
            self._uses[slots] += times
            self._retire_live(spent)

    def give_back(self, slots: np.ndarray) -> None:
        """Take back the last draw of these rows, which nobody was served."""
        self.storage.journal.edit(slots)  # For the group indexes of every process.
        np.subtract.at(self._uses, slots, 1)
        self._admit(slots)

    def spent(self, count: int) -> np.ndarray:
        """Return up to `count` spent slots, oldest first. They stay spent until written."""
        self.catch_up()
        state, reach = self._state, count
        if self._early[0]:
            return np.zeros(0, np.int64)
        while True:
            end = min(state[_TAIL], state[_HEAD] + reach)
            found = self._queued(state[_HEAD], end)
            state[_HEAD] = int(found[0]) if len(found) else end
            if len(found) >= count or end == state[_TAIL]:
                return self._queue[found[:count]]
            reach *= 2

    def revive(self, slots: np.ndarray) -> None:
        """Make stored rows as good as new."""
        slots = slots[(slots >= 0) & (slots < len(self.storage))]
        self._uses[slots] = 0
        self._admit(slots)

    def _admit(self, slots: np.ndarray) -> None:
        joining = np.unique(slots[self._places[slots] <= 0])
        start = self._state[_LIVE]
        self._seat(joining, np.arange(start, start + len(joining)))
        self._state[_LIVE] += len(joining)

    def apply(self, entries: np.ndarray) -> bool:
        self._allocate(self.storage.journal.size)
        self.revive(entries)
        return True

    def rebuild(self) -> None:
        journal, seen = self.storage.journal, self.seen[0]
        self._allocate(self.storage.journal.size)
        if seen < journal.header[CLEARED]:
            self._places[:] = self._arena.array("state")[:] = 0
            seen = -1
        self.revive(journal.written_since(seen))

    def sift(self, slots: np.ndarray, allowed: np.ndarray) -> None:
        self._retire_live(slots[~allowed])
        if self.subset is not None:
            self._admit(slots[allowed & (self._uses[slots] < self.limit)])

    def retire_used(self, limit: int) -> None:
        """Retire the rows that have had `limit` draws, as those that have moved may have."""
        pool = self._pool[: self._state[_LIVE]]
        self._retire_live(pool[self._uses[pool] >= limit])

    def _retire_live(self, slots: np.ndarray) -> None:
        slots = np.unique(slots[self._places[slots] > 0])
        self._retire(slots, self._places[slots] - 1)

    def _restored(self) -> None:
        """The state may be that of more rows or fewer, if it was loaded without them."""
        if self.seen[0] >= 0:
            length = len(self.storage)
            self._allocate(self.storage.journal.size)
            gone = length + np.flatnonzero(self._places[length:])
            self._retire_live(gone)
            self._places[gone] = 0
            self.revive(np.flatnonzero(self._places[:length] == 0))

    def _after_load(self, exact: bool) -> None:
        super()._after_load(exact)
        if not (exact or self.awaits_rows):
            self.catch_up()  # Rows that were removed before the load come before later ones.

    def make_room_early(self, lengths: Mapping[str, int]) -> bool:
        self._allocate(lengths.get("queue", 0) // 2)
        return True

    def _allocate(self, size: int) -> None:
        if size > len(self._uses):
            old = self._uses, self._places, self._pool, self._queue
            rows = ArraySpec((size,), torch.int64, Role.ROWS)
            queue = ArraySpec((2 * size,), torch.int64)
            self._arena.allocate({"uses": rows, "places": rows, "pool": rows, "queue": queue})
            for name, values in zip(_ARRAYS, old, strict=True):
                self._arena.array(name)[: len(values)] = values
            self._bind()

    def _seat(self, slots: np.ndarray, positions: np.ndarray) -> None:
        self._pool[positions] = slots
        self._places[slots] = positions + 1

    def _queued(self, start: int, end: int) -> np.ndarray:
        positions = np.arange(start, end)
        return positions[self._places[self._queue[start:end]] == ~positions]

    def _retire(self, slots: np.ndarray, positions: np.ndarray) -> None:
        state = self._state
        left = state[_LIVE] - len(slots)
        self._places[slots] = 0
        last = self._pool[left : state[_LIVE]]
        self._seat(last[self._places[last] > 0], positions[positions < left])
        state[_LIVE] = left
        if state[_TAIL] + len(slots) > len(self._queue):
            slots = np.concatenate([self._queue[self._queued(state[_HEAD], state[_TAIL])], slots])
            state[_HEAD] = state[_TAIL] = 0
        places = np.arange(state[_TAIL], state[_TAIL] + len(slots))
        self._queue[places], self._places[slots] = slots, ~places
        state[_TAIL] += len(slots)

    def check(self) -> None:
        live, length = self.live(), len(self.storage)
        pool = self._pool[:live]
        assert (self._places[pool] == np.arange(1, live + 1)).all()
        assert sorted([*pool, *self.spent(length + 1)]) == list(range(length))
