"""Trees over scores and the search for neighbours, in NumPy. `cpu/scores.py` has their twins.

A tree holds its levels end to end, the leaves first, and `starts` says where each begins.
NaN marks an empty place.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Array = np.ndarray
FAN_OUT = 16
TOP, MASS, SHARE = range(3)
"""The rows of a softmax tree.

TOP    the highest score below a node
MASS   the sum of exp((score - top) / temperature) below it, so that nothing overflows
SHARE  its mass on the scale of its parent's top
"""
WIDE = 2**53
"""From here on, float64 no longer tells all integers apart."""
_PAIRS_AT_ONCE = 1 << 20


class Kernels(NamedTuple):
    """One version of each function below."""

    set_minima: Callable[[Array, Array, Array, Array], None]
    lowest: Callable[[Array, Array, int], tuple[Array, Array]]
    admit: Callable[[Array, Array, Array, int, int], tuple[Array, int]]
    changed_scores: Callable[[Array, Array, int], tuple[Array, Array]]
    set_softmax: Callable[[Array, Array, Array, Array, float], None]
    draw_softmax: Callable[[Array, Array, int, int], Array]
    within: Callable[[Array, Array, float, float], Array]


def is_wide(values: Array, terms: int = 1) -> bool:
    """Tell whether float64 may round these, if they are integers, or a sum of `terms` of them."""
    if values.dtype.kind not in "iu" or values.itemsize < 8 or not values.size:
        return False
    return max(values.item(values.argmax()), -values.item(values.argmin())) * terms >= WIDE


def level_starts(slots: int) -> Array:
    """Return where each level starts, then where the last, a single node's children, ends."""
    starts = [0]
    while len(starts) == 1 or slots > 1:
        slots = -(-slots // FAN_OUT)
        starts.append(starts[-1] + slots * FAN_OUT)
    return np.array(starts, np.int64)


def _levels(tree: Array, starts: Array) -> list[Array]:
    return [tree[..., start:end] for start, end in itertools.pairwise(starts)]


def set_minima(tree: Array, starts: Array, slots: Array, scores: Array) -> None:
    """Write scores into a tree whose nodes are the minima of their children."""
    tree[slots] = scores
    for below, above in itertools.pairwise(_levels(tree, starts)):
        slots = np.unique(slots // FAN_OUT)
        above[slots] = np.fmin.reduce(below.reshape(-1, FAN_OUT)[slots], axis=1)


def lowest(tree: Array, starts: Array, count: int) -> tuple[Array, Array]:
    """Return up to `count` of the lowest scores and their slots, by score and then slot."""
    places = np.zeros(1, np.int64)
    for level in reversed(_levels(tree, starts)):
        children = (np.sort(places)[:, None] * FAN_OUT + np.arange(FAN_OUT)).reshape(-1)
        places = children[level[children].argsort(kind="stable")[:count]]
        places = places[~np.isnan(level[places])]
    return tree[places], places


def admit(tree: Array, starts: Array, scores: Array, length: int, size: int) -> tuple[Array, int]:
    """Offer scores in turn to a tree that holds `length` of `size`, and which is only read.

    A score takes a free slot, or that of the lowest if it beats it. Return each one's slot or
    -1, and how many got in even if only for a while.
    """
    full = length and length + len(scores) > size
    worst = lowest(tree, starts, len(scores)) if full else (scores[:0], scores[:0])
    return admit_over(*worst, scores, length, size)


def admit_over(
    values: Array, places: Array, scores: Array, length: int, size: int
) -> tuple[Array, int]:
    """Do as `admit`, given what `lowest` returns. Scores may be any Python numbers."""
    worst = list(zip(values.tolist(), places.tolist(), strict=True))
    holders, admitted = {}, 0
    for row, score in enumerate(scores.tolist()):
        if length < size:
            slot, length = length, length + 1
            heapq.heappush(worst, (score, slot))
        elif score > worst[0][0]:
            slot = heapq.heapreplace(worst, (score, worst[0][1]))[1]
        else:
            continue
        holders[slot], admitted = row, admitted + 1
    slots = np.full(len(scores), -1)
    slots[list(holders.values())] = list(holders)
    return slots, admitted


def changed_scores(column: Array, entries: Array, length: int) -> tuple[Array, Array]:
    """Return the stored slots that journal entries name, and their scores with -inf for NaN."""
    slots = np.maximum(entries, ~entries)
    slots = slots[slots < length]
    return slots, np.fmax(column[slots], -np.inf, dtype=np.float64)


def set_softmax(tree: Array, starts: Array, slots: Array, scores: Array, heat: float) -> None:
    """Write scores into a softmax tree of temperature `heat`."""
    tree[TOP, slots], tree[MASS, slots] = scores, scores > -np.inf
    levels = _levels(tree, starts)
    for below, above in itertools.zip_longest(levels, levels[1:]):
        slots = np.unique(slots // FAN_OUT)
        children = slots[:, None] * FAN_OUT + np.arange(FAN_OUT)
        tops, masses = below[TOP, children], below[MASS, children]
        top = np.fmax.reduce(tops, axis=1, keepdims=True)
        with np.errstate(invalid="ignore", over="ignore"):
            scales = np.where(tops == top, 1.0, np.exp((tops - top) / heat))
        below[SHARE, children] = shares = np.where(masses > 0, masses * scales, 0.0)
        if above is not None:
            above[TOP, slots], above[MASS, slots] = top[:, 0], shares.cumsum(1)[:, -1]


def draw_softmax(tree: Array, starts: Array, seed: int, count: int) -> Array:
    """Draw slots from a softmax tree that has some mass."""
    random, slots = np.random.default_rng(seed), np.zeros(count, np.int64)
    for shares in reversed(_levels(tree[SHARE], starts)):
        sums = shares.reshape(-1, FAN_OUT)[slots].cumsum(1)
        targets = (1 - random.random((count, 1))) * sums[:, -1:]
        slots = slots * FAN_OUT + (sums < targets).sum(1)
    return slots


def within(points: Array, others: Array, power: float, cutoff: float) -> Array:
    """Tell for each of `points` [n, d] and `others` [m, d] whether their p-norm is in `cutoff`.

    Differences are taken in float64, or exactly between large integers. Equal entries, even
    infinite ones, differ by zero.
    """
    near = np.empty((len(points), len(others)), bool)
    exact = is_wide(points) and others.dtype.kind in "iu"
    left = points[:, None] if exact else points[:, None].astype(np.float64)
    step = max(1, _PAIRS_AT_ONCE // max(1, points.size))
    for start in range(0, len(others), step):
        right = others[None, start : start + step]
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = _gaps(left, right) if exact else np.where(left == right, 0.0, abs(left - right))
            if power == 0:
                found = (gaps != 0).sum(2) <= cutoff
            elif power == np.inf or cutoff == 0:
                found = gaps.max(2, initial=0.0) <= cutoff
            else:
                found = (gaps**power).sum(2) <= np.float64(cutoff) ** power
        near[:, start : start + step] = found
    return near


def _gaps(left: Array, right: Array) -> Array:
    if left.dtype != right.dtype:
        return np.abs(left.astype(object) - right.astype(object)).astype(np.float64)
    return (np.maximum(left, right) - np.minimum(left, right)).view(np.uint64).astype(np.float64)


KERNELS = Kernels(set_minima, lowest, admit, changed_scores, set_softmax, draw_softmax, within)
