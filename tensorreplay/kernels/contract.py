"""What a back end must provide. Slots are always contiguous one-dimensional int64 tensors."""

from __future__ import annotations

import functools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tensorreplay.arena import RandomStream
from tensorreplay.errors import PriorityError

FAN_OUT = 8
"""Children per node of a tree on the host: one cache line of float64."""
MAX_MASS = 1e290
"""Even 2^40 rows of this mass have a finite sum."""
SHUFFLE_ROUNDS = 6
BARRED = -1.0
"""The priority of a row that may not be drawn. It has no mass, and updates pass it over."""

ALPHA, BETA, EPS = range(3)
"""Positions in a priority tree's `settings`."""
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Feed(NamedTuple):
    """How a written leaf lies in memory. Each of its rows is contiguous."""

    step: int
    """The bytes from one of its time steps to the next."""
    wide: bool
    """Whether it is float64, for a column of float32."""


Feeder = Callable[[int, int, int, Sequence[torch.Tensor]], bool]
"""`feeder(start, count, lanes, leaves)` does `write_ring`, for leaves with a dimension of `lanes`
if that is above 1. If they may overlap the columns, be freed or overflow, it only returns False."""


class RowMover(ABC):
    """Copies rows into and out of columns, which all have one row per slot.

    Leaves given to it must already have their column's dtype, device and row shape, and be
    contiguous. They may overlap the columns. A slot out of range, or a leaf whose memory has
    been freed, raises before anything is written.
    """

    def __init__(self, columns: list[torch.Tensor]) -> None:
        self.columns = columns

    @abstractmethod
    def allocate(self, lead: tuple[int, ...]) -> list[torch.Tensor]:
        """Return uninitialised leaves with `lead` in place of each column's first dimension."""

    @abstractmethod
    def gather_into(
        self, out: Sequence[torch.Tensor], at: int, slots: torch.Tensor, limit: int
    ) -> None:
        """Copy `slots`, all below `limit`, into the leaves from `allocate`, from row `at` on."""

    def gather(self, slots: torch.Tensor, lead: tuple[int, ...], limit: int) -> list[torch.Tensor]:
        """Do both of those, for as many `slots` as fill `lead`."""
        leaves = self.allocate(lead)
        if leaves:
            self.gather_into(leaves, 0, slots, limit)
        return leaves

    @abstractmethod
    def scatter(
        self, slots: np.ndarray, leaves: Sequence[torch.Tensor], rows: np.ndarray | None = None
    ) -> None:
        """Write the leaves' rows, or those in `rows`, to `slots`, which are distinct."""

    @abstractmethod
    def write_ring(self, start: int, count: int, leaves: Sequence[torch.Tensor]) -> None:
        """Write `count` rows from slot `start` on, wrapping around; the last rows stay."""

    def feeder(self, feeds: Sequence[Feed | None], lane_dim: int) -> Feeder | None:
        """Return a way to write the columns that have a feed, from leaves as they lie, if any."""
        return None


