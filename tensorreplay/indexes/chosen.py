"""The subset that a user has listed, or that a predicate chooses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from tensorreplay.indexes.drawable import Drawable
from tensorreplay.indexes.episodes import read_rows
from tensorreplay.journal import CLEARED, CLOCK

RowPredicate = Callable[[Any], Any]
"""Takes a batch of stored rows, and returns one truth value for each."""

_PIECE_BYTES, _FEW_ROWS = 1 << 24, 256


class Chosen(Drawable):
    """Without a predicate, new rows are left out. With one, it judges new and edited rows."""

    carried: ClassVar[tuple[str, ...]] = ("chosen",)
    _caches = ("_chosen",)

    def __init__(self, where: RowPredicate | None = None, within: Drawable | None = None) -> None:
        self._where = where
        super().__init__(within)

    def _bind(self) -> None:
        super()._bind()
        self._chosen = self._array("chosen", np.bool_)

    @property
    def lineage(self) -> str:
        return f"{super().lineage}/chosen"

    def _needs_saved_state(self) -> str | None:
        if self._where is not None or self.storage.mapped_from:
            return None
        return (
            "the checkpoint does not say which of its rows are in this subset. Load it into the "
            "whole buffer, and then choose them."
        )

    def choose(self, slots: np.ndarray) -> None:
        """Start with these stored rows."""
        self.make_room(self.storage.journal.size)
        self._chosen[slots] = True
        self.seen[0] = self.storage.journal.header[CLOCK]
        super().rebuild()

    def make_room(self, slots: int) -> bool:
        self._grow("chosen", slots, torch.bool)
        return True

    def apply(self, entries: np.ndarray) -> bool:
        if len(self._chosen) < self.storage.journal.size:
            return False
        if self._where is None:
            self._chosen[entries[entries >= 0]] = False
        else:
            for slots in self._changed(entries):
                self._judge(slots, self._where)
        return super().apply(entries)

    def rebuild(self) -> None:
        journal = self.storage.journal
        self.make_room(journal.size)
        if self._where is not None:
            for slots in self._changed(None):
                self._judge(slots, self._where)
        elif self.seen[0] < journal.header[CLEARED]:
            self._chosen[:] = False
        else:
            self._chosen[journal.written_since(self.seen[0])] = False
        super().rebuild()

    def _verdicts(self, slots: np.ndarray) -> np.ndarray:
        return self._candidates(slots) & self._chosen[slots]

    def _judge(self, slots: np.ndarray, where: RowPredicate) -> None:
        columns = self.storage.current_columns()
        step = _FEW_ROWS if columns is None else 1 + _PIECE_BYTES // max(1, columns.row_bytes)
        for start in range(0, len(slots), step):
            some = slots[start : start + step]
            with torch.no_grad():
                verdicts = torch.as_tensor(where(read_rows(self.storage, some)))
            if verdicts.dtype is not torch.bool or verdicts.numel() != len(some):
                raise TypeError(
                    f"a subset's predicate must return one bool for each of the {len(some)} rows "
                    f"that it is given, got {verdicts.dtype} of shape {list(verdicts.shape)}"
                )
            self._chosen[some] = verdicts.numpy(force=True).reshape(-1)
