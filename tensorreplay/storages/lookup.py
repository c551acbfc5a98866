"""Fast, repeated access to a few keys of a storage's rows."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
import torch

from tensorreplay.arena import CPU
from tensorreplay.arena.dtypes import carrier
from tensorreplay.schema import Path
from tensorreplay.schema.transfers import send
from tensorreplay.storages.base import Storage

T = TypeVar("T")


class Lookup(Generic[T]):
    """Keeps something that was worked out from a storage's keys, until its arrays change."""

    _kept: tuple[Storage, int, T] | None = None

    @property
    def was_used(self) -> bool:
        """Whether anything has been found yet."""
        return self._kept is not None

    def get(self, storage: Storage, find: Callable[[Storage], T]) -> T:
        """Return what `find` says of a storage that has rows."""
        storage.current_columns()  # Its owner may have swapped a leaf.
        kept = self._kept
        if kept is None or kept[0] is not storage or kept[1] != storage._arena.version:
            found = find(storage)
            kept = self._kept = (storage, storage._arena.version, found)
        return kept[2]


class Lookups(Generic[T]):
    """The same for several storages, which it does not keep alive."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[weakref.ref[Storage], int, T]] = {}

    def get(self, storage: Storage, find: Callable[[Storage], T]) -> T:
        """Return what `find` says of a storage that has rows."""
        storage.current_columns()
        kept, version = self._kept.get(id(storage)), storage._arena.version
        if kept is None or kept[0]() is not storage or kept[1] != version:
            kept = self._kept[id(storage)] = weakref.ref(storage), version, find(storage)
        return kept[2]


def live_numbers(storage: Storage, path: Path) -> np.ndarray | None:
    """Return the flat column of a leaf with one number a row, if NumPy can read it in place.

    Keep it in a `Lookup`.
    """
    columns = storage.current_columns()
    return None if columns is None else columns.live_numbers(path)


def copied_column(storage: Storage, path: Path, slots: np.ndarray) -> np.ndarray:
    """Return a leaf of the rows in `slots` on the host, from any storage and device."""
    values = storage.read_column(path, torch.from_numpy(slots))
    foreign = carrier(values.dtype)[1] is not values.dtype
    return (values.float() if foreign else values).numpy(force=True)


def on_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `values` as a tensor on `device`, without a copy on the CPU."""
    tensor = torch.from_numpy(values)
    return tensor if device == CPU else send(tensor, device)
