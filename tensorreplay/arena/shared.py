"""Arenas in a `Space`: what one process changes, the others see when they next take its lock."""

from __future__ import annotations

import math
import mmap
import uuid
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tensorreplay.arena.dtypes import carrier
from tensorreplay.arena.memory import CPU, Files, Memory
from tensorreplay.arena.space import Space

if TYPE_CHECKING:
    from tensorreplay.arena.arena import Arena, ArraySpec

_SMALL = 1 << 12
Place = tuple[int, int] | tuple[str, int]
"""An array's offset in the space and its size, or its file and that file's inode."""


class Shared(Memory):
    """One arena's share of a space. With `files`, its larger arrays go there instead."""

    def __init__(self, space: Space, files: Files | None = None, key: str | None = None) -> None:
        self.space, self.files, self.key = space, files, key or uuid.uuid4().hex
        self.places: dict[str, Place] = {}
        self.version = -1
        space.on_catalog = _refresh

    def check_specs(self, specs: dict[str, ArraySpec]) -> None:
        for name, spec in specs.items():
            if spec.dtype is None:
                raise TypeError(
                    f"Python objects ({name}) cannot be shared between processes. Store tensors, "
                    "in a LazyTensorStorage or LazyMemmapStorage, or use a RayReplayBuffer."
                )
            if spec.device != CPU:
                raise TypeError(
                    f"arrays on {spec.device} cannot be shared between processes. Store on the "
                    "CPU, and move samples with a transform."
                )

    def check_room(self, nbytes: int) -> None:
        (self.space if self.files is None else self.files).check_room(nbytes)

    def zeros(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        with self.space:
            if self.files is not None and nbytes > _SMALL:
                array = self.files.zeros(name, shape, dtype)
                place: Place = self._file_of(name)
            else:
                place = (self.space.take(max(1, nbytes)), nbytes)
                array = self._open(place, shape, dtype)
            self._forget(name)
            self.places[name] = place
        return array

    def _file_of(self, name: str) -> Place:
        assert self.files is not None
        path = self.files.path(name)
        return str(path), path.stat().st_ino

    def _forget(self, name: str) -> None:
        where, size = self.places.pop(name, ("", 0))
        if isinstance(where, int):
            self.space.free(where, size)

    def release(self, name: str) -> None:
        self._forget(name)
        if self.files is not None:
            self.files.release(name)

    def _open(self, place: Place, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        where, size = place
        if isinstance(where, int):
            return np.ndarray(shape, dtype, self.space.mapping(where + size), where)
        assert self.files is not None
        self.files.claim(where)
        with open(where, "r+b") as file:
            return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0))

    def changed(self, arena: Arena) -> None:
        with self.space:
            self.version = self.space.catalog.get(self.key, (-1,))[0] + 1
            entry = (self.version, dict(arena.specs), dict(self.places), dict(arena.notes))
            self.space.catalog[self.key] = entry
            self.space.publish()

    def pull(self, arena: Arena) -> bool:
        """Bring `arena` up to the catalog, and tell whether that changed it."""
        version, specs, places, notes = self.space.catalog.get(self.key, (-1, {}, {}, {}))
        if version == self.version:
            return False
        arena.arrays = {
            name: arena.arrays[name]
            if self.places.get(name) == places[name] and arena.specs.get(name) == spec
            else self._open(places[name], spec.shape, carrier(spec.dtype)[0])
            for name, spec in specs.items()
        }
        arena.specs, arena.notes = dict(specs), dict(notes)
        arena.version += 1
        self.version, self.places = version, dict(places)
        return True


def share(part: Any, space: Space, key: str | None = None) -> None:
    """Move a part's arena into `space`, whose lock is held. Memory-mapped arrays stay put."""
    arena: Arena = part._arena
    files = arena.memory if isinstance(arena.memory, Files) else None
    memory = Shared(space, files, key)
    memory.check_specs(arena.specs)
    if files is not None:
        files.folder  # noqa: B018 - Made now, so that every process uses the same one.
        memory.places = {name: memory._file_of(name) for name in arena.specs if files.holds(name)}
    moving = {name: spec for name, spec in arena.specs.items() if name not in memory.places}
    memory.check_room(sum(spec.nbytes for spec in moving.values()))
    arrays = {}
    for name, spec in moving.items():
        arrays[name] = memory.zeros(name, spec.shape, carrier(spec.dtype)[0])
        arrays[name][...] = arena.array(name)
    arena.arrays.update(arrays)
    arena.memory = memory
    arena.changed()
    watch(part)
    part._bind()


def watch(part: Any) -> None:
    """Rebind `part` whenever another process changes its arena, if that is shared."""
    memory = part._arena.memory
    if isinstance(memory, Shared):
        memory.space.members[id(part)] = part
        memory.space.forget_catalog()  # It may have moved on since the arena was read.


def attach(arena: Arena, space: Space, files: Files | None, key: str) -> Arena:
    """Make the empty `arena` this process's view of the shared one called `key`."""
    arena.memory = memory = Shared(space, files, key)
    space.peek(lambda: memory.pull(arena))
    return arena


def _refresh(space: Space) -> None:
    changed = [
        part for part in list(space.members.values()) if part._arena.memory.pull(part._arena)
    ]
    for part in changed:
        part._bind()


def _generator_from(device: str, state: bytes) -> torch.Generator:
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


# Torch sends a generator's state as a temporary shared tensor, which is gone before a spawned
# child can open it.
ForkingPickler.register(
    torch.Generator,
    lambda given: (_generator_from, (str(given.device), given.get_state().numpy().tobytes())),
)