class PriorityTree(ABC):
    """Draws slots in proportion to (priority + eps) ** alpha.

    `nodes` holds the levels of `layout` end to end. Its rows are sums, least positive
    masses (0 for none) and, if it has a third row, highest priorities. Parents are recomputed
    from their children, so sums cannot drift. `settings` is on the host, `highest` (one
    element) with the arrays.
    """

    def __init__(
        self,
        priorities: torch.Tensor,
        masses: torch.Tensor,
        nodes: torch.Tensor,
        highest: torch.Tensor,
        settings: memoryview,
    ) -> None:
        self.priorities, self.masses, self.nodes = priorities, masses, nodes
        self.highest, self.settings = highest, settings
        self.levels = self.layout(len(masses))[1]
        self._prepare()

    def _prepare(self) -> None:  # noqa: B027
        """Make a back end's own views of the arrays."""

    @staticmethod
    def layout(slots: int) -> tuple[int, list[int]]:
        """Return the leaves that hold `slots`, and the levels above them, as `tree_levels` does."""
        return padded(slots), tree_levels(slots)

    @abstractmethod
    def update(
        self,
        slots: torch.Tensor,
        values: torch.Tensor,
        length: int,
        capacity: int,
        generations: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> int | torch.Tensor:
        """Set priorities, all or none, and return how many were stale. The last duplicate wins.

        Negative slots, and those from `length` up to `capacity`, are skipped. `values` and the
        sampled generations are contiguous, and as long as `slots`. `generations`
        pairs the sampled generation of each entry with every slot's count of writes.

        Off the CPU nothing waits for the device: a refused update still changes nothing, but a
        later `update`, `draw` or `settle` raises its error.
        """

    def settle(self) -> None:  # noqa: B027
        """Wait for the device, and raise the error of any update that it has refused."""

    @abstractmethod
    def renew(self, slots: torch.Tensor) -> None:
        """Give `slots` the default priority."""

    @abstractmethod
    def bar(self, slots: torch.Tensor) -> None:
        """Give `slots` the priority `BARRED`."""

    def unbar(self, slots: torch.Tensor) -> None:
        """Give the default priority to those of `slots` that are barred."""
        if len(barred := slots[self.priorities[slots] < 0]):
            self.renew(barred)

    @abstractmethod
    def rebuild(self, length: int) -> None:
        """Recompute every mass and node from the first `length` priorities."""

    @abstractmethod
    def draw(
        self, stream: RandomStream, count: int, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return slots, and their weights (mass / least mass) ** -beta."""

    def sums(self) -> tuple[float, float]:
        """Return the total mass, and the least that is not 0. A device is waited for."""
        return self._root[0], self._root[1]

    @functools.cached_property
    def _root(self) -> memoryview:
        return self.nodes.numpy()[:, self.levels[-2]].data

    def default(self) -> torch.Tensor:
        """Return a new row's priority: the highest stored if that is tracked, else ever seen."""
        if len(self.nodes) == 2:
            return self.highest[0]
        root = self.nodes[:, self.levels[-2]]
        return torch.where(root[0] > 0, root[2], 1.0)


class Backend(NamedTuple):
    """One implementation of every kernel."""

    RowMover: type[RowMover]
    PriorityTree: type[PriorityTree]
    """The tree on the host."""
    uniform: Callable[[RandomStream, int, int, torch.device], torch.Tensor]
    """`uniform(stream, count, high, device)` draws slots below `high` with replacement."""
    shuffled: Callable[[int, int, int, int, torch.device], torch.Tensor]
    """`shuffled(seed, size, start, end, device)` returns a stretch of a permutation of `size`.

    Both back ends give the same one: see `shuffle_radix`.
    """
    mark_run: Callable[[np.ndarray, np.ndarray, np.ndarray, int, int, int], None]
    """`mark_run(writes, stamps, log, start, end, clock)` journals new rows in a range of slots."""
    generations: Callable[[np.ndarray, torch.Tensor], torch.Tensor]
    """`generations(writes, slots)` returns `writes[slots] - 1` for slots on the CPU."""


def padded(count: int) -> int:
    """Round `count` up to whole nodes."""
    return -(-count // FAN_OUT) * FAN_OUT


def tree_levels(leaves: int) -> list[int]:
    """Return where each level above the leaves starts in `nodes`, then where the last ends."""
    starts, width = [0], leaves
    while len(starts) == 1 or width > 1:
        width = padded(width) // FAN_OUT
        starts.append(starts[-1] + padded(width))
    return starts


def shuffle_radix(size: int) -> int:
    """Return the base in which a shuffle writes each number as two digits.

    A Feistel network of `SHUFFLE_ROUNDS` rounds permutes those pairs, and is applied again to a
    result that is not below `size`. So any stretch of an epoch costs only its own length.
    """
    return max(8, math.isqrt(size - 1) + 1)


def largest_priority(settings: memoryview) -> float:
    """Return the largest finite priority whose mass is no more than `MAX_MASS`."""
    try:
        return min(sys.float_info.max, math.pow(MAX_MASS, 1 / settings[ALPHA]) - settings[EPS])
    except (OverflowError, ZeroDivisionError):
        return sys.float_info.max


def check_update(
    largest: float, capacity: int, values: np.ndarray, slots: np.ndarray | None = None
) -> None:
    """Raise the error for an update that a tree refuses. `values` are float64, and not empty."""
    if not (values.min() >= 0 and values.max() <= largest):
        raise priority_error(float(values[~((values >= 0) & (values <= largest))][0]))
    if slots is not None and slots.max() >= capacity:
        raise slot_error(int(slots.max()), capacity)


def slot_error(slot: int, limit: int) -> IndexError:
    """Return the error for a slot that is not below `limit`."""
    return IndexError(f"index {slot} is out of range for {limit} rows")


def priority_error(value: float) -> PriorityError:
    """Return the error for a priority that a tree refuses."""
    if 0 <= value < float("inf"):
        return PriorityError(f"the priority {value} is too large: its mass would overflow")
    return PriorityError(f"a priority must be finite and not negative, got {value}")


def no_mass_error() -> RuntimeError:
    """Return the error for a draw from a tree whose masses are all zero."""
    return RuntimeError("cannot sample: every stored row has priority 0, and eps is 0")
