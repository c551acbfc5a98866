"""What programs and subclasses written for TorchRL ask of a storage."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tensorreplay.checks import is_overridden
from tensorreplay.compat.grafts.base import graft
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.storages import Storage, TensorStorage
from tensorreplay.storages.journal import LAST


class _Derived:
    """An attribute that follows from the writes, unless a subclass keeps its own under the name."""

    def __init__(
        self, read: Callable[[Storage], Any], write: Callable[[Storage, Any], None] | None = None
    ) -> None:
        self._read, self._write = read, write

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, storage: Storage | None, owner: type | None = None) -> Any:
        if storage is None:
            return self
        return vars(storage)[self._name] if self._name in vars(storage) else self._read(storage)

    def __set__(self, storage: Storage, value: Any) -> None:
        if is_overridden(storage, "__len__") or self._write is None:
            if not (is_overridden(storage, "__len__") or is_overridden(storage, "set")):
                raise AttributeError(f"{self._name} follows from the writes, and cannot be set")
            vars(storage)[self._name] = value
        else:
            self._write(storage, value)


def set_length(storage: Storage, length: int) -> None:
    """Count just the first `length` slots as stored rows, and write on from there."""
    with storage._lock:
        stored = len(storage)
        if length == stored:
            return
        if not isinstance(storage, TensorStorage) or not storage.initialized or storage._packs:
            raise AttributeError(
                "only a plain tensor storage that has been written has a free _len"
            )
        width = math.prod(storage._grid[1:])
        if not 0 <= length <= storage.max_size or length % width:
            raise ValueError(
                f"_len must be a multiple of {width} from 0 to {storage.max_size}, got {length}"
            )
        storage._settle()
        if length < stored:
            storage._journal.shrink(int(length))
        else:
            storage._journal.append(int(length) - stored, storage.max_size)


def _last_step(storage: Storage) -> int | None:
    last = storage._header[LAST]
    return (last - 1) // math.prod(storage._grid[1:]) if last else None


def _last_steps(storage: Storage) -> torch.Tensor | None:
    """TorchRL has every step of the last write here, and its users take the last of them."""
    last = _last_step(storage)
    return None if last is None else torch.tensor([last])


@graft(Storage)
class _Storage:
    _len = _Derived(len, set_length)
    _len_along_dim0 = _Derived(lambda storage: storage._live_shape()[0])
    _is_full = _Derived(lambda storage: len(storage) >= storage.max_size)
    _last_cursor = _Derived(_last_steps)
    _last_cursor_index = _Derived(_last_step)
    _total_shape = _Derived(lambda storage: torch.Size(storage._grid))

    @property
    def supports_conditional_update(self) -> bool:
        """Whether a buffer's `update_if_present` can patch these rows."""
        return isinstance(self, TensorStorage)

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
            return self._grid[0]
        if single_data is not None:
            inner = leading_shape(single_data, self.ndim - 1)
        else:
            inner = leading_shape(batched_data, self.ndim)[1:]
        return -(-self.max_size // math.prod(inner))
