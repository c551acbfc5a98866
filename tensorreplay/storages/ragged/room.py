"""The room of all ragged keys of a storage: which rows fit, and which have to go for them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.errors import SchemaError
from tensorreplay.journal import CLEARED, LENGTH, REMOVED, Journal
from tensorreplay.schema import Path, show_key
from tensorreplay.schema.jagged import jagged
from tensorreplay.schema.ragged import Ragged, flat_only, offsets_on
from tensorreplay.storages.ragged.queue import OUT, Queue
from tensorreplay.storages.ragged.ring import COUNT, Ring


class Fitted(NamedTuple):
    """Rows for distinct `slots` that fit the room. The first `dropped` were emptied for that."""

    rows: dict[Path, Ragged]
    slots: np.ndarray
    dropped: int


class Room:
    """The oldest rows go first. They are removed, and are empty under every ragged key."""

    def __init__(self, journal: Journal, rings: Mapping[Path, Ring]) -> None:
        self._journal, self.rings, self._queue = journal, rings, Queue()

    def fit(
        self, given: dict[Path, Ragged], slots: np.ndarray, kept: slice | np.ndarray, new: bool
    ) -> Fitted:
        """Check the rows that are `kept`, which are `new` or else edits. No row changes."""
        slots, removed, dropped, short = slots[kept], self._journal.removed, 0, False
        filled = True if new or removed is None else removed[slots] == 0
        rows = {path: _only(each, kept, filled) for path, each in given.items()}
        for path, each in rows.items():
            ring, total = self.rings[path], len(each.values)
            if len(given[path].values) > ring.room:
                require_room(path, "a row", int(given[path].lengths.max()), ring.room)
            if total > ring.room:
                if not new:
                    require_room(path, "this update", total, ring.room)
                dropped = max(
                    dropped, 1 + int(each.lengths.cumsum().searchsorted(total - ring.room))
                )
            short = short or (total > ring.free and total > ring.free + ring.lengths[slots].sum())
        if dropped:
            filled = np.arange(len(slots)) >= dropped
            rows = {path: _only(each, slice(None), filled) for path, each in rows.items()}
        if short:
            self._journal.mark(REMOVED)
        return Fitted(rows, slots, dropped)

    def store(self, fitted: Fitted) -> dict[Path, np.ndarray]:
        """Put the elements in their rings, and return the spans that the slots must now get."""
        rows, slots, dropped = fitted
        for path in rows:
            self.rings[path].release(slots)
        wanted = {self.rings[path]: len(each.values) for path, each in rows.items()}
        if dropped:  # Every other row is older than those.
            self._remove(np.setdiff1d(np.flatnonzero(self._ages(slice(None)) != OUT), slots))
        if any(total > ring.free for ring, total in wanted.items()):
            self._evict(wanted, slots)
        return {path: self.rings[path].append(each) for path, each in rows.items()}

    def settle(self, fitted: Fitted) -> None:
        """End a write that is in the journal. A removed row that was written back holds nothing."""
        if fitted.dropped:
            self._remove(fitted.slots[: fitted.dropped])
        removed = self._journal.removed
        if removed is not None and len(gone := fitted.slots[removed[fitted.slots] != 0]):
            self._remove(gone)

    def sweep(self) -> None:
        """Make the rows that a user has removed empty. They are readable until then."""
        if (removed := self._journal.removed) is not None:
            for ring in self.rings.values():
                ring.sweep(removed, self._journal.tally(REMOVED))

    def _evict(self, wanted: dict[Ring, int], spared: np.ndarray) -> None:
        self.sweep()
        count = len(spared) + 1
        while short := {ring: n - ring.free for ring, n in wanted.items() if n > ring.free}:
            oldest = self._queue.first(count, self._ages)
            oldest = oldest[~np.isin(oldest, spared)]
            assert len(oldest), "the rows were checked against the room"
            last = max(ring.lengths[oldest].cumsum().searchsorted(n) for ring, n in short.items())
            self._remove(oldest[: last + 1])
            count *= 2

    def _remove(self, slots: np.ndarray) -> None:
        before = self._journal.tally(REMOVED)
        tally = before + self._journal.remove(slots)
        for ring in self.rings.values():
            ring.release(slots)
            ring.count_swept(before, tally)

    def _written(self) -> np.ndarray:
        """Tell which slots hold a row, counting any past a gap."""
        journal = self._journal
        written = np.arange(journal.size) < journal.header[LENGTH]
        return (
            written if journal.is_implied else written | (journal.stamps > journal.header[CLEARED])
        )

    def _ages(self, slots: np.ndarray | slice) -> np.ndarray:
        journal = self._journal
        stamps = journal.stamps[slots]
        live = stamps > journal.header[CLEARED]
        if journal.removed is not None:
            live &= journal.removed[slots] == 0
        return np.where(live, stamps, OUT)

    def read(
        self, spans: Mapping[Path, torch.Tensor], dtypes: Mapping[Path, torch.dtype | None]
    ) -> dict[Path, torch.Tensor]:
        """Return some keys of one row as plain tensors, or of a batch as jagged ones.

        Torch only combines jagged tensors with the very same offsets, so like ones are shared.
        """
        arrays, found, shared = {path: each.numpy() for path, each in spans.items()}, {}, {}
        for path, array in arrays.items():  # All copies first, as each empties the caches.
            if array.ndim > 2:
                raise flat_only(path, array.shape[:-1])
            values = self.rings[path].read(np.ascontiguousarray(array.reshape(-1, 2)))
            found[path] = values if values.dtype is dtypes[path] else values.to(dtypes[path])
        for path, array in arrays.items():
            if array.ndim == 2:
                if (key := array[:, COUNT].tobytes()) not in shared:
                    shared[key] = offsets_on(found[path].device, array[:, COUNT])
                found[path] = jagged(found[path], *shared[key])
        return found

    def recount(self) -> None:
        """Start from the stored rows' spans, as after a load."""
        self._queue = Queue()
        for ring in self.rings.values():
            ring.recount(self._written())

    def clear(self) -> None:
        """Make every row empty."""
        for ring in self.rings.values():
            ring.clear()

    def repair(self) -> None:
        """Remove the rows that a killed writer had begun to write over."""
        self.recount()
        for ring in self.rings.values():
            self._remove(ring.repair())

    def check(self) -> None:
        """Raise an `IndexError` unless every span is sound."""
        for path, ring in self.rings.items():
            if not ring.is_sound():
                raise IndexError(f"the rows of {show_key(path)} lie outside its room")


def _only(rows: Ragged, kept: np.ndarray | slice, filled: np.ndarray | bool) -> Ragged:
    """Return some of the flattened rows, which are empty but where they are `filled`."""
    lengths = rows.lengths.reshape(-1)
    if filled is True and type(kept) is slice:
        return Ragged(rows.values, lengths)
    spans = np.stack([(lengths.cumsum() - lengths)[kept], lengths[kept] * filled], 1)
    return Ragged(kernels.run_gather(rows.values.device)(rows.values, spans), spans[:, COUNT])


def require_room(path: Path, what: str, needed: int, room: int) -> None:
    """Refuse elements that can never fit."""
    if needed > room:
        raise SchemaError(
            f"{show_key(path)}: {what} has {needed} elements, but ragged= gives the key room for "
            f"only {room} in all"
        )
