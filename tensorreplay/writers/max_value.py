"""The writer that keeps the best rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorreplay.arena import Part
from tensorreplay.checks import is_overridden
from tensorreplay.indexes.scores import Reader, ScoreIndex, all_rows, given_rows
from tensorreplay.schema import NestedKey, as_key, show_key
from tensorreplay.storages import Storage
from tensorreplay.transaction import Pending, unchecked
from tensorreplay.writers.base import REJECTED, SelectiveWriter, only_slot


class TensorDictMaxValueWriter(SelectiveWriter):
    """Keeps the rows with the highest `reduction` of `rank_key`, ("next", "reward") by default.

    Once the storage is full, a row must beat the worst stored one, which it replaces. A rejected
    row's index is -1, or None from `add`. Trajectories of unlike lengths go into a list storage
    as they are, or into any storage padded, with `mask_key` true on their real steps.

    >>> writer = TensorDictMaxValueWriter(rank_key="score")
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(2), writer=writer)
    >>> rb.extend(TensorDict(score=[3, 2, 1, 5], batch_size=[4]))
    tensor([ 0, -1, -1,  1])
    >>> rb["score"]
    tensor([3, 5])
    """

    def __init__(
        self,
        rank_key: NestedKey | None = None,
        reduction: str = "sum",
        compilable: bool = False,
        *,
        mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__(compilable)
        key = ("next", "reward") if rank_key is None else rank_key
        self._scores = ScoreIndex(key, reduction, mask_key)
        self._rank_key, self._reduction = as_key(key), reduction
        self._custom_slots = is_overridden(self, "get_insert_index")

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "scores": self._scores}

    def register_storage(self, storage: Storage) -> None:
        super().register_storage(storage)
        self._storage.show_index()
        self._scores.follow(self._storage)

    def get_insert_index(self, data: Any) -> int | None:
        """Give one row its slot and return that, or None if the row is rejected.

        The row is stored there at once. A subclass may override this to choose slots itself.
        """
        with self._storage.mutex:
            return only_slot(self._admit(data, False).commit())

    def _offer(self, data: Any, batched: bool) -> Pending[np.ndarray]:
        if self._custom_slots:
            return unchecked(lambda: self._place_each(data if batched else [data]))
        return self._admit(data, batched)

    def _place_each(self, rows: Any) -> np.ndarray:
        slots = np.full(len(rows), REJECTED)
        for number, row in enumerate(rows):
            if (slot := self.get_insert_index(row)) is not None:
                slots[slots == slot], slots[number] = REJECTED, slot
                with self._storage.mutex:
                    self._store(row, False, slots[number : number + 1], 0).commit()
        return slots

    def _admit(self, data: Any, batched: bool) -> Pending[np.ndarray]:
        """Rank some rows, and prepare those that get in."""
        slots, admitted = self._scores.admit(self._rank(given_rows(data, batched)))
        return self._store(data, batched, slots, admitted)

    def rank_saved(self, saved: Storage) -> np.ndarray:
        ranks, removed = self._scores.scores_of(all_rows(saved)), saved.journal.removed
        ranks[ranks != ranks] = -np.inf
        return ranks if removed is None else np.where(removed[: len(ranks)], -np.inf, ranks)

    def _rank(self, readers: list[Reader]) -> np.ndarray:
        scores = self._scores.scores_of(readers)
        if any(map(math.isnan, scores.tolist())):
            raise ValueError(f"the rank {show_key(self._scores.key)} is NaN")
        return scores

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rank_key={self._rank_key}, reduction={self._reduction})"
