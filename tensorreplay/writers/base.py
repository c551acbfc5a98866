"""The base class of writers, and the writer that refuses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Self

import torch

from tensorreplay.checkpoint import Persistent
from tensorreplay.storages import Storage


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
    _storage: Storage = None  # type: ignore[assignment]
    _rng: torch.Generator | None = None
    _caches = ("_written",)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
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
        self._storage = storage

    @abstractmethod
    def add(self, data: Any) -> Any:
        """Write one row, and return its index."""

    @abstractmethod
    def extend(self, data: Any) -> torch.Tensor:
        """Write a batch of rows, and return their indices."""

    def generations_of(self, index: Any) -> torch.Tensor:
        """Return how often each slot has been overwritten: -1 if unwritten or not tracked."""
        storage = self._storage
        index = index if isinstance(index, tuple) else torch.as_tensor(index)
        if storage.ndim > 1 and not isinstance(index, tuple) and index.ndim < 2:
            index = (index, *(torch.zeros_like(index),) * (storage.ndim - 1))
        with storage._lock:
            slots, size = storage._slots_of(index), storage._journal.size
            if not (self.tracks_generations and size):
                return torch.full_like(slots, -1)
            found = storage._journal.writes_on(slots.device)[slots.clamp(0, size - 1)] - 1
        return found.masked_fill((slots < 0) | (slots >= size), -1)

    def _empty(self, empty_write_count: bool = True) -> None:
        """Hear that the buffer is about to be emptied."""
        if empty_write_count:
            self._write_count = 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ImmutableDatasetWriter(Writer):
    """Refuses `add`, `extend` and `empty`, to protect a dataset.

    >>> rb = ReplayBuffer(storage=TensorStorage(torch.zeros(3)), writer=ImmutableDatasetWriter())
    >>> rb.add(torch.tensor(1.0))
    Traceback (most recent call last):
    RuntimeError: This dataset doesn't allow writing.
    """

    WRITING_ERR = "This dataset doesn't allow writing."

    def add(self, data: Any) -> Any:
        raise RuntimeError(self.WRITING_ERR)

    def extend(self, data: Any) -> torch.Tensor:
        raise RuntimeError(self.WRITING_ERR)

    def _empty(self, empty_write_count: bool = True) -> None:
        raise RuntimeError(self.WRITING_ERR)
