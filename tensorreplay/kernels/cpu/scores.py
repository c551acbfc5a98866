"""Trees over scores and the search for neighbours. `kernels/scores.py` documents each function."""

from __future__ import annotations

import numpy as np

from tensorreplay.kernels import scores as plain
from tensorreplay.kernels.cpu.draws import random_fraction
from tensorreplay.kernels.cpu.jit import kernel
from tensorreplay.kernels.scores import FAN_OUT, MASS, SHARE, TOP

Array = np.ndarray
_BLOCK = 256


@kernel
def _set_minimum(tree: Array, starts: Array, slot: int, score: float) -> None:
    tree[slot] = score
    for level in range(1, len(starts) - 1):
        slot //= FAN_OUT
        first, least = starts[level - 1] + slot * FAN_OUT, np.nan
        for child in range(first, first + FAN_OUT):
            if tree[child] < least or least != least:
                least = tree[child]
        if tree[starts[level] + slot] == least:
            return
        tree[starts[level] + slot] = least


@kernel
def set_minima(tree: Array, starts: Array, slots: Array, scores: Array) -> None:
    for entry in range(len(slots)):
        _set_minimum(tree, starts, slots[entry], scores[entry])


@kernel
def _lowest(tree: Array, starts: Array, scores: Array, slots: Array, nodes: Array) -> int:
    """Keep the best nodes of each level in order, by insertion. The tree is only read."""
    room, found = len(slots), 1
    slots[0] = 0
    for level in range(len(starts) - 2, -1, -1):
        parents, found = found, 0
        for entry in range(parents):
            nodes[entry] = slots[entry]
        for entry in range(parents):
            for place in range(nodes[entry] * FAN_OUT, (nodes[entry] + 1) * FAN_OUT):
                score, at = tree[starts[level] + place], found
                if score != score:
                    continue
                while at and (scores[at - 1], slots[at - 1]) > (score, place):
                    if at < room:
                        scores[at], slots[at] = scores[at - 1], slots[at - 1]
                    at -= 1
                if at < room:
                    scores[at], slots[at] = score, place
                    found = min(found + 1, room)
    return found


def lowest(tree: Array, starts: Array, count: int) -> tuple[Array, Array]:
    if not 0 < count <= _BLOCK:  # Insertion is quadratic.
        return plain.lowest(tree, starts, count)
    scores, slots = np.empty(count), np.empty(count, np.int64)
    found = _lowest(tree, starts, scores, slots, np.empty(count, np.int64))
    return scores[:found], slots[:found]


@kernel
def _admit(
    tree: Array, starts: Array, scores: Array, length: int, size: int, values: Array, work: Array
) -> int:
    """Keep the evictable in order, by insertion. `holders` has the new row in each, or -1."""
    count, slots, places, holders = len(scores), work[0], work[1], work[2]
    first = end = admitted = 0
    if length and length + count > size:
        end = _lowest(tree, starts, values[:count], places[:count], holders)
    for entry in range(end):
        holders[entry] = -1
    for row in range(count):
        slots[row] = -1
        if length < size:
            slot, length = length, length + 1
        elif scores[row] > values[first]:
            slot = places[first]
            if holders[first] >= 0:
                slots[holders[first]] = -1
            first += 1
        else:
            continue
        at, end = end, end + 1
        while at > first and (values[at - 1], places[at - 1]) > (scores[row], slot):
            values[at], places[at], holders[at] = values[at - 1], places[at - 1], holders[at - 1]
            at -= 1
        values[at], places[at], holders[at], slots[row] = scores[row], slot, row, slot
        admitted += 1
    return admitted


def admit(tree: Array, starts: Array, scores: Array, length: int, size: int) -> tuple[Array, int]:
    count = len(scores)
    if not 0 < count <= _BLOCK:
        return plain.admit(tree, starts, scores, length, size)
    work = np.empty((3, 2 * count), np.int64)
    admitted = _admit(tree, starts, scores, length, size, np.empty(2 * count), work)
    return work[0, :count], admitted


@kernel
def _changed_scores(column: Array, entries: Array, length: int, slots: Array, out: Array) -> int:
    found = 0
    for entry in entries:
        slot = max(entry, ~entry)
        if slot < length:
            slots[found], out[found] = slot, column[slot] if column[slot] >= -np.inf else -np.inf
            found += 1
    return found


