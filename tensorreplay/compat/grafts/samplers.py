"""TorchRL's names for a sampler's inner state, which logging and annealing use."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.compat.grafts.base import alias, graft
from tensorreplay.samplers import PrioritizedSampler, SamplerWithoutReplacement
from tensorreplay.samplers.epoch import _SIZE


class Masses:
    """Reads like one of TorchRL's segment trees. Every call scans the rows, so it is for logging.

    >>> rb = PrioritizedReplayBuffer(alpha=1, beta=1, eps=0, storage=LazyTensorStorage(4))
    >>> rb.update_priority(rb.extend(torch.zeros(3)), [2.0, 0.5, 1.0])
    >>> rb.sampler._sum_tree.query(0, 3), rb.sampler._min_tree.query(0, 3), rb.sampler._sum_tree[0]
    (3.5, 0.5, 2.0)
    """

    def __init__(self, sampler: PrioritizedSampler, combine: np.ufunc, unwritten: float) -> None:
        self._sampler, self._combine, self._unwritten = sampler, combine, unwritten

    def _stored(self) -> np.ndarray:
        sampler = self._sampler
        return (sampler.priorities.numpy(force=True) + sampler.eps) ** sampler.alpha

    def _like(self, asked: Any, found: np.ndarray) -> Any:
        """Return `found` as the kind of value that `asked` is."""
        if isinstance(asked, torch.Tensor):
            dtype = self._sampler.dtype if found.dtype.kind == "f" else None
            return torch.as_tensor(found, dtype=dtype, device=asked.device)
        return found if found.ndim else found.item()

    def __len__(self) -> int:
        return self._sampler.max_size

    @property
    def size(self) -> int:
        """The number of slots."""
        return len(self)

    def at(self, index: Any) -> Any:
        """Return the masses of the slots at `index`."""
        slots = torch.as_tensor(index).numpy(force=True)
        if ((slots < 0) | (slots >= len(self))).any():
            raise IndexError(f"index {index} is out of range for {len(self)} slots")
        return self._like(
            index, np.append(self._stored(), self._unwritten).take(slots, mode="clip")
        )

    __getitem__ = at

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("masses follow from the priorities: set those with update_priority")

    def query(self, start: int, end: int) -> float:
        """Return the sum, or the least, of the masses from `start` up to `end`."""
        return float(self._combine.reduce(self._stored()[start:end], initial=self._unwritten))

    def scan_lower_bound(self, mass: Any) -> Any:
        """Return the first slots at which the running sum of masses reaches `mass`."""
        wanted = torch.as_tensor(mass, dtype=torch.float64).numpy(force=True)
        return self._like(mass, np.asarray(self._stored().cumsum().searchsorted(wanted)))


@graft(PrioritizedSampler)
class _PrioritizedSampler:
    _alpha, _beta, _eps = alias("alpha"), alias("beta"), alias("eps")

    @property
    def _sum_tree(self: Any) -> Masses:
        return Masses(self, np.add, 0.0)

    @property
    def _min_tree(self: Any) -> Masses:
        return Masses(self, np.minimum, torch.finfo(self.dtype).max)

    @property
    def _max_priority(self: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The priority that a new row gets, and the slot of the highest one stored."""
        priorities = self.priorities
        if not len(priorities):
            return None, None
        return torch.tensor(self.default_priority, dtype=self.dtype), priorities.argmax()


@graft(SamplerWithoutReplacement)
class _SamplerWithoutReplacement:
    @property
    def len_storage(self: Any) -> int:
        """How many rows, or episodes, the current epoch goes over."""
        return self._epoch._state[_SIZE]
