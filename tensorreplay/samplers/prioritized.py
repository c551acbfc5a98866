"""Prioritized experience replay."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from tensorreplay.arena import CPU, Part
from tensorreplay.checks import non_negative, row_count
from tensorreplay.indexes import PriorityIndex
from tensorreplay.kernels.contract import ALPHA, BETA, EPS, slot_error
from tensorreplay.reductions import check_reduction
from tensorreplay.samplers import updates
from tensorreplay.samplers.base import Info, Sampler, stored_rows
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import WEIGHT


class PrioritizedSampler(Sampler):
    """Draws a row in proportion to its mass, (priority + eps) ** alpha.

    Its `priority_weight`, of `dtype`, is (mass / least stored mass) ** -beta. A new row gets the
    highest priority ever seen, or with `max_priority_within_buffer` the highest stored.
    `reduction` makes one priority out of several for a row. The tree is sized by the storage,
    so `max_capacity` only bounds updates made before the sampler has met one.

    >>> rb = ReplayBuffer(sampler=PrioritizedSampler(1000, alpha=1, beta=1, eps=0))
    >>> rb.update_priority(rb.extend(torch.tensor([5, 6])), [0.0, 2.0])
    >>> rb.sample(3), rb.sampler.priorities.tolist()
    (tensor([6, 6, 6]), [0.0, 2.0])
    """

    _needs_generations = True
    _source: Storage | None = None

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float,
        reduction: str = "max",
        max_priority_within_buffer: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise NotImplementedError(f"dtype must be torch.float32 or torch.float64, got {dtype}")
        self._max_capacity = row_count("max_capacity", max_capacity)
        self.dtype, self.reduction = dtype, check_reduction(reduction)
        where = None if device is None else torch.empty(0, device=device).device
        self._index = PriorityIndex(alpha, beta, eps, max_priority_within_buffer, where)
        self._early: list[tuple[torch.Tensor, torch.Tensor]] = []

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "priorities": self._index}

    def _attach(self, storage: Storage) -> None:
        self._source = storage
        self._index.follow(storage)
        early, self._early = self._early, []
        for slots, values in early:
            self._index.update(slots, values)

    @property
    def _lock(self) -> Any:
        return contextlib.nullcontext() if self._source is None else self._source._lock

    @property
    def max_size(self) -> int:
        """The `max_capacity` that was given."""
        return self._max_capacity

    @property
    def device(self) -> torch.device:
        """Where the priorities are kept."""
        return self._index.device

    @property
    def alpha(self) -> float:
        """How strongly priorities count. Setting it reweights the stored rows."""
        return self._index.settings[ALPHA]

    @alpha.setter
    def alpha(self, value: float) -> None:
        with self._lock:
            self._index.set_alpha(value)

    @property
    def beta(self) -> float:
        """How fully the weights correct for prioritization."""
        return self._index.settings[BETA]

    @beta.setter
    def beta(self, value: float) -> None:
        self._index.settings[BETA] = non_negative("beta", value)

    @property
    def eps(self) -> float:
        """What is added to every priority."""
        return self._index.settings[EPS]

    @property
    def default_priority(self) -> float:
        with self._lock:
            return self._index.default()

    @property
    def priorities(self) -> torch.Tensor:
        """A float64 copy of every stored row's priority, by slot."""
        with self._lock:
            tree = None if self._source is None else self._index.current()
            if tree is None or self._source is None:
                return torch.zeros(0, dtype=torch.float64)
            tree.settle()
            return tree.priorities[: len(self._source)].clone()

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        if storage is not self._source:
            self._attach(storage)
        with storage._lock:
            stored_rows(storage)
            slots, weights = self._index.draw(self._stream, batch_size, self.dtype)
        device = storage._slot_device
        if device is not CPU or not slots.is_cpu:
            ahead = slots.is_cpu
            slots, weights = (each.to(device, non_blocking=ahead) for each in (slots, weights))
        return storage._index_of(slots), {WEIGHT: weights}

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        """Set priorities, all or none. The last duplicate wins; negative indices are skipped."""
        if storage is not None and storage is not self._source:
            self._attach(storage)
        with self._lock:
            slots = updates.as_slots(index, self._source).reshape(-1)
            self._update(slots, updates.per_row(updates.as_values(priority), len(slots), None))

    def _update(
        self, slots: torch.Tensor, values: torch.Tensor, generations: torch.Tensor | None = None
    ) -> None:
        """Set one priority per flat slot, under the lock. Entries of an old generation drop out."""
        if self._source is not None:
            self._index.update(slots, values, generations)
            return
        self._index.validate(values)
        if len(slots) and slots.max() >= self._max_capacity:
            raise slot_error(int(slots.max()), self._max_capacity)
        self._early.append((slots.clone(), values.clone()))

    def mark_update(self, index: int | torch.Tensor, *, storage: Storage | None = None) -> None:
        """Give rows the default priority."""
        if storage is not None and storage is not self._source:
            self._attach(storage)
        self.update_priority(index, self.default_priority, storage=storage)

    def __repr__(self) -> str:
        settings = f"alpha={self.alpha}, beta={self.beta}, eps={self.eps}"
        return f"{type(self).__name__}({settings}, reduction={self.reduction})"
