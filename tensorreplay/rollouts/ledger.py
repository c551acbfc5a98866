"""Each slot's cursor and reservation. All of it is on the host, wherever the states are."""

from __future__ import annotations

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import CPU, ArraySpec, Part, RandomStream
from tensorreplay.errors import SchemaError

CURSOR_KEYS = ("dataset", "start", "stride", "lead")
_PLAN, _PLACE, _SIZE, _DISTINCT = range(4)
"""A slot's ticket: the plan that holds it or 0, its place there, and that plan's two lengths."""
_SERIAL_SHIFT = 24


class Ledger(Part):
    """Cursors by slot, and the plans that are outstanding.

    A plan that is longer than its distinct slots goes round them in order, so one ticket per
    slot describes any number of plans.
    """

    _caches = ("cursors", "leads", "_tickets", "_holders", "_issued")

    def __init__(self, size: int) -> None:
        self._arena.allocate({"tickets": ArraySpec((size, 4), torch.int64)})
        self._bind()

    def _bind(self) -> None:
        arena = self._arena
        self._issued = arena.counters("issued", 1)
        self._tickets = arena.array("tickets")
        self._holders = self._tickets[:, _PLAN]
        self.cursors = {key: arena.array(key) for key in CURSOR_KEYS if key in arena}
        self.leads = self.cursors.get("lead", self._holders[:0])

    @property
    def size(self) -> int:
        return len(self._tickets)

    def record(self, slots: np.ndarray, cursors: dict[str, np.ndarray]) -> None:
        """Set the cursors of some slots."""
        if not self.cursors:
            shapes = {key: (self.size, *values.shape[1:]) for key, values in cursors.items()}
            self._arena.allocate({key: ArraySpec(s, torch.int64) for key, s in shapes.items()})
            self._bind()
        for key, values in cursors.items():
            self.cursors[key][slots] = values

    def draw(self, stream: RandomStream, count: int, cap: int) -> np.ndarray:
        """Return up to `count` distinct unreserved slots with a lead below `cap`, uniformly."""
        size = len(self.leads)
        if 4 * count < size:
            # Nearly all slots are eligible as a rule, so trying a few spares a look at all.
            tried = kernels.backend_for(CPU).uniform(stream, 2 * count + 8, size, CPU).numpy()
            tried = tried[(self.leads[tried] < cap) & (self._holders[tried] == 0)]
            found = list(dict.fromkeys(tried.tolist()))
            if len(found) >= count:
                return np.array(found[:count])
        eligible = np.flatnonzero((self.leads < cap) & (self._holders == 0))
        order = torch.randperm(len(eligible), generator=stream.generator_on(CPU), device=CPU)
        return eligible[order.numpy()[:count]]

    def stranded(self, cap: int) -> np.ndarray:
        """Return the unreserved slots that a lower cap has put out of reach."""
        return np.flatnonzero((self.leads >= cap) & (self._holders == 0))

    def reserve(self, slots: np.ndarray, size: int, salt: int) -> int:
        """Hold distinct slots for a plan of `size` rows, and return its id.

        Ids rise. `salt` tells apart the plans of two pools, or of a run that was rolled back.
        """
        self._issued[0] += 1
        plan = self._issued[0] << _SERIAL_SHIFT | salt % (1 << _SERIAL_SHIFT)
        tickets = np.empty((len(slots), 4), np.int64)
        tickets[:] = (plan, 0, size, len(slots))
        tickets[:, _PLACE] = np.arange(len(slots))
        self._tickets[slots] = tickets
        return plan

    def held(self, plans: list[int], slots: list[int]) -> dict[int, int]:
        """Check that these rows are one whole outstanding plan. Return each slot's last row."""
        rows = {slot: row for row, slot in enumerate(slots)}
        if not rows or len(set(plans)) > 1:
            raise ValueError("expected the rows of exactly one plan")
        known = min(rows) >= 0 and max(rows) < len(self._holders) and plans[0] != 0
        if not known or set(self._holders[list(rows)].tolist()) != {plans[0]}:
            raise RuntimeError(
                "this plan is not outstanding: it has been committed or cancelled, or it is "
                "from another pool"
            )
        *_, size, distinct = self._tickets[slots[0]].tolist()
        if (len(slots), len(rows)) != (size, distinct):
            raise ValueError(
                f"a plan is committed or cancelled whole, and this one has {size} rows"
            )
        return rows

    def release(self, slots: np.ndarray) -> None:
        self._holders[slots] = 0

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
        self.release(np.flatnonzero(np.isin(self._holders, lost)))
        return int(np.count_nonzero(lost))
