"""The priority tree, searched and repaired one level at a time so that cache misses overlap."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.arena import RandomStream
from tensorreplay.arena.dtypes import carrier
from tensorreplay.kernels import contract
from tensorreplay.kernels.contract import ALPHA, BETA, EPS, FAN_OUT, MAX_MASS
from tensorreplay.kernels.cpu.draws import random_fraction
from tensorreplay.kernels.cpu.jit import helper, kernel
from tensorreplay.kernels.cpu.memory import load_float32, load_float64, load_int64, prefetch
from tensorreplay.kernels.cpu.nodes import descend, greatest, least_positive, power, total

Array = np.ndarray
_SCRATCH = 1024
_NODE_BYTES = 8 * FAN_OUT
_NO_GENERATIONS = np.zeros(0, np.int64)


@helper(inline=True)
def _start(values: Array) -> Any:
    return np.int64(values.ctypes.data)


@kernel(rows="places")
def _repair(priorities: Array, masses: Array, nodes: Array, levels: Array, places: Array) -> None:
    """Recompute the ancestors of the leaves in `places`, which is overwritten."""
    count = len(places)
    sums, least, tops = _start(masses), _start(masses), _start(priorities)
    for level in range(len(levels) - 1):
        start, kept, previous = levels[level], 0, -1
        below = levels[level - 1] if level else 0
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
        level_sums, level_least, level_tops = nodes[0, start:], nodes[1, start:], nodes[-1, start:]
        for entry in range(count if level < 2 else 0):
            prefetch(_start(level_sums) + 8 * places[entry])
            prefetch(_start(level_least) + 8 * places[entry])
        for entry in range(count):
            parent, children = np.uint64(places[entry]), _NODE_BYTES * places[entry]
            level_sums[parent] = total(sums + children)
            level_least[parent] = least_positive(least + children)
            if len(nodes) == 3:
                level_tops[parent] = greatest(tops + children)
        sums, least, tops = _start(level_sums), _start(level_least), _start(level_tops)


@kernel(rows="count")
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
    slots: int,
    numbers: int,
    sampled: int,
    count: int,
    double: bool,
    length: int,
    capacity: int,
) -> int:
    """Return the number of stale entries, or ~position of a refused one.

    `slots`, `numbers` and `sampled` are addresses: of the slots, values and generations (or 0).
    """
    values, bases, fresh = work[0], work[1], work[2]
    for entry in range(count):
        slot = load_int64(slots + 8 * entry)
        value = load_float64(numbers + 8 * entry) if double else load_float32(numbers + 4 * entry)
        values[entry] = value
        prefetch(_start(masses) + 8 * slot)
        prefetch(_start(priorities) + 8 * slot)
        prefetch(_start(writes) + 8 * slot * (len(writes) > 0))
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
        elif slot < length and priorities[slot] >= 0:
            priorities[slot], masses[slot] = values[entry], fresh[entry]
            highest[0] = max(highest[0], values[entry])
            places[kept] = slot
            kept += 1
    _repair(priorities, masses, nodes, levels, places[:kept])
    return stale


@kernel(rows=lambda *arrays: len(arrays[-2]) // 2)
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
    power(work[1], work[0], np.int64(1), settings[ALPHA])
    mass = work[1, 0]
    for slot in slots:
        if not 0 <= slot < len(masses):
            raise IndexError("a slot is outside the priority tree")
        priorities[slot], masses[slot] = priority, mass
    _repair(priorities, masses, nodes, levels, slots)


@kernel(rows=lambda priorities, *_: len(priorities))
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
            bases[entry] = max(priorities[start + entry], 0.0) + settings[EPS]
        power(masses[start:], bases, count, settings[ALPHA])
        for slot in range(start, start + count):
            if priorities[slot] < 0:
                masses[slot] = 0
    for slot in range(length, len(masses)):
        if masses[slot] != 0 or priorities[slot] != 0:  # Leaves unused pages untouched.
            masses[slot] = priorities[slot] = 0
    _repair(priorities, masses, nodes, levels, firsts)


@kernel(rows="slots")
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
    mass, least = nodes[0, levels[-2]], nodes[1, levels[-2]]
    if not mass > 0:
        return False
    for entry in range(len(slots)):
        slots[entry], rest[entry] = 0, random_fraction(seed, entry) * mass
    for level in range(len(levels) - 2, -1, -1):
        sums = _start(nodes) + 8 * levels[level - 1] if level else _start(masses)
        for entry in range(len(slots) if level < 3 else 0):
            prefetch(sums + _NODE_BYTES * slots[entry])
        for entry in range(len(slots)):
            child, rest[entry] = descend(sums + _NODE_BYTES * slots[entry], rest[entry])
            slots[entry] = slots[entry] * FAN_OUT + child
    for entry in range(len(slots)):
        rest[entry] = masses[slots[entry]] / least
    power(work[1], rest, len(slots), -settings[BETA])
    for entry in range(len(slots)):
        weights[entry] = work[1, entry]
    return True


def _work(count: int) -> tuple[Array, Array]:
    return np.empty((3, count)), np.empty(count, np.int64)


class PriorityTree(contract.PriorityTree):
    def _prepare(self) -> None:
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
            *self._arrays, self._writes[1], *work, *given, count, double, length, capacity
        )
        if outcome >= 0:
            return outcome
        if slots[~outcome] >= capacity:
            raise contract.slot_error(int(slots[~outcome]), capacity)
        raise contract.priority_error(float(values[~outcome]))

    def renew(self, slots: torch.Tensor) -> None:
        _renew(*self._arrays, slots.numpy().copy(), self._work[0])

    def bar(self, slots: torch.Tensor) -> None:
        places = slots.numpy().copy()
        self._arrays[0][places], self._arrays[1][places] = contract.BARRED, 0.0
        _repair(*self._arrays[:4], places)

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
