"""Put saved arrays into arenas, in a way that can be taken back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import Arena, ArraySpec, Ram, Role
from tensorreplay.checkpoint import journal
from tensorreplay.checkpoint.arrays import Stored
from tensorreplay.checkpoint.decoding import Decoder, unpack
from tensorreplay.checkpoint.errors import require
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
        self.remember(arena)
        for name in arena.specs.keys() - specs.keys() - arena.counted:
            if is_storage or arena.specs[name].role is not Role.DERIVED:
                arena.drop(name)
        for name in new.keys() & saved.keys() if mmap else ():
            spec, source = saved[name]
            if isinstance(source, Stored) and spec.dtype is not None:
                arena.specs[name], arena.arrays[name] = spec, mapped(source, spec.shape)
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
            _set_notes(arena, notes)

        self.on_failure(put_back)

    def keep_counters(self, arena: Arena) -> None:
        """Keep a copy of the few numbers that a part holds on to."""
        for name in arena.counted:
            self.keep(arena.arrays[name])

    def reset(self, part: Any, notes: dict[str, Any] | None = None) -> None:
        """Leave a part with nothing but its counters and these notes, as before its first use."""
        arena = part._arena
        self.keep_counters(arena)
        self.remember(arena)
        for name in arena.specs.keys() - arena.counted:
            arena.drop(name)
        _set_notes(arena, notes or {})


def _set_notes(arena: Arena, notes: dict[str, Any]) -> None:
    arena.notes.clear()
    arena.notes.update(notes)
    arena.changed()


def _reinstate(arena: Arena, name: str, spec: ArraySpec, array: Any) -> None:
    if isinstance(arena.memory, Ram) or isinstance(array, torch.Tensor):
        arena.specs[name], arena.arrays[name] = spec, array
    else:  # Its file is gone.
        arena.allocate({name: spec})
        arena.arrays[name][...] = array
