"""The writer that keeps the best rows that are also far apart."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.arena.dtypes import has_float64
from tensorreplay.errors import SchemaError
from tensorreplay.indexes.scores import (
    Reader,
    ScoreIndex,
    all_rows,
    as_numbers,
    given_rows,
    valid_steps,
)
from tensorreplay.interrupts import atomic, poll
from tensorreplay.kernels import score_kernels
from tensorreplay.kernels.scores import is_wide
from tensorreplay.schema import NestedKey, Path, as_path, show_key
from tensorreplay.transaction import Pending
from tensorreplay.writers.base import REJECTED
from tensorreplay.writers.max_value import TensorDictMaxValueWriter

Distance = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Points = list[tuple[np.ndarray | slice, torch.Tensor]]
"""What is compared of some rows, grouped by shape: each group's row numbers and values."""
_ROWS_AT_ONCE = 256


class Neighbourhood(NamedTuple):
    """The settings of a `DiversityWriter` that say which rows are neighbours."""

    key: Path
    mask_key: Path | None
    final_step: bool
    distance: float | Distance
    cutoff: float

    def points(self, readers: list[Reader]) -> Points:
        """Return what is compared of some rows."""
        values = [self._compared(read) for read in readers]
        if len(values) == 1:
            return [(slice(None), values[0])]
        groups: dict[torch.Size, list[int]] = {}
        for row, value in enumerate(values):
            groups.setdefault(value.shape, []).append(row)
        return [
            (np.array(rows), torch.cat([values[row] for row in rows])) for rows in groups.values()
        ]

    def new_points(self, readers: list[Reader]) -> Points:
        """Return `points` of rows that are offered. NaN has no distance, so it is refused."""
        points = self.points(readers)
        if any(values.is_floating_point() and values.isnan().any() for _, values in points):
            raise ValueError(f"the state {show_key(self.key)} is NaN")
        return points

    def _compared(self, read: Reader) -> torch.Tensor:
        values = read(self.key)
        if not self.final_step:
            return values
        if values.ndim < 2 or not values.shape[1]:
            raise ValueError(f"final_step needs at least one step under {show_key(self.key)}")
        if self.mask_key is None:
            return values[:, -1]
        steps = torch.arange(values.shape[1], device=values.device)
        last = (valid_steps(read, self.mask_key, values) * steps).amax(1)
        return values[torch.arange(len(values), device=values.device), last]

    def near(self, points: Points, others: Points) -> np.ndarray:
        """Return the matrix that tells which of `points` are neighbours of which `others`."""
        if len(points) == len(others) == 1:
            return self._near(points[0][1], others[0][1])
        sizes = [sum(len(values) for _, values in side) for side in (points, others)]
        near = np.empty(sizes, bool)
        for rows, left in points:
            for columns, right in others:
                block = np.ix_(np.arange(sizes[0])[rows], np.arange(sizes[1])[columns])
                near[block] = self._near(left, right)
        return near

    def _near(self, left: torch.Tensor, right: torch.Tensor) -> np.ndarray:
        if left.dtype is not right.dtype and left.is_floating_point() and right.is_floating_point():
            left = (left.cpu() if right.is_cpu else left).to(right.dtype)  # As it will be stored.
        if callable(self.distance):
            return self._near_by(self.distance, left.to(right.device), right)
        if left.shape[1:] != right.shape[1:]:
            raise SchemaError(
                f"{show_key(self.key)}: a p-norm cannot compare shapes {list(left.shape[1:])} and "
                f"{list(right.shape[1:])}. For trajectories, pass final_step=True or a distance."
            )
        there = not right.is_cpu and has_float64(right.device)
        if there and (left.is_floating_point() or not is_wide(_flat(left))):
            left, right = (x.to(right.device).reshape(len(x), -1).double() for x in (left, right))
            found = torch.cdist(left, right, self.distance, "donot_use_mm_for_euclid_dist")
            return (found <= self.cutoff).numpy(force=True)
        return score_kernels().within(_flat(left), _flat(right), self.distance, self.cutoff)

    def _near_by(self, distance: Distance, left: torch.Tensor, right: torch.Tensor) -> np.ndarray:
        with torch.no_grad():
            found = torch.as_tensor(distance(left, right))
        if found.shape != (len(left), len(right)):
            raise ValueError(
                f"for {len(left)} and {len(right)} rows, the distance must have shape "
                f"{[len(left), len(right)]}, got {list(found.shape)}"
            )
        if found.isnan().any():
            raise ValueError("the distance function returned NaN")
        return (found <= self.cutoff).numpy(force=True)


def _flat(values: torch.Tensor) -> np.ndarray:
    if values.is_complex():
        raise TypeError("a p-norm needs real numbers: pass a distance function for complex ones")
    numbers = as_numbers(values)
    return numbers.reshape(len(numbers), math.prod(numbers.shape[1:]))


