"""What the format knows of a storage: how it keeps its rows, and its journal."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Part, Role, text
from tensorreplay.checkpoint.errors import require
from tensorreplay.journal import APPENDED, CLEARED, CLOCK, CURSOR, FLOOR, LAST, LENGTH, MARK, TALLY
from tensorreplay.schema.tree import Path, leaves_of

ARRAYS = ("writes", "stamps")
"""The journal's arrays that are saved. Its log is not: indexes catch up before a save."""
LOG = "log"
COLUMNS, PACKED, OBJECTS, COMPRESSED = "columns", "packed", "objects", "compressed"
MEMBERS, OWN = "members", "own"
ABOUT, VIDEO = "about", "video"
"""The notes with a storage's facts, and with the files that its rows refer to."""
ADDED = "added"
"""The note with the keys that a patch added, and that written rows may therefore lack."""
COLUMN_PREFIX, RAGGED = "rows[", "ragged["
"""How the names of the leaves' arrays begin, and of those with a ragged key's elements."""
T = TypeVar("T")
_SCAN = 1 << 20
_SLACK = 1 << 16
_FAR = 1 << 56
"""More ticks than any run makes. Release 0.1.0 doubled the clock at each load."""


def is_storage(part: Part) -> bool:
    """Tell whether a part holds rows."""
    return part._part_kind == "storage"


def is_index(part: Part) -> bool:
    """Tell whether a part catches up from a storage's journal."""
    return part._part_kind == "index"


def storage_of(part: Part) -> Any:
    """Return the storage whose slots a part's `Role.ROWS` arrays go by, or None."""
    found = part._slot_owner()
    return found if isinstance(found, Part) else None  # A user's writer may hold anything.


def column_name(path: Path) -> str:
    """Return the name of a leaf's array."""
    return f"rows{list(path)!r}"


def marks_in(arrays: dict[str, T]) -> dict[str, T]:
    """Return those of a storage's arrays that are its readers' marks, and no part of its rows."""
    return {name: each for name, each in arrays.items() if name.startswith((MARK, TALLY))}


def settings_in(notes: dict[str, Any]) -> dict[str, Any]:
    """Return the notes that a storage's constructor makes."""
    later = ("layout", ABOUT, VIDEO, ADDED)
    return {name: note for name, note in notes.items() if name not in later}


def extents(storage: Any) -> tuple[int, int]:
    """Return how many slots hold rows, counting any past a gap, and how many ever did."""
    header, journal = storage.journal.header, storage.journal
    rows = ever = header[LENGTH]
    if rows < journal.size and journal.is_implied and header[CLOCK] == rows:
        return rows, ever
    for start in range(rows, journal.size, _SCAN):
        writes = journal.writes[start : start + _SCAN]
        if writes.any():
            ever = start + int(np.flatnonzero(writes)[-1]) + 1
            fresh = np.flatnonzero(journal.stamps[start:ever] > header[CLEARED])
            rows = start + int(fresh[-1]) + 1 if len(fresh) else rows
    return rows, ever


def check_specs(record: Any, specs: dict[str, ArraySpec], layout: Any) -> None:
    """Refuse a saved storage whose sizes disagree, before anything is allocated for them."""
    size, kind = specs["writes"].shape[0] if "writes" in specs else 0, record["keeps_rows_as"]
    require(record["length"] <= size <= record["max_size"], "a storage's sizes disagree")
    for name, spec in specs.items():
        if spec.role is Role.ROWS:
            require(size <= spec.shape[0] <= 2 * size + 1, f"{name} has the wrong capacity")
            require(record["arrays"][name]["rows"] >= record["length"], f"{name} lacks rows")
    if kind not in (COLUMNS, PACKED):
        grown = 4 * record["arrays"]["writes"]["rows"] + _SLACK if size else 0
        require(size <= grown, "a storage is far larger than what it has held")
        if kind in (OBJECTS, COMPRESSED) and size:
            require(specs["items"][:3] == ((size,), None, Role.ROWS), "the rows are missing")
    elif layout is None:
        require(not size, "a storage has no layout")
    else:
        require(size == record["max_size"] == math.prod(layout.grid), "the capacities disagree")
        require(len(layout.grid) == record["ndim"], "the dimensions disagree")
        require(all(type(n) is int and n > 0 for n in layout.grid), "bad dimensions")
        for path, leaf in leaves_of(layout.root) if kind == COLUMNS else ():
            spec = specs[column_name(path)]
            dtype = leaf.dtype or (spec.dtype and text.CODE)
            described = ((size, *leaf.shape), dtype, Role.ROWS)
            require(spec[:3] == described, "a column is not as described")
        for name in specs:
            require(text.is_sound(name, specs), "a table of strings is not as described")


def check(storage: Any, record: Any) -> None:
    """Refuse a loaded journal that would lead a kernel out of bounds."""
    header, size = storage.journal.header, storage.journal.size
    require(header[LENGTH] == record["length"], "the lengths disagree")
    require(0 <= header[CURSOR] <= header[LENGTH] <= size <= storage.max_size, "bad length")
    require(header[CURSOR] < storage.max_size and 0 <= header[LAST] <= size, "bad cursor")
    require(header[CLEARED] >= 0 and 0 <= header[CLOCK] - header[CLEARED] < 2**62, "bad tick")
    require(0 <= header[APPENDED] < 2**62, "bad count of rows")
    if record["keeps_rows_as"] in (COLUMNS, PACKED):
        width = storage.grid.width
        require(header[LENGTH] % width == header[CURSOR] % width == 0, "bad length")
    for name, spec in storage.journal.specs(size).items() if size else ():
        require(storage._arena.specs[name] == spec, "bad journal")
    check_marks(storage)


def check_marks(storage: Any) -> None:
    """Refuse loaded marks that do not fit the slots."""
    specs, per_slot = storage._arena.specs, ((storage.journal.size,), torch.uint8, Role.ROWS)
    for name in storage.journal.marks:
        sound = specs[MARK + name][:3] == per_slot and specs[TALLY + name][:2] == (
            (1,),
            torch.int64,
        )
        require(sound and storage.journal.tally(name) >= 0, "bad marks")


def follow_on(storage: Any, indexes: list[Any], clock: int) -> None:
    """Renumber the ticks of a loaded journal, and of its indexes, to come after `clock`.

    A clock never goes back. Any other index on the storage then finds that it was emptied and
    filled again, and rebuilds itself. Only the ticks since the saved storage was last emptied
    are kept, so that a clock does not compound over loads.
    """
    header, cleared = storage.journal.header, storage.journal.header[CLEARED]
    if not clock and header[CLOCK] < _FAR:
        return
    ticks, ever = clock + 1 - cleared, extents(storage)[1]
    for start in range(0, ever, _SCAN):
        stamps = storage.journal.stamps[start : min(ever, start + _SCAN)]
        np.maximum(stamps, cleared, out=stamps)
        stamps += ticks
    for tick in (CLOCK, FLOOR, CLEARED):
        header[tick] = max(header[tick], cleared) + ticks
    for index in indexes:
        if index.seen[0] >= 0:
            index.seen[0] = max(-1, index.seen[0] + ticks)
