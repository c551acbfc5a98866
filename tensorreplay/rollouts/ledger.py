"""Each slot's cursor and reservation, and the dice that draw slots. All of it is on the host."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Part
from tensorreplay.errors import SchemaError

CURSOR_KEYS = ("dataset", "start", "stride", "lead")
Cursors = dict[str, np.ndarray | int]
"""Some slots' cursors. A number stands for all of them."""
_PLAN, _PLACE, _LENGTH, _DISTINCT = range(4)
"""A slot's ticket: the plan that holds it or 0, its place there, and that plan's two lengths."""
_SALTS = 1 << 24
_KEY, _ROLLS = range(2)
_MASK = 2**64 - 1


class Dice(Part):
    """SplitMix64, from a key and a count of rolls.

    Those two numbers are all of its state, so a checkpoint holds it exactly, and the processes
    that share a pool take turns in one stream.
    """

    _caches = ("_state",)

    def __init__(self, seed: int, rank: int) -> None:
        self._bind()
        sequence = np.random.SeedSequence(seed & _MASK, spawn_key=[rank])
        self._state[_KEY] = int(sequence.generate_state(1, np.uint64)[0]) >> 1

    def _bind(self) -> None:
        self._state = self._arena.counters("state", 2)

    def roll(self, sides: int = 2**63) -> int:
        """Return a number below `sides`, uniformly."""
        state = self._state
        state[_ROLLS] = rolls = state[_ROLLS] + 1
        bits: int = (state[_KEY] + rolls * 0x9E3779B97F4A7C15) & _MASK
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
        return (bits ^ bits >> 31) % sides

    def unroll(self) -> None:
        """Take the last roll back."""
        self._state[_ROLLS] -= 1

    def take_over(self, other: Dice) -> None:
        """Go on from where `other` is."""
        self._state[:] = other._state


class Ledger(Part):
    """Cursors by slot, and the plans that are outstanding.

    A plan that is longer than its distinct slots goes round them in order, so one ticket per
    slot describes any number of plans. Batches are small, so plain loops beat NumPy on them.
    """

    _caches = ("size", "cursors", "leads", "_tickets", "_fields", "_issued")

    def __init__(self, size: int) -> None:
        self._arena.allocate({"tickets": ArraySpec((size, 4), torch.int64)})
        self._bind()

    def _bind(self) -> None:
        arena = self._arena
        self._issued = arena.counters("issued", 1)
        self._tickets = arena.array("tickets")
        self._fields = [field.data for field in self._tickets.T]
        self.size = len(self._tickets)
        self.cursors = {key: arena.array(key) for key in CURSOR_KEYS if key in arena}
        self.leads = self.cursors.get("lead", np.zeros(0, np.int64)).data

    def record(self, slots: np.ndarray, cursors: Cursors) -> None:
        """Set the cursors of some slots."""
        if not self.cursors:
            shapes = {key: (self.size, *np.shape(values)[1:]) for key, values in cursors.items()}
            self._arena.allocate({key: ArraySpec(s, torch.int64) for key, s in shapes.items()})
            self._bind()
        for key, values in cursors.items():
            self.cursors[key][slots] = values

    def draw(self, dice: Dice, count: int, cap: int) -> list[int]:
        """Return up to `count` distinct unreserved slots with a lead below `cap`, uniformly."""
        size, leads, holders = self.size, self.leads, self._fields[_PLAN]
        found: dict[int, bool] = {}
        # Nearly all slots are eligible as a rule, so trying a few spares a look at all.
        for _ in range(4 * count + 8 if 4 * count < size else 0):
            slot = dice.roll(size)
            if leads[slot] < cap and not holders[slot]:
                found[slot] = True
                if len(found) == count:
                    return list(found)
        slots = self._unreserved(self.cursors["lead"] < cap)
        for place in range(min(count, len(slots))):
            other = place + dice.roll(len(slots) - place)
            slots[place], slots[other] = slots[other], slots[place]
        return slots[:count]

    def stranded(self, cap: int) -> list[int]:
        """Return the unreserved slots whose lead is not below `cap`."""
        return self._unreserved(self.cursors["lead"] >= cap)

    def _unreserved(self, wanted: np.ndarray) -> list[int]:
        slots: list[int] = np.flatnonzero(wanted & (self._tickets[:, _PLAN] == 0)).tolist()
        return slots

    def reserve(self, dice: Dice, slots: list[int], length: int) -> int:
        """Hold distinct slots for a plan of `length` rows, and return its id.

        Ids rise. Their random lower bits tell apart the plans of two pools.
        """
        self._issued[0] += 1
        plan: int = self._issued[0] * _SALTS + dice.roll(_SALTS)
        (holders, places, lengths, distinct), count = self._fields, len(slots)
        for place, slot in enumerate(slots):
            places[slot], lengths[slot], distinct[slot] = place, length, count
            holders[slot] = plan
        return plan

    def held(self, plans: list[int], slots: list[int]) -> dict[int, int]:
        """Check that these rows are one whole outstanding plan. Return each slot's last row."""
        if not slots or len(set(plans)) > 1:
            raise ValueError("expected the rows of exactly one plan")
        rows = {slot: row for row, slot in enumerate(slots)}
        (holders, _, lengths, distinct), plan, size = self._fields, plans[0], self.size
        for slot in rows:
            if not (0 <= slot < size and holders[slot] == plan != 0):
                raise RuntimeError(
                    "this plan is not outstanding: it has been committed or cancelled, or it is "
                    "from another pool"
                )
        if len(slots) != lengths[slots[0]] or len(rows) != distinct[slots[0]]:
            raise ValueError(
                f"a plan is committed or cancelled whole, and this one has {lengths[slots[0]]} rows"
            )
        return rows

    def release(self, slots: Iterable[int]) -> None:
        """End the reservation of some slots."""
        holders = self._fields[_PLAN]
        for slot in slots:
            holders[slot] = 0

    @property
    def reserved(self) -> int:
        """How many slots are held by a plan."""
        return int(np.count_nonzero(self._tickets[:, _PLAN]))

    def outstanding(self) -> list[tuple[int, np.ndarray]]:
        """Return each plan's id and slots, oldest first."""
        plans, holders = [], self._tickets[:, _PLAN]
        for plan in np.unique(holders[holders != 0]).tolist():
            slots = np.flatnonzero(holders == plan)
            tickets = self._tickets[slots]
            in_order = slots[tickets[:, _PLACE].argsort()]
            plans.append((plan, np.resize(in_order, tickets[0, _LENGTH])))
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
        lost = np.unique(other._tickets[count:, _PLAN])
        self._tickets[np.isin(self._tickets[:, _PLAN], lost)] = 0
        return int(np.count_nonzero(lost))
