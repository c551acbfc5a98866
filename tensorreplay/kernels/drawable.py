"""A set of slots that can be drawn from at once. Plain Python over NumPy, which Numba compiles.

`allowed` has a flag for each slot. `counts` has their sum, and then a Fenwick tree over blocks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorreplay.kernels.episodes.reading import noise
from tensorreplay.kernels.episodes.table import BLOCK, Array, as_int

_SPARSE = 12
"""With fewer than one slot in so many allowed, a search is faster than drawing until one fits."""


def counted(allowed: np.ndarray) -> np.ndarray:
    """Return the `counts` of flags that fill whole blocks."""
    sums = np.append(0, allowed.reshape(-1, BLOCK).sum(1).cumsum())
    nodes = np.arange(len(sums))
    counts = sums - sums[nodes & (nodes - 1)]
    counts[0] = sums[-1]
    return counts


def put(allowed: Array, counts: Array, slots: Array, flags: Array) -> None:
    """Set the flags of `slots`."""
    for entry in range(len(slots)):
        slot = slots[entry]
        change = as_int(flags[entry]) - as_int(allowed[slot])
        allowed[slot] = flags[entry]
        counts[0] += change
        node = slot // BLOCK + 1
        while change and node < len(counts):
            counts[node] += change
            node += node & -node


def draw(allowed: Array, counts: Array, length: int, seed: int, out: Array) -> None:
    """Fill `out` uniformly with allowed slots. There are some, and all are below `length`."""
    if counts[0] * _SPARSE >= length:
        filled = tries = 0
        while filled < len(out):
            out[filled] = slot = noise(seed, tries) % length
            filled, tries = filled + as_int(allowed[slot]), tries + 1
        return
    top = 1
    while top * 2 < len(counts):
        top *= 2
    for entry in range(len(out)):
        rank, node, step = noise(seed, entry) % counts[0], 0, top
        while step:
            below = counts[min(node + step, len(counts) - 1)]
            passed = as_int((node + step < len(counts)) & (below <= rank))
            node, rank, step = node + step * passed, rank - below * passed, step // 2
        slot = node * BLOCK - 1
        while rank >= 0:
            slot += 1
            rank -= as_int(allowed[slot])
        out[entry] = slot


def add_one(draws: Array, slots: Array) -> None:
    """Count a draw of each of `slots`, repeats included."""
    for slot in slots:
        if 0 <= slot < len(draws):
            draws[slot] += 1


class DrawableKernels(NamedTuple):
    """The entry points."""

    put: Callable[..., None]
    draw: Callable[..., None]
    add_one: Callable[..., None]


PLAIN = DrawableKernels(put, draw, add_one)
