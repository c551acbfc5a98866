"""The priority tree of a device, where a launch costs more than a wide row of arithmetic.

No shape depends on a value and nothing is read back, so no call waits for the device.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys

import numpy as np
import torch
from torch.nn.functional import threshold

from tensorreplay.arena import RandomStream
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.kernels import contract
from tensorreplay.kernels.contract import ALPHA, BETA, EPS, FAN_OUT
from tensorreplay.kernels.verdicts import Verdicts

TOP = 4096
"""The most nodes in the top level, whose running sums all the draws of a batch share."""
WIDEST = 512
"""The most children of a node, which each draw and each update goes through."""
WHOLE = 1 << 21
"""A level up to this size is summed whole, in fewer launches than picking its changed nodes."""
PIECE = 1 << 23
"""The most numbers in a temporary."""
_FEWEST_NODES = 32
"""CUDA adds up fewer rows than this in another order, and a sum must not depend on its path."""


def _shape(slots: int) -> tuple[int, int]:
    """Return the fewest levels that reach from the top to `slots`, and their least width."""
    depth = next(depth for depth in itertools.count(1) if slots <= TOP * WIDEST**depth)
    width = FAN_OUT
    while slots > TOP * width**depth:
        width *= 2
    return depth, width


class WideTree(contract.PriorityTree):
    """Has one level of nodes for two million rows, two for a billion, and no root.

    A node without mass has 0 or infinity for its least one.
    """

    def _prepare(self) -> None:
        priorities, masses, nodes = self.priorities, self.masses, self.nodes
        self._verdicts, self._width = Verdicts(), _shape(len(masses))[1]
        self._sums: tuple[float, float] | None = None
        with for_keeps():
            levels = [nodes[:, start:end] for start, end in itertools.pairwise(self.levels)]
            below = [(masses, masses, priorities), *(level.unbind() for level in levels[:-1])]
            self._children = [[row.view(-1, self._width) for row in rows] for rows in below]
            self._parents = [
                level[:, : len(children[0])].unbind()
                for level, children in zip(levels, self._children, strict=True)
            ]
            self._top, self._scratch = levels[-1][:2], masses.view(torch.int64)
            self._skipped = self._scratch.new_full((), -1)

    @staticmethod
    def layout(slots: int) -> tuple[int, list[int]]:
        depth, width = _shape(slots)
        counts = [-(-slots // width**level) for level in range(1, depth + 1)]
        sizes = [count * width for count in counts]
        return sizes[0], [0, *itertools.accumulate([*sizes[1:], counts[-1]])]

    def settle(self) -> None:
        self._verdicts.collect(wait=True)

    def sums(self) -> tuple[float, float]:
        if self._sums is None:
            sums, least = self._top
            total, lightest = torch.stack([sums.sum(), _least(least[None])[0]]).tolist()
            self._sums = total, lightest if total else 0.0
        return self._sums

    def default(self) -> torch.Tensor:
        if len(self.nodes) == 2:
            return self.highest[0]
        sums, _, highest = self.nodes[:, self.levels[-2] :].amax(1)
        return highest.masked_fill(sums == 0, 1.0)

    def update(
        self,
        slots: torch.Tensor,
        values: torch.Tensor,
        length: int,
        capacity: int,
        generations: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> int | torch.Tensor:
        self._verdicts.collect()
        count, largest = len(slots), contract.largest_priority(self.settings)
        if not count:
            return 0
        given = values.double()
        values = given.clamp(0, largest)
        fits, reports = values == given, [given]
        if capacity < sys.maxsize:
            fits &= slots < capacity
            reports.append(slots)
        self._verdicts.post(functools.partial(contract.check_update, largest, capacity), *reports)
        slots = slots.where(fits.all(), self._skipped)
        if not length:
            return 0 if generations is None else (slots >= 0).sum()
        places = slots.clamp(0, length - 1)
        live = places == slots
        stale: int | torch.Tensor = 0
        if generations is not None:
            sampled, writes = generations
            live &= writes.index_select(0, places).sub_(sampled) == 1
            stale = ((slots >= 0) > live).sum()
        old = self.priorities.index_select(0, places)
        live &= old >= 0
        # Leaving entries out would need the host. Instead each writes its slot's final value: that
        # of the last live entry, or else the old one. Masses that are about to go hold the ranks.
        ranks = torch.arange(count, device=slots.device).add_(live, alpha=count)
        choices = torch.cat([old, values])
        highest = choices.index_select(0, ranks).max()
        self._scratch.scatter_reduce_(0, places, ranks, "amax", include_self=False)
        self._write(places, choices.index_select(0, self._scratch.index_select(0, places)))
        self.highest.clamp_(min=highest)
        return stale

    def renew(self, slots: torch.Tensor) -> None:
        self._write(slots, self.default().view(1))

    def bar(self, slots: torch.Tensor) -> None:
        self._write(slots, self.priorities.new_full((1,), contract.BARRED))

    def unbar(self, slots: torch.Tensor) -> None:
        old = self.priorities.index_select(0, slots)
        self._write(slots, old.where(old >= 0, self.default()))

    def rebuild(self, length: int) -> None:
        self.priorities[length:] = 0
        self.masses[length:] = 0
        for start in range(0, length, PIECE):
            rows = slice(start, min(start + PIECE, length))
            self.masses[rows] = self._mass(self.priorities[rows])
        self._repair(None)

    def draw(
        self, stream: RandomStream, count: int, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._verdicts.collect()
        device, shape = self.masses.device, (len(self.levels), count + 1, 1)
        points = torch.rand(
            shape, dtype=torch.float64, device=device, generator=stream.generator_on(device)
        )
        # A device's running sums round unevenly, so a point could land on a row without mass.
        # The point 0 cannot, as zeros add up exactly, and that extra draw then takes its place.
        points[:, 0].zero_()
        sums = self._top.cumsum(1)[0]  # With two rows, CUDA adds in the same order every time.
        pieces = -(-(count + 1) * self._width // PIECE)
        if pieces == 1:
            slots = self._descend(sums, points)
        else:
            slots = torch.cat([self._descend(sums, part) for part in points.chunk(pieces, 1)])
        slots, spare = slots[1:], slots[:1]
        if min(self.settings[EPS], 1.0) ** self.settings[ALPHA] < sys.float_info.min:
            self._verdicts.post(_check_mass, sums[-1:])
            spare = spare * (sums[-1] > 0)  # A stored row, until the error is raised.
        slots = slots.where(self.masses.index_select(0, slots) > 0, spare)
        ratios = self.masses.index_select(0, slots).div_(self._top[1].min())
        return slots, ratios.pow_(-self.settings[BETA]).to(dtype)

    def _descend(self, top: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        """Return a slot for each column of `points`, which has a fraction for every level."""
        first, *others = points.unbind()
        nodes = _search(top, first, len(top))
        for fractions, (children, *_) in zip(others, reversed(self._children), strict=True):
            if children is not self._children[-1][0]:  # Rounding could have led into padding.
                nodes.clamp_(max=len(children) - 1)
            sums = children.index_select(0, nodes).cumsum(1)
            nodes = _search(sums, fractions, self._width).add_(nodes, alpha=self._width)
        return nodes

    def _mass(self, priorities: torch.Tensor) -> torch.Tensor:
        masses = (priorities + self.settings[EPS]).pow_(self.settings[ALPHA])
        return masses.masked_fill_(priorities < 0, 0.0)

    def _write(self, slots: torch.Tensor, values: torch.Tensor) -> None:
        """Set priorities from one value, or one for each slot. Duplicates must agree."""
        if len(slots):
            self.masses.index_copy_(0, slots, self._mass(values).expand(slots.shape))
            self.priorities.index_copy_(0, slots, values.expand(slots.shape))
            self._repair(slots)

    def _repair(self, changed: torch.Tensor | None) -> None:
        """Recompute the nodes above some slots, or all, from their children."""
        self._sums, width = None, self._width
        for children, parents in zip(self._children, self._parents, strict=True):
            rows = list(zip((_total, _least, _greatest), children, parents, strict=False))
            size = children[0].numel()
            if changed is None or size <= max(WHOLE, len(changed) * width):
                changed, pieces = None, -(-size // PIECE)
                for reduce, below, above in rows:
                    for part, out in zip(_split(below, pieces), _split(above, pieces), strict=True):
                        reduce(part, out)
                continue
            changed = changed // width
            if len(changed) < _FEWEST_NODES:
                changed = changed.repeat(_FEWEST_NODES)
            for nodes in _split(changed, -(-len(changed) * width // PIECE)):
                for reduce, below, above in rows:
                    above.index_copy_(0, nodes, reduce(below.index_select(0, nodes)))


def _split(tensor: torch.Tensor, pieces: int) -> tuple[torch.Tensor, ...]:
    return (tensor,) if pieces == 1 else tensor.tensor_split(pieces)


def _search(sums: torch.Tensor, fractions: torch.Tensor, width: int) -> torch.Tensor:
    """Return where running sums first pass a fraction of their last one."""
    found = torch.searchsorted(sums, fractions * sums[..., -1:], right=True)
    return found.view(-1).clamp_(max=width - 1)


def _total(children: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.sum(children, 1, out=out)


def _least(children: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.amin(threshold(children, 0.0, math.inf), 1, out=out)


def _greatest(children: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.amax(children, 1, out=out)


def _check_mass(total: np.ndarray) -> None:
    if not total[0] > 0:
        raise contract.no_mass_error()
