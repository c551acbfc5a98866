"""The priority tree, searched and repaired one level at a time so that cache misses overlap."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import torch

from tensorreplay.arena import RandomStream
from tensorreplay.arena.dtypes import carrier
from tensorreplay.kernels import contract
from tensorreplay.kernels.contract import ALPHA, BETA, EPS, FAN_OUT, MAX_MASS
from tensorreplay.kernels.cpu.draws import random_fraction
from tensorreplay.kernels.cpu.intrinsics import (
    load_float32,
    load_float64,
    load_int64,
    opaque,
    prefetch,
)
from tensorreplay.kernels.cpu.jit import kernel
from tensorreplay.kernels.cpu.power import power

Array = np.ndarray
_SCRATCH = 1024
_NO_GENERATIONS = np.zeros(0, np.int64)


@numba.njit(inline="always")
def _children(values: Array, first: int) -> Any:
    v, i, one = values, np.uint64(first), np.uint64(1)
    j, k, m = i + np.uint64(2), i + np.uint64(4), i + np.uint64(6)
    return v[i], v[i + one], v[j], v[j + one], v[k], v[k + one], v[m], v[m + one]


@numba.njit(inline="always")
def _lower(a: Any, b: Any) -> Any:
    """Return the lower of two masses, where 0 means none. Less one, 0 is the highest uint64."""
    one = np.uint64(1)
    bits = min(np.float64(a).view(np.uint64) - one, np.float64(b).view(np.uint64) - one)
    return np.uint64(bits + one).view(np.float64)


@numba.njit(inline="always")
def _recompute(nodes: Array, at: int, sums: Array, least: Array, tops: Array, first: int) -> None:
    a, b, c, d, e, f, g, h = _children(sums, first)
    nodes[0, at] = ((a + b) + (c + d)) + ((e + f) + (g + h))
    a, b, c, d, e, f, g, h = _children(least, first)
    left, right = _lower(_lower(a, b), _lower(c, d)), _lower(_lower(e, f), _lower(g, h))
    nodes[1, at] = _lower(left, right)
    if len(nodes) == 3:
        top = 0.0
        for step in range(FAN_OUT):
            top = max(top, tops[first + step])
        nodes[2, at] = top


@kernel
def _repair(priorities: Array, masses: Array, nodes: Array, levels: Array, places: Array) -> None:
    """Recompute the ancestors of the leaves in `places`, which is overwritten."""
    count = len(places)
    sums, least, tops, below = masses, masses, priorities, 0
    for level in range(len(levels) - 1):
        start, kept, previous = levels[level], 0, -1
        for entry in range(count):
            parent = places[entry] // FAN_OUT
            if parent != previous:
                places[kept] = previous = parent
                kept += 1
        count = kept
        if level and (start - below) // FAN_OUT < count:  # The whole level is less work.
            count = (start - below) // FAN_OUT
            for entry in range(count):
                places[entry] = entry
        for entry in range(count if level < 2 else 0):
            prefetch(np.int64(nodes[0].ctypes.data) + 8 * (start + places[entry]))
            prefetch(np.int64(nodes[1].ctypes.data) + 8 * (start + places[entry]))
        for entry in range(count):
            parent = places[entry]
            _recompute(nodes, start + parent, sums, least, tops, below + parent * FAN_OUT)
        sums, least, tops, below = nodes[0], nodes[1], nodes[-1], start


@kernel
def _update(
    priorities: Array,
    masses: Array,
    nodes: Array,
    levels: Array,
    settings: Array,
    highest: Array,
    writes: Array,
    work: Array,
    places: Array,
    given: tuple[int, int, int],
    count: int,
    double: bool,
    length: int,
    capacity: int,
) -> int:
    """Return the number of stale entries, or ~position of a refused one.

    `given` holds the addresses of the slots, the values and the generations (or 0).
    """
    slots, numbers, sampled = given
    values, bases, fresh = work[0], work[1], work[2]
    for entry in range(count):
        slot = load_int64(slots + 8 * entry)
        value = load_float64(numbers + 8 * entry) if double else load_float32(numbers + 4 * entry)
        values[entry] = value
        prefetch(np.int64(masses.ctypes.data) + 8 * slot)
        prefetch(np.int64(priorities.ctypes.data) + 8 * slot)
        prefetch(np.int64(writes.ctypes.data) + 8 * slot * (len(writes) > 0))
        bases[entry] = value + settings[EPS]
    power(fresh, bases, count, settings[ALPHA])
    for entry in range(count):
        fits = 0 <= values[entry] < np.inf and fresh[entry] <= MAX_MASS
        if not fits or load_int64(slots + 8 * entry) >= capacity:
            return ~entry
    kept = stale = 0
    for entry in range(count):
        slot = load_int64(slots + 8 * entry)
        if slot < 0:
            continue
        if sampled and (slot >= length or writes[slot] - 1 != load_int64(sampled + 8 * entry)):
            stale += 1
        elif slot < length:
            priorities[slot], masses[slot] = values[entry], fresh[entry]
            highest[0] = max(highest[0], values[entry])
            places[kept] = slot
            kept += 1
    _repair(priorities, masses, nodes, levels, places[:kept])
    return stale


@kernel
def _renew(
    priorities: Array,
    masses: Array,
    nodes: Array,
    levels: Array,
    settings: Array,
    highest: Array,
    slots: Array,
    work: Array,
) -> None:
    priority, root = highest[0], levels[-2]
    if len(nodes) == 3:
        priority = nodes[2, root] if nodes[0, root] > 0 else 1.0
    work[0, 0] = priority + settings[EPS]
    power(work[1], work[0], 1, settings[ALPHA])
    mass = work[1, 0]
    for slot in slots:
        if not 0 <= slot < len(masses):
            raise IndexError("a slot is outside the priority tree")
        priorities[slot], masses[slot] = priority, mass
    _repair(priorities, masses, nodes, levels, slots)


@kernel
def _rebuild(
    priorities: Array,
    masses: Array,
    nodes: Array,
    levels: Array,
    settings: Array,
    length: int,
    firsts: Array,
    bases: Array,
) -> None:
    for start in range(0, length, len(bases)):
        count = min(len(bases), length - start)
        for entry in range(count):
            bases[entry] = priorities[start + entry] + settings[EPS]
        power(masses[start:], bases, count, settings[ALPHA])
    for slot in range(length, len(masses)):
        if masses[slot] != 0 or priorities[slot] != 0:  # Leaves unused pages untouched.
            masses[slot] = priorities[slot] = 0
    _repair(priorities, masses, nodes, levels, firsts)


@numba.njit(inline="always")
def _halve(at: Any, left: float, lower: float, upper: float, width: int) -> Any:
    up = opaque(np.uint64((left >= lower) & (upper > 0)))
    passed = np.uint64(np.float64(lower).view(np.uint64) * up).view(np.float64)
    return at + up * np.uint64(width), left - passed


@kernel
def _draw(
    masses: Array,
    nodes: Array,
    levels: Array,
    settings: Array,
    seed: int,
    slots: Array,
    weights: Array,
    work: Array,
) -> bool:
    rest = work[0]
    total, least = nodes[0, levels[-2]], nodes[1, levels[-2]]
    if not total > 0:
        return False
    for entry in range(len(slots)):
        slots[entry], rest[entry] = 0, random_fraction(seed, entry) * total
    for level in range(len(levels) - 2, -1, -1):
        sums = nodes[0, levels[level - 1] :] if level else masses
        for entry in range(len(slots)):
            prefetch(np.int64(sums.ctypes.data) + 8 * FAN_OUT * slots[entry])
        for entry in range(len(slots)):
            # Three halvings without a branch. Rounding never leads into a half without mass.
            at, left = np.uint64(slots[entry] * FAN_OUT), rest[entry]
            a, b, c, d, e, f, g, h = _children(sums, at)
            at, left = _halve(at, left, (a + b) + (c + d), (e + f) + (g + h), 4)
            a, b = sums[at], sums[at + np.uint64(1)]
            c, d = sums[at + np.uint64(2)], sums[at + np.uint64(3)]
            at, left = _halve(at, left, a + b, c + d, 2)
            slots[entry], rest[entry] = _halve(at, left, sums[at], sums[at + np.uint64(1)], 1)
    for entry in range(len(slots)):
        rest[entry] = masses[slots[entry]] / least
    power(work[1], rest, len(slots), -settings[BETA])
    for entry in range(len(slots)):
        weights[entry] = work[1, entry]
    return True


def _work(count: int) -> tuple[Array, Array]:
    return np.empty((3, count)), np.empty(count, np.int64)


class PriorityTree(contract.PriorityTree):
    def __init__(self, *arrays: Any) -> None:
        super().__init__(*arrays)
        self._writes: tuple[Any, Array] = (None, _NO_GENERATIONS)
        self._work = _work(_SCRATCH)
        self._arrays = (
            self.priorities.numpy(),
            self.masses.numpy(),
            self.nodes.numpy(),
            np.array(self.levels, np.int64),
            np.asarray(self.settings),
            self.highest.numpy(),
        )

    def _scratch(self, count: int) -> tuple[Array, Array]:
        return self._work if count <= _SCRATCH else _work(count)

    def update(
        self,
        slots: torch.Tensor,
        values: torch.Tensor,
        length: int,
        capacity: int,
        generations: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> int:
        count, sampled = slots.numel(), 0
        if generations is not None:
            sampled = generations[0].data_ptr()
            if generations[1] is not self._writes[0]:
                self._writes = (generations[1], generations[1].numpy())
        given = slots.data_ptr(), values.data_ptr(), sampled
        double, work = values.dtype is torch.float64, self._scratch(count)
        outcome: int = _update(
            *self._arrays, self._writes[1], *work, given, count, double, length, capacity
        )
        if outcome >= 0:
            return outcome
        if slots[~outcome] >= capacity:
            raise contract.slot_error(int(slots[~outcome]), capacity)
        raise contract.priority_error(float(values[~outcome]))

    def renew(self, slots: torch.Tensor) -> None:
        _renew(*self._arrays, slots.numpy().copy(), self._work[0])

    def rebuild(self, length: int) -> None:
        size = len(self.masses)
        firsts = np.arange(0, size, FAN_OUT)
        _rebuild(*self._arrays[:5], min(length, size), firsts, self._work[0][0])

    def draw(
        self, stream: RandomStream, count: int, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        slots, weights = np.empty(count, np.int64), np.empty(count, carrier(dtype)[0])
        if not _draw(*self._arrays[1:5], stream.seed(), slots, weights, self._scratch(count)[0]):
            raise contract.no_mass_error()
        return torch.from_numpy(slots), torch.from_numpy(weights)
