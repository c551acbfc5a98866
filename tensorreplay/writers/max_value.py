"""The writer that keeps the best rows."""

from __future__ import annotations

import heapq
import math
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection

from tensorreplay.arena import Part
from tensorreplay.indexes import ScoreIndex
from tensorreplay.reductions import check_reduction, reduce_rows
from tensorreplay.schema import as_path, show_key
from tensorreplay.storages import Storage
from tensorreplay.writers.base import Writer


class TensorDictMaxValueWriter(Writer):
    """Keeps the rows with the highest `reduction` of `rank_key`, ("next", "reward") by default.

    Once the storage is full, a row must beat the worst stored one, which it replaces. A rejected
    row's index is -1, or None from `add`.

    >>> writer = TensorDictMaxValueWriter(rank_key="score")
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(2), writer=writer)
    >>> rb.extend(TensorDict(score=[3, 2, 1, 5], batch_size=[4]))
    tensor([ 0, -1, -1,  1])
    >>> rb["score"]
    tensor([3, 5])
    """

    def __init__(self, rank_key: Any = None, reduction: str = "sum", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._rank_key = as_path(("next", "reward") if rank_key is None else rank_key)
        self._reduction = check_reduction(reduction)
        self._scores = ScoreIndex(self._rank_key, self._reduction)

    def _parts(self) -> dict[str, Part]:
        return {"scores": self._scores}

    def register_storage(self, storage: Storage) -> None:
        if storage.ndim > 1:
            raise ValueError(
                f"{type(self).__name__} needs a one-dimensional storage. To rank whole "
                "trajectories, write each as one row."
            )
        super().register_storage(storage)
        storage._label()
        self._scores.follow(storage)

    def add(self, data: Any) -> int | None:
        with self._storage._lock:
            slots, admitted = self._place(self._rank(data, 0))
            if not admitted:
                return None
            self._storage.set(int(slots[0]), data)
            self._written[0] += 1
        return int(slots[0])

    def extend(self, data: Any) -> torch.Tensor:
        with self._storage._lock:
            slots, admitted = self._place(self._rank(data, 1))
            kept = np.flatnonzero(slots >= 0)
            if len(kept):
                rows = data if len(kept) == len(slots) else data[torch.from_numpy(kept)]
                self._storage.set(slots[kept], rows)
            self._written[0] += admitted
        return torch.from_numpy(slots)

    def _rank(self, data: Any, lead: int) -> list[float]:
        """Return the score of each row of `data`, which has `lead` dimensions of rows."""
        if not is_tensor_collection(data):
            raise RuntimeError(
                f"only TensorDicts and tensorclasses can be ranked, got {type(data).__name__}"
            )
        if lead and isinstance(data, LazyStackedTensorDict):
            return [self._rank(row, 0)[0] for row in data.unbind(0)]
        values = data.get(self._rank_key, None)
        if values is None:
            raise KeyError(f"the rank {show_key(self._rank_key)} is missing from the data")
        scores = reduce_rows(values, len(data) if lead else 1, self._reduction).double().tolist()
        if any(map(math.isnan, scores)):
            raise ValueError(f"the rank {show_key(self._rank_key)} is NaN")
        return scores

    def _place(self, scores: list[float]) -> tuple[np.ndarray, int]:
        """Return each row's slot, or -1, and how many got in even if only for a while."""
        length, capacity = len(self._storage), self._storage.max_size
        worst: list[tuple[float, int]] = []
        if length + len(scores) > capacity:
            values, places = self._scores.lowest(len(scores))
            worst = list(zip(values.tolist(), places.tolist(), strict=True))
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
            holders[slot] = row
            admitted += 1
        slots = np.full(len(scores), -1)
        slots[list(holders.values())] = list(holders)
        return slots, admitted

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rank_key={self._rank_key}, reduction={self._reduction})"