class DiversityWriter(TensorDictMaxValueWriter):
    """Keeps the best rows, no two of them within `cutoff` of each other under `state_key`.

    A batch's rows are taken best first. One is rejected if it has a stored neighbour, or if the
    storage is full and it does not beat the worst stored row. Otherwise it evicts that row.

    Args:
        rank_key: The score, with `reduction` and `mask_key` as in `TensorDictMaxValueWriter`.
        state_key: What is compared.
        cutoff: Rows at this distance or less are neighbours. 0 rejects exact duplicates, and a
            negative cutoff nothing.
        distance: The p of a p-norm, or a function from n and m states to an [n, m] matrix.
        replace_neighbours: A row that beats all of its neighbours takes their place.
        final_step: `state_key` holds a state per step, and the last real one is compared.

    >>> writer = DiversityWriter("score", "state", cutoff=1)
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4), writer=writer)
    >>> rb.extend(TensorDict(state=[40, 41, 42], score=[7, 6, 5], batch_size=[3]))
    tensor([ 0, -1,  1])
    """

    def __init__(
        self,
        rank_key: NestedKey,
        state_key: NestedKey,
        *,
        cutoff: float = 0.0,
        distance: float | Distance = 1.0,
        replace_neighbours: bool = False,
        final_step: bool = False,
        reduction: str = "sum",
        mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__(rank_key, reduction, mask_key=mask_key)
        if math.isnan(cutoff):
            raise ValueError("cutoff must not be NaN")
        if not callable(distance):
            if isinstance(distance, str) or not distance >= 0:
                raise ValueError(f"distance must be a function or a p >= 0, got {distance!r}")
            distance = float(distance)
        self._replaces = bool(replace_neighbours)
        self._neighbourhood = Neighbourhood(
            as_path(state_key), self._scores.mask_key, bool(final_step), distance, float(cutoff)
        )

    def _admit(self, data: Any, batched: bool) -> Pending[np.ndarray]:
        around = self._neighbourhood
        if around.cutoff < 0:
            return super()._admit(data, batched)
        readers = given_rows(data, batched)
        scores, points = self._rank(readers).tolist(), around.new_points(readers)
        plan = _Plan(self._scores, scores, self._replaces)
        order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        if not (self._replaces and order and plan.has_place_for(order[0])):  # That may free slots.
            order = [row for row in order if plan.has_place_for(row)]
        stored = around.points(all_rows(self._storage)) if order else []
        removed = self._storage.journal.removed
        for start in range(0, len(order), _ROWS_AT_ONCE):
            poll()
            rows = order[start : start + _ROWS_AT_ONCE]
            if not plan.has_place_for(rows[0]):
                break
            if len(readers) == 1:
                some = [(points[0][0], points[0][1][torch.tensor(rows)])]
            else:
                some = around.points([readers[row] for row in rows])
            near_stored, near_new = around.near(some, stored), around.near(some, points)
            if removed is not None:
                near_stored[:, removed[: near_stored.shape[1]] > 0] = False
            old, new = _true_columns(near_stored), _true_columns(near_new)
            for row, near_slots, near_rows in zip(rows, old, new, strict=True):
                plan.consider(row, near_slots, near_rows)
        stored_rows = self._store(data, batched, np.array(plan.slots, np.int64), len(plan.taken))
        return stored_rows.then(lambda slots: self._close_gaps(plan.free, slots))

    def _close_gaps(self, gaps: list[int], slots: np.ndarray) -> np.ndarray:
        """Drop the rows in `gaps`, moving the last rows there. Return `slots`, having followed."""
        storage = self._storage
        length = len(storage) - len(gaps)
        sources = sorted(set(range(length, len(storage))) - set(gaps))
        with atomic:
            for source, gap in zip(sources, sorted(gaps), strict=False):
                storage.set(gap, storage.get(source))
                if (removed := storage.journal.removed) is not None and removed[source]:
                    storage.journal.remove(np.array([gap]))
                slots[slots == source] = gap
            if gaps:
                storage.journal.shrink(length)
        return slots

    def __repr__(self) -> str:
        around = self._neighbourhood
        return (
            f"{type(self).__name__}(rank_key={self._rank_key}, state_key={around.key}, "
            f"cutoff={around.cutoff})"
        )


def _true_columns(matrix: np.ndarray) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in range(len(matrix))]
    width = matrix.shape[1]
    for place in matrix.reshape(-1).nonzero()[0].tolist():
        found[place // width].append(place % width)
    return found


class _Plan:
    """Where the rows of one write go. They come best first, so none evicts another."""

    def __init__(self, index: ScoreIndex, scores: list[float], replaces: bool) -> None:
        self.scores, self.slots = scores, [REJECTED] * len(scores)
        self.length, self.capacity = len(index.storage), index.storage.max_size
        self.worst: list[tuple[float, int]] = []
        """A heap of the scores and slots that could be evicted."""
        if self.length + len(scores) > self.capacity:
            values, places = index.lowest(len(scores))
            self.worst = list(zip(values.tolist(), places.tolist(), strict=True))
        self.stored_scores = index.exact if replaces else None
        self.taken: set[int] = set()
        self.free: list[int] = []
        """Slots whose rows were replaced, and that no new row has taken."""

    def has_place_for(self, row: int) -> bool:
        if self.free or self.length < self.capacity:
            return True
        while self.worst and self.worst[0][1] in self.taken:
            heapq.heappop(self.worst)
        return bool(self.worst) and self.scores[row] > self.worst[0][0]

    def consider(self, row: int, near_slots: list[int], near_rows: list[int]) -> None:
        if not self.has_place_for(row) or any(self.slots[other] != REJECTED for other in near_rows):
            return
        rivals = [slot for slot in near_slots if slot not in self.taken and slot not in self.free]
        if rivals:
            stored = self.stored_scores
            if stored is None or max(stored(np.array(rivals)).tolist()) >= self.scores[row]:
                return
            slot = rivals[0]
            self.free += rivals[1:]
        elif self.free:
            slot = self.free.pop()
        elif self.length < self.capacity:
            slot, self.length = self.length, self.length + 1
        else:
            slot = self.worst[0][1]
        self.slots[row] = slot
        self.taken.add(slot)
