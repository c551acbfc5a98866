"""The host's priority tree without Numba. It has the same nodes, so processes may mix the two."""

from __future__ import annotations

import functools
import itertools

import numpy as np
import torch

from tensorreplay.arena import CPU, RandomStream
from tensorreplay.arena.dtypes import carrier
from tensorreplay.kernels import contract
from tensorreplay.kernels.contract import ALPHA, BETA, EPS, FAN_OUT

_TOP = 4096
"""A draw begins with the running sums of the first level that has no more nodes than this."""
_PIECE = 1 << 16
_LANES = np.arange(FAN_OUT)[:, None]
"""Children are gathered one to a line, as NumPy is slow along a short last dimension."""
_ONE = np.array(1, np.uint64)


class PriorityTree(contract.PriorityTree):
    @functools.cached_property
    def _rows(self) -> list[tuple[np.ndarray, ...]]:
        """Each level's sums, the bits of its least masses, and its highest priorities."""
        masses, nodes = self.masses.numpy(), self.nodes.numpy()
        levels = [nodes[:, start:end] for start, end in itertools.pairwise(self.levels)]
        leaves = masses, masses.view(np.uint64), self.priorities.numpy()
        return [leaves, *((rows[0], rows[1].view(np.uint64), rows[-1]) for rows in levels)]

    def update(
        self,
        slots: torch.Tensor,
        values: torch.Tensor,
        length: int,
        capacity: int,
        generations: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> int:
        places, numbers = slots.numpy(), values.numpy().astype(np.float64)
        if not len(places):
            return 0
        contract.check_update(contract.largest_priority(self.settings), capacity, numbers, places)
        asked = places >= 0
        live, stale = asked & (places < length), 0
        if generations is not None:
            sampled, writes = (each.numpy() for each in generations)
            if length:
                live &= writes.take(places, mode="clip") - 1 == sampled
            stale = int(np.count_nonzero(asked > live))
        live &= self._rows[0][2].take(places, mode="clip") >= 0
        if len(numbers := numbers[live]):
            highest = self.highest.numpy()
            highest[0] = max(highest[0], numbers.max())
            self._write(places[live], numbers, self._mass(numbers))
        return stale

    def renew(self, slots: torch.Tensor) -> None:
        priority = np.array([float(self.default())])
        self._write(slots.numpy(), priority, self._mass(priority))

    def bar(self, slots: torch.Tensor) -> None:
        self._write(slots.numpy(), contract.BARRED, 0.0)

    def rebuild(self, length: int) -> None:
        masses, _, priorities = self._rows[0]
        for start in range(0, length, _PIECE):
            rows = slice(start, min(start + _PIECE, length))
            masses[rows] = self._mass(priorities[rows].clip(0)) * (priorities[rows] >= 0)
        masses[length:] = priorities[length:] = 0
        self._repair(np.arange(0, len(masses), FAN_OUT))

    def draw(
        self, stream: RandomStream, count: int, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        total, least = self.sums()
        if not total > 0:
            raise contract.no_mass_error()
        top = next(level for level, rows in enumerate(self._rows) if len(rows[0]) <= _TOP)
        points = np.empty((top + 1, count))
        torch.from_numpy(points).uniform_(generator=stream.generator_on(CPU))
        # Shares end at exactly 1, above every point, and only rise at a child with mass.
        sums = self._rows[top][0].cumsum()
        slots = (sums / sums[-1]).searchsorted(points[top], "right")
        for level in reversed(range(top)):
            slots *= FAN_OUT
            sums = self._rows[level][0].take(slots + _LANES)
            for before, line in itertools.pairwise(sums):
                line += before
            slots += (sums / sums[-1] <= points[level]).sum(0)
        with np.errstate(over="ignore"):
            weights = (self._rows[0][0].take(slots) / least) ** -self.settings[BETA]
        return torch.from_numpy(slots), torch.from_numpy(weights.astype(carrier(dtype)[0]))

    def _mass(self, priorities: np.ndarray) -> np.ndarray:
        return (priorities + self.settings[EPS]) ** self.settings[ALPHA]

    def _write(
        self, slots: np.ndarray, priorities: np.ndarray | float, masses: np.ndarray | float
    ) -> None:
        self._rows[0][2][slots], self._rows[0][0][slots] = priorities, masses  # The last one wins.
        self._repair(slots)

    def _repair(self, changed: np.ndarray) -> None:
        """Recompute the nodes above some slots, adding in the order that Numba does."""
        tracks_highest = len(self.nodes) == 3
        for (sums, least, tops), above in itertools.pairwise(self._rows):
            count = len(sums) // FAN_OUT
            changed = changed // FAN_OUT if len(changed) < count else np.arange(count)
            for start in range(0, len(changed), _PIECE):
                nodes = changed[start : start + _PIECE]
                children = nodes * FAN_OUT + _LANES
                found = sums.take(children)
                while (half := len(found) // 2) > 0:
                    found = found[:half] + found[half:]
                above[0][nodes] = found[0]
                # Masses rank as their bits do, and 1 less puts those of 0 last.
                above[1][nodes] = (least.take(children) - _ONE).min(0) + _ONE
                if tracks_highest:
                    above[2][nodes] = tops.take(children).max(0)
