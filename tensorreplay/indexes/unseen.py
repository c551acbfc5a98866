"""The stored rows that have not been served yet, in the order of their writing."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.indexes.drawable import Sifted
from tensorreplay.journal import CLEARED, CLOCK, LENGTH

_HEAD, _TAIL, _COUNT = range(3)
_SLOT, _STAMP = range(2)


class UnseenIndex(Sifted):
    """A queue of (slot, stamp) pairs, which works with any writer.

    `waiting` says which rows are unseen. A pair whose row was overwritten no longer has the
    journal's stamp, and is skipped when its turn comes. In a subset, `held` has instead the
    unseen rows that are outside it, as an edit may yet bring them in.
    """

    _caches = ("_ends", "_waiting", "_held", "_queue")
    carried = ("waiting", "held")

    def _bind(self) -> None:
        super()._bind()
        self._ends = self._arena.counters("ends", 3, role=Role.DERIVED)
        self._waiting, self._held = self._array("waiting", np.bool_), self._array("held", np.bool_)
        self._queue = self._array("queue", np.int64).reshape(-1, 2)

    def _restored(self) -> None:
        self._requeue(self.seen[0])

    def count(self) -> int:
        """Return how many rows are unseen."""
        self.catch_up()
        return 0 if self._early[0] else self._ends[_COUNT]

    def take(self, count: int, newest: bool) -> np.ndarray:
        """Mark as seen, and return, up to `count` of the oldest or newest unseen slots."""
        ends, missing = self._ends, min(count, self.count())
        found, reach = [np.zeros(0, np.int64)], missing
        ends[_COUNT] -= missing
        while missing:
            queue = self._queue[ends[_HEAD] : ends[_TAIL]]
            pairs = (queue[::-1] if newest else queue)[:reach]
            live = self._is_live(pairs).nonzero()[0][:missing]
            found.append(pairs[live, _SLOT])
            self._waiting[found[-1]] = False
            missing, reach = missing - len(live), 2 * reach
            passed = len(pairs) if missing else int(live[-1]) + 1
            ends[_TAIL if newest else _HEAD] += -passed if newest else passed
        return np.concatenate(found)

    def give_back(self, slots: np.ndarray) -> None:
        """Make the last rows that `take` has just given, oldest first, unseen again."""
        ends, stamps = self._ends, self.storage.journal.stamps[slots]
        self._queue[ends[_HEAD] - len(slots) : ends[_HEAD]] = np.stack([slots, stamps], 1)
        self._waiting[slots] = True
        ends[_HEAD] -= len(slots)
        ends[_COUNT] += len(slots)

    def _is_live(self, pairs: np.ndarray) -> np.ndarray:
        live: np.ndarray = self.storage.journal.stamps[pairs[:, _SLOT]] == pairs[:, _STAMP]
        return live & self._waiting[pairs[:, _SLOT]]

    def apply(self, entries: np.ndarray) -> bool:
        journal, ends = self.storage.journal, self._ends
        if len(self._waiting) < journal.size:
            return False
        # An entry's tick is its row's stamp, unless a later entry has replaced that row.
        ticks = np.arange(self.seen[0] + 1, self.seen[0] + 1 + len(entries))
        current = (entries >= 0) & (entries < journal.header[LENGTH])
        current &= journal.stamps.take(entries, mode="clip") == ticks
        slots, stamps = entries[current], ticks[current]
        ends[_COUNT] += len(slots) - int(np.count_nonzero(self._waiting[slots]))
        self._waiting[slots] = True
        room = self._queue[ends[_TAIL] : ends[_TAIL] + len(slots)]
        if len(room) < len(slots):
            self._requeue(journal.header[CLOCK])
        else:
            room[:, _SLOT], room[:, _STAMP] = slots, stamps
            ends[_TAIL] += len(slots)
        return True

    def make_room_early(self, lengths: Mapping[str, int]) -> bool:
        self._allocate(max(lengths.values()))
        return True

    def _allocate(self, size: int) -> None:
        if len(self._waiting) < size:
            # The spare quarter spreads the cost of `_requeue` over that many writes.
            queue = ArraySpec((size + size // 4 + 64, 2), torch.int64, Role.DERIVED)
            self._arena.allocate({"queue": queue})
            self._grow("waiting", size, torch.bool)
        if self.subset is not None:
            self._make_held()

    def rebuild(self) -> None:
        journal = self.storage.journal
        self._allocate(journal.size)
        if self.seen[0] < journal.header[CLEARED]:
            self._waiting[:] = self._held[:] = False
        self._waiting[journal.written_since(self.seen[0])] = True
        self._requeue(journal.header[CLOCK])

    def sift(self, slots: np.ndarray, allowed: np.ndarray) -> None:
        barred = np.unique(slots[~allowed & self._waiting[slots]])
        self._waiting[barred] = False
        self._ends[_COUNT] -= len(barred)
        if self.subset is not None:
            self._make_held()
            back = slots[allowed & self._held[slots] & ~self._waiting[slots]]
            self._held[barred], self._held[slots[allowed]] = True, False
            if len(back):
                self._waiting[back] = True
                self._requeue(self.storage.journal.header[CLOCK])

    def _make_held(self) -> None:
        self._grow("held", len(self._waiting), torch.bool)

    def _requeue(self, tick: int) -> None:
        """Queue the unseen rows written up to `tick`. Catching up brings in the later ones."""
        slots = self._waiting.nonzero()[0]
        if len(slots):
            stamps = self.storage.journal.stamps
            slots = slots[slots < self.storage.journal.header[LENGTH]]
            slots = slots[stamps[slots] <= tick]
            slots = slots[stamps[slots].argsort(kind="stable")]
            self._waiting[:] = False
            self._waiting[slots] = True
            self._queue[: len(slots), _SLOT] = slots
            self._queue[: len(slots), _STAMP] = stamps[slots]
        self._ends[_HEAD], self._ends[_TAIL], self._ends[_COUNT] = 0, len(slots), len(slots)

    def check(self) -> None:
        count = self.count()
        pairs = self._queue[self._ends[_HEAD] : self._ends[_TAIL]]
        live = pairs[self._is_live(pairs), _SLOT]
        assert count == len(live) and sorted(live) == list(self._waiting.nonzero()[0])
        assert (np.diff(pairs[:, _STAMP]) > 0).all()
