"""Load a checkpoint into parts that exist: all of it, or nothing."""

from __future__ import annotations

import functools
import json
import math
from typing import Any

from tensorreplay.arena import CPU, Role
from tensorreplay.checkpoint import custom, journal, moving, names
from tensorreplay.checkpoint.arenas import Change, is_counter
from tensorreplay.checkpoint.building import Builder, same_arguments
from tensorreplay.checkpoint.capture import standing_still
from tensorreplay.checkpoint.decoding import Decoder, Trust
from tensorreplay.checkpoint.errors import CheckpointError, blaming, require
from tensorreplay.checkpoint.image import HEAP, Image, Record
from tensorreplay.checkpoint.pairing import pair

_SETTINGS = ("max_size", "device", "_adopted")
"""What binding a storage to other arrays overwrites."""


def restore(
    root: Any, image: Image, trust: Trust, *, mmap: bool = False, number: int | None = None
) -> None:
    """Load `image`, or its part of this `number`, into `root`."""
    with standing_still(root), blaming(image.origin):
        _Load(image, trust, pair(image, root, number), mmap).run()


def open_storage(image: Image, number: int, trust: Trust) -> Any:
    """Return one saved storage, mapped read-only, without any code of the user's."""
    with blaming(image.origin):
        record = image.parts[number]
        if record["keeps_rows_as"] == "TensorStorage":
            kind = names.own_class("LazyTensorStorage", part=True)
            storage = kind(record["max_size"], ndim=record["ndim"])
        elif record["keeps_rows_as"] == "ListStorage":
            storage = names.own_class("ListStorage", part=True)(min(record["max_size"], 2**40))
            storage.max_size = record["max_size"]
        else:
            storage = Builder(image, trust, {}, {"device": "cpu"}).part(number)
        pairs = pair(image, storage, number)
        _Load(image, trust._replace(on_cpu=True), pairs, True, rows_only=True).run()
    return storage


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
        self._pairs = [(part, image.parts[number], number) for part, number in pairs]
        self._decode = Decoder(image.arrays[HEAP].copy(), trust)
        self._change = Change(image, self._decode)
        self._storages = [part for part, _ in pairs if journal.is_storage(part)]
        self._moved: dict[int, moving.Spans] = {}
        """For each storage that is written anew, by id, where its rows come from."""
        self._rebuilt: list[tuple[Any, Record]] = []

    def run(self) -> None:
        for storage in self._storages:
            storage._settle()
        clocks = {id(storage): storage._header[journal.CLOCK] for storage in self._storages}
        settings = [
            (storage, {name: value for name, value in vars(storage).items() if name in _SETTINGS})
            for storage in self._storages
        ]
        try:
            self._stage()
        except BaseException:
            self._change.roll_back()
            for part, _, _ in self._pairs:
                _bind(part)
            for storage, known in settings:
                vars(storage).update(known)
            raise
        self._change.finish()
        self._complete(clocks)

    def _stage(self) -> None:
        """Do all that can fail."""
        moved = [(p, r, n) for p, r, n in self._pairs if "length" in r and not self._fits(p, r)]
        inner = {id(each) for storage, _, _ in moved for _, each in storage._walk()}
        for storage, record, number in moved:
            self._move(storage, record, number)
        for part, record, _ in self._pairs:
            if id(part) in inner:
                continue
            if self._must_rebuild(part, record):
                self._change.reset(part)
                self._rebuilt.append((part, record))
            else:
                self._change.install(part, record, mmap=self._mmap and "length" in record)
            _bind(part)
            if "length" in record:
                journal.check(part, custom.family(part))
            elif hasattr(type(part), "_check_loaded"):
                part._check_loaded()
        for part, record in self._rebuilt:
            self._rebuild(part, record)
        for part, record, _ in () if self._rows_only else self._pairs:
            if "state" in record and hasattr(type(part), "_load_state"):
                part._load_state(self._value(record["state"]), self._change.on_failure)
        for part, record, _ in () if self._rows_only else self._pairs:
            state = functools.partial(self._value, record.get("own_state"))
            custom.load(part, record, state, self._image.folder)

    def _complete(self, clocks: dict[int, int]) -> None:
        rebuilt = {id(part) for part, _ in self._rebuilt}
        indexes = [p for p, _, _ in self._pairs if journal.is_index(p) and id(p) not in rebuilt]
        for storage in self._storages:
            if id(storage) not in self._moved and clocks[id(storage)]:
                own = [index for index in indexes if journal.storage_of(index) is storage]
                journal.shift(storage, own, clocks[id(storage)] + 1)
        for part, _, _ in self._pairs:
            if journal.is_index(part) and id(journal.storage_of(part)) not in clocks:
                part._restored_apart()
            else:
                part._restored()
        for part, _, _ in self._pairs:
            if hasattr(type(part), "_after_load"):
                part._after_load(exact=not self._moved)
        for storage in self._storages if self._mmap else ():
            journal.ReadOnly(storage, self._image.folder)

    def _value(self, span: Any) -> Any:
        return self._decode(json.loads(self._decode.span(span).tobytes()))

    def _fits(self, storage: Any, record: Record) -> bool:
        """Tell whether a storage can take the saved arrays as they are."""
        kind = custom.family(storage)
        if self._mmap or any(map(journal.is_storage, storage._parts().values())):
            return True
        if kind != record["keeps_rows_as"] or storage.ndim != record["ndim"]:
            return False
        if kind not in custom.PLAIN and not same_arguments(storage, record, self._decode):
            return False
        if "layout" not in record["notes"]:
            return bool(storage.max_size == record["max_size"])
        device = getattr(storage, "device", "auto")
        layout = Decoder(self._decode.heap, self._trust._replace(on_cpu=device == CPU))(
            record["notes"]["layout"]
        )
        saved_on = {entry["device"] for entry in record["arrays"].values()} - {"cpu"}
        if device != "auto" and (layout.device != device or (saved_on and device == CPU)):
            return False
        width = math.prod(layout.grid[1:])
        require(math.prod(layout.grid) == record["max_size"], "the capacity is not as described")
        return bool(-(-storage.max_size // width) == layout.grid[0])

    def _move(self, storage: Any, record: Record, number: int) -> None:
        if "Storage" in (custom.family(storage), record["keeps_rows_as"]) and (
            "own_state" in record or "folders" in record
        ):
            raise CheckpointError(
                f"{record.get('user_class')} saved its rows itself, so they only load into one "
                f"of max_size {record['max_size']}"
            )
        saved = open_storage(self._image, number, self._trust)
        writers = [r for r in self._image.parts if r.get("storage") == number and _is_writer(r)]
        ring = all("RoundRobin" in r["class"] or "Immutable" in r["class"] for r in writers)
        self._moved[id(storage)] = spans = moving.newest(saved, storage, ring)
        storage._settle()
        for _, part in storage._walk():
            self._change.reset(part)
            part._bind()
        storage._empty()
        moving.move_rows(saved, storage, spans)

    def _must_rebuild(self, part: Any, record: Record) -> bool:
        """Tell whether a part's saved arrays are of other slots, or of other settings."""
        storage = journal.storage_of(part)
        if not journal.is_index(part) or storage is None:
            return False
        if id(storage) in self._moved:
            return True
        alike = names.nearest_ours(part) == record["class"]
        alike = alike and same_arguments(part, record, self._decode)
        return not alike and any(storage is each for each in self._storages)

    def _rebuild(self, index: Any, record: Record) -> None:
        """Start an index afresh, then give the rows back what cannot be worked out from them."""
        arena, storage = index._arena, journal.storage_of(index)
        on_host = Decoder(self._decode.heap, self._trust._replace(on_cpu=True))
        entries = {n: (e, self._image.spec(e, on_host)) for n, e in record["arrays"].items()}
        index._seen[0] = -1
        if not journal.carried(index):
            return
        if id(storage) not in self._moved:
            self._change.finish()
        index.catch_up()
        for name in journal.carried(index):
            if name not in entries or name not in arena:
                continue
            source = self._image.source(*entries[name])
            assert source is not None
            if arena.specs[name].role is not Role.ROWS:
                self._change.fill(arena, name, source, source.shape[0], not is_counter(arena, name))
                continue
            at = 0
            for start, stop in self._moved.get(id(storage), [(0, len(storage))]):
                source.copy_rows(arena.arrays[name], at, start, stop)
                at += stop - start


def _bind(part: Any) -> None:
    # A buffer's counters never move, and binding it would drop its prefetched batches.
    arena = part._arena
    if names.kind_of(part) != "buffer" or not all(is_counter(arena, name) for name in arena.specs):
        part._bind()


def _is_writer(record: Record) -> bool:
    return record.get("kind") == "writer"
