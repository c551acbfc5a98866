"""What a mixture asks of the members: their sizes, their readiness, and their priority mass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorreplay.ensemble.parts import StorageEnsemble
from tensorreplay.ensemble.splitting import Mass
from tensorreplay.ensemble.weights import SAMPLEABLE, SIZE, tempered
from tensorreplay.samplers import PrioritizedSampler, RandomSampler


class Sources:
    """The samplers of a `SamplerEnsemble`, each with its storage. A member is known by its place."""

    def __init__(self, owner: Any, storage: StorageEnsemble) -> None:
        if len(owner) != len(storage):
            raise ValueError(f"got {len(owner)} samplers for {len(storage)} storages")
        self.owner, self.samplers, self.storages = owner, owner._samplers, storage._storages
        self.nested = [
            place for place, each in enumerate(self.storages) if isinstance(each, StorageEnsemble)
        ]

    def inner(self, place: int) -> Sources:
        """Return the sources of a member that is itself an ensemble."""
        return self.samplers[place]._over(self.storages[place])  # type: ignore[no-any-return]

    def unit(self) -> int:
        """Return the fewest rows that are whole slices for every member."""
        units = [slice_unit(s) for s in self.samplers if type(s) is not RandomSampler]
        return math.lcm(*units, *(self.inner(place).unit() for place in self.nested))

    def sizes(self) -> np.ndarray:
        """Return how many rows each member stores."""
        sizes = np.fromiter(map(len, self.storages), np.int64, len(self.storages))
        for place in self.nested:
            sizes[place] = self.inner(place).sizes().sum()
        return sizes

    def fault(self, place: int, count: int) -> str | None:
        """Say why a member cannot serve `count` rows, or return None if it can."""
        sampler, storage, least = self.samplers[place], self.storages[place], self.owner.min_rows
        if type(sampler) is RandomSampler and len(storage) >= least:
            return None
        with storage._lock:
            inner = self.inner(place) if place in self.nested else None
            size = len(storage) if inner is None else int(inner.sizes().sum())
            if not size:
                return "is empty"
            if size < least:
                return f"has {size} rows, and min_rows is {least}"
            if inner is not None:
                ready = sampler._mix.can_fill(inner, count, stacked=False)
            else:
                ready = sampler.can_sample(storage, count)
        return None if ready else f"cannot serve {count} rows from the {size} that it has"

    def require(self, places: Sequence[int], counts: Sequence[int]) -> None:
        """Raise if one of these members is short, so that no other draws in vain."""
        for place, count in zip(places, counts, strict=True):
            fault = self.fault(place, count)
            if fault is not None:
                raise RuntimeError(
                    f"Cannot sample: member {self.owner._labels[place]!r} {fault}. "
                    "With on_short='skip' the ensemble goes on without it."
                )

    def short(self, counts: np.ndarray) -> np.ndarray:
        """Tell for each member whether it cannot serve its count. A count of 0 is not asked."""
        asked = enumerate(counts.tolist())
        return np.array(
            [count and self.fault(place, count) is not None for place, count in asked], bool
        )

    def sampleable(self, count: int) -> np.ndarray:
        """Return how many rows or slices each member chooses among, or 0 if it is short."""
        found = np.zeros(len(self.samplers))
        for place, (sampler, storage) in enumerate(zip(self.samplers, self.storages, strict=True)):
            with storage._lock:
                if self.fault(place, count) is None:
                    found[place] = sampler._sampleable_count(storage, count)
        return found

    def shares(self, count: int) -> np.ndarray:
        """Return each member's share by the weights, if it would be asked for `count` rows."""
        weights = self.owner._weights
        if weights.kind == SIZE:
            return tempered(self.sizes(), weights.temperature)
        if weights.kind == SAMPLEABLE:
            return tempered(self.sampleable(count), weights.temperature)
        return weights.shares()  # type: ignore[no-any-return]

    def mass(self, place: int) -> Mass | None:
        """Return a member's priority mass, or None unless it draws by one. Needs its lock."""
        sampler, storage = self.samplers[place], self.storages[place]
        if place in self.nested:
            if sampler.mix != "priority":
                return None
            masses = [mass for mass in self.inner(place).masses() if mass.total]
            if not masses:
                return Mass(0.0, 0.0, 0, 0.0)
            totals, leasts, rows, betas = zip(*masses, strict=True)
            return Mass(sum(totals), min(leasts), sum(rows), betas[0])
        if not isinstance(sampler, PrioritizedSampler):
            return None
        if sampler._source is not storage:
            sampler._attach(storage)
        tree = sampler._index.current()
        if tree is None:
            return Mass(0.0, 0.0, 0, sampler.beta)
        nodes = sampler._index._arena.arrays["nodes"]
        total, least = nodes[:2, tree.levels[-2]].tolist()
        return Mass(total, least, len(storage), sampler.beta)

    def masses(self) -> list[Mass]:
        """Return the mass of every member, if all have one. Those that are short have none."""
        found: list[Any] = [self.mass(place) for place in range(len(self.samplers))]
        if self.owner.on_short == "skip":
            short = self.short(np.full(len(found), self.unit()))
            found = [Mass(0.0, 0.0, 0, 0.0) if s else m for s, m in zip(short, found, strict=True)]
        return found

    def ceilings(self, shares: np.ndarray) -> list[float]:
        """Return by how much each member's own importance weights are too small."""
        found = [0.0] * len(shares)
        for place in shares.nonzero()[0].tolist():
            mass = self.mass(place)
            if mass is not None:
                found[place] = mass.ceiling
            elif place in self.nested:
                inner = self.inner(place)
                found[place] = max(inner.ceilings(inner.shares(inner.unit())))
            else:
                found[place] = 1.0
        return found

    def prioritized(self) -> bool:
        """Tell whether any member's rows have importance weights."""
        return any(
            type(sampler) is not RandomSampler and isinstance(sampler, PrioritizedSampler)
            for sampler in self.samplers
        ) or any(self.inner(place).prioritized() for place in self.nested)


def slice_unit(sampler: Any) -> int:
    """Return the number that a sampler's batch sizes must be multiples of."""
    return getattr(sampler, "slice_len", None) or getattr(sampler, "num_slices", None) or 1
