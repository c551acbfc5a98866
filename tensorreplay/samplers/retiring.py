"""What the samplers share whose rows get used up, or go stale."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np
import torch

from tensorreplay.arena import Part, RandomStream
from tensorreplay.checks import positive_int
from tensorreplay.indexes import updates
from tensorreplay.indexes.consumption import ConsumptionIndex
from tensorreplay.indexes.groups import GroupIndex
from tensorreplay.samplers.base import Sampler
from tensorreplay.storages import Storage

_VERSION, _LIMIT = range(2)


class RetiringSampler(Sampler):
    """A sampler that retires a row after `max_sample_count` draws, unless that is None."""

    max_sample_count: int | None = None
    _caches: ClassVar[tuple[str, ...]] = ("_ran_out",)
    _ran_out: memoryview | None = None
    """The batch size that the last draw left no rows for, or 0."""

    def retire_after(self, limit: int) -> None:
        """Take on a `max_sample_count`, which cannot change once there is one, or a storage."""
        if self.max_sample_count == (limit := positive_int("max_sample_count", limit)):
            return
        if self.max_sample_count is not None or self._source is not None:
            raise ValueError(
                f"consume_after_n_samples={limit} conflicts with the sampler's "
                f"max_sample_count={self.max_sample_count}: give the buffer a new sampler"
            )
        self.consumption_index = ConsumptionIndex()
        self.max_sample_count = self.consumption_index.limit = limit
        self._bind()

    def _bind(self) -> None:
        if self.consumption_index is not None:
            self._ran_out = self._arena.counters("ran_out", 1)

    def _parts(self) -> dict[str, Part]:
        index = self.consumption_index
        return super()._parts() | ({} if index is None else {"consumption": index})

    def _restored(self) -> None:
        if self.consumption_index is not None and self.max_sample_count:
            self.consumption_index.retire_used(self.max_sample_count)

    def use_storage(self, storage: Storage) -> None:
        if self.consumption_index is not None and storage.ndim != 1:
            raise ValueError(
                f"a {type(self).__name__} that retires rows only supports 1-dimensional "
                f"storages, got ndim={storage.ndim}"
            )
        super().use_storage(storage)

    def live_length(self, storage: Storage) -> int:
        if self.consumption_index is None:
            return super().live_length(storage)
        with self._meet(storage).mutex:
            return self.consumption_index.live()

    def mark_update(self, index: int | torch.Tensor, *, storage: Storage | None = None) -> None:
        """Let retired rows be drawn `max_sample_count` more times."""
        consumption = self.consumption_index
        if consumption is None:
            return super().mark_update(index, storage=storage)
        storage = self._source if storage is None else self._meet(storage)
        if storage is None:
            return None
        with storage.mutex:
            consumption.catch_up()
            slots = updates.as_slots(index, storage).reshape(-1).numpy(force=True)
            slots = slots[(slots >= 0) & (slots < len(storage))]
            if (drawable := self.drawable(storage)) is not None:
                slots = slots[drawable.flags[slots]]
            storage.journal.edit(slots)  # For the group indexes of every process.
            consumption.revive(slots)

    @property
    def ran_out(self) -> bool:
        """Whether the last batch left no rows for another, and none have come since."""
        size = 0 if self._ran_out is None else self._ran_out[0]
        return bool(size) and self._source is not None and not self.can_sample(self._source, size)

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        if self._ran_out is not None:
            self._ran_out[0] = self.draw_traits.unit * bool(value)

    def _empty(self) -> None:
        super()._empty()
        self.ran_out = False


class VersionedSampler(RetiringSampler):
    """One that also knows each row's policy version, if it has `_versions`, and the learner's.

    Where rows are retired, so are the stale ones, which would otherwise keep their slots.
    """

    _caches = ("_settings",)
    _versions: GroupIndex | None = None
    _spends = True
    """False in the twin that draws for evaluation."""

    def _bound_staleness(self, versions: GroupIndex, max_staleness: int) -> None:
        self._versions = versions
        self._bind()
        self.max_staleness = max_staleness
        self._given_settings = {"max_staleness": self.max_staleness}

    def retire_after(self, limit: int) -> None:
        super().retire_after(limit)
        self._arguments[1]["max_sample_count"] = self.max_sample_count  # For subsets and loads.
        for part in self._parts().values():
            if isinstance(part, GroupIndex):
                part.among = self.consumption_index

    def _bind(self) -> None:
        super()._bind()
        self._settings = self._arena.counters("settings", 2)

    @property
    def consumer_version(self) -> int:
        """The learner's policy version."""
        return self._settings[_VERSION]

    @consumer_version.setter
    def consumer_version(self, value: int) -> None:
        self._settings[_VERSION] = int(value)
        if self.consumption_index is not None and self._source is not None:
            self.live_length(self._source)  # So that the very next write gets the stale slots.

    def increment_consumer_version(self) -> None:
        """Add one to `consumer_version`."""
        with self._locked():
            self.consumer_version += 1

    @property
    def max_staleness(self) -> int:
        """The most staleness that a drawn row may have. A negative number means any."""
        return -1 if self._versions is None else self._settings[_LIMIT]

    @max_staleness.setter
    def max_staleness(self, value: int) -> None:
        if self._versions is None:
            raise AttributeError("this sampler reads no versions: make it with a max_staleness")
        self._settings[_LIMIT] = int(value)

    @property
    def _oldest_version(self) -> float:
        return -math.inf if self.max_staleness < 0 else self.consumer_version - self.max_staleness

    def live_length(self, storage: Storage) -> int:
        if self.consumption_index is not None and self._versions is not None:
            with self._meet(storage).mutex:
                stale = self._versions.between(-math.inf, self._oldest_version)
                self.consumption_index.count_draws(stale, self.consumption_index.limit)
        return super().live_length(storage)

    def can_fill(self, storage: Storage, rows: int) -> bool:
        enough = self.consumption_index is None or self.live_length(storage) >= rows
        return enough and self.can_sample(storage, rows)

    def for_evaluation(self, stream: RandomStream) -> Sampler:
        twin = super().for_evaluation(stream)
        vars(twin)["_spends"] = False
        return twin

    def _spend(self, storage: Storage, slots: np.ndarray, batch_size: int) -> None:
        """Count a batch against its rows, once each however often it has them."""
        if self.consumption_index is not None and self._ran_out is not None and self._spends:
            self.consumption_index.count_draws(np.unique(slots), 1)
            self._ran_out[0] = 0 if self.can_sample(storage, batch_size) else batch_size

    def _empty(self) -> None:
        super()._empty()
        self._settings[_VERSION] = 0
