"""Split a batch among sources, and sort a sample's rows back to them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorreplay import kernels
from tensorreplay.arena import CPU, RandomStream
from tensorreplay.samplers.base import Mass

_TICKETS = 2**48
_ROUNDING = 1e-9


def draw_sources(stream: RandomStream, bounds: np.ndarray, count: int) -> np.ndarray:
    """Draw `count` sources with replacement. `bounds` is the running sum of their weights."""
    tickets = kernels.backend_for(CPU).uniform(stream, count, _TICKETS, CPU).numpy()
    return bounds.searchsorted(tickets * (bounds[-1] / _TICKETS), side="right")


def split_by_mass(
    stream: RandomStream, masses: Sequence[float] | np.ndarray, count: int
) -> list[int]:
    """Return each source's rows, if each of `count` rows picks one in proportion to `masses`."""
    bounds = np.cumsum(masses, dtype=np.float64)
    if not bounds[-1] > 0:
        raise RuntimeError("cannot sample: every source is empty, or has only priorities of 0")
    drawn = draw_sources(stream, bounds / bounds[-1], count)
    return np.bincount(drawn, minlength=len(bounds)).tolist()


def global_scales(masses: Sequence[Mass]) -> list[float]:
    """Return what turns each source's own importance weights into those of one big buffer."""
    least = min(mass.least for mass in masses if mass.total)
    return [(mass.least / least) ** -mass.beta if mass.total else 1.0 for mass in masses]


class ExactSplit:
    """Gives each source its share of `count` rows, rounded down or up. `shares` sum to 1.

    The rows left over go to those that are owed most, so rounding errors do not add up.
    """

    def __init__(self, shares: np.ndarray, count: int) -> None:
        ideal = shares * count
        floors = (ideal + _ROUNDING).astype(np.int64)
        self._floors, self._left = floors.tolist(), count - int(floors.sum())
        rests = enumerate((ideal - floors).tolist())
        self._rests = {source: rest for source, rest in rests if rest > _ROUNDING}

    def __call__(self, owed: np.ndarray) -> tuple[list[int], list[float] | None]:
        """Return each source's rows, and what each is owed afterwards if that changes."""
        if not self._left:
            return self._floors, None
        counts, after = self._floors.copy(), owed.tolist()
        for source, rest in self._rests.items():
            after[source] += rest
        for lucky in sorted(self._rests, key=after.__getitem__, reverse=True)[: self._left]:
            counts[lucky] += 1
            after[lucky] -= 1
        return counts, after

    def at_random(self, stream: RandomStream) -> list[int]:
        """Return each source's rows, rounded so that it can expect its share of this one batch."""
        counts = self._floors.copy()
        if self._left:
            sources, bounds = list(self._rests), np.cumsum(list(self._rests.values()))
            marks = stream.numpy_generator().random() + np.arange(self._left)
            for at in bounds[:-1].searchsorted(marks, side="right"):
                counts[sources[at]] += 1
        return counts


def group_rows(ids: np.ndarray) -> list[tuple[int, slice | np.ndarray]]:
    """Return each distinct value of the flat `ids`, with its positions in their own order."""
    if not len(ids):
        return []
    order, starts = None, _run_starts(ids)
    values = ids[starts].tolist()
    if len(set(values)) < len(values):
        order = ids.argsort(kind="stable")
        starts = _run_starts(ids[order])
        values = ids[order[starts]].tolist()
    runs = map(slice, starts, [*starts[1:], len(ids)])
    return list(zip(values, runs if order is None else map(order.__getitem__, runs), strict=True))


def _run_starts(values: np.ndarray) -> list[int]:
    return [0, *((values[1:] != values[:-1]).nonzero()[0] + 1).tolist()]
