"""Load a checkpoint into parts that exist: all of it, or nothing."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Iterator
from typing import Any

from tensorreplay import interrupts
from tensorreplay.arena import CPU, Part, Role
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.checkpoint import arenas, checkpointers, journal, names
from tensorreplay.checkpoint.arenas import Backup, Change
from tensorreplay.checkpoint.building import Builder
from tensorreplay.checkpoint.capture import standing_still
from tensorreplay.checkpoint.decoding import Decoder, Trust
from tensorreplay.checkpoint.encoding import Encoder
from tensorreplay.checkpoint.errors import CheckpointError, blaming, require
from tensorreplay.checkpoint.frozen import wait_for_saves
from tensorreplay.checkpoint.image import HEAP, Image, Record
from tensorreplay.journal import APPENDED, CLOCK, FLOOR, LENGTH


def restore(
    root: Any, image: Image, trust: Trust, *, mmap: bool = False, number: int | None = None
) -> None:
    """Load `image`, or its part of this `number`, into `root`."""
    with interrupts.deferred, for_keeps():
        with blaming(image.origin):
            for saved, record in enumerate(image.parts if image.verified else ()):
                chained = any(name.endswith("/links") for name in record["arrays"])
                if chained and not record.get("whole_chains"):
                    decode_rows(image, saved)
        wait_for_saves(list(root._walk()))
        with standing_still(root) as parts, blaming(image.origin):
            wait_for_saves(parts)
            _Load(image, trust, pair(image, root, number), mmap).run()


@contextlib.contextmanager
def undone_on_failure(root: Part) -> Iterator[None]:
    """Hold the locks below `root` and a copy of its state, for a load that goes by writes."""
    backup = Backup()
    with interrupts.deferred, for_keeps(), standing_still(root) as parts:
        wait_for_saves(parts)
        storages = [part for _, part in parts if journal.is_storage(part)]
        try:
            for _, part in parts:
                backup.remember(part)
                stored = journal.extents(part)[0] if journal.is_storage(part) else None
                for name, array in part._arena.arrays.items():
                    whole = part._arena.specs[name].role is not Role.ROWS or name in journal.ARRAYS
                    backup.keep(array if whole else array[:stored])
            yield
        except BaseException:
            with interrupts.atomic:
                backup.roll_back()
                for _, part in parts:
                    part._bind()
                for storage in storages:
                    storage._restored()
            raise
        backup.finish()


def open_storage(image: Image, number: int, trust: Trust) -> Any:
    """Return one saved storage, mapped read-only, without any code of the user's."""
    with blaming(image.origin):
        record = image.parts[number]
        if record["keeps_rows_as"] in (journal.COLUMNS, journal.PACKED):
            kind = names.own_class("LazyTensorStorage", part=True)
            storage = kind(record["max_size"], ndim=record["ndim"])
        elif record["keeps_rows_as"] == journal.OBJECTS:
            storage = names.own_class("ListStorage", part=True)()
            storage.max_size = record["max_size"]
        else:
            storage = Builder(image, trust, {}, {"device": "cpu"}).part(number)
        _Load(image, trust._replace(on_cpu=True), [(storage, number)], True, rows_only=True).run()
    return storage


def decode_rows(image: Image, number: int) -> None:
    """Refuse a saved storage whose bytes are as they were written, but make no rows."""
    storage = open_storage(image, number, Trust({}, lenient=True))
    try:
        storage.decode_rows()
    except Exception as error:
        raise CheckpointError(
            f"{image.origin} is damaged: the rows of {image.parts[number]['path']!r} cannot be "
            f"decoded ({error}). Release 0.1.0 spoiled a compressed storage that it had loaded, "
            "so only a checkpoint from before the first such load is whole."
        ) from error


