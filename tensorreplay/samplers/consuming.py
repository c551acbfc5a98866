"""The sampler that uses rows up."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch

from tensorreplay.arena import Part
from tensorreplay.checks import positive_int
from tensorreplay.indexes import updates
from tensorreplay.indexes.consumption import ConsumptionIndex
from tensorreplay.samplers.base import DrawTraits, Info, Sampler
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
    _renamed: ClassVar[dict[str, str]] = {"_index": "consumption_index"}
    consumption_index: ConsumptionIndex
    draw_traits = DrawTraits(trusted=True)

    def __init__(self, max_sample_count: int = 1) -> None:
        self.max_sample_count = positive_int("max_sample_count", max_sample_count)
        self.consumption_index = ConsumptionIndex()
        self._bind()

    def _bind(self) -> None:
        self._ran_out = self._arena.counters("ran_out", 1)

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "consumption": self.consumption_index}

    def use_storage(self, storage: Storage) -> None:
        if storage.ndim != 1:
            raise ValueError(
                f"ConsumingSampler only supports 1-dimensional storages, got ndim={storage.ndim}"
            )
        super().use_storage(storage)

    def live_length(self, storage: Storage) -> int:
        with self._meet(storage).mutex:
            return self.consumption_index.live()

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        return self.live_length(storage)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        with (storage := self._meet(storage)).mutex:
            live = self.live_length(storage)
            if not live:
                self.ran_out = True
                raise RuntimeError("Cannot sample from an empty storage: no unused row is left.")
            positions = self.random_stream.numpy_generator().choice(
                live, min(live, batch_size), replace=False
            )
            slots = self.consumption_index.use(positions.astype(np.int64), self.max_sample_count)
            self.ran_out = not self.consumption_index.live()
        return torch.from_numpy(slots).to(storage.grid.device), {}

    def mark_update(self, index: int | torch.Tensor, *, storage: Storage | None = None) -> None:
        """Let rows be drawn `max_sample_count` more times."""
        storage = self.consumption_index.storage if storage is None else self._meet(storage)
        with storage.mutex:
            self.live_length(storage)
            self.consumption_index.revive(
                updates.as_slots(index, storage).reshape(-1).numpy(force=True)
            )

    @property
    def ran_out(self) -> bool:
        """Whether the last batch used up the last row, and none has come since."""
        return bool(self._ran_out[0]) and not self.live_length(self.consumption_index.storage)

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self._ran_out[0] = bool(value)

    def _empty(self) -> None:
        self.ran_out = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_sample_count={self.max_sample_count})"

    def _pop_consumed_indices(self, *args: object) -> None:
        """Refuse TorchRL's buffer, which asks for this."""
        raise TypeError("tensorreplay's ConsumingSampler needs one of tensorreplay's buffers")

    _num_sampleable = _pop_consumed_indices
