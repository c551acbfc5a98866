"""Writers that overwrite the oldest row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorreplay.checks import is_overridden
from tensorreplay.indexes.consumption import ConsumptionIndex
from tensorreplay.journal import CURSOR
from tensorreplay.storages import Storage
from tensorreplay.transaction import Pending, unchecked
from tensorreplay.writers.base import Writer


@functools.lru_cache(maxsize=4)
def _first_steps(steps: int, lanes: tuple[int, ...]) -> np.ndarray:
    """Return the coordinates of every row of a grid's first time steps."""
    return np.indices((steps, *lanes), np.int64).reshape(1 + len(lanes), -1).T.copy()


class RoundRobinWriter(Writer):
    """Writes at the storage's ring cursor, which all of its writers share. The default writer.

    With `track_generations`, uniform samples carry `index_generation` too.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(2), writer=RoundRobinWriter())
    >>> [rb.add(torch.tensor(value)) for value in range(3)], rb[:]
    ([0, 1, 0], tensor([2, 1]))
    """

    follows_ring = True
    _vacancies: ConsumptionIndex | None = None
    """With a consuming sampler, what knows the slots to fill before those at the cursor."""
    _early_cursor = 0
    """The cursor, until there is a storage to hold it."""

    def __init__(self, compilable: bool = False, *, track_generations: bool = False) -> None:
        super().__init__(compilable)
        self.tracks_generations = track_generations

    @property
    def _cursor(self) -> int:
        """The next position along the storage's first dimension."""
        storage = self._storage
        if storage is None:
            return self._early_cursor
        return storage.journal.header[CURSOR] // storage.grid.width

    @_cursor.setter
    def _cursor(self, value: int) -> None:
        storage = self._storage
        if storage is None:
            self._early_cursor = int(value)
        else:
            position = int(value) * storage.grid.width
            if not 0 <= position < storage.max_size:
                raise IndexError(f"cursor {value} is out of range for {storage.grid.shape[0]} rows")
            storage.journal.header[CURSOR] = min(position, len(storage))

    def register_storage(self, storage: Storage) -> None:
        super().register_storage(storage)
        if self._early_cursor:
            self._cursor = vars(self).pop("_early_cursor")

    def _saved_state(self) -> int | None:
        return self._early_cursor or None

    def _load_state(self, state: Any, on_failure: Callable[[Callable[[], Any]], None]) -> None:
        on_failure(functools.partial(setattr, self, "_cursor", self._cursor))
        self._cursor = state

    def _empty(self, empty_write_count: bool = True) -> None:
        super()._empty(empty_write_count)
        self._early_cursor = 0

    def refill_from(self, consumption: ConsumptionIndex | None) -> None:
        if not callable(self.write_at):
            super().refill_from(consumption)
        self._vacancies = consumption

    def add(self, data: Any) -> Any:
        storage = self._storage
        if self._vacancies is None:
            slot = storage.add_unguarded(data, self._written)
            if slot is not None:
                return slot
        with storage.mutex:
            if self._vacancies is not None:
                return self.prepare_rows(data, False).commit()
            return self._appended(False, storage.append_rows(data, False))

    def extend(self, data: Any) -> torch.Tensor:
        storage = self._storage
        with storage.mutex:
            if self._vacancies is not None:
                return self.prepare_rows(data, True).commit()
            return self._appended(True, storage.append_rows(data, True))

    def extend_turned(self, data: Any) -> torch.Tensor | None:
        """Do `extend` for a batch of [environments, time], if the storage can take it as it is."""
        with self._storage.mutex:
            run = self._storage.append_turned(data)
            return None if run is None else self._appended(True, run)

    def prepare_rows(self, data: Any, batched: bool) -> Pending[Any]:
        if self._vacancies is not None:
            count = self._count_rows(data) if batched else 1
            if len(spent := self._vacancies.spent(count)):
                return (
                    self._refill(spent, count, data) if batched else self._at(int(spent[0]), data)
                )
        pending = self._storage.prepare_append(data, batched)
        return pending.then(functools.partial(self._appended, batched))

    def _appended(self, batched: bool, run: tuple[int, int]) -> Any:
        """Count a run of slots, given by its start and length, and return their index."""
        grid = self._storage.grid
        self._written[0] += run[1] // grid.width
        if grid.ndim == 1:
            return torch.from_numpy(grid.ring(*run)) if batched else run[0]
        if not run[1]:
            return torch.zeros(0, grid.ndim, dtype=torch.int64)
        first, steps = run[0] // grid.width, run[1] // grid.width
        index = _first_steps(steps, grid.shape[1:]).copy()
        index[:, 0] += first
        if first + steps > grid.shape[0]:
            index[:, 0] %= grid.shape[0]
        return torch.from_numpy(index)

    def _refill(self, spent: np.ndarray, count: int, data: Any) -> Pending[torch.Tensor]:
        """Write to `spent` slots, and the other rows from the cursor on, passing over those."""
        capacity, cursor = self._storage.max_size, self._storage.journal.header[CURSOR]
        steps = np.arange(count)
        steps = steps[(steps >= capacity) | ~np.isin((cursor + steps) % capacity, spent)]
        ring = (cursor + steps[: count - len(spent)]) % capacity

        def move_on(index: torch.Tensor) -> torch.Tensor:
            if len(ring):
                self._cursor = (int(ring[-1]) + 1) % capacity
            return index

        return self._at(torch.from_numpy(np.concatenate([spent, ring])), data).then(move_on)

    def _at(self, index: Any, data: Any) -> Pending[Any]:
        if is_overridden(self, "write_at"):
            return unchecked(lambda: self.write_at(index, data))
        return self._prepare_at(index, data)

    def write_at(self, index: Any, data: Any) -> Any:
        """Write new rows at `index`, counting them as written, and return it."""
        with self._storage.mutex:
            return self._prepare_at(index, data).commit()

    def _prepare_at(self, index: Any, data: Any) -> Pending[Any]:
        def count(_: None) -> Any:
            self._written[0] += torch.as_tensor(index).numel()
            return index

        return self._storage.prepare_set(index, self._as_new(data)).then(count)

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
        self._storage.show_index()
