"""Each slot's cursor and reservation. All of it is on the host, wherever the states are."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import CPU, ArraySpec, Part, RandomStream
from tensorreplay.errors import SchemaError

CURSOR_KEYS = ("dataset", "start", "stride", "lead")
_PLAN, _PLACE, _SIZE, _DISTINCT = range(4)
"""A slot's ticket: the plan that holds it or 0, its place there, and that plan's two lengths."""
_SERIAL_SHIFT = 24
_DRAW_RANGE = 2**53
Cursors = dict[str, np.ndarray | int]
"""Some slots' cursors. A number stands for all of them."""


class Ledger(Part):
    """Cursors by slot, and the plans that are outstanding.

    A plan that is longer than its distinct slots goes round them in order, so one ticket per
    slot describes any number of plans.
    """

    _caches = ("cursors", "leads", "_tickets", "_cells", "_holders", "_issued")

    def __init__(self, size: int) -> None:
        self._arena.allocate({"tickets": ArraySpec((size, 4), torch.int64)})
        self._bind()

    def _bind(self) -> None:
        arena = self._arena
        self._issued = arena.counters("issued", 1)
        self._tickets = arena.array("tickets")
        self._cells = self._tickets.data  # A batch is small, and Python beats NumPy on it.
        self._holders = self._tickets[:, _PLAN]
        self.cursors = {key: arena.array(key) for key in CURSOR_KEYS if key in arena}
        self.leads = self.cursors.get("lead", self._holders[:0]).data

    @property
    def size(self) -> int:
        return len(self._tickets)

    def record(self, slots: np.ndarray, cursors: Cursors) -> None:
        """Set the cursors of some slots."""
        if not self.cursors:
            shapes = {key: (self.size, *np.shape(values)[1:]) for key, values in cursors.items()}
            self._arena.allocate({key: ArraySpec(s, torch.int64) for key, s in shapes.items()})
            self._bind()
        for key, values in cursors.items():
            self.cursors[key][slots] = values

    def draw(self, stream: RandomStream, count: int, cap: int) -> tuple[list[int], int]:
        """Return up to `count` distinct unreserved slots below `cap`, uniformly, and a salt."""
        size, leads, cells = self.size, self.leads, self._cells
        tries = 2 * count + 8 if 4 * count < size else 0
        numbers = kernels.backend_for(CPU).uniform(stream, 1 + tries, _DRAW_RANGE, CPU).tolist()
        salt, found = numbers.pop(), {}
        # Nearly all slots are eligible as a rule, so trying a few spares a look at all.
        for number in numbers:
            slot = number % size
            if leads[slot] < cap and not cells[slot, _PLAN]:
                found[slot] = True
                if len(found) == count:
                    return list(found), salt
        eligible = np.flatnonzero((self.cursors["lead"] < cap) & (self._holders == 0))
        order = torch.randperm(len(eligible), generator=stream.generator_on(CPU), device=CPU)
        return eligible[order.numpy()[:count]].tolist(), salt

    def stranded(self, cap: int) -> list[int]:
        """Return the unreserved slots that a lower cap has put out of reach."""
        slots: list[int] = np.flatnonzero(self.cursors["lead"] >= cap).tolist()
        return [slot for slot in slots if not self._cells[slot, _PLAN]]

    def reserve(self, slots: list[int], size: int, salt: int) -> int:
        """Hold distinct slots for a plan of `size` rows, and return its id.

        Ids rise. `salt` tells apart the plans of two pools, or of a run that was rolled back.
        """
        self._issued[0] += 1
        plan: int = self._issued[0] << _SERIAL_SHIFT | salt % (1 << _SERIAL_SHIFT)
        cells, distinct = self._cells, len(slots)
        for place, slot in enumerate(slots):
            cells[slot, _PLACE], cells[slot, _SIZE], cells[slot, _DISTINCT] = place, size, distinct
            cells[slot, _PLAN] = plan
        return plan

    def held(self, plans: list[int], slots: list[int]) -> dict[int, int]:
        """Check that these rows are one whole outstanding plan. Return each slot's last row."""
        if not slots or len(set(plans)) > 1:
            raise ValueError("expected the rows of exactly one plan")
        rows = {slot: row for row, slot in enumerate(slots)}
        cells, plan, size = self._cells, plans[0], self.size
        for slot in rows:
            if not (0 <= slot < size and cells[slot, _PLAN] == plan != 0):
                raise RuntimeError(
                    "this plan is not outstanding: it has been committed or cancelled, or it is "
                    "from another pool"
                )
        length = cells[slots[0], _SIZE]
        if len(slots) != length or len(rows) != cells[slots[0], _DISTINCT]:
            raise ValueError(
                f"a plan is committed or cancelled whole, and this one has {length} rows"
            )
        return rows

    def release(self, slots: Iterable[int]) -> None:
        """End the reservation of some slots."""
        cells = self._cells
        for slot in slots:
            cells[slot, _PLAN] = 0

    @property
    def reserved(self) -> int:
        return int(np.count_nonzero(self._holders))

    def outstanding(self) -> list[tuple[int, np.ndarray]]:
        """Return each plan's id and slots, oldest first."""
        plans = []
        for plan in np.unique(self._holders[self._holders != 0]).tolist():
            slots = np.flatnonzero(self._holders == plan)
            tickets = self._tickets[slots]
            plans.append((plan, np.resize(slots[tickets[:, _PLACE].argsort()], tickets[0, _SIZE])))
        return plans

    def check_strides(self, other: Ledger) -> None:
        """Raise unless the cursors of `other` fit here."""
        shapes = [each.cursors["stride"].shape[1:] for each in (self, other) if each.cursors]
        if len(set(shapes)) > 1:
            raise SchemaError(f"saved strides: expected shape {shapes[0]}, got {shapes[1]}")

    def take_over(self, other: Ledger, count: int) -> int:
        """Copy the first `count` slots of `other`. Return how many plans that leaves behind."""
        self._tickets[:] = 0
        self._issued[0] = other._issued[0]
        if count:
            self.record(np.arange(count), {k: v[:count] for k, v in other.cursors.items()})
            self._tickets[:count] = other._tickets[:count]
        lost = np.unique(other._holders[count:])
        self._holders[np.isin(self._holders, lost)] = 0
        return int(np.count_nonzero(lost))
