"""The base classes of writers, and the writer that refuses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np
import torch

from tensorreplay.checkpoint import Persistent
from tensorreplay.errors import warn
from tensorreplay.indexes.consumption import ConsumptionIndex
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.schema.private_api import get_entry, is_tensordict
from tensorreplay.storages import Storage
from tensorreplay.storages.foreign import as_storage
from tensorreplay.storages.labels import INDEX
from tensorreplay.transaction import Pending, unchecked

REJECTED = -1


class Writer(Persistent, ABC):
    """The base class of writers. A subclass defines `add` and `extend` with `_storage.set`.

    >>> class FirstSlot(Writer):
    ...     def add(self, data):
    ...         self._storage.set(0, data)
    ...         return 0
    ...     def extend(self, data):
    ...         return torch.tensor([self.add(row) for row in data])
    >>> rb = ReplayBuffer(storage=LazyTensorStorage(4), writer=FirstSlot())
    >>> rb.extend(torch.tensor([5, 6])), rb[:]
    (tensor([0, 0]), tensor([6]))
    """

    tracks_generations = False
    """Whether samples carry `index_generation` even without priorities."""
    follows_ring: ClassVar[bool] = False
    """Whether rows lie in the order of the storage's ring, with the oldest at its cursor."""
    keeps_order: ClassVar[bool] = True
    """Whether steps that are written one after the other stay neighbours."""
    _part_kind = "writer"
    _storage: Storage = None  # type: ignore[assignment]
    _rng: torch.Generator | None = None
    _caches = ("_written",)

    if not TYPE_CHECKING:  # Checkers go by the constructors.

        def __new__(cls, *args, **kwargs):
            self = super().__new__(cls, *args, **kwargs)
            Writer._bind(self)
            return self

    def __init__(self, compilable: bool = False) -> None:
        self._compilable = compilable

    def _bind(self) -> None:
        self._written = self._arena.counters("written", 1)

    @property
    def _write_count(self) -> int:
        """How many rows this writer has written. With `ndim=2`, how many time steps."""
        return self._written[0]

    @_write_count.setter
    def _write_count(self, value: int) -> None:
        self._written[0] = int(value)

    def register_storage(self, storage: Storage) -> None:
        """Write to `storage` from now on."""
        self._storage = as_storage(self, storage)

    def _slot_owner(self) -> Storage | None:
        return self._storage

    @abstractmethod
    def add(self, data: Any) -> Any:
        """Write one row, and return its index."""

    @abstractmethod
    def extend(self, data: Any) -> torch.Tensor:
        """Write a batch of rows, and return their indices."""

    def prepare_rows(self, data: Any, batched: bool) -> Pending[Any]:
        """Prepare what `extend` does, or without `batched` what `add` does. The lock is held."""
        return unchecked(lambda: self.extend(data) if batched else self.add(data))

    def _count_rows(self, data: Any) -> int:
        if isinstance(data, list):
            return len(data)
        return leading_shape(data, 1, known=self._storage.known_leaves())[0]

    def _as_new(self, data: Any) -> Any:
        """Drop a sample's `index`, with which a row that lands on its own slot would be an edit."""
        indexed = self._storage.shows_index and is_tensordict(data)
        return data.exclude(INDEX) if indexed and get_entry(data, INDEX) is not None else data

    def refill_from(self, consumption: ConsumptionIndex | None) -> None:
        """Write to the slots of used-up rows first, or refuse to."""
        if consumption is not None:
            raise TypeError(
                "a ConsumingSampler requires a writer with a callable write_at, as round-robin "
                f"ones have, to refill used slots; got a {type(self).__name__}"
            )

    def check_order(self, sampler: str) -> None:
        """Warn if the slices that this sampler draws would not be consecutive steps."""
        if not self.keeps_order:
            warn(
                f"a {sampler} takes adjacent slots for consecutive steps, which a "
                f"{type(self).__name__} does not keep, so its slices will join unrelated steps. "
                "Use a RoundRobinWriter, or store each trajectory as one row and draw rows."
            )

    def check_writable(self) -> None:
        """Refuse if the rows are a dataset that must stay as it is."""

    def rank_saved(self, saved: Storage) -> np.ndarray | None:
        """Rank a checkpoint's rows, for a load into fewer slots. None keeps the newest."""
        return None

    def generations_of(self, index: Any) -> torch.Tensor:
        """Return how often each slot has been overwritten: -1 if unwritten or not tracked."""
        storage = self._storage
        index = index if isinstance(index, tuple) else torch.as_tensor(index)
        if storage is None:
            return torch.full_like(torch.as_tensor(index[0] if type(index) is tuple else index), -1)
        if storage.ndim > 1 and not isinstance(index, tuple) and index.ndim < 2:
            index = (index, *(torch.zeros_like(index),) * (storage.ndim - 1))
        with storage.mutex:
            slots, size = storage.grid.slots_of(index), storage.journal.size
            if not (self.tracks_generations and size):
                return torch.full_like(slots, -1)
            found = storage.journal.writes_on(slots.device)[slots.clamp(0, size - 1)] - 1
        return found.masked_fill((slots < 0) | (slots >= size), -1)

    def _empty(self, empty_write_count: bool = True) -> None:
        """Hear that the buffer is about to be emptied."""
        if empty_write_count:
            self._write_count = 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    # What a subclass that was written for TorchRL calls after `_storage.set`.

    def _replicate_index(self, index: Any) -> Any:
        """Return positions in time as the [n, ndim] index of every row written there."""
        grid = self._storage.grid
        if grid.ndim == 1:
            return index
        slots = torch.as_tensor(index).cpu().reshape(-1, 1) * grid.width + torch.arange(grid.width)
        return grid.stacked_index_of(slots.reshape(-1))

    def _mark_update_entities(self, index: Any) -> None:
        """Do nothing: the storage has already told its buffers."""


