"""Load a checkpoint into parts that exist: all of it, or nothing."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tensorreplay import interrupts
from tensorreplay.arena import CPU, Part, Role
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.checkpoint import (
    arenas,
    checkpointers,
    journal,
    members,
    names,
    references,
    settings,
)
from tensorreplay.checkpoint.arenas import Backup, Change
from tensorreplay.checkpoint.building import Builder
from tensorreplay.checkpoint.capture import standing_still
from tensorreplay.checkpoint.decoding import Decoder, Trust
from tensorreplay.checkpoint.encoding import Encoder
from tensorreplay.checkpoint.errors import CheckpointError, blaming, require
from tensorreplay.checkpoint.frozen import wait_for_saves
from tensorreplay.checkpoint.image import HEAP, Image, Record
from tensorreplay.checkpoint.pairing import pair
from tensorreplay.checkpoint.reading import PathLike
from tensorreplay.checkpoint.references import REFERENCE, Reference
from tensorreplay.journal import CLOCK, FLOOR


class Wishes(NamedTuple):
    """What the user asks of a load."""

    mmap: bool = False
    top: int = -1
    """The number of the record to load."""
    strict: bool = True
    datasets: Sequence[PathLike] = ()
    keep: settings.Keep = None
    rebuilt: bool = False
    """Whether the parts were made from the checkpoint."""


_USUAL = Wishes()
_REHEARSING = contextvars.ContextVar("rehearsing", default=False)


class _Rehearsed(BaseException):
    """Takes back a load that nothing has refused."""


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Have the load inside do all that can refuse it, and then take it back."""
    token = _REHEARSING.set(True)
    try:
        with contextlib.suppress(_Rehearsed):
            yield
    finally:
        _REHEARSING.reset(token)


def _end_rehearsal() -> None:
    if _REHEARSING.get():
        raise _Rehearsed


