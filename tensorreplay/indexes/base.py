"""The catching up that all indexes share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Part, Role
from tensorreplay.interrupts import atomic
from tensorreplay.journal import CLEARED, CLOCK, FLOOR, LENGTH
from tensorreplay.storages import Storage

_PIECE = 1 << 16
_AWAITS_ROWS, _FOUND_NONE = 1, 2


class Index(Part, ABC):
    """State derived from a storage's rows. Call `catch_up` under its lock before each use."""

    storage: Storage = None  # type: ignore[assignment]
    """What it follows. None until it is told."""
    carried: ClassVar[tuple[str, ...]] = ()
    """Arrays that cannot be worked out from the rows. A load into other slots carries them over."""
    _part_kind = "index"
    _caches: ClassVar[tuple[str, ...]] = ("seen", "_early")

    def __init__(self) -> None:
        self._bind()
        self.seen[0] = -1

    def _bind(self) -> None:
        self.seen = self._arena.counters("seen", 1)
        """The journal's tick that this index reflects, or -1 for none."""
        self._early = self._arena.counters("early", 1, role=Role.DERIVED)
        if self.seen[0] < -1:
            self.await_rows(self.seen[0])

    def _slot_owner(self) -> Storage | None:
        return self.storage

    def follow(self, storage: Storage) -> None:
        """Index `storage` from now on, starting afresh if it is another one."""
        if self.storage is not None and self.storage is not storage:
            self.seen[0], self._early[0] = -1, False
        self.storage = storage
        if self._early[0] and not len(storage):
            self._early[0] = _FOUND_NONE

    def await_rows(self, tick: int) -> None:
        """Hear that the state was loaded before its storage's rows, which it saw up to `tick`."""
        self.seen[0] = max(tick, -2 - tick)  # Release 0.1.0 stored -2 - tick for such a state.
        early = _AWAITS_ROWS if self.storage is None else _FOUND_NONE
        self._early[0] = early * (self.seen[0] >= 0)

    @property
    def awaits_rows(self) -> bool:
        """Whether a loaded index has to wait for a storage, or for its rows."""
        return self.storage is None or bool(self._early[0])

    def make_room(self, slots: int) -> bool:
        """Allocate the `carried` arrays without a storage, and tell whether that is possible."""
        return False

    def make_room_early(self, lengths: Mapping[str, int]) -> bool:
        """Do the same for saved arrays of these lengths, which come before their rows."""
        return self.make_room(max(lengths.values()))

    def _meet_rows(self) -> None:
        """Fit a state that came first to the rows that are there now."""
        self._restored()

    def _array(self, name: str, dtype: type[np.generic]) -> np.ndarray:
        """Return one of the arena's arrays, which is empty until it is allocated."""
        return self._arena.array(name) if name in self._arena else np.zeros(0, dtype)

    def _grow(self, name: str, slots: int, dtype: torch.dtype) -> None:
        """Give an array with one number a slot at least `slots` of them, keeping its values."""
        old = self._arena.arrays.get(name, ())
        if slots > len(old):
            self._arena.allocate({name: ArraySpec((slots,), dtype, Role.ROWS)})
            self._bind()
            self._arena.array(name)[: len(old)] = old

    def catch_up(self) -> None:
        """Take in every write since the last call."""
        journal = self.storage.journal
        clock = journal.header[CLOCK]
        if self.seen[0] == clock and not self._early[0]:
            return
        with atomic:
            if self._early[0]:
                if not len(self.storage):
                    return
                # Rows that came by writes, and not by a load, are news to the state.
                written = self._early[0] == _FOUND_NONE and journal.header[FLOOR] < self.seen[0]
                self.seen[0] = journal.header[CLEARED] if written else min(self.seen[0], clock)
                self._early[0] = False
                self._meet_rows()
            allowed, entries = self.allowed(), journal.since(self.seen[0])
            if entries is None or not self.apply(entries):
                entries = None
                self.rebuild()
            if allowed is not None:
                for slots in self._changed(entries):
                    self.sift(slots, allowed[slots])
            self.seen[0] = clock

    def _changed(self, entries: np.ndarray | None) -> Iterator[np.ndarray]:
        """Yield the stored slots in journal entries, or with None all of them, in pieces."""
        length = self.storage.journal.header[LENGTH]
        if entries is None:
            for start in range(0, length, _PIECE):
                yield np.arange(start, min(start + _PIECE, length))
        else:
            slots = np.maximum(entries, ~entries)
            yield slots[slots < length]

    def allowed(self) -> np.ndarray | None:
        """Return whether each slot's row may be drawn, or None if nothing bars any."""
        return None

    def sift(self, slots: np.ndarray, allowed: np.ndarray) -> None:
        """Hear which of the rows that were just taken in may be drawn. Slots may repeat."""

    @abstractmethod
    def apply(self, entries: np.ndarray) -> bool:
        """Take in journal entries, oldest first. Return False to ask for a `rebuild` instead."""

    @abstractmethod
    def rebuild(self) -> None:
        """Recompute everything from the storage. `seen` still holds the old tick."""

    @abstractmethod
    def check(self) -> None:
        """Catch up, then raise AssertionError if an invariant does not hold. For tests."""