class _Load:
    def __init__(
        self,
        image: Image,
        trust: Trust,
        pairs: list[tuple[Any, int]],
        mmap: bool,
        rows_only: bool = False,
    ) -> None:
        self._image, self._trust, self._mmap, self._rows_only = image, trust, mmap, rows_only
        self._pairs = [(part, image.parts[number]) for part, number in pairs]
        self._storages = [(part, number) for part, number in pairs if journal.is_storage(part)]
        self._decode = Decoder(image.arrays[HEAP].copy(), trust)
        self._change = Change(image, self._decode)
        self._moved: dict[int, arenas.Spans] = {}
        """For each storage that is written anew, by id, where its rows come from."""
        self._clocks = {id(each): each.journal.header[CLOCK] for each, _ in self._storages}

    def run(self) -> None:
        for storage, _ in self._storages:
            storage.begin_write()
        try:
            self._stage()
        except BaseException:
            with interrupts.atomic:
                self._change.roll_back()
                for part, _ in self._pairs:
                    part._bind()
            raise
        with interrupts.atomic:
            self._change.finish()
            self._complete()

    def _stage(self) -> None:
        """Do all that can fail."""
        own = [] if self._rows_only else self._pairs
        for part, record in own:
            checkpointers.check(part, record)
        for storage, number in self._storages:
            self._load_storage(storage, self._image.parts[number], number)
        for part, record in self._pairs:
            if journal.is_index(part):
                storage = id(journal.storage_of(part))
                spans, apart = self._moved.get(storage), storage not in self._clocks
                arenas.load(self._change, part, record, spans, apart)
            elif not journal.is_storage(part):
                self._change.install(part, record)
                part._bind()
            part._check_loaded()
        for part, record in own:
            if "state" in record:
                part._load_state(self._value(record["state"]), self._change.on_failure)
        for part, record in own:
            self._load_own(part, record)

    def _load_storage(self, storage: Any, record: Record, number: int) -> None:
        on_cpu = self._trust.on_cpu or getattr(storage, "device", None) == CPU
        decode = Decoder(self._decode.heap, self._trust._replace(on_cpu=on_cpu))
        layout = decode(record["notes"].get("layout"))
        specs = {name: self._image.spec(e, decode) for name, e in record["arrays"].items()}
        journal.check_specs(record, specs, layout)
        if not self._rows_only:
            rows = functools.partial(self._saved_rows, record, number)
            checkpointers.on_load(storage, self._image, record, layout, rows)
        if not (self._rows_only or self._mmap or _fits(storage, record, layout)):
            return self._move(storage, record, number)
        log = storage.journal.specs(specs["writes"].shape[0]) if "writes" in specs else {}
        log = {name: spec for name, spec in log.items() if name not in journal.ARRAYS}
        self._change.install(storage, record, decode, log, mmap=self._mmap)
        storage._bind()
        storage.journal.header[FLOOR] = storage.journal.header[CLOCK]
        journal.check(storage, record)

    def _saved_rows(self, record: Record, number: int) -> Any:
        if "hooked" in record:
            return self._value(record["hooked"])
        return open_storage(self._image, number, self._trust).live_rows()

    def _move(self, storage: Any, record: Record, number: int) -> None:
        if journal.OWN in (storage.keeps_rows_as, record["keeps_rows_as"]) and (
            "own_state" in record or "folders" in record
        ):
            raise CheckpointError(
                f"{record.get('user_class')} saved its rows itself, so they only load into one "
                f"of max_size {record['max_size']}"
            )
        saved = open_storage(self._image, number, self._trust)
        writers = [r for r in self._image.parts if r.get("storage") == number and _is_writer(r)]
        ring = all(names.own_class(r["class"], part=True).follows_ring for r in writers)
        ours = (p for p, r in self._pairs if _is_writer(r) and journal.storage_of(p) is storage)
        self._moved[id(storage)] = spans = arenas.newest(saved, storage, ring, next(ours, None))
        self._change.reset(storage, _settings(storage._arena.notes))
        storage.journal.header[LENGTH] = 0
        storage._bind()
        storage._empty()
        arenas.move_rows(saved, storage, spans)
        storage.journal.header[APPENDED] = saved.journal.header[APPENDED]

    def _load_own(self, part: Any, record: Record) -> None:
        """Run the user's methods. If they write rows, that is no news to the journal."""
        installed = journal.is_storage(part) and id(part) not in self._moved
        clock = part.journal.header[CLOCK] if installed else None
        state = functools.partial(self._value, record.get("own_state"))
        checkpointers.load(part, record, state, self._image.folder)
        if installed and part.journal.header[CLOCK] != clock:
            for name, (_, source) in self._change.saved(record).items():
                if name in ("header", *journal.ARRAYS):
                    self._change.fill(part._arena, name, source, source.shape[0], clear=True)
            part.journal.header[FLOOR] = clock

    def _complete(self) -> None:
        loaded = [part for part, _ in self._pairs if journal.is_index(part)]
        for storage, _ in self._storages:
            if id(storage) not in self._moved:
                own = [index for index in loaded if journal.storage_of(index) is storage]
                journal.follow_on(storage, own, self._clocks[id(storage)])
        for part, _ in self._pairs:
            if not (journal.is_index(part) and part.awaits_rows):
                part._restored()
        for part, _ in self._pairs:
            part._after_load(exact=not self._moved)
        for storage, _ in self._storages if self._mmap else ():
            storage.mapped_from = self._image.folder

    def _value(self, span: Any) -> Any:
        return self._decode(json.loads(self._decode.span(span).tobytes()))


