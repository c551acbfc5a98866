"""What a mixture asks of the members: their sizes, their readiness, and their priority mass."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorreplay.ensemble.parts import StorageEnsemble
from tensorreplay.ensemble.weights import SAMPLEABLE, SIZE, tempered
from tensorreplay.indexes import PriorityIndex
from tensorreplay.samplers.base import Mass, traits_of


class Sources:
    """The samplers of a `SamplerEnsemble` and their storages. A member is known by its place."""

    def __init__(self, owner: Any, storage: StorageEnsemble) -> None:
        if len(owner) != len(storage):
            raise ValueError(f"got {len(owner)} samplers for {len(storage)} storages")
        self.owner, self.samplers, self.storages = (
            owner,
            owner.member_samplers,
            storage.member_storages,
        )
        self.nested = [place for place, each in enumerate(self.storages) if each.member_storages]
        traits = list(map(traits_of, self.samplers))
        self._uniform = [each.uniform for each in traits]
        self._slicers = [s for s, each in zip(self.samplers, traits, strict=True) if each.slices]

    def inner(self, place: int) -> Sources:
        """Return the sources of a member that is itself an ensemble."""
        return self.samplers[place].sources_over(self.storages[place])

    def unit(self) -> int:
        """Return the fewest rows that are whole slices for every member."""
        if not (self._slicers or self.nested):
            return 1
        inner = (self.inner(place).unit() for place in self.nested)
        return math.lcm(*(sampler.draw_traits.unit for sampler in self._slicers), *inner)

    def sizes(self) -> np.ndarray:
        """Return how many rows each member stores."""
        sizes = np.fromiter(map(len, self.storages), np.int64, len(self.storages))
        for place in self.nested:
            sizes[place] = self.inner(place).sizes().sum()
        return sizes

    def fault(self, place: int, count: int) -> str | None:
        """Say why a member cannot serve `count` rows, or return None if it can."""
        sampler, storage, least = self.samplers[place], self.storages[place], self.owner.min_rows
        if self._uniform[place] and len(storage) >= least:
            return None
        with storage.mutex:
            inner = self.inner(place) if place in self.nested else None
            size = len(storage) if inner is None else int(inner.sizes().sum())
            if not size:
                return "is empty"
            if size < least:
                return f"has {size} rows, and min_rows is {least}"
            if inner is not None:
                ready = sampler.mixer.can_fill(inner, count, nested=True)
            else:
                ready = sampler.can_sample(storage, count)
        return None if ready else f"cannot serve {count} rows from the {size} that it has"

    def require(self, places: Sequence[int], counts: Sequence[int]) -> None:
        """Raise if one of these members is short, so that no other draws in vain."""
        for place, count in zip(places, counts, strict=True):
            fault = self.fault(place, count)
            if fault is not None:
                raise RuntimeError(
                    f"Cannot sample: member {self.owner.member_labels[place]!r} {fault}. "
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
            with storage.mutex:
                if self.fault(place, count) is None:
                    found[place] = sampler._sampleable_count(storage, count)
        return found

    def shares(self, count: int) -> np.ndarray:
        """Return each member's share by the weights, if it would be asked for `count` rows."""
        weights = self.owner.member_weights
        if weights.kind == SIZE:
            return tempered(self.sizes(), weights.temperature)
        if weights.kind == SAMPLEABLE:
            return tempered(self.sampleable(count), weights.temperature)
        return weights.shares()

    def mass(self, place: int) -> Mass | None:
        """Return a member's priority mass, or None unless it draws by one. Needs its lock."""
        return self.samplers[place].priority_mass(self.storages[place])

    def masses(self) -> list[Mass]:
        """Return the mass that each member draws from, if all have one. Short ones have none."""
        skips, unit, found = self.owner.on_short == "skip", self.unit(), []
        for place, (sampler, storage) in enumerate(zip(self.samplers, self.storages, strict=True)):
            length = sampler.draw_traits.unit if self._slicers else None
            short = skips and self.fault(place, unit)
            found.append((None if short else sampler.priority_mass(storage, length)) or Mass())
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
        indexes = list(self.priority_indexes())
        marks = [index.raise_highest(0.0) for index in indexes]
        top = max(marks, default=0.0)
        for index, mark in zip(indexes, marks, strict=True):
            if mark < top:
                index.raise_highest(top)

    def priority_indexes(self) -> Iterator[PriorityIndex]:
        """Yield the priorities of every member that has any, however deeply it is nested."""
        for place, sampler in enumerate(self.samplers):
            if place in self.nested:
                yield from self.inner(place).priority_indexes()
            elif sampler.priority_index is not None:
                yield sampler.priority_index
