"""Put saved arrays, rows and indexes into parts, in a way that can be taken back.

The loading index makes its own arrays, so a checkpoint does not depend on how a tree is laid out.
"""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from tensorreplay import interrupts
from tensorreplay.arena import Arena, ArraySpec, Role, origins
from tensorreplay.arena.part import Part, Savepoint
from tensorreplay.checkpoint import journal
from tensorreplay.checkpoint.arrays import Stored, mapped
from tensorreplay.checkpoint.decoding import Decoder, unpack
from tensorreplay.checkpoint.errors import CheckpointError, require
from tensorreplay.checkpoint.image import Image, Record
from tensorreplay.checkpoint.sources import PIECE, Source
from tensorreplay.journal import APPENDED, CLOCK, CURSOR

ADMITTED = contextvars.ContextVar("admitted", default=False)
"""Whether the rows being written were let into a deduplicated storage before, in any order."""
_BACKUP_BYTES = 1 << 25
_ALWAYS_BACKED_UP = 1 << 12
Spans = list[tuple[int, int]]
"""The starts and stops of runs of saved slots, in the order of their new slots."""
Saved = dict[str, tuple[ArraySpec, Source]]
"""The description and the rows of each of a part's arrays."""

SEEN = "seen"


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

    def saved(self, record: Record, *, on_cpu: bool = False) -> Saved:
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
                arena.put(
                    name, (spec, origins.made_by(functools.partial(mapped, source, spec.shape)))
                )
                del new[name], saved[name]
        if new:
            arena.allocate(new)
        _set_notes(arena, notes)
        for name, (_, source) in saved.items():
            rows, clear = record["arrays"][name]["rows"], is_storage and name in journal.ARRAYS
            self.fill(arena, name, source, rows, fresh=name in new, clear=clear)

    def install_marks(self, storage: Any, record: Record) -> None:
        """Give a storage whose rows stay as they are the marks that `record` has on them."""
        arena, own = storage._arena, {**record, "arrays": journal.marks_in(record["arrays"])}
        saved = self._image.arrays_of(own, self._decoder)
        self.remember(storage)
        for name in journal.marks_in(arena.specs):
            arena.put(name, None)
        arena.allocate({name: spec for name, (spec, _) in saved.items()})
        for name, (_, source) in saved.items():
            self.fill(arena, name, source, source.shape[0], fresh=True)
        storage._bind()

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


def _set_notes(arena: Arena, notes: dict[str, Any]) -> None:
    arena.notes.clear()
    arena.notes.update(notes)
    arena.changed()


