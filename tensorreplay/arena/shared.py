"""Arenas in a `Space`: what one process changes, the others see when they next take its lock."""

from __future__ import annotations

import math
import pickle
import uuid
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import origins
from tensorreplay.arena.dtypes import carrier
from tensorreplay.arena.memory import CPU, ArraySpec, Files, Memory, Ram, Settle, map_file
from tensorreplay.arena.space import Space
from tensorreplay.errors import UnshareableError

_SMALL = 1 << 12
Place = tuple[int, int] | tuple[str, int] | tuple[bytes, int]
"""An array's offset in the space and its size, its file and that file's inode, or its origin."""


class OnDeviceError(UnshareableError):
    """Processes cannot share arrays on the device that is this error's argument."""

    def __str__(self) -> str:
        return (
            f"arrays on {self.args[0]} cannot be shared between processes. Store on the CPU, and "
            "move samples with a transform."
        )


class Shared(Memory):
    """One arena's share of a space. With `files`, its larger arrays go there instead."""

    def __init__(self, space: Space, files: Files | None = None, key: str | None = None) -> None:
        self.space, self.files, self.key = space, files, key or uuid.uuid4().hex
        self.places: dict[str, Place] = {}
        self.version = -1

    def check_specs(self, specs: dict[str, ArraySpec]) -> None:
        for name, spec in specs.items():
            if spec.dtype is None:
                raise UnshareableError(
                    f"Python objects ({name}) cannot be shared between processes. Store tensors "
                    "and text, in a LazyTensorStorage or LazyMemmapStorage, or use a "
                    "RayReplayBuffer."
                )
            if spec.device != CPU:
                raise OnDeviceError(spec.device)

    def check_room(self, nbytes: int) -> None:
        if self.files is None:  # Shared pages count against a container's limit too.
            Ram().check_room(nbytes)
        (self.space if self.files is None else self.files).check_room(nbytes)

    def zeros(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        with self.space:
            if self.files is not None and nbytes > _SMALL:
                file = name  # The catalog may still name the old file, so that stays where it is.
                while self.files.holds(file) and self.files.path(file).exists():
                    file += "'"
                self.files.set_aside(file)(False)
                array = self.files.zeros(file, shape, dtype)
                self.claim(name, file)
                return array
            self.places[name] = place = (self.space.take(max(1, nbytes)), nbytes)
            return self._open(place, shape, dtype)

    def claim(self, name: str, file: str) -> bool:
        """Take over the file of an array, if it has one. That also fixes the files' folder."""
        if self.files is None or not self.files.holds(file):
            return False
        path = self.files.path(file)
        self.places[name] = str(path), path.stat().st_ino
        return True

    def file_of(self, name: str) -> str | None:
        where = self.places[name][0] if name in self.places else None
        return where if isinstance(where, str) else None

    def set_aside(self, name: str) -> Settle:
        place = self.places.pop(name, None)

        def settle(back: bool) -> None:
            if place is not None and back:
                self.places[name] = place
            elif place is not None and not isinstance(place[0], bytes):
                self.space.free(place[0], place[1])

        return settle

    def borrow(self, name: str, kept: int, needed: int) -> None:
        """Back an array's first `needed` bytes for this hold of the lock, and then only `kept`."""
        start, size = self.places[name]
        assert isinstance(start, int)
        if size > kept:
            self.space.free(start + kept, size - kept)
        if needed > kept:
            self.space.reserve(start, needed)

    def _open(self, place: Place, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        where, size = place
        if isinstance(where, int):
            return np.ndarray(shape, dtype, self.space.mapping(where + size), where)
        if isinstance(where, bytes):
            return origins.remake(where)
        assert self.files is not None
        self.files.claim(where)
        return map_file(Path(where), shape, dtype)

    def changed(self, specs: dict[str, ArraySpec], notes: dict[str, Any]) -> None:
        with self.space:
            self.version = self.space.catalog.get(self.key, (-1,))[0] + 1
            self.space.catalog[self.key] = self.version, dict(specs), dict(self.places), dict(notes)
            try:
                self.space.publish()
            except (pickle.PicklingError, AttributeError) as error:
                raise UnshareableError(
                    "rows of a class that cannot be pickled cannot be shared between processes: "
                    f"{error}"
                ) from error

    def pull(
        self, known: dict[str, ArraySpec], held: dict[str, Any]
    ) -> tuple[dict[str, ArraySpec], dict[str, Any], dict[str, Any]] | None:
        """Return the catalog's specs, arrays and notes, unless they are the ones that we have."""
        version, specs, places, notes = self.space.catalog.get(self.key, (-1, {}, {}, {}))
        if version == self.version:
            return None
        arrays = {
            name: held[name]
            if self.places.get(name) == places[name] and known.get(name) == spec
            else self._open(places[name], spec.shape, carrier(spec.dtype)[0])
            for name, spec in specs.items()
        }
        self.version, self.places = version, dict(places)
        return dict(specs), arrays, dict(notes)


def _generator_from(device: str, state: bytes) -> torch.Generator:
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


# Torch sends a generator's state as a temporary shared tensor, which is gone before a spawned
# child can open it.
ForkingPickler.register(
    torch.Generator,
    lambda given: (_generator_from, (str(given.device), given.get_state().numpy().tobytes())),
)
