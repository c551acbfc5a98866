"""Samplers that use rows up, or that serve each new row once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar, SupportsFloat, SupportsInt

import numpy as np
import torch

from tensorreplay.arena import Part, RandomStream
from tensorreplay.indexes.consumption import ConsumptionIndex
from tensorreplay.indexes.unseen import UnseenIndex
from tensorreplay.samplers.base import DrawTraits, Info, Sampler
from tensorreplay.samplers.prioritized import PrioritizedSampler
from tensorreplay.samplers.retiring import RetiringSampler
from tensorreplay.samplers.uniform import RandomSampler
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import StandIn

IS_NEW = "is_new"


class _ServesUnseen(Sampler):
    """Iteration ends when `sample` would fail, and can go on after the next write."""

    requires_shared_state = True
    draw_traits = DrawTraits(trusted=True, runs_dry=True)
    _unseen: UnseenIndex

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "unseen": self._unseen}

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        self._meet(storage)
        return self._unseen.count()

    def _take(self, storage: Storage, count: int, newest: bool) -> torch.Tensor:
        if not self._sampleable_count(storage, count):
            self._require_rows(storage)
            raise RuntimeError("cannot sample: every stored row has been served. Write new ones.")
        return torch.from_numpy(self._unseen.take(count, newest)).to(storage.grid.device)

    @property
    def ran_out(self) -> bool:
        storage = self._source
        if storage is None:
            return True
        with storage.mutex:
            return not self.can_sample(storage, 1)

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        """Iteration asks for a new epoch here, which only a write can begin."""


class FIFOSampler(_ServesUnseen):
    """Serves each row once, oldest first. A batch is short if fewer rows are waiting.

    A row that is overwritten before its turn is lost, which `ListStorage()` never does.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), sampler=FIFOSampler(), batch_size=2)
    >>> _ = rb.extend(torch.arange(3))
    >>> list(rb), rb.can_sample()
    ([tensor([0, 1]), tensor([2])], False)
    """

    _steady_kind = RandomSampler

    def __init__(self) -> None:
        self._unseen = UnseenIndex()

    def undo_draws(self, slots: np.ndarray) -> None:
        self._unseen.give_back(slots)

    def can_fill(self, storage: Storage, rows: int) -> bool:
        return self.can_sample(storage, rows) and self._unseen.count() >= rows

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        with (storage := self._meet(storage)).mutex:
            return storage.grid.index_of(self._take(storage, batch_size, newest=False)), {}


class _MixIn(_ServesUnseen):
    """Puts unseen rows before those that the next sampler class in line draws."""

    _caches = ("_owed",)

    def __init__(self, replay_ratio: float) -> None:
        if not 0 <= replay_ratio <= 1:
            raise ValueError(f"replay_ratio must be from 0 to 1, got {replay_ratio!r}")
        self._ratio, self._unseen = float(replay_ratio), UnseenIndex()
        self._bind()

    def _bind(self) -> None:
        super()._bind()
        self._owed = self._arena.counters("owed", 1, torch.float64)
        """The fraction of a replayed row that rounding has left over."""

    @property
    def draw_traits(self) -> DrawTraits:  # type: ignore[override]
        weighted = self.priority_index is not None
        return DrawTraits(trusted=True, runs_dry=True, generations=weighted, keys=(IS_NEW,))

    @property
    def stand_ins(self) -> Mapping[Any, StandIn]:
        return {IS_NEW: False}

    def for_evaluation(self, stream: RandomStream) -> Sampler:
        """It replays every row, so its batches have the keys of training's."""
        twin = super().for_evaluation(stream)
        vars(twin).update(_ratio=1.0, _owed=np.zeros(1).data)
        return twin

    @property
    def replay_ratio(self) -> float:
        """The share of replayed rows in a batch."""
        return self._ratio

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        if self._ratio == 1:
            return self.drawable_count(storage)
        return super()._sampleable_count(storage, batch_size)

    def can_fill(self, storage: Storage, rows: int) -> bool:
        return self.can_fill_each(storage, rows, 1)

    def can_fill_each(self, storage: Storage, rows: int, times: int) -> bool:
        """Each draw rounds its number of new rows by itself, so they are played through."""
        if (ready := self.can_sample(storage, rows)) and self._ratio < 1:
            unseen, owed = self._unseen.count(), self._owed[0]
            for left in [rows] * times:
                while unseen and left:
                    new, old, owed = self._counts(unseen, left, owed)
                    unseen, left = unseen - new, left - new - old
                if left:
                    return False
        return ready

    def _counts(self, unseen: int, batch_size: int, owed: float) -> tuple[int, int, float]:
        """Return the numbers of new and replayed rows, and what is owed after them."""
        if self._ratio == 1:
            return 0, batch_size, 0.0
        new = min(unseen, max(1, round(batch_size * (1 - self._ratio))))
        if new and new == round(batch_size * (1 - self._ratio)):
            return new, batch_size - new, owed
        owed += new * self._ratio / (1 - self._ratio)
        whole = math.floor(owed + 1e-9)
        return new, min(whole, batch_size - new), max(0.0, owed - whole)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        with (storage := self._meet(storage)).mutex:
            self._require_rows(storage)
            new, old, owed = self._counts(
                self._sampleable_count(storage, 1), batch_size, self._owed[0]
            )
            # At least one, so that the metadata has the same keys in every batch.
            index, info = super().sample(storage, max(1, old))  # type: ignore[safe-super]
            slots = storage.grid.slots_of(index)[:old]
            if self._ratio < 1:
                slots = torch.cat([self._take(storage, new, newest=True), slots])
            self._owed[0] = owed
        info = {key: torch.cat([value.new_ones(new), value[:old]]) for key, value in info.items()}
        info[IS_NEW] = torch.arange(new + old, device=slots.device) < new
        return storage.grid.index_of(slots), info

    def __repr__(self) -> str:
        return f"{type(self).__name__}(replay_ratio={self._ratio})"


