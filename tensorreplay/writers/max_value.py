"""The writer that keeps the best rows."""

from __future__ import annotations

import heapq
import math
from typing import Any

import numpy as np

from tensorreplay.arena import Part
from tensorreplay.checks import is_overridden
from tensorreplay.indexes.scores import Reader, ScoreIndex, all_rows, given_rows
from tensorreplay.schema import show_key
from tensorreplay.storages import Storage
from tensorreplay.writers.selective import REJECTED, SelectiveWriter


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
        self, rank_key: Any = None, reduction: str = "sum", *, mask_key: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        key = ("next", "reward") if rank_key is None else rank_key
        self._scores = ScoreIndex(key, reduction, mask_key)
        self._rank_key, self._reduction = self._scores.key, reduction
        self._custom_slots = is_overridden(self, "get_insert_index")

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "scores": self._scores}

    def register_storage(self, storage: Storage) -> None:
        super().register_storage(storage)
        storage._label()
        self._scores.follow(storage)

    def get_insert_index(self, data: Any) -> int | None:
        """Give one row its slot and return that, or None if the row is rejected.

        The row is stored there at once. A subclass may override this to choose slots itself.
        """
        with self._storage._lock:
            slot = int(self._admit(data, False)[0])
        return None if slot == REJECTED else slot

    def _offer(self, data: Any, batched: bool) -> np.ndarray:
        if not self._custom_slots:
            return self._admit(data, batched)
        slots = np.full(len(data) if batched else 1, REJECTED)
        for number, row in enumerate(data if batched else [data]):
            if (slot := self.get_insert_index(row)) is not None:
                slots[slots == slot], slots[number] = REJECTED, slot
                self._store(row, False, slots[number : number + 1])
        return slots

    def _admit(self, data: Any, batched: bool) -> np.ndarray:
        """Rank some rows, store those that get in, and return each one's slot."""
        slots, admitted = self._place(self._rank(given_rows(data, batched)))
        self._store(data, batched, slots)
        self._written[0] += admitted
        return slots

    def _check(self, data: Any, batched: bool) -> None:
        """Raise if these rows cannot be ranked."""
        self._rank(given_rows(data, batched))

    def _worth(self, saved: Storage) -> np.ndarray:
        """Rank the rows of a checkpoint, for a load into fewer slots to keep the best."""
        return np.fmax(self._scores.scores_of(all_rows(saved)), -np.inf)

    def _rank(self, readers: list[Reader]) -> list[float]:
        scores: list[float] = self._scores.scores_of(readers).tolist()
        if any(map(math.isnan, scores)):
            raise ValueError(f"the rank {show_key(self._rank_key)} is NaN")
        return scores

    def _worst(self, count: int) -> list[tuple[float, int]]:
        """Return a heap of the (score, slot) pairs that `count` new rows could evict."""
        if len(self._storage) + count <= self._storage.max_size:
            return []
        values, places = self._scores.lowest(count)
        return list(zip(values.tolist(), places.tolist(), strict=True))

    def _place(self, scores: list[float]) -> tuple[np.ndarray, int]:
        """Return each row's slot, and how many got in even if only for a while."""
        length, capacity = len(self._storage), self._storage.max_size
        worst = self._worst(len(scores))
        slots = [REJECTED] * len(scores)
        holders: dict[int, int] = {}
        admitted = 0
        for row, score in enumerate(scores):
            if length < capacity:
                slot, length = length, length + 1
                heapq.heappush(worst, (score, slot))
            elif score > worst[0][0]:
                slot = heapq.heapreplace(worst, (score, worst[0][1]))[1]
            else:
                continue
            if slot in holders:
                slots[holders[slot]] = REJECTED
            holders[slot], slots[row] = row, slot
            admitted += 1
        return np.array(slots, np.int64), admitted

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rank_key={self._rank_key}, reduction={self._reduction})"
