"""Move a storage into shared memory, and out again if it was only lent and a write needs that."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import NoReturn, Protocol, TypeVar

from tensorreplay.arena import Arena, Part, origins
from tensorreplay.arena.locks import Mutex
from tensorreplay.arena.memory import Ram
from tensorreplay.arena.part import share
from tensorreplay.arena.shared import Shared
from tensorreplay.arena.space import Space
from tensorreplay.checkpoint.journal import ARRAYS, LOG, marks_in
from tensorreplay.errors import CapacityError, UnshareableError

T = TypeVar("T")
LEFT = "left"
"""The note of a shared storage whose lender has gone on alone."""
REFUSALS = (UnshareableError, CapacityError)


class Lender(Protocol):
    """A storage, as far as lending goes."""

    def take_back(self) -> bool: ...


def reclaiming(storages: Iterable[Lender], change: Callable[[], T]) -> T:
    """Make a change, and once more in private if lent memory refuses it. Hold no lock."""
    try:
        return change()
    except REFUSALS:
        if not sum(storage.take_back() for storage in storages):
            raise
    return change()


def copy_out(arena: Arena, names: Iterable[str]) -> None:
    """Replace some arrays with copies in this process's own memory."""
    for name in names:
        old = arena.array(name)
        arena.arrays[name] = new = Ram().zeros(name, old.shape, old.dtype)
        new[...] = old


def bookkeeping(arena: Arena) -> list[str]:
    """Return the names of a storage's arrays that may change while its rows do not."""
    own = {*ARRAYS, LOG, *marks_in(arena.specs), *arena.counted}
    return [name for name in arena.specs if name in own]


def move_in(storage: Part, lock: Mutex, read_only: bool) -> Space:
    """Move a storage, whose `lock` is held, to a new space. `read_only` rows stay mapped."""
    arena = storage._arena
    try:
        pickle.dumps(arena.notes)
    except (pickle.PicklingError, AttributeError) as error:
        raise UnshareableError(
            f"rows of a class that cannot be pickled cannot be shared: {error}"
        ) from error
    for name in bookkeeping(arena) if read_only else arena.specs:
        origins.forget(arena.arrays[name])
    arena.changing(slice(None))  # Other processes will not say when they write.
    space = Space(lock)
    try:
        with space:
            share([storage], space)
    finally:
        lock.delays_forks = not arena.is_shared
    return space


def move_out(storage: Part, space: Space, undo: Part | None) -> list[Part]:
    """Make the parts in a storage's space private, and return them. Arrays in files stay there."""
    with space:
        parts = [part for part in space.members.values() if part is not undo]
        storage._arena.note(LEFT, True)
        for part in parts:
            arena, memory = part._arena, part._arena.memory
            assert isinstance(memory, Shared)
            copy_out(arena, [name for name in arena.specs if type(memory.places[name][0]) is int])
            arena.memory = memory.files or Ram()
            arena.notes.pop(LEFT, None)
            arena.changed()
    space.members.clear()
    storage._arena.undoer, space.local.delays_forks = None, True
    return parts


def refuse_left(*_: object) -> NoReturn:
    """Raise in a process that the lender has left behind."""
    raise RuntimeError(
        "the process that made this buffer has stopped sharing it, to store something that shared "
        "memory cannot hold. Start this process anew. With shared=True that write is refused."
    )