class ImmutableDatasetWriter(Writer):
    """Refuses `add`, `extend` and `empty`, to protect a dataset.

    >>> rb = ReplayBuffer(storage=TensorStorage(torch.zeros(3)), writer=ImmutableDatasetWriter())
    >>> rb.add(torch.tensor(1.0))
    Traceback (most recent call last):
    RuntimeError: This dataset doesn't allow writing.
    """

    WRITING_ERR = "This dataset doesn't allow writing."
    follows_ring = True

    def check_writable(self) -> NoReturn:
        raise RuntimeError(self.WRITING_ERR)

    def add(self, data: Any) -> Any:
        self.check_writable()

    def extend(self, data: Any) -> torch.Tensor:
        self.check_writable()

    def prepare_rows(self, data: Any, batched: bool) -> Pending[Any]:
        self.check_writable()

    def _empty(self, empty_write_count: bool = True) -> None:
        self.check_writable()


class SelectiveWriter(Writer):
    """A rejected row's index is -1, or None from `add`."""

    keeps_order = False

    def register_storage(self, storage: Storage) -> None:
        if storage.ndim > 1:
            raise ValueError(
                f"{type(self).__name__} needs a one-dimensional storage. To keep whole "
                "trajectories, write each as one row."
            )
        super().register_storage(storage)

    def add(self, data: Any) -> int | None:
        with self._storage.mutex:
            return self.prepare_rows(data, False).commit()

    def extend(self, data: Any) -> torch.Tensor:
        with self._storage.mutex:
            return torch.from_numpy(self._offer(data, True).commit())

    def prepare_rows(self, data: Any, batched: bool) -> Pending[Any]:
        return self._offer(data, batched).then(torch.from_numpy if batched else only_slot)

    @abstractmethod
    def _offer(self, data: Any, batched: bool) -> Pending[np.ndarray]:
        """Choose a slot for each row, and return what `_store` does."""

    def _store(
        self, data: Any, batched: bool, slots: np.ndarray, admitted: int
    ) -> Pending[np.ndarray]:
        """Prepare the rows that got a slot. The commit counts `admitted`, and gives `slots`."""
        storage, kept = self._storage, (slots != REJECTED).nonzero()[0]

        def count(_: None = None) -> np.ndarray:
            self._written[0] += admitted
            return slots

        if not len(kept):
            return Pending(count)
        data = self._as_new(data)
        if not batched:
            return storage.prepare_set(int(slots[0]), data).then(count)
        return storage.prepare_new(slots, data, None if len(kept) == len(slots) else kept).then(
            count
        )


def only_slot(slots: np.ndarray) -> int | None:
    """Return a single row's slot as `add` does."""
    return None if slots[0] == REJECTED else int(slots[0])