def changed_scores(column: Array, entries: Array, length: int) -> tuple[Array, Array]:
    slots, scores = np.empty(len(entries), np.int64), np.empty(len(entries))
    found = _changed_scores(column, entries, length, slots, scores)
    return slots[:found], scores[:found]


@kernel
def _set_softmax(tree: Array, starts: Array, places: Array, scores: Array, heat: float) -> None:
    count = len(places)
    for entry in range(count):
        tree[TOP, places[entry]], tree[MASS, places[entry]] = scores[entry], scores[entry] > -np.inf
    for level in range(len(starts) - 1):
        kept, previous = 0, -1
        for entry in range(count):
            parent = places[entry] // FAN_OUT
            if parent == previous:
                continue
            places[kept] = previous = parent
            kept += 1
            first, top, total = starts[level] + parent * FAN_OUT, -np.inf, 0.0
            for child in range(first, first + FAN_OUT):
                if tree[TOP, child] > top:
                    top = tree[TOP, child]
            for child in range(first, first + FAN_OUT):
                share = tree[MASS, child] if tree[MASS, child] > 0 else 0.0
                if share > 0 and tree[TOP, child] != top:
                    share *= np.exp((tree[TOP, child] - top) / heat)
                tree[SHARE, child] = share
                total += share
            if level < len(starts) - 2:
                above = starts[level + 1] + parent
                tree[TOP, above], tree[MASS, above] = top, total
        count = kept


def set_softmax(tree: Array, starts: Array, slots: Array, scores: Array, heat: float) -> None:
    _set_softmax(tree, starts, slots.copy(), scores, heat)


@kernel
def _draw_softmax(shares: Array, starts: Array, seed: int, slots: Array) -> None:
    for level in range(len(starts) - 2, -1, -1):
        for entry in range(len(slots)):
            first, total = starts[level] + slots[entry] * FAN_OUT, 0.0
            for child in range(FAN_OUT):
                total += shares[first + child]
            # Above 0 and at most the total, so a child without a share is never reached.
            target = (1 - random_fraction(seed, level * len(slots) + entry)) * total
            passed, total = 0, 0.0
            for child in range(FAN_OUT - 1):
                total += shares[first + child]
                passed += total < target
            slots[entry] = slots[entry] * FAN_OUT + passed


def draw_softmax(tree: Array, starts: Array, seed: int, count: int) -> Array:
    slots = np.zeros(count, np.int64)
    _draw_softmax(tree[SHARE], starts, seed, slots)
    return slots


@kernel
def _within(
    points: Array, others: Array, power: float, cutoff: float, near: Array, work: Array
) -> None:
    """Turn a block of `others` on its side, so that each loop over it is vectorized."""
    width, sums = points.shape[1], work[-1]
    largest = power == np.inf or (cutoff == 0 and power != 0)
    bound = cutoff if largest or power == 0 else cutoff**power
    for start in range(0, len(others), _BLOCK):
        count = min(_BLOCK, len(others) - start)
        for other in range(count):
            for axis in range(width):
                work[axis, other] = others[start + other, axis]
        for point in range(len(points)):
            for other in range(count):
                sums[other] = 0.0
            for axis in range(width):
                value, line = points[point, axis], work[axis]
                if largest:
                    for other in range(count):
                        if line[other] != value and not abs(line[other] - value) <= cutoff:
                            sums[other] = np.nan
                elif power == 0:
                    for other in range(count):
                        sums[other] += line[other] != value
                elif power == 1:
                    for other in range(count):
                        sums[other] += 0.0 if line[other] == value else abs(line[other] - value)
                elif power == 2:
                    for other in range(count):
                        gap = 0.0 if line[other] == value else line[other] - value
                        sums[other] += gap * gap
                else:
                    for other in range(count):
                        if line[other] != value:
                            sums[other] += abs(line[other] - value) ** power
            found = near[point, start : start + count]
            for other in range(count):
                found[other] = sums[other] <= bound


def within(points: Array, others: Array, power: float, cutoff: float) -> Array:
    if plain.is_wide(points):
        return plain.within(points, others, power, cutoff)
    near = np.empty((len(points), len(others)), bool)
    work = np.empty((points.shape[1] + 1, _BLOCK))
    points = np.ascontiguousarray(points, np.float64)
    _within(points, np.ascontiguousarray(others), power, cutoff, near, work)
    return near


KERNELS = plain.Kernels(
    set_minima, lowest, admit, changed_scores, set_softmax, draw_softmax, within
)
