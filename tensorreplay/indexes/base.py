"""The catching up that all indexes share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from tensorreplay.arena import Part
from tensorreplay.storages import Storage
from tensorreplay.storages.journal import CLOCK


class Index(Part, ABC):
    """State derived from a storage's rows. Call `catch_up` under its lock before each use."""

    storage: Storage
    _caches: ClassVar[tuple[str, ...]] = ("_seen",)
    _carried: ClassVar[tuple[str, ...]] = ()
    """Arrays that cannot be worked out from the rows. A load into other slots carries them over."""

    def __init__(self) -> None:
        self._bind()
        self._seen[0] = -1

    def _bind(self) -> None:
        self._seen = self._arena.counters("seen", 1)
        """The journal's tick that this index reflects, or -1, or -2 - tick while it awaits rows."""

    def follow(self, storage: Storage) -> None:
        """Index `storage` from now on, starting afresh if it is another one."""
        if getattr(self, "storage", storage) is not storage:
            self._seen[0] = -1
        self.storage = storage

    def catch_up(self) -> None:
        """Take in every write since the last call."""
        journal, seen = self.storage._journal, self._seen[0]
        clock = journal.header[CLOCK]
        if seen != clock:
            if seen < -1:
                if not len(self.storage):
                    return
                self._seen[0] = min(-2 - seen, clock)
                self._restored()
                seen = self._seen[0]
            entries = journal.since(seen)
            if entries is None or not self.apply(entries):
                self.rebuild()
            self._seen[0] = clock

    @abstractmethod
    def apply(self, entries: np.ndarray) -> bool:
        """Take in journal entries, oldest first. Return False to ask for a `rebuild` instead."""

    @abstractmethod
    def rebuild(self) -> None:
        """Recompute everything from the storage. `_seen` still holds the old tick."""

    @abstractmethod
    def check(self) -> None:
        """Catch up, then raise AssertionError if an invariant does not hold. For tests."""