def newest(saved: Any, target: Any, ring: bool, writer: Any = None) -> Spans:
    """Return the slots of the newest rows of `saved` that fit `target`, oldest first.

    Without a `ring`, a writer chose the slots, and their stamps tell the rows' ages.
    If the target's `writer` ranks the rows, that decides in place of age which rows stay.
    """
    if saved.ndim != target.ndim:
        raise CheckpointError(
            f"the checkpoint's storage has ndim={saved.ndim}, and this one ndim={target.ndim}"
        )
    width, length = saved.grid.width, len(saved)
    count = min(length, -(-target.max_size // width) * width)
    ranks = writer.rank_saved(saved) if count < length and writer is not None else None
    if (ranks is not None or not ring) and width == 1 and count:
        stamps = saved.journal.stamps[:length]
        slots = np.argsort(stamps if ranks is None else ranks, kind="stable")[-count:]
        slots = slots[np.argsort(stamps[slots], kind="stable")]
        runs = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
        return [(int(run[0]), int(run[-1]) + 1) for run in runs]
    end = saved.journal.header[CURSOR]
    spans = [(end - count + length, length), (0, end)] if count > end else [(end - count, end)]
    return [(start, stop) for start, stop in spans if start < stop]


def move_rows(saved: Any, target: Any, spans: Spans) -> None:
    """Append rows of `saved` to an empty `target`, a few at a time, and then their marks."""
    width = saved.grid.width
    size = sum(spec.nbytes // max(1, spec.shape[0]) for spec in saved._arena.specs.values())
    if (columns := saved.current_columns()) is not None:
        size = max(size, columns.row_bytes)  # Packed rows grow as they are read.
    if journal.ABOUT in saved._arena.notes:
        target.about = saved.about
    if journal.ADDED in saved._arena.notes:
        target._arena.note(journal.ADDED, saved._arena.notes[journal.ADDED])
    step = max(1, min(1 << 16, PIECE // max(1, size * width)))
    token = ADMITTED.set(saved.links_rows)
    try:
        for start, stop in spans:
            for first in range(start // width, stop // width, step):
                interrupts.poll()
                target.append_rows(saved.get(slice(first, min(first + step, stop // width))), True)
    finally:
        ADMITTED.reset(token)
    target.journal.header[APPENDED] = saved.journal.header[APPENDED]
    for name, marks in saved.journal.marks.items() if spans else ():
        kept = np.concatenate([marks[start:stop] for start, stop in spans])
        if name in target.journal.marks:  # Its ragged keys had less room.
            kept = np.maximum(kept, target.journal.marks[name][: len(kept)])
        target.journal.put_mark(name, np.arange(len(kept)), kept, saved.journal.tally(name))


def prepare(index: Any) -> None:
    """Have an index that holds state of its own take in every write."""
    arena = index._arena
    own = any(s.role is not Role.DERIVED and n not in arena.counted for n, s in arena.specs.items())
    if (own or index.carried) and journal.storage_of(index) is not None:
        index.catch_up()


def load(change: Change, index: Any, record: Record, spans: Spans | None, apart: bool) -> None:
    """Load an index, with its storage or `apart` from it.

    `spans` says where the storage's rows came from, if they are in other slots now.
    """
    arena, storage = index._arena, journal.storage_of(index)
    saved = {name: each for name, each in change.saved(record, on_cpu=True).items() if name != SEEN}
    if spans is not None:
        return carry(change, index, saved, spans)
    tables = {name: spec for name, (spec, _) in saved.items() if name not in arena.counted}
    early = storage is None or (apart and not len(storage))
    in_place = not early and _has_room(index, tables, storage)
    if in_place:
        change.keep_counters(arena)
        index.await_rows(-1)
    else:
        start_afresh(change, index)
        if tables and early:
            _make_room(index, {name: saved[name][1].shape[0] for name in tables})
        elif tables:
            _lay_out(index)
    for name, source in _fitting(arena, saved):
        rows = min(source.shape[0], arena.specs[name].shape[0])
        change.fill(arena, name, source, rows, fresh=not in_place, clear=in_place)
    if tables and early:
        index.await_rows(int(record["arrays"][SEEN]["values"][0]))
    elif tables:
        index.seen[0] = storage.journal.header[CLOCK]


def carry(backup: Backup, index: Any, saved: Saved, spans: Spans) -> None:
    """Give an index what it knew of the rows in `spans`, which now fill its storage in order."""
    arena = index._arena
    if saved.keys() - arena.counted:
        saved = {name: each for name, each in saved.items() if name in index.carried}
    start_afresh(backup, index)
    if saved.keys() - arena.counted:
        _lay_out(index)
        index.seen[0] = journal.storage_of(index).journal.header[CLOCK]
    for name, source in _fitting(arena, saved):
        at, by_slot = 0, arena.specs[name].role is Role.ROWS
        for start, stop in spans if by_slot else [(0, source.shape[0])]:
            source.copy_rows(arena.arrays[name], at, start, stop)
            at += stop - start


def start_afresh(backup: Backup, index: Any) -> None:
    """Leave an index as it was before it saw any row."""
    backup.reset(index)
    index._bind()
    index.await_rows(-1)


def _lay_out(index: Any) -> None:
    """Make an index's arrays without catching up, as the subset that it goes by is not loaded."""
    size = journal.storage_of(index).journal.size
    if not index.make_room(size):
        index.rebuild()


def _fitting(arena: Arena, saved: Saved) -> Iterator[tuple[str, Source]]:
    for name in saved.keys() & arena.specs.keys():
        own, (spec, source) = arena.specs[name], saved[name]
        alike = own[1:3] == spec[1:3] and own.shape[1:] == spec.shape[1:]
        require(alike and (own.role is Role.ROWS or own.shape == spec.shape), f"bad {name!r}")
        yield name, source


def _has_room(index: Any, tables: dict[str, ArraySpec], storage: Any) -> bool:
    """Tell whether an index's arrays are like the saved ones, so that none need be made."""
    specs, size = index._arena.specs, storage.journal.size
    alike = all(specs.get(name) == spec for name, spec in tables.items())
    rows = [spec.shape[0] for spec in tables.values() if spec.role is Role.ROWS]
    return alike and bool(rows) and min(rows) >= size


def _make_room(index: Any, lengths: dict[str, int]) -> None:
    if not index.make_room_early(lengths):
        raise CheckpointError(
            "this sampler's state is about a storage's rows. Put the sampler in its buffer, and "
            "load the storage first."
        )
