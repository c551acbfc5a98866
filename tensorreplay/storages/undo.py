"""Take back a write whose process died in the middle of it."""

from __future__ import annotations

import weakref

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import CPU, Arena, ArraySpec, Part, Role
from tensorreplay.arena.part import share, watch
from tensorreplay.arena.space import Space
from tensorreplay.journal import CLOCK, LENGTH, Journal

_NONE = -1


class Undo(Part):
    """A shared copy of the rows that are about to be overwritten, and of the storage's header.

    It holds from `save` until the lock is released. If the holder dies in between, the next one
    puts it all back, so stored rows are always whole and samplers need not know of crashes.
    """

    def __init__(self, rows: Arena, space: Space) -> None:
        self._rows, self._space = rows, space
        self._arguments = ((), {})
        rows.undoer = weakref.ref(self)
        space.on_crash = _recover
        if "undo" in space.catalog:
            self._arena.attach(space, None, "undo")
            watch(self)
            self._bind()
        else:
            self._bind()
            self._state[0] = _NONE
            share([self], space, "undo")
        space.on_release = _Disarm(self._state)

    def _bind(self) -> None:
        self._header = self._rows.array("header").data
        self._state = self._arena.counters("state", 1 + len(self._header))
        """How many rows are saved, or `_NONE`; then the header."""
        self._version = -1

    def _prepare(self, count: int) -> None:
        """Make room for `count` rows of each of the storage's arrays."""
        arena, rows = self._arena, self._rows
        names = [name for name, spec in rows.specs.items() if spec.role is Role.ROWS]
        room = arena.specs["slots"].shape[0] if "slots" in arena else 0
        room = room if count <= room else max(count, min(2 * room, count + 4096))
        wanted = {f"{name} before": rows.specs[name] for name in names}
        wanted["slots"] = ArraySpec((0,), torch.int64)
        wanted = {
            name: spec._replace(shape=(room, *spec.shape[1:])) for name, spec in wanted.items()
        }
        missing = {name: spec for name, spec in wanted.items() if arena.specs.get(name) != spec}
        if missing:
            arena.allocate(missing)
        self._mover = kernels.row_mover([rows.tensor(name) for name in names], CPU)
        self._copies = [arena.tensor(f"{name} before") for name in names]
        self._slots = arena.array("slots")
        self._version = rows.version

    def reserve(self, slots: np.ndarray) -> np.ndarray:
        """Return the stored rows among some distinct slots, having made room to `save` them."""
        if self._header[LENGTH] < self._rows.specs["writes"].shape[0]:
            slots = slots[slots < self._header[LENGTH]]
        count = max(1, len(slots))
        if self._version != self._rows.version or count > len(self._slots):
            self._prepare(count)
        return slots

    def save(self, slots: np.ndarray) -> None:
        """Save the rows that `reserve` returned."""
        state, length = self._state, self._header[LENGTH]
        state[0], count = _NONE, len(slots)
        if count:
            self._slots[:count] = slots
            self._mover.gather_into(self._copies, 0, torch.from_numpy(slots), length)
        state[1:] = self._header
        state[0] = count

    def saved(self, name: str) -> list[np.ndarray]:
        """Return the rows of one of the storage's arrays that `roll_back` would put back."""
        count, copy = self._state[0], f"{name} before"
        return [self._arena.array(copy)[:count]] if count > 0 and copy in self._arena else []

    def roll_back(self) -> None:
        """Undo the write in progress, if any, and have every index rebuild itself."""
        count, journal = self._state[0], Journal(self._rows)
        if count != _NONE:
            self._prepare(max(1, count))
            slots, firsts = np.unique(self._slots[:count], return_index=True)
            self._mover.scatter(slots, [copy[firsts] for copy in self._copies])
            clock = max(journal.header[CLOCK], int(journal.stamps.max(initial=0)))
            journal.header[:] = self._state[1:]
            journal.header[CLOCK] = clock
            journal.stamps[journal.header[LENGTH] :] = 0
        journal.edit_all()
        self._state[0] = _NONE


class _Disarm:
    """Marks the write as done. It holds no part, so that the space keeps none alive."""

    def __init__(self, state: memoryview) -> None:
        self._state = state

    def __call__(self) -> None:
        self._state[0] = _NONE


def _recover(space: Space, first: bool) -> None:
    parts = list(space.members.values())
    for part in parts:
        if first and isinstance(part, Undo):
            part.roll_back()
    for part in parts:
        part._recovered()
