"""Sharing that nobody asked for, which ends as soon as it would make a write fail."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NoReturn, Protocol, TypeVar

from tensorreplay.arena import Arena
from tensorreplay.arena.memory import Ram
from tensorreplay.arena.shared import Shared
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


def make_private(arena: Arena) -> None:
    """Undo `Arena.move_to`. Arrays in files stay there."""
    memory = arena.memory
    assert isinstance(memory, Shared)
    copy_out(arena, [name for name in arena.specs if isinstance(memory.places[name][0], int)])
    arena.memory = memory.files or Ram()
    arena.notes.pop(LEFT, None)
    arena.changed()


def refuse_left(*_: object) -> NoReturn:
    """Raise in a process that the lender has left behind."""
    raise RuntimeError(
        "the process that made this buffer has stopped sharing it, to store something that shared "
        "memory cannot hold. Start this process anew. With shared=True that write is refused."
    )
