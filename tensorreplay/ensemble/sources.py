"""What a mixture asks of the members: their sizes, their readiness, and their priority mass."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorreplay.ensemble.parts import StorageEnsemble
from tensorreplay.ensemble.splitting import NO_MASS, Mass
from tensorreplay.ensemble.weights import SAMPLEABLE, SIZE, tempered
from tensorreplay.indexes import PriorityIndex
from tensorreplay.kernels.contract import ALPHA
from tensorreplay.samplers import PrioritizedSampler, RandomSampler
from tensorreplay.samplers.prioritized_slices import PrioritizedSliceSampler


class Sources:
    """The samplers of a `SamplerEnsemble` and their storages. A member is known by its place."""

    def __init__(self, owner: Any, storage: StorageEnsemble) -> None:
        if len(owner) != len(storage):
            raise ValueError(f"got {len(owner)} samplers for {len(storage)} storages")
        self.owner, self.samplers, self.storages = owner, owner._samplers, storage._storages
        self.nested = [
            place for place, each in enumerate(self.storages) if isinstance(each, StorageEnsemble)
        ]
        self._slicers = [sampler for sampler in self.samplers if hasattr(sampler, "slice_len")]

    def inner(self, place: int) -> Sources:
        """Return the sources of a member that is itself an ensemble."""
        return self.samplers[place]._over(self.storages[place])

    def unit(self) -> int:
        """Return the fewest rows that are whole slices for every member."""
        if not (self._slicers or self.nested):
            return 1
        inner = (self.inner(place).unit() for place in self.nested)
        return math.lcm(*map(slice_unit, self._slicers), *inner)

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
                ready = sampler._mix.can_fill(inner, count, nested=True)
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
        return weights.shares()

    def mass(self, place: int) -> Mass | None:
        """Return a member's priority mass, or None unless it draws by one. Needs its lock."""
        sampler, storage = self.samplers[place], self.storages[place]
        if place in self.nested:
            if sampler.mix != "priority":
                return None
            masses = [mass for mass in self.inner(place).masses() if mass.total]
            if not masses:
                return NO_MASS
            totals, leasts, rows, betas = zip(*masses, strict=True)
            return Mass(sum(totals), min(leasts), sum(rows), betas[0])
        if not isinstance(sampler, PrioritizedSampler):
            return None
        if sampler._source is not storage:
            sampler._attach(storage)
        tree = sampler._index.current()
        if tree is None or not len(storage):
            return NO_MASS
        nodes, root = sampler._index._arena.arrays["nodes"], tree.levels[-2]
        return Mass(float(nodes[0, root]), float(nodes[1, root]), len(storage), sampler.beta)

    def masses(self) -> list[Mass]:
        """Return the mass that each member draws from, if all have one. Short ones have none."""
        skips, unit, found = self.owner.on_short == "skip", self.unit(), []
        for place, sampler in enumerate(self.samplers):
            mass = NO_MASS if skips and self.fault(place, unit) else self.mass(place) or NO_MASS
            if self._slicers and isinstance(sampler, PrioritizedSliceSampler) and mass.total:
                mass = mass._replace(total=sampler._mass_of_starts(slice_unit(sampler)))
            found.append(mass)
        return found

    def ceilings(self, shares: np.ndarray, union: bool) -> list[float]:
        """Return what turns each member's own importance weights into comparable ones.

        These correct for the priorities within members, and with `union` for their `shares` too.
        """
        found = [0.0] * len(shares)
        for place in shares.nonzero()[0].tolist():
            mass = self.mass(place)
            if mass is not None:
                found[place] = mass.ceiling
            elif place in self.nested:
                inner = self.inner(place)
                found[place] = max(inner.ceilings(inner.shares(inner.unit()), union))
            else:
                found[place] = 1.0
        if union:
            sizes, beta = self.sizes(), getattr(self.owner, "beta", 0.0)
            evenly = (sizes / (sizes.sum() or 1)).tolist()
            for place in shares.nonzero()[0].tolist():
                found[place] *= (evenly[place] / shares[place]) ** beta
        return found

    def pool_highest(self) -> None:
        """Have a new row in any member start at the highest priority that one of them has seen."""
        indexes = [(index, tree) for index in self._indexes() if (tree := index.current())]
        marks = [float(tree.highest) for _, tree in indexes]
        top = max(marks, default=0.0)
        for (index, tree), mark in zip(indexes, marks, strict=True):
            if mark < top and index._fits(top, index.settings[ALPHA]):
                tree.highest.fill_(top)

    def _indexes(self) -> Iterator[PriorityIndex]:
        for place, sampler in enumerate(self.samplers):
            if place in self.nested:
                yield from self.inner(place)._indexes()
            else:
                yield sampler._index


def slice_unit(sampler: Any) -> int:
    """Return the number that a sampler's batch sizes must be multiples of."""
    return getattr(sampler, "slice_len", None) or getattr(sampler, "num_slices", None) or 1
