"""Slices drawn by priority."""

from __future__ import annotations

from typing import Any, SupportsFloat, SupportsInt, Unpack

import numpy as np
import torch

from tensorreplay.arena.signatures import takes_options
from tensorreplay.errors import warn
from tensorreplay.indexes.priority import SliceStarts
from tensorreplay.kernels import episode_kernels
from tensorreplay.kernels.contract import no_mass_error
from tensorreplay.samplers.base import Mass
from tensorreplay.samplers.prioritized import PrioritizedSampler
from tensorreplay.samplers.slices import SliceOptions, SliceSampler, as_span
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import WEIGHT


class PrioritizedSliceSampler(SliceSampler, PrioritizedSampler):
    """Draws a slice in proportion to the mass of its first row, whose weight all its rows carry.

    It takes the options of `PrioritizedSampler` and `SliceSampler`. Slices cannot overhang an
    episode's start. At its end, `span=True` leaves at least 2 rows, and a number at least
    `slice_len - span`.

    >>> sampler = PrioritizedSliceSampler(9, alpha=1, beta=1, eps=0, slice_len=2)
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler)
    >>> index = rb.extend(TensorDict(episode=torch.zeros(4), batch_size=[4]))
    >>> rb.update_priority(index, [0, 1, 0, 9])  # No slice of 2 starts at the last row.
    >>> rb.sample(4)["index"].flatten()
    tensor([1, 2, 1, 2])
    """

    requires_shared_state = True
    priority_index: SliceStarts

    @takes_options(SliceSampler.__init__)
    def __init__(
        self,
        max_capacity: SupportsInt,
        alpha: SupportsFloat,
        beta: SupportsFloat,
        eps: SupportsFloat = 1e-8,
        dtype: torch.dtype = torch.float,
        reduction: str = "max",
        *,
        max_priority_within_buffer: bool = False,
        **options: Unpack[SliceOptions],
    ) -> None:
        SliceSampler.__init__(self, **options)
        PrioritizedSampler.__init__(self, max_capacity, alpha, beta, eps, dtype, reduction)
        self.priority_index = SliceStarts(alpha, beta, eps, max_priority_within_buffer)
        if self.span[0]:
            warn(
                "Left spanning is disabled for PrioritizedSliceSampler: a slice that began before "
                "its episode would have no first row to take a priority from."
            )
            self.span = (0, self.span[1])

    def priority_mass(self, storage: Storage, length: int | None = None) -> Mass:
        mass = super().priority_mass(storage)
        if not (length and mass.total):
            return mass
        total, starts = self._mass_of_starts(length), super()._count_slices(self._least(length))
        return mass._replace(
            total=total, rows=starts, lightest=self.priority_index.lightest_start()
        )

    def _least(self, length: int) -> int:
        """Return how many rows of its episode a start needs."""
        right = as_span(self.span, length)[1] if self.span[1] else 0
        return min(2, length) if right is True else length - right

    def _mass_of_starts(self, length: int) -> float:
        least = self._least(length)
        return self.priority_index.total(self.episode_index, least, not self.strict_length)

    def _count_slices(self, length: int) -> int:
        return max(1, super()._count_slices(length)) if self._mass_of_starts(length) else 0

    def _draw_runs(self, length: int, count: int) -> tuple[np.ndarray, dict[Any, np.ndarray]]:
        if not self._mass_of_starts(length):
            raise no_mass_error() if super()._count_slices(length) else self._too_short(length)
        slots, weights = self.priority_index.draw_starts(self.random_stream, count, self.dtype)
        runs = np.empty((2, count), np.int64)
        episode_kernels().runs_from(self.episode_index.table, slots, length, runs)
        return runs, {WEIGHT: weights}

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, alpha={self.alpha}, beta={self.beta}, eps={self.eps})"
