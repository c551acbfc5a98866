"""How often each stored row has been drawn."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import torch

from tensorreplay.indexes.base import Index
from tensorreplay.journal import CLEARED, LENGTH
from tensorreplay.kernels import drawable_kernels


class DrawCounts(Index):
    """A new row starts at 0."""

    carried: ClassVar[tuple[str, ...]] = ("draws",)
    _caches = ("_draws",)
    _expendable = True

    def _bind(self) -> None:
        super()._bind()
        self._draws = self._array("draws", np.int32)

    def add(self, slots: np.ndarray) -> None:
        """Count a draw of each of some flat slots."""
        self.catch_up()
        drawable_kernels().add_one(self._draws, slots)

    def counts(self) -> np.ndarray:
        """Return the live counts of the stored rows."""
        self.catch_up()
        return self._draws[: self.storage.journal.header[LENGTH]]

    def make_room(self, slots: int) -> bool:
        self._grow("draws", slots, torch.int32)
        return True

    def apply(self, entries: np.ndarray) -> bool:
        self.make_room(self.storage.journal.size)
        self._draws[entries[entries >= 0]] = 0
        return True

    def rebuild(self) -> None:
        journal = self.storage.journal
        self.make_room(journal.size)
        emptied = self.seen[0] < journal.header[CLEARED]
        self._draws[self._draws.nonzero() if emptied else journal.written_since(self.seen[0])] = 0

    def check(self) -> None:
        assert len(self.counts()) == len(self.storage) and (self.counts() >= 0).all()
