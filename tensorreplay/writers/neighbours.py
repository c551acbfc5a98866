"""Which rows lie within a cutoff of each other."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tensorreplay.errors import SchemaError
from tensorreplay.indexes.scores import Reader, as_numbers, valid_steps
from tensorreplay.kernels import score_kernels
from tensorreplay.schema import Path, show_key

Distance = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Points = list[tuple[np.ndarray | slice, torch.Tensor]]
"""What is compared of some rows, grouped by shape: each group's row numbers and values."""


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
            left = left.to(right.dtype)  # As it will be stored.
        if callable(self.distance):
            return self._near_by(self.distance, left.to(right.device), right)
        if left.shape[1:] != right.shape[1:]:
            raise SchemaError(
                f"{show_key(self.key)}: a p-norm cannot compare shapes {list(left.shape[1:])} and "
                f"{list(right.shape[1:])}. For trajectories, pass final_step=True or a distance."
            )
        if not right.is_cpu:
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
