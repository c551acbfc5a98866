"""The stored rows that have not been served yet, in the order of their writing."""

from __future__ import annotations

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.indexes.base import Index
from tensorreplay.storages.journal import CLEARED, LENGTH

_HEAD, _TAIL, _COUNT = range(3)
_SLOT, _STAMP = range(2)


class UnseenIndex(Index):
    """A queue of (slot, stamp) pairs, which works with any writer.

    `waiting` holds the journal's stamp of each unseen row, and 0 for any other. A pair whose
    row was overwritten no longer matches it, and is skipped when its turn comes.
    """

    _caches = ("_ends", "_waiting", "_queue")
    _stamped = ("waiting",)

    def _bind(self) -> None:
        super()._bind()
        arena = self._arena
        self._ends = arena.counters("ends", 3)
        known = "waiting" in arena
        self._waiting = arena.array("waiting") if known else np.zeros(0, np.int64)
        self._queue = arena.array("queue") if known else np.zeros((0, 2), np.int64)

    def _restored(self) -> None:
        self._requeue()

    def count(self) -> int:
        """Return how many rows are unseen."""
        self.catch_up()
        return self._ends[_COUNT]  # type: ignore[no-any-return]

    def take(self, count: int, newest: bool) -> np.ndarray:
        """Mark as seen, and return, up to `count` of the oldest or newest unseen slots."""
        ends, missing = self._ends, min(count, self.count())
        found, reach = [np.zeros(0, np.int64)], missing
        ends[_COUNT] -= missing
        while missing:
            queue = self._queue[ends[_HEAD] : ends[_TAIL]]
            pairs = (queue[::-1] if newest else queue)[:reach]
            live = (self._waiting[pairs[:, _SLOT]] == pairs[:, _STAMP]).nonzero()[0][:missing]
            found.append(pairs[live, _SLOT])
            self._waiting[found[-1]] = 0
            missing, reach = missing - len(live), 2 * reach
            passed = len(pairs) if missing else int(live[-1]) + 1
            ends[_TAIL if newest else _HEAD] += -passed if newest else passed
        return np.concatenate(found)

    def apply(self, entries: np.ndarray) -> bool:
        journal, ends = self.storage._journal, self._ends
        if len(self._waiting) < journal.size:
            return False
        # An entry's tick is its row's stamp, unless a later entry has replaced that row.
        ticks = np.arange(self._seen[0] + 1, self._seen[0] + 1 + len(entries))
        current = (entries >= 0) & (entries < journal.header[LENGTH])
        current &= journal.stamps.take(entries, mode="clip") == ticks
        slots, stamps = entries[current], ticks[current]
        ends[_COUNT] += len(slots) - int(np.count_nonzero(self._waiting[slots]))
        self._waiting[slots] = stamps
        room = self._queue[ends[_TAIL] : ends[_TAIL] + len(slots)]
        if len(room) < len(slots):
            self._requeue()
        else:
            room[:, _SLOT], room[:, _STAMP] = slots, stamps
            ends[_TAIL] += len(slots)
        return True

    def rebuild(self) -> None:
        journal, old = self.storage._journal, self._waiting
        if len(old) < journal.size:
            # The spare quarter spreads the cost of `_requeue` over that many writes.
            room = journal.size + journal.size // 4 + 64
            self._arena.allocate(
                {
                    "waiting": ArraySpec((journal.size,), torch.int64, Role.ROWS),
                    "queue": ArraySpec((room, 2), torch.int64, Role.DERIVED),
                }
            )
            self._bind()
            self._waiting[: len(old)] = old
        if self._seen[0] < journal.header[CLEARED]:
            self._waiting[:] = 0
        fresh = journal.written_since(self._seen[0])
        self._waiting[fresh] = journal.stamps[fresh]
        self._requeue()

    def _requeue(self) -> None:
        if len(self._waiting):
            self._waiting[self.storage._header[LENGTH] :] = 0
        slots = self._waiting.nonzero()[0]
        slots = slots[self._waiting[slots].argsort(kind="stable")]
        self._queue[: len(slots), _SLOT] = slots
        self._queue[: len(slots), _STAMP] = self._waiting[slots]
        self._ends[_HEAD], self._ends[_TAIL], self._ends[_COUNT] = 0, len(slots), len(slots)

    def check(self) -> None:
        count = self.count()
        pairs = self._queue[self._ends[_HEAD] : self._ends[_TAIL]]
        live = pairs[self._waiting[pairs[:, _SLOT]] == pairs[:, _STAMP]]
        assert count == len(live) == np.count_nonzero(self._waiting)
        assert (np.diff(pairs[:, _STAMP]) > 0).all()
        assert (self.storage._journal.stamps[live[:, _SLOT]] == live[:, _STAMP]).all()