class MixInSampler(_MixIn, RandomSampler):
    """Serves the newest unseen rows, with a share `replay_ratio` of uniformly replayed ones.

    `is_new` marks the former. Replayed rows come from the whole storage. With too few unseen
    rows the batch shrinks to keep the ratio, and with none there is no batch.

    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8), sampler=MixInSampler(0.75))
    >>> _ = rb.extend(TensorDict(x=torch.arange(3), batch_size=[3]))
    >>> [rb.sample(8)["is_new"].int().tolist() for _ in range(2)], rb.can_sample(8)
    ([[1, 1, 0, 0, 0, 0, 0, 0], [1, 0, 0, 0]], False)
    """


class PrioritizedMixInSampler(_MixIn, PrioritizedSampler):
    """A `MixInSampler` that replays by priority. A new row's `priority_weight` is 1.

    The arguments after `replay_ratio` are those of `PrioritizedSampler`.

    >>> sampler = PrioritizedMixInSampler(0.75, max_capacity=8, alpha=1, beta=1, eps=0)
    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), sampler=sampler)
    >>> rb.update_priority(rb.extend(torch.tensor([5, 6])), [1.0, 0.0])
    >>> rb.sample(4)
    tensor([6, 5, 5, 5])
    """

    def __init__(
        self,
        replay_ratio: float,
        max_capacity: SupportsInt,
        alpha: SupportsFloat,
        beta: SupportsFloat,
        eps: SupportsFloat = 1e-8,
        dtype: torch.dtype = torch.float,
        reduction: str = "max",
        max_priority_within_buffer: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        settings = max_capacity, alpha, beta, eps, dtype, reduction
        PrioritizedSampler.__init__(self, *settings, max_priority_within_buffer, device)
        super().__init__(replay_ratio)


class ConsumingSampler(RetiringSampler):
    """Draws distinct rows uniformly, and retires a row after `max_sample_count` draws.

    The buffer's length counts the rows that are left, a batch is cut short to that many, and
    new rows take the slots of retired ones first.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), sampler=ConsumingSampler())
    >>> _ = rb.extend(torch.arange(5))
    >>> len(rb.sample(3)), len(rb), len(rb.sample(3)), len(rb)
    (3, 2, 2, 0)
    """

    _renamed: ClassVar[dict[str, str]] = {"_index": "consumption_index"}
    consumption_index: ConsumptionIndex
    max_sample_count: int
    _steady_kind = RandomSampler
    draw_traits = DrawTraits(trusted=True, runs_dry=True)

    def __init__(self, max_sample_count: int = 1) -> None:
        self.retire_after(max_sample_count)

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        return self.live_length(storage)

    def can_fill(self, storage: Storage, rows: int) -> bool:
        live, index = self.live_length(storage), self.consumption_index
        return live >= rows or live * self.max_sample_count - index.draws_of_live_rows() >= rows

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

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_sample_count={self.max_sample_count})"

    def _pop_consumed_indices(self, *args: object) -> None:
        """Refuse TorchRL's buffer, which asks for this."""
        raise TypeError("tensorreplay's ConsumingSampler needs one of tensorreplay's buffers")

    _num_sampleable = _pop_consumed_indices