def restore(root: Any, image: Image, trust: Trust, wishes: Wishes = _USUAL) -> None:
    """Load `image` into `root`."""
    with interrupts.deferred, for_keeps():
        with blaming(image.origin):
            for saved, record in enumerate(image.parts if image.verified else ()):
                chained = any(name.endswith("/links") for name in record["arrays"])
                if chained and not record.get("whole_chains"):
                    decode_rows(image, saved)
            for saved, record in enumerate(image.parts):
                if any(name.startswith(journal.RAGGED) for name in record["arrays"]):
                    open_storage(image, saved, Trust({}, lenient=True)).check_rows()
        wait_for_saves(list(root._walk()))
        with standing_still(root) as parts:
            with blaming(image.origin):
                wait_for_saves(parts)
                pairs = pair(image, root, wishes.top % len(image.parts), wishes.strict)
            unmapped = [n for part, n in pairs if journal.is_storage(part) and not part.mapped_from]
            with references.resolved(image, unmapped, wishes.datasets):
                kept = settings.to_keep([(p, image.parts[n]) for p, n in pairs], wishes.keep)
                with blaming(image.origin):
                    _Load(image, trust, pairs, wishes).run(kept)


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
            _end_rehearsal()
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
        _Load(image, trust._replace(on_cpu=True), [(storage, number)], Wishes(True), True).run()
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
        wishes: Wishes,
        rows_only: bool = False,
    ) -> None:
        self._image, self._trust, self._wishes, self._rows_only = image, trust, wishes, rows_only
        self._pairs = [(part, image.parts[number]) for part, number in pairs]
        self._orders = {id(part): image.orders[n] for part, n in pairs if n in image.orders}
        storages = [(part, number) for part, number in pairs if journal.is_storage(part)]
        self._storages = [(part, number) for part, number in storages if not part.mapped_from]
        self._staying = [(part, number) for part, number in storages if part.mapped_from]
        """The storages that map their rows already, and only take marks."""
        self._mapped: list[tuple[Any, Record]] = []
        self._decode = Decoder(image.arrays[HEAP].copy(), trust)
        self._change = Change(image, self._decode)
        self._moved: dict[int, arenas.Spans] = {}
        """For each storage that is written anew, by id, where its rows come from."""
        self._clocks = {id(each): each.journal.header[CLOCK] for each, _ in self._storages}

    def run(self, kept: Sequence[settings.Change] = ()) -> None:
        for storage, _ in self._storages:
            storage.begin_write()
        try:
            self._stage()
            if not self._rows_only:
                _end_rehearsal()
        except BaseException:
            with interrupts.atomic:
                self._change.roll_back()
                for part, _ in self._pairs:
                    part._bind()
            raise
        with interrupts.atomic:
            self._change.finish()
            self._complete(exact=not (self._moved or self._orders or kept))
            settings.settle(self._pairs, kept, self._wishes.rebuilt)

    def _stage(self) -> None:
        """Do all that can fail."""
        own = [] if self._rows_only else self._pairs
        for part, record in own:
            checkpointers.check(part, record)
        for storage, number in self._staying:
            decode = Decoder(self._decode.heap, self._trust._replace(on_cpu=True))
            references.require_same_rows(storage, self._image, number, decode)
            self._change.install_marks(storage, self._image.parts[number])
            journal.check_marks(storage)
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
                state = self._value(record["state"])
                if id(part) in self._orders:
                    state = part._rearranged(state, self._orders[id(part)])
                part._load_state(state, self._change.on_failure)
        for part, record in own:
            self._load_own(part, record)

    def _load_storage(self, storage: Any, record: Record, number: int) -> None:
        device, saved = getattr(storage, "device", None), record["arrays"].values()
        elsewhere = type(device) is torch.device and all(e["device"] != str(device) for e in saved)
        on_cpu = self._trust.on_cpu or device == CPU or elsewhere
        decode = Decoder(self._decode.heap, self._trust._replace(on_cpu=on_cpu))
        layout = decode(record["notes"].get("layout"))
        specs = {name: self._image.spec(e, decode) for name, e in record["arrays"].items()}
        journal.check_specs(record, specs, layout)
        if not self._rows_only:
            rows = functools.partial(self._saved_rows, record, number)
            checkpointers.on_load(storage, self._image, record, layout, rows)
        mmap = self._wishes.mmap
        if not (mmap or _fits(storage, record, layout)):
            return self._move(storage, record, number)
        if REFERENCE in record and not (storage.journal.size or storage.is_shared):
            mmap = mmap or layout is None or layout.device == CPU
        if mmap and not storage.member_storages:
            self._mapped.append((storage, record))
        log = storage.journal.specs(specs["writes"].shape[0]) if "writes" in specs else {}
        log = {name: spec for name, spec in log.items() if name not in journal.ARRAYS}
        self._change.install(storage, record, decode, log, mmap=mmap)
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
        saved.shed_removed()
        writers = [r for r in self._image.parts if r.get("storage") == number and _is_writer(r)]
        ring = all(names.own_class(r["class"], part=True).follows_ring for r in writers)
        indexes = (r for r in self._image.parts if r.get("storage") == number)
        ring &= not any("uses" in r["arrays"] for r in indexes)  # Used-up rows are refilled first.
        ours = (p for p, r in self._pairs if _is_writer(r) and journal.storage_of(p) is storage)
        self._moved[id(storage)] = spans = arenas.newest(saved, storage, ring, next(ours, None))
        self._change.reset(storage, journal.settings_in(storage._arena.notes))
        storage.lay_out_for(storage.max_size)
        arenas.move_rows(saved, storage, spans)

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

    def _complete(self, exact: bool) -> None:
        loaded = [part for part, _ in self._pairs if journal.is_index(part)]
        for storage, _ in self._storages:
            if id(storage) not in self._moved:
                own = [index for index in loaded if journal.storage_of(index) is storage]
                journal.follow_on(storage, own, self._clocks[id(storage)])
        for storage, _ in self._staying:
            storage.journal.edit_all()
        staying = {id(storage) for storage, _ in self._staying}
        for part, _ in self._pairs:
            if not (id(part) in staying or (journal.is_index(part) and part.awaits_rows)):
                part._restored()
        for part, _ in self._pairs:
            if id(part) in self._orders and part._member_names() is not None:
                members.restart_mix(part)
            part._after_load(exact)
        for storage, record in self._mapped:
            storage.mapped_rows = reference = Reference.to(self._image, record)
            storage.mapped_from = self._image.folder if reference is None else reference.folder

    def _value(self, span: Any) -> Any:
        return self._decode(json.loads(self._decode.span(span).tobytes()))


def _fits(storage: Any, record: Record, layout: Any) -> bool:
    """Tell whether a storage can take the saved arrays as they are."""
    kind = storage.keeps_rows_as
    if journal.MEMBERS in (kind, record["keeps_rows_as"]):
        require(kind == record["keeps_rows_as"], "only one of the two is an ensemble")
        return True
    saved = journal.COLUMNS if journal.VIDEO in record["notes"] else record["keeps_rows_as"]
    kind = journal.COLUMNS if journal.VIDEO in storage._arena.notes else kind
    if kind != saved or storage.ndim != record["ndim"]:
        return False
    settings = {
        name: Encoder()(note) for name, note in journal.settings_in(storage._arena.notes).items()
    }
    if settings != journal.settings_in(record["notes"]):
        return False
    if layout is None:
        return bool(storage.max_size == record["max_size"])
    if storage.device != "auto" and layout.device != storage.device:
        return False
    return bool(-(-storage.max_size // math.prod(layout.grid[1:])) == layout.grid[0])


def _is_writer(record: Record) -> bool:
    return record.get("kind") == "writer"
