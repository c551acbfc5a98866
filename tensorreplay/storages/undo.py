"""Take back a write whose process died in the middle of it."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import CPU, Arena, ArraySpec, Part, Role
from tensorreplay.arena.part import share, watch
from tensorreplay.arena.shared import Shared
from tensorreplay.arena.space import Space
from tensorreplay.journal import CLOCK, LENGTH, Journal
from tensorreplay.kernels.contract import RowMover

Names = tuple[str, ...]
_NONE = -1
_COUNT, _SET, _HEADER = range(3)
"""The state: how many rows are saved, or `_NONE`; which entry of `_SETS`; the storage's header."""
_SETS = "sets"
"""The note that lists each set of arrays that has been saved together."""
_SLOTS, _SLOT = "slots", ArraySpec((1,), torch.int64)
_KEPT_BYTES, _KEPT_OF_EACH = 1 << 23, 1 << 18
"""The room that stays between writes: for this much of whole rows, and this much of any array."""


class _Area(NamedTuple):
    """Where one set of arrays is saved."""

    number: int
    mover: RowMover
    copies: list[torch.Tensor]
    slots: np.ndarray
    ready: int
    """For how many rows it always has memory."""


class Undo(Part):
    """A shared copy of what a write is about to overwrite, and of the storage's header.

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
            self._state[_COUNT] = _NONE
            share([self], space, "undo")
        space.on_release = _Disarm(self._state)

    def _bind(self) -> None:
        self._header = self._rows.array("header").data
        self._state = self._arena.counters("state", _HEADER + len(self._header))
        self._areas: dict[Names | None, _Area] = {}
        self._version = self._rows.version

    def reserve(self, slots: np.ndarray, names: Names | None = None) -> tuple[_Area, np.ndarray]:
        """Make room to `save` the stored rows among distinct slots, of these arrays or of all."""
        if self._header[LENGTH] < self._rows.specs["writes"].shape[0]:
            slots = slots[slots < self._header[LENGTH]]
        if self._version != self._rows.version:
            self._bind()
        area = self._areas.get(names)
        if area is None or len(slots) > area.ready:
            area = self._areas[names] = self._prepare(names, max(1, len(slots)))
        return area, slots

    def _prepare(self, names: Names | None, count: int) -> _Area:
        """Make room for `count` rows of some arrays. What is large lasts for this hold only."""
        arena, rows = self._arena, self._rows
        specs = {name: spec for name, spec in rows.specs.items() if spec.role is Role.ROWS}
        names, total = names or tuple(specs), sum(map(_row_bytes, specs.values()))
        wanted = {_copy_of(name): specs[name] for name in names} | {_SLOTS: _SLOT}
        missing = {}
        for name, spec in wanted.items():
            held = arena.specs.get(name)
            room = held.shape[0] if held and _with_rows(spec, held.shape[0]) == held else 0
            if room < count:
                missing[name] = _with_rows(spec, max(count, min(2 * room, count + 4096)))
        if missing:
            self.disarm()  # An earlier write of this hold is whole, and its copy is about to go.
            arena.allocate(missing)
            self._areas.clear()
        if names not in (sets := arena.notes.get(_SETS, ())):
            arena.note(_SETS, sets := (*sets, names))
        assert isinstance(arena.memory, Shared)
        ready = room = min(arena.specs[name].shape[0] for name in wanted)
        for name, spec in wanted.items():
            size = max(1, _row_bytes(spec))
            kept = max(1, _KEPT_BYTES // total, _KEPT_OF_EACH // size)
            arena.memory.borrow(name, kept * size, count * size)
            ready = min(ready, kept)
        mover = kernels.row_mover([rows.tensor(name) for name in names], CPU)
        copies = [arena.tensor(_copy_of(name))[:room] for name in names]
        return _Area(sets.index(names), mover, copies, arena.array(_SLOTS), ready)

    def save(self, area: _Area, slots: np.ndarray) -> None:
        """Save the rows that `reserve` returned."""
        state, length = self._state, self._header[LENGTH]
        state[_COUNT], count = _NONE, len(slots)
        if count:
            area.slots[:count] = slots
            area.mover.gather_into(area.copies, 0, torch.from_numpy(slots), length)
        state[_HEADER:] = self._header
        state[_SET] = area.number
        state[_COUNT] = count

    def disarm(self) -> None:
        """Let the last write stand, whatever becomes of this process."""
        self._state[_COUNT] = _NONE

    def saved(self, name: str) -> list[np.ndarray]:
        """Return the rows of one of the storage's arrays that `roll_back` would put back."""
        count = self._state[_COUNT]
        found = count > 0 and name in self._arena.notes[_SETS][self._state[_SET]]
        return [self._arena.array(_copy_of(name))[:count]] if found else []

    def roll_back(self) -> None:
        """Undo the write in progress, if any, and have every index rebuild itself."""
        count, journal = self._state[_COUNT], Journal(self._rows)
        if count != _NONE:
            names = self._arena.notes[_SETS][self._state[_SET]]
            if count and all(name in self._rows for name in names):
                area = self._prepare(names, count)
                slots, firsts = np.unique(area.slots[:count], return_index=True)
                area.mover.scatter(slots, [copy[firsts] for copy in area.copies])
            clock = max(journal.header[CLOCK], int(journal.stamps.max(initial=0)))
            journal.header[:] = self._state[_HEADER:]
            journal.header[CLOCK] = clock
            journal.stamps[journal.header[LENGTH] :] = 0
        journal.edit_all()
        self.disarm()
        if _SLOTS in self._arena:  # The dead process gave back nothing.
            self._prepare(tuple(n for n in self._rows.specs if _copy_of(n) in self._arena), 1)


def _copy_of(name: str) -> str:
    return f"{name} before"


def _with_rows(spec: ArraySpec, count: int) -> ArraySpec:
    return spec._replace(shape=(count, *spec.shape[1:]))


def _row_bytes(spec: ArraySpec) -> int:
    return _with_rows(spec, 1).nbytes


class _Disarm:
    """Marks the write as done. It holds no part, so that the space keeps none alive."""

    def __init__(self, state: memoryview) -> None:
        self._state = state

    def __call__(self) -> None:
        self._state[_COUNT] = _NONE


def _recover(space: Space, first: bool) -> None:
    parts = list(space.members.values())
    for part in parts:
        if first and isinstance(part, Undo):
            part.roll_back()
    for part in parts:
        part._recovered()
