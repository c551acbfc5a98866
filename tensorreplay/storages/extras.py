"""What programs and subclasses written for TorchRL ask of a storage. We do not use it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tensorreplay.checks import is_overridden
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.storages.dataset import StorageDataset
from tensorreplay.storages.journal import LAST


class _Derived:
    """A read-only attribute, unless a subclass counts its own rows and so may want the name."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, storage: Any, owner: type | None = None) -> Any:
        if storage is None:
            return self
        return vars(storage)[self._name] if self._name in vars(storage) else self._compute(storage)

    def __set__(self, storage: Any, value: Any) -> None:
        if not (is_overridden(storage, "__len__") or is_overridden(storage, "set")):
            raise AttributeError(f"{self._name} follows from the writes, and cannot be set")
        vars(storage)[self._name] = value


def _last_step(storage: Any) -> int | None:
    last = storage._header[LAST]
    return (last - 1) // math.prod(storage._grid[1:]) if last else None


class StorageExtras:
    """Part of `Storage`."""

    _rng: torch.Generator | None = None
    _len = _Derived(len)
    _len_along_dim0 = _Derived(lambda storage: storage._live_shape()[0])
    _is_full = _Derived(lambda storage: len(storage) >= storage.max_size)
    _last_cursor = _Derived(_last_step)
    _last_cursor_index = _Derived(_last_step)

    @property
    def supports_conditional_update(self) -> bool:
        """Whether a buffer's `update_if_present` can patch these rows."""
        return hasattr(self, "_columns")

    def as_dataset(self: Any) -> StorageDataset:
        """Return the rows as a map-style dataset for a `DataLoader`."""
        return StorageDataset(self)

    def _rand_given_ndim(self: Any, batch_size: int) -> Any:
        """Return a uniform index, as a sampler reports it."""
        device = self._slot_device if self._rng is None else self._rng.device
        slots = torch.randint(len(self), (batch_size,), generator=self._rng, device=device)
        return self._index_of(slots.to(self._slot_device))

    def _max_size_along_dim0(
        self: Any, *, single_data: Any = None, batched_data: Any = None
    ) -> int:
        """Return the capacity in time steps, which before the first write depends on the data."""
        if len(self._grid) == self.ndim:
            return self._grid[0]  # type: ignore[no-any-return]
        if single_data is not None:
            inner = leading_shape(single_data, self.ndim - 1)
        else:
            inner = leading_shape(batched_data, self.ndim)[1:]
        return -(-self.max_size // math.prod(inner))  # type: ignore[no-any-return]
