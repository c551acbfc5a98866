"""The writer that keeps a uniform sample of everything it has been given."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import CPU, Part, RandomStream
from tensorreplay.journal import CLOCK
from tensorreplay.storages import Storage
from tensorreplay.transaction import Pending
from tensorreplay.writers.base import REJECTED, SelectiveWriter

_RESOLUTION = 2**53


class ReservoirWriter(SelectiveWriter):
    """Fills the storage, then gives every row ever written the same chance to be in it.

    A rejected row's index is -1, or None from `add`. It draws with the buffer's `generator`.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(3), writer=ReservoirWriter())
    >>> kept = rb.extend(torch.arange(100)) >= 0
    >>> len(rb), int(kept.sum())
    (3, 3)
    """

    _caches = ("_offered",)
    _renamed: ClassVar[dict[str, str]] = {"_stream": "random_stream"}

    def __init__(self) -> None:
        super().__init__()
        self.random_stream = RandomStream()
        self._bind()

    def _bind(self) -> None:
        super()._bind()
        self._offered = self._arena.counters("offered", 1)

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "stream": self.random_stream}

    @property
    def _rng(self) -> torch.Generator | None:
        return self.random_stream.generator

    @_rng.setter
    def _rng(self, generator: torch.Generator | None) -> None:
        self.random_stream.generator = generator

    def rank_saved(self, saved: Storage) -> np.ndarray:
        """Rank at random, so that the rows that stay are a uniform sample too."""
        return np.random.default_rng(saved.journal.header[CLOCK]).random(len(saved))

    def _offer(self, data: Any, batched: bool) -> Pending[np.ndarray]:
        count = self._count_rows(data) if batched else 1
        length, capacity = len(self._storage), self._storage.max_size
        before = length if length < capacity else max(length, self._offered[0])
        slots = np.arange(before, before + count)
        late = slots[max(0, capacity - before) :]
        admitted = count - len(late)
        undraw = self.random_stream.bookmark()
        if len(late):
            draws = kernels.backend_for(CPU).uniform(
                self.random_stream, len(late), _RESOLUTION, CPU
            )
            late[:] = draws.numpy() / _RESOLUTION * (late + 1)
            late[late >= capacity] = REJECTED
            admitted += int(np.count_nonzero(late != REJECTED))
            if admitted > 1:  # Of the rows that drew one slot, the last stays.
                places, last = np.unique(slots[::-1], return_index=True)
                slots[:] = REJECTED
                slots[count - 1 - last] = places
        try:
            stored = self._store(data, batched, slots, admitted)
        except BaseException:
            undraw()
            raise

        def commit() -> np.ndarray:
            self._offered[0] = before + count
            return stored.commit()

        def abandon() -> None:
            stored.abandon()
            undraw()

        return Pending(commit, abandon, stored.fallible)
