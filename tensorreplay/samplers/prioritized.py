"""Prioritized experience replay."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, ClassVar, SupportsFloat, SupportsInt

import numpy as np
import torch

from tensorreplay.arena import CPU, Part
from tensorreplay.arena.devices import indexed
from tensorreplay.checks import non_negative, row_count
from tensorreplay.indexes import PriorityIndex, updates
from tensorreplay.indexes.updates import check_reduction
from tensorreplay.kernels.contract import ALPHA, BETA, EPS
from tensorreplay.samplers.base import DrawTraits, Info, Mass, Sampler
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import WEIGHT

_TRAITS = DrawTraits(
    trusted=True, independent=True, exact_info=True, flat_info=True, generations=True
)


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

    _renamed: ClassVar[dict[str, str]] = {"_index": "priority_index"}
    priority_index: PriorityIndex

    def __init__(
        self,
        max_capacity: SupportsInt,
        alpha: SupportsFloat,
        beta: SupportsFloat,
        eps: SupportsFloat = 1e-8,
        dtype: torch.dtype = torch.float,
        reduction: str = "max",
        max_priority_within_buffer: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise NotImplementedError(f"dtype must be torch.float32 or torch.float64, got {dtype}")
        self._max_capacity = row_count("max_capacity", max_capacity)
        self.dtype, self.reduction = dtype, check_reduction(reduction)
        where = None if device is None else indexed(device)
        self.priority_index = PriorityIndex(alpha, beta, eps, max_priority_within_buffer, where)
        self._given_settings = {"alpha": self.alpha, "beta": self.beta, "eps": self.eps}

    @property
    def draw_traits(self) -> DrawTraits:
        return _TRAITS

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "priorities": self.priority_index}

    def _apply_setting(self, name: str, value: Any) -> None:
        if name == "eps":
            with self._locked():
                self.priority_index.settings[EPS] = value
                self.priority_index._restored()
        else:
            setattr(self, name, value)

    def use_storage(self, storage: Storage) -> None:
        super().use_storage(storage)
        for slots, values in vars(self).pop("_early", ()):  # From a pickle of release 0.1.0.
            self.priority_index.update(slots, values)

    @property
    def max_size(self) -> int:
        """The `max_capacity` that was given."""
        return self._max_capacity

    @property
    def device(self) -> torch.device:
        """Where the priorities are kept."""
        return self.priority_index.device

    @property
    def alpha(self) -> float:
        """How strongly priorities count. Setting it reweights the stored rows."""
        return self.priority_index.settings[ALPHA]

    @alpha.setter
    def alpha(self, value: SupportsFloat) -> None:
        with self._locked():
            self.priority_index.set_alpha(value)

    @property
    def beta(self) -> float:
        """How fully the weights correct for prioritization."""
        return self.priority_index.settings[BETA]

    @beta.setter
    def beta(self, value: SupportsFloat) -> None:
        self.priority_index.settings[BETA] = non_negative("beta", value)

    @property
    def eps(self) -> float:
        """What is added to every priority."""
        return self.priority_index.settings[EPS]

    @property
    def default_priority(self) -> float:
        with self._locked():
            return self.priority_index.default()

    @property
    def priorities(self) -> torch.Tensor:
        """A float64 copy of every stored row's priority, by slot. 0 if it may not be drawn."""
        with self._locked():
            return self.priority_index.values().clamp_(min=0)

    def priority_mass(self, storage: Storage, length: int | None = None) -> Mass:
        rows = self.drawable_count(self._meet(storage))
        total, least = self.priority_index.sums()
        return Mass(total, least, rows, self.beta) if rows else Mass()

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        storage = self._meet(storage)
        with storage.mutex:
            self._require_rows(storage)
            slots, weights = self.priority_index.draw(self.random_stream, batch_size, self.dtype)
            device = storage.grid.device
            if device is not CPU or not slots.is_cpu:
                slots, weights = storage.journal.carry(device, slots, weights)
        return storage.grid.index_of(slots), {WEIGHT: weights}

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        """Set priorities, all or none. The last duplicate wins; negative indices are skipped."""
        if storage is not None:
            self._meet(storage)
        with self._locked():
            slots = updates.as_slots(index, self._source).reshape(-1)
            values = updates.per_row(updates.as_values(priority), len(slots), None)
            if self._source is not None:
                return self.priority_index.update(slots, values)
        self.priority_index.update_early(slots, values, self._max_capacity)

    def mark_update(self, index: int | torch.Tensor, *, storage: Storage | None = None) -> None:
        """Give rows the default priority."""
        self._meet_marked(index, storage)
        self.update_priority(index, self.default_priority, storage=storage)

    def __repr__(self) -> str:
        settings = f"alpha={self.alpha}, beta={self.beta}, eps={self.eps}"
        return f"{type(self).__name__}({settings}, reduction={self.reduction})"

    # TorchRL's names for the inner state, which logging and annealing use.

    _alpha, _beta, _eps = alpha, beta, eps

    @property
    def _sum_tree(self) -> Masses:
        return Masses(self, self._locked(), np.add, 0.0)

    @property
    def _min_tree(self) -> Masses:
        return Masses(self, self._locked(), np.minimum, torch.finfo(self.dtype).max)

    @property
    def _max_priority(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The priority that a new row gets, and the slot of the highest one stored."""
        priorities = self.priorities
        if not len(priorities):
            return None, None
        return torch.tensor(self.default_priority, dtype=self.dtype), priorities.argmax()


class Masses:
    """Reads like one of TorchRL's segment trees. Every call scans the rows, so it is for logging.

    >>> rb = PrioritizedReplayBuffer(alpha=1, beta=1, eps=0, storage=LazyTensorStorage(4))
    >>> rb.update_priority(rb.extend(torch.zeros(3)), [2.0, 0.5, 1.0])
    >>> rb.sampler._sum_tree.query(0, 3), rb.sampler._min_tree.query(0, 3), rb.sampler._sum_tree[0]
    (3.5, 0.5, 2.0)
    """

    def __init__(
        self,
        sampler: PrioritizedSampler,
        lock: AbstractContextManager[None],
        combine: np.ufunc,
        unwritten: float,
    ) -> None:
        self._lock = lock
        self._sampler, self._combine, self._unwritten = sampler, combine, unwritten

    def _stored(self) -> np.ndarray:
        index = self._sampler.priority_index
        with self._lock:
            return index.masses_of(index.values().numpy(force=True))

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
        wanted = updates.as_values(mass).numpy(force=True)
        return self._like(mass, np.asarray(self._stored().cumsum().searchsorted(wanted)))
