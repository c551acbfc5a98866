"""Keep a storage's kind of memory on its way to an actor. Any other pickle of it is plain RAM."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
import warnings
from typing import Any

from tensorreplay.arena import Arena
from tensorreplay.arena.memory import ConsolidatedRam, Files, InterleavedRam, Memory
from tensorreplay.arena.shared import Shared
from tensorreplay.journal import Journal
from tensorreplay.storages import LazyMemmapStorage, Storage


@dataclasses.dataclass
class _Place:
    temporary: str | None = None
    """The actor's own temporary folder. None in any other process."""
    subfolder: str = ""
    """Its part of a `scratch_dir`."""
    restarted: bool = False


_HERE = _Place()


def settle_in(actor: str, subfolder: str, restarted: bool) -> None:
    """Give this actor a temporary folder, without the files of one that died in its place."""
    folder = _HERE.temporary or os.path.join(tempfile.gettempdir(), f"tensorreplay-{actor[:16]}")
    shutil.rmtree(folder, ignore_errors=True)
    os.mkdir(folder, 0o700)
    tempfile.tempdir = _HERE.temporary = folder
    _HERE.subfolder, _HERE.restarted = subfolder, restarted


def leave() -> None:
    """Delete the temporary folder, unless it holds files that were meant to stay."""
    with contextlib.suppress(OSError):
        os.rmdir(_HERE.temporary or "")


def reduce_arena(arena: Arena) -> Any:
    """Pickle an arena with the way in which it lays out arrays in RAM."""
    if not isinstance(arena.memory, (ConsolidatedRam, InterleavedRam)):
        return NotImplemented
    return Arena, (), (arena.__getstate__(), arena.memory), None, None, _set_arena


def _set_arena(arena: Arena, state: tuple[dict[str, Any], Memory]) -> None:
    arena.__setstate__(state[0])
    arena.memory = state[1]


def reduce_storage(storage: Storage) -> Any:
    """Pickle a memory-mapped storage so that it makes files of its own in an actor."""
    if getattr(storage, "mapped_from", None):
        warnings.warn(
            f"the rows mapped from {storage.mapped_from} are copied into the actor's RAM. To map "
            "them there, pass as storage a function that loads them.",
            stacklevel=2,
        )
    memory = storage._arena.memory
    files = memory.files if isinstance(memory, Shared) else memory
    if not (isinstance(storage, LazyMemmapStorage) and isinstance(files, Files)):
        return NotImplemented
    folder = storage.scratch_dir and os.path.abspath(storage.scratch_dir)
    arena = storage._arena
    held = [n for n, spec in arena.specs.items() if spec.dtype and n not in arena.counted]
    reduced: Any = storage.__reduce_ex__(2)
    return *reduced[:3], None, None, functools.partial(_set_storage, folder, held)


def _set_storage(folder: str | None, held: list[str], storage: Any, state: Any) -> None:
    storage.__setstate__(state)
    if _HERE.temporary is None:
        return
    if folder is not None:  # The files that the sender holds stay the sender's.
        folder = os.path.join(folder, _HERE.subfolder or ("actor" if held else ""), "")
    arena, remove = storage._arena, storage._recipe()[1].get("auto_cleanup")
    storage.scratch_dir = folder
    arena.memory = Files(
        folder,
        existsok=storage.existsok or _HERE.restarted,
        remove=folder is None if remove is None else remove,
        minor=Journal.specs(0),
    )
    if held:
        rows = {name: arena.arrays[name] for name in held}
        arena.allocate({name: arena.specs[name] for name in held})
        for name, array in rows.items():
            arena.arrays[name][...] = array
        storage._bind()
