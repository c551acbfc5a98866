"""Put saved arrays into arenas, in a way that can be taken back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import Arena, ArraySpec, Role
from tensorreplay.arena.part import Part, Savepoint
from tensorreplay.checkpoint import journal
from tensorreplay.checkpoint.arrays import Stored
from tensorreplay.checkpoint.decoding import Decoder, unpack
from tensorreplay.checkpoint.errors import require
from tensorreplay.checkpoint.image import Image, Record
from tensorreplay.checkpoint.mapping import mapped
from tensorreplay.checkpoint.sources import Source

_BACKUP_BYTES = 1 << 26
_ALWAYS_BACKED_UP = 1 << 12


class Backup:
    """What it takes to put parts back as they were. End it with `roll_back` or `finish`."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._savepoints: list[Savepoint] = []

    def on_failure(self, undo: Callable[[], Any]) -> None:
        """Have `roll_back` make this call, before those that were given earlier."""
        self._undo.append(undo)

    def roll_back(self) -> None:
        """Put everything back."""
        while self._undo:
            self._undo.pop()()

    def keep(self, array: Any) -> None:
        """Keep a copy of an array that is about to be overwritten."""
        old = array.clone() if isinstance(array, torch.Tensor) else array.copy()
        self.on_failure(lambda: array.__setitem__(..., old))

    def remember(self, part: Part) -> None:
        """Keep a part's arrays and attributes, before any is replaced or dropped."""
        self._savepoints.append(savepoint := Savepoint(part))
        self.on_failure(savepoint.roll_back)

    def finish(self) -> None:
        """Let the old arrays go."""
        while self._savepoints:
            self._savepoints.pop().keep()


class Change(Backup):
    """The changes of one load.

    An array whose description stays is overwritten where it is, as other processes and the
    user may hold it. One that is too large to keep a copy of waits for `finish`, which runs
    when nothing can refuse the load any more.
    """

    def __init__(self, image: Image, decoder: Decoder) -> None:
        super().__init__()
        self._image, self._decoder = image, decoder
        self._later: list[Callable[[], Any]] = []
        self._budget = _BACKUP_BYTES

    def finish(self) -> None:
        """Let the old arrays go, and overwrite the large ones."""
        super().finish()
        while self._later:
            self._later.pop()()

    def saved(self, record: Record, *, on_cpu: bool = False) -> dict[str, tuple[ArraySpec, Source]]:
        """Return the description and the rows of each of a record's arrays."""
        decode = self._decoder
        if on_cpu:
            decode = Decoder(decode.heap, decode.trust._replace(on_cpu=True))
        return self._image.arrays_of(record, decode)

    def install(
        self,
        part: Any,
        record: Record,
        decode: Decoder | None = None,
        blank: dict[str, ArraySpec] | None = None,
        *,
        mmap: bool = False,
    ) -> None:
        """Make a part's arena what `record` describes, with `blank` arrays besides."""
        arena, decode, is_storage = part._arena, decode or self._decoder, journal.is_storage(part)
        saved = self._image.arrays_of(record, decode)
        specs = {name: spec for name, (spec, _) in saved.items()} | (blank or {})
        notes = {name: decode(note) for name, note in record["notes"].items()}
        new = {name: spec for name, spec in specs.items() if arena.specs.get(name) != spec}
        for name, spec in new.items():
            require(name not in arena.counted, f"{name!r} of {record['path']!r} has another form")
            bounded = is_storage or spec.role is Role.STATE or spec.shape[0] <= self._image.slots
            require(bounded, f"{name!r} of {record['path']!r} is larger than any storage")
        self.remember(part)
        for name in arena.specs.keys() - specs.keys() - arena.counted:
            if is_storage or arena.specs[name].role is not Role.DERIVED:
                arena.put(name, None)
        for name in new.keys() & saved.keys() if mmap else ():
            spec, source = saved[name]
            if isinstance(source, Stored) and spec.dtype is not None:
                arena.put(name, (spec, mapped(source, spec.shape)))
                del new[name], saved[name]
        if new:
            arena.allocate(new)
        _set_notes(arena, notes)
        for name, (_, source) in saved.items():
            rows, clear = record["arrays"][name]["rows"], is_storage and name in journal.ARRAYS
            self.fill(arena, name, source, rows, fresh=name in new, clear=clear)

    def fill(
        self,
        arena: Arena,
        name: str,
        source: Source,
        rows: int,
        *,
        fresh: bool = False,
        clear: bool = False,
    ) -> None:
        """Load an array's first `rows` rows. With `clear`, zero the others.

        A `fresh` array holds nothing that a failure would have to put back.
        """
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

    def keep_counters(self, arena: Arena) -> None:
        """Keep a copy of the few numbers that a part holds on to."""
        for name in arena.counted:
            self.keep(arena.arrays[name])

    def reset(self, part: Any, notes: dict[str, Any] | None = None) -> None:
        """Leave a part with nothing but its counters and these notes, as before its first use."""
        arena = part._arena
        self.keep_counters(arena)
        self.remember(part)
        for name in arena.specs.keys() - arena.counted:
            arena.put(name, None)
        _set_notes(arena, notes or {})


def _set_notes(arena: Arena, notes: dict[str, Any]) -> None:
    arena.notes.clear()
    arena.notes.update(notes)
    arena.changed()
