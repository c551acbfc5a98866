"""Put saved arrays into arenas, in a way that can be taken back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import CPU, Arena, ArraySpec, Ram, Role
from tensorreplay.checkpoint import journal
from tensorreplay.checkpoint.arrays import Stored
from tensorreplay.checkpoint.decoding import Decoder, unpack
from tensorreplay.checkpoint.image import Image, Record
from tensorreplay.checkpoint.mapping import mapped
from tensorreplay.checkpoint.sources import Source

_BACKUP_BYTES = 1 << 26
_ALWAYS_BACKED_UP = 1 << 12


class Change:
    """The changes of one load.

    An array whose description stays is overwritten where it is, as other processes and the
    user may hold it. One that is too large to keep a copy of waits for `finish`, which runs
    when nothing can refuse the load any more.
    """

    def __init__(self, image: Image, decoder: Decoder) -> None:
        self._image, self._decoder = image, decoder
        self._undo: list[Callable[[], Any]] = []
        self._later: list[Callable[[], Any]] = []
        self._budget = _BACKUP_BYTES

    def on_failure(self, undo: Callable[[], Any]) -> None:
        """Have `roll_back` make this call, before those that were given earlier."""
        self._undo.append(undo)

    def roll_back(self) -> None:
        """Put everything back."""
        while self._undo:
            self._undo.pop()()

    def finish(self) -> None:
        """Overwrite the large arrays."""
        while self._later:
            self._later.pop()()

    def install(self, part: Any, record: Record, *, mmap: bool = False) -> None:
        """Make a part's arena what `record` describes."""
        arena, decode = part._arena, self._decoder
        specs = {name: self._image.spec(e, decode) for name, e in record["arrays"].items()}
        sources = {name: self._image.source(record["arrays"][name], s) for name, s in specs.items()}
        notes = {name: decode(note) for name, note in record["notes"].items()}
        new = {name: spec for name, spec in specs.items() if arena.specs.get(name) != spec}
        for name in new:
            if is_counter(arena, name) and specs[name].role is Role.STATE:
                raise ValueError(f"{name!r} of {record['path']!r} has another form here")
        self.remember(arena)
        for name in arena.specs.keys() - specs.keys():
            if not is_counter(arena, name):
                arena.drop(name)
        for name, spec in list(new.items()):
            source = sources[name]
            if mmap and isinstance(source, Stored) and spec.dtype is not None:
                arena.specs[name], arena.arrays[name] = spec, mapped(source, spec.shape)
                del new[name], sources[name]
        if new:
            arena.allocate(new)
        arena.notes.clear()
        arena.notes.update(notes)
        arena.changed()
        for name, source in sources.items():
            if source is not None:
                clear = journal.is_storage(part) and name in journal.ARRAYS
                self.fill(arena, name, source, record["arrays"][name]["rows"], name in new, clear)

    def fill(
        self, arena: Arena, name: str, source: Source, rows: int, fresh: bool, clear: bool = False
    ) -> None:
        """Load an array's first `rows` rows. With `clear`, zero the others."""
        target: Any = arena.arrays[name]
        spec = arena.specs[name]
        if spec.dtype is None:
            items = np.empty(spec.shape, object)
            flat = items.reshape(-1)[: rows * math.prod(spec.shape[1:])]
            unpack(source, flat, self._decoder.trust)
            self.keep(target)
            target[...] = items
            return

        def write() -> None:
            source.copy_rows(target, 0, 0, rows)
            if clear and not fresh and target[rows:].any():
                target[rows:] = 0

        touched = target if clear else target[:rows]
        if fresh:
            write()
        elif touched.nbytes <= max(self._budget, _ALWAYS_BACKED_UP):
            self._budget -= touched.nbytes
            self.keep(touched)
            write()
        else:
            self._later.append(write)

    def keep(self, array: Any) -> None:
        """Keep a copy of an array that is about to be overwritten."""
        old = array.clone() if isinstance(array, torch.Tensor) else array.copy()
        self.on_failure(lambda: array.__setitem__(..., old))

    def remember(self, arena: Arena) -> None:
        """Keep an arena's arrays, before any is replaced or dropped."""
        specs, arrays, notes = dict(arena.specs), dict(arena.arrays), dict(arena.notes)

        def put_back() -> None:
            for name in arena.specs.keys() - specs.keys():
                arena.drop(name)
            for name, spec in specs.items():
                if arena.arrays.get(name) is not arrays[name]:
                    _reinstate(arena, name, spec, arrays[name])
            arena.notes.clear()
            arena.notes.update(notes)
            arena.changed()

        self.on_failure(put_back)

    def reset(self, part: Any) -> None:
        """Leave a part with nothing but its counters, as before its first use."""
        arena = part._arena
        self.remember(arena)
        for name in list(arena.specs):
            if is_counter(arena, name):
                self.keep(arena.arrays[name])
            else:
                arena.drop(name)
        arena.notes.clear()
        arena.changed()


def is_counter(arena: Arena, name: str) -> bool:
    """Tell whether an array is of the few numbers that their owner holds on to."""
    spec = arena.specs.get(name)
    if spec is None or spec.role is Role.ROWS or spec.dtype is None:
        return False
    return spec.device == CPU and len(spec.shape) == 1 and spec.shape[0] <= 16


def _reinstate(arena: Arena, name: str, spec: ArraySpec, array: Any) -> None:
    if isinstance(arena.memory, Ram) or isinstance(array, torch.Tensor):
        arena.specs[name], arena.arrays[name] = spec, array
    else:  # Its file is gone.
        arena.allocate({name: spec})
        arena.arrays[name][...] = array
