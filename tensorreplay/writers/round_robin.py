"""Writers that overwrite the oldest row."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.indexes.consumption import ConsumptionIndex
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.storages import Storage
from tensorreplay.storages.journal import CURSOR
from tensorreplay.storages.labels import INDEX
from tensorreplay.writers.base import Writer


class RoundRobinWriter(Writer):
    """Writes at the storage's ring cursor, which all of its writers share. The default writer.

    With `track_generations`, uniform samples carry `index_generation` too.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(2), writer=RoundRobinWriter())
    >>> [rb.add(torch.tensor(value)) for value in range(3)], rb[:]
    ([0, 1, 0], tensor([2, 1]))
    """

    _vacancies: ConsumptionIndex | None = None
    """With a consuming sampler, what knows the slots to fill before those at the cursor."""

    def __init__(self, compilable: bool = False, *, track_generations: bool = False) -> None:
        super().__init__(compilable)
        self.tracks_generations = track_generations

    @property
    def _cursor(self) -> int:
        """The next position along the storage's first dimension."""
        storage = self._storage
        return 0 if storage is None else storage._header[CURSOR] // math.prod(storage._grid[1:])

    @_cursor.setter
    def _cursor(self, value: int) -> None:
        storage = self._storage
        if storage is not None:
            position = int(value) * math.prod(storage._grid[1:])
            if not 0 <= position < storage.max_size:
                raise IndexError(f"cursor {value} is out of range for {storage._grid[0]} rows")
            storage._header[CURSOR] = min(position, len(storage))

    def add(self, data: Any) -> Any:
        storage = self._storage
        with storage._lock:
            if self._vacancies is not None and len(spent := self._vacancies.spent(1)):
                return self.write_at(int(spent[0]), data)
            start, count = storage._append(data, False)
            self._written[0] += 1
        return start if storage.ndim == 1 else self._indices(start, count)

    def extend(self, data: Any) -> torch.Tensor:
        storage = self._storage
        with storage._lock:
            if self._vacancies is not None:
                count = len(data) if isinstance(data, list) else leading_shape(data, 1)[0]
                if len(spent := self._vacancies.spent(count)):
                    return self._refill(spent, count, data)
            start, count = storage._append(data, True)
            self._written[0] += (
                count if storage.ndim == 1 else count // math.prod(storage._grid[1:])
            )
        return self._indices(start, count)

    def _refill(self, spent: np.ndarray, count: int, data: Any) -> torch.Tensor:
        """Write to `spent` slots, and the other rows from the cursor on, passing over those."""
        capacity, cursor = self._storage.max_size, self._storage._header[CURSOR]
        steps = np.arange(count)
        steps = steps[(steps >= capacity) | ~np.isin((cursor + steps) % capacity, spent)]
        ring = (cursor + steps[: count - len(spent)]) % capacity
        index: torch.Tensor = self.write_at(torch.from_numpy(np.concatenate([spent, ring])), data)
        if len(ring):
            self._cursor = (int(ring[-1]) + 1) % capacity
        return index

    def write_at(self, index: Any, data: Any) -> Any:
        """Write new rows at `index`, counting them as written, and return it."""
        if self._storage._labelled and isinstance(data, TensorDictBase):
            data = data.exclude(INDEX)  # With it, a sample would count as an edit of its old rows.
        with self._storage._lock:
            self._storage.set(index, data)
            self._written[0] += torch.as_tensor(index).numel()
        return index

    def _indices(self, start: int, count: int) -> torch.Tensor:
        storage = self._storage
        slots = np.arange(start, start + count)
        if start + count > storage.max_size:
            slots %= storage.max_size
        if storage.ndim == 1:
            return torch.from_numpy(slots)
        if not count:
            return torch.zeros(0, storage.ndim, dtype=torch.int64)
        return torch.from_numpy(np.stack(np.unravel_index(slots, storage._grid), -1))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(cursor={self._cursor})"


class TensorDictRoundRobinWriter(RoundRobinWriter):
    """A `RoundRobinWriter` whose rows show their slot under `index`.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(4), writer=TensorDictRoundRobinWriter())
    >>> _ = rb.extend(TensorDict(x=torch.zeros(2), batch_size=[2]))
    >>> rb[:]["index"]
    tensor([0, 1])
    """

    def register_storage(self, storage: Storage) -> None:
        super().register_storage(storage)
        storage._label()
