"""The writer that keeps a uniform sample of everything it has been given."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import CPU, Part, RandomStream
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.storages import Storage
from tensorreplay.storages.journal import CLOCK
from tensorreplay.writers.selective import REJECTED, SelectiveWriter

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

    def __init__(self) -> None:
        super().__init__()
        self._stream = RandomStream()
        self._bind()

    def _bind(self) -> None:
        super()._bind()
        self._offered = self._arena.counters("offered", 1)

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "stream": self._stream}

    @property
    def _rng(self) -> torch.Generator | None:
        return self._stream.generator

    @_rng.setter
    def _rng(self, generator: torch.Generator | None) -> None:
        self._stream.generator = generator

    def _worth(self, saved: Storage) -> np.ndarray:
        """Rank the rows of a checkpoint at random, for a load into fewer slots to stay uniform."""
        return np.random.default_rng(saved._header[CLOCK]).random(len(saved))

    def _offer(self, data: Any, batched: bool) -> np.ndarray:
        count = leading_shape(data, 1)[0] if batched else 1
        length, capacity = len(self._storage), self._storage.max_size
        before = length if length < capacity else max(length, self._offered[0])
        slots = np.arange(before, before + count)
        late = slots[max(0, capacity - before) :]
        admitted = count - len(late)
        if len(late):
            draws = kernels.backend_for(CPU).uniform(self._stream, len(late), _RESOLUTION, CPU)
            late[:] = draws.numpy() / _RESOLUTION * (late + 1)
            late[late >= capacity] = REJECTED
            admitted += int(np.count_nonzero(late != REJECTED))
            if admitted > 1:  # Of the rows that drew one slot, the last stays.
                places, last = np.unique(slots[::-1], return_index=True)
                slots[:] = REJECTED
                slots[count - 1 - last] = places
        self._store(data, batched, slots)
        self._offered[0] = before + count
        self._written[0] += admitted
        return slots
