"""The sampler that uses rows up."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.arena import Part
from tensorreplay.checks import positive_int
from tensorreplay.indexes.consumption import ConsumptionIndex
from tensorreplay.samplers import updates
from tensorreplay.samplers.base import Info, Sampler
from tensorreplay.storages import Storage


class ConsumingSampler(Sampler):
    """Draws distinct rows uniformly, and retires a row after `max_sample_count` draws.

    The buffer's length counts the rows that are left, a batch is cut short to that many, and
    new rows take the slots of retired ones first.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), sampler=ConsumingSampler())
    >>> _ = rb.extend(torch.arange(5))
    >>> len(rb.sample(3)), len(rb), len(rb.sample(3)), len(rb)
    (3, 2, 2, 0)
    """

    _caches = ("_ran_out",)

    def __init__(self, max_sample_count: int = 1) -> None:
        self.max_sample_count = positive_int("max_sample_count", max_sample_count)
        self._index = ConsumptionIndex()
        self._bind()

    def _bind(self) -> None:
        self._ran_out = self._arena.counters("ran_out", 1)

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "consumption": self._index}

    def _attach(self, storage: Storage) -> None:
        if storage.ndim != 1:
            raise ValueError(
                f"ConsumingSampler only supports 1-dimensional storages, got ndim={storage.ndim}"
            )
        self._index.follow(storage)

    def _length(self, storage: Storage) -> int:
        with storage._lock:
            self._attach(storage)
            return self._index.live()

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        return self._length(storage)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        with storage._lock:
            live = self._length(storage)
            if not live:
                self.ran_out = True
                raise RuntimeError("Cannot sample from an empty storage: no unused row is left.")
            positions = self._stream.numpy_generator().choice(
                live, min(live, batch_size), replace=False
            )
            slots = self._index.use(positions.astype(np.int64), self.max_sample_count)
            self.ran_out = not self._index.live()
        return torch.from_numpy(slots).to(storage._slot_device), {}

    def mark_update(self, index: int | torch.Tensor, *, storage: Storage | None = None) -> None:
        """Let rows be drawn `max_sample_count` more times."""
        storage = self._index.storage if storage is None else storage
        with storage._lock:
            self._length(storage)
            self._index.revive(updates.as_slots(index, storage).reshape(-1).numpy(force=True))

    @property
    def ran_out(self) -> bool:
        """Whether the last batch used up the last row, and none has come since."""
        return bool(self._ran_out[0]) and not self._length(self._index.storage)

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self._ran_out[0] = bool(value)

    def _empty(self) -> None:
        self.ran_out = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_sample_count={self.max_sample_count})"
