"""Quantiles of many columns in bounded memory: the sketch of Karnin, Lang and Liberty (2016).

A value on level n stands for 2**n of those that were seen. All columns see equally many, so they
share the sizes of their levels, and are sorted and halved together.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

CAPACITY, LEVELS = 8192, 64
"""Up to `CAPACITY` values are all kept, and so give exact quantiles."""
_TOP = CAPACITY // 4
"""What the highest level may hold. Each lower one may hold two thirds as many."""
Levels = Mapping[int, np.ndarray]
"""Values as [columns, count], by level."""


class Sketch(NamedTuple):
    """A view of two arrays, which `add` changes in place."""

    values: np.ndarray
    """As [columns, CAPACITY], from the highest level down."""
    sizes: np.ndarray
    """Of each level, and then the number of halvings, by which they alternate."""

    def levels(self) -> dict[int, np.ndarray]:
        """Return a copy of the values."""
        found, at = {}, 0
        for level in np.flatnonzero(self.sizes[:LEVELS])[::-1].tolist():
            found[level] = self.values[:, at : (at := at + self.sizes[level])].copy()
        return found

    def add(self, new: Levels) -> None:
        """Take in the levels of another sketch, or of `thinned` values."""
        held = self.sizes[:LEVELS].sum()
        if new.keys() == {0} and held + new[0].shape[1] <= CAPACITY:
            self.values[:, held : held + new[0].shape[1]] = new[0]
            self.sizes[0] += new[0].shape[1]
            return
        levels, none = self.levels(), np.empty((len(self.values), 0))
        for level, values in new.items():
            levels[level] = np.hstack([levels.get(level, none), values])
        while sum(values.shape[1] for values in levels.values()) > CAPACITY:
            top = max(levels)
            level = min(n for n in levels if levels[n].shape[1] > 2 + _TOP * (2 / 3) ** (top - n))
            odd = levels[level].shape[1] % 2
            self.sizes[LEVELS] += 1
            half = np.sort(levels[level][:, odd:])[:, int(self.sizes[LEVELS]).bit_count() % 2 :: 2]
            levels[level] = levels[level][:, :odd]
            levels[level + 1] = np.hstack([levels.get(level + 1, none), half])
        joined = np.hstack([levels[level] for level in sorted(levels, reverse=True)])
        self.values[:, : joined.shape[1]] = joined
        self.sizes[:LEVELS] = [levels.get(level, none).shape[1] for level in range(LEVELS)]

    def quantile(self, q: float) -> np.ndarray:
        """Return one value for each column, interpolated as NumPy does."""
        weights = np.repeat(2.0 ** np.arange(LEVELS), self.sizes[:LEVELS])[::-1]
        found = np.empty(len(self.values))
        for column, values in enumerate(self.values[:, : len(weights)]):
            order = values.argsort()
            ranks = weights[order].cumsum() - (weights[order] + 1) / 2
            found[column] = np.interp(q * (weights.sum() - 1), ranks, values[order])
        return found


def thinned(columns: np.ndarray) -> dict[int, np.ndarray]:
    """Return the levels of new values. Very many skip the lower ones, for one sort in all."""
    level = (columns.shape[1] // (2 * CAPACITY)).bit_length()
    if not level:
        return {0: columns}
    left = columns.shape[1] % (1 << level)
    return {
        0: columns[:, :left],
        level: np.sort(columns[:, left:])[:, 1 << level - 1 :: 1 << level],
    }