def _fits(storage: Any, record: Record, layout: Any) -> bool:
    """Tell whether a storage can take the saved arrays as they are."""
    kind = storage.keeps_rows_as
    if journal.MEMBERS in (kind, record["keeps_rows_as"]):
        require(kind == record["keeps_rows_as"], "only one of the two is an ensemble")
        return True
    if kind != record["keeps_rows_as"] or storage.ndim != record["ndim"]:
        return False
    settings = {name: Encoder()(note) for name, note in _settings(storage._arena.notes).items()}
    if settings != _settings(record["notes"]):
        return False
    if layout is None:
        return bool(storage.max_size == record["max_size"])
    if storage.device != "auto" and layout.device != storage.device:
        return False
    return bool(-(-storage.max_size // math.prod(layout.grid[1:])) == layout.grid[0])


def _settings(notes: dict[str, Any]) -> dict[str, Any]:
    """Return the notes that a storage's constructor makes."""
    return {name: note for name, note in notes.items() if name != "layout"}


def _is_writer(record: Record) -> bool:
    return record.get("kind") == "writer"


def pair(image: Image, root: Any, number: int | None = None) -> list[tuple[Any, int]]:
    """Return each part with its record's number, a part after its own parts.

    A part that the checkpoint lacks is left out, and starts afresh. Saved state that has no
    place is an error.
    """
    pairs: dict[int, tuple[Any, int]] = {}

    def visit(part: Any, number: int) -> None:
        record = image.parts[number]
        if id(part) in pairs:
            if pairs[id(part)][1] != number:
                raise CheckpointError(
                    f"{_shown(record)} and {_shown(image.parts[pairs[id(part)][1]])} are apart in "
                    "the checkpoint, but are one here"
                )
            return
        # Buffers and their three parts can stand in for each other. A view cannot.
        unlike = "kwargs" in record and "kind" not in record
        unlike = unlike and record["class"] not in names.own_bases(part)
        if unlike or journal.is_storage(part) != ("length" in record):
            raise CheckpointError(f"cannot load {_shown(record)} into a {type(part).__name__}")
        children = part._parts()
        for name, child in record["parts"].items():
            if name in children:
                visit(children[name], child)
            elif _has_state(image, child):
                raise CheckpointError(
                    f"the checkpoint has {_shown(image.parts[child])}, for which this "
                    f"{type(part).__name__} has no place. Build the buffer as it was saved, use "
                    "tensorreplay.load(path), or take the rows alone with rb.storage.loads(path)."
                )
        for name in children.keys() - record["parts"].keys():
            if any(journal.is_storage(each) for _, each in children[name]._walk()):
                raise CheckpointError(f"the checkpoint has nothing for this buffer's {name!r}")
        pairs[id(part)] = part, number

    visit(root, _root_for(image, root) if number is None else number)
    return list(pairs.values())


def _root_for(image: Image, root: Any) -> int:
    """A storage, a sampler or a writer can also be loaded from its buffer's checkpoint."""
    top, wanted = image.parts[-1], names.kind_of(root)
    if top.get("kind") == wanted:
        return len(image.parts) - 1
    if wanted not in top["parts"]:
        raise CheckpointError(f"the checkpoint is of a {top['class']}, not a {type(root).__name__}")
    return top["parts"][wanted]


def _has_state(image: Image, number: int) -> bool:
    """Tell whether a part, or one below it, holds more than can be worked out again."""
    waiting, seen = [number], {number}
    while waiting:
        record = image.parts[waiting.pop()]
        if record["arrays"].keys() - {"seen"} or "own_state" in record or "folders" in record:
            return True
        fresh = set(record["parts"].values()) - seen
        seen |= fresh
        waiting += fresh
    return False


def _shown(record: Record) -> str:
    return f"{record['path'] or 'the root'!r} ({record.get('user_class', record['class'])})"
