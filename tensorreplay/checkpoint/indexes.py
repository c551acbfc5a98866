"""Save and load an index by what cannot be worked out from the rows, and nothing else.

The loading index makes its own arrays, so a checkpoint does not depend on how a tree is laid out.
"""

from __future__ import annotations

from typing import Any

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.checkpoint import journal
from tensorreplay.checkpoint.arenas import Change
from tensorreplay.checkpoint.errors import CheckpointError, require
from tensorreplay.checkpoint.image import Record
from tensorreplay.checkpoint.moving import Spans
from tensorreplay.journal import CLOCK

SEEN = "seen"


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
    if spans is not None and saved.keys() - arena.counted:
        saved = {name: each for name, each in saved.items() if name in index.carried}
    tables = {name: spec for name, (spec, _) in saved.items() if name not in arena.counted}
    early = storage is None or (apart and not len(storage))
    in_place = not (early or spans is not None) and _has_room(index, tables, storage)
    if in_place:
        change.keep_counters(arena)
        index.await_rows(-1)
    else:
        change.reset(index)
        index._bind()
        index.await_rows(-1)
        if tables and early:
            _make_room(index, max(saved[name][1].shape[0] for name in tables))
        elif tables:
            index.catch_up()
    for name in saved.keys() & arena.specs.keys():
        own, (spec, source) = arena.specs[name], saved[name]
        alike = own[1:3] == spec[1:3] and own.shape[1:] == spec.shape[1:]
        require(alike and (own.role is Role.ROWS or own.shape == spec.shape), f"bad {name!r}")
        if own.role is Role.ROWS and spans is not None:
            at = 0
            for start, stop in spans:
                source.copy_rows(arena.arrays[name], at, start, stop)
                at += stop - start
        else:
            rows = min(source.shape[0], own.shape[0])
            change.fill(arena, name, source, rows, fresh=not in_place, clear=in_place)
    if tables and early:
        index.await_rows(int(record["arrays"][SEEN]["values"][0]))
    elif tables:
        index.seen[0] = storage.journal.header[CLOCK]


def _has_room(index: Any, tables: dict[str, ArraySpec], storage: Any) -> bool:
    """Tell whether an index's arrays are like the saved ones, so that none need be made."""
    specs, size = index._arena.specs, storage.journal.size
    alike = all(specs.get(name) == spec for name, spec in tables.items())
    rows = [spec.shape[0] for spec in tables.values() if spec.role is Role.ROWS]
    return alike and bool(rows) and min(rows) >= size


def _make_room(index: Any, rows: int) -> None:
    if not index.make_room(rows):
        raise CheckpointError(
            "this sampler's state is about a storage's rows. Put the sampler in its buffer, and "
            "load the storage first."
        )
