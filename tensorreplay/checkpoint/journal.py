"""What the format knows of a storage's journal, and of the indexes that follow it."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorreplay.arena import Part, Role
from tensorreplay.checkpoint.errors import CheckpointError, require
from tensorreplay.schema.tree import leaves_of

LENGTH, CURSOR, CLOCK, FLOOR, CLEARED, APPENDED, LAST = range(7)
"""Positions in a storage's `header`, which format 1 fixes."""
ARRAYS = ("writes", "stamps")


def is_storage(part: Part) -> bool:
    """Tell whether a part holds rows."""
    return "_journal" in vars(part)


def is_index(part: Part) -> bool:
    """Tell whether a part catches up from a storage's journal."""
    return hasattr(type(part), "catch_up")


def storage_of(part: Part) -> Any:
    """Return the storage whose slots a part's `Role.ROWS` arrays go by, or None."""
    if is_storage(part):
        return part
    found = (vars(part).get(name) for name in ("storage", "_storage", "_source"))
    return next((each for each in found if isinstance(each, Part) and is_storage(each)), None)


def carried(index: Any) -> tuple[str, ...]:
    """Name the arrays of an index that cannot be worked out from the rows."""
    return getattr(index, "_carried", ())


def extents(storage: Any) -> tuple[int, int]:
    """Return how many slots hold rows, counting any past a gap, and how many ever did."""
    header, journal = storage._header, storage._journal
    rows = ever = header[LENGTH]
    for start in range(rows, journal.size, 1 << 20):
        stamps = journal.stamps[start : start + (1 << 20)]
        if stamps.any():
            ever = start + int(np.flatnonzero(stamps)[-1]) + 1
            fresh = np.flatnonzero(stamps > header[CLEARED])
            rows = start + int(fresh[-1]) + 1 if len(fresh) else rows
    return rows, ever


def check(storage: Any, family: str) -> None:
    """Refuse a loaded storage that would lead a kernel out of bounds."""
    header, specs, size = storage._header, storage._arena.specs, storage._journal.size
    require(0 <= header[CURSOR] <= header[LENGTH] <= size <= storage.max_size, "bad length")
    require(header[CURSOR] < storage.max_size and 0 <= header[LAST] <= size, "bad cursor")
    require(
        all(0 <= header[tick] <= header[CLOCK] < 2**62 for tick in (FLOOR, CLEARED)), "bad tick"
    )
    if size:
        expected = storage._journal.specs(size)
        require(all(specs[name] == spec for name, spec in expected.items()), "bad journal")
    for spec in specs.values():
        require(spec.role is not Role.ROWS or spec.shape[0] >= size, "an array lacks slots")
    layout = storage._arena.notes.get("layout")
    if family == "TensorStorage" and layout is not None:
        require(size == storage.max_size and len(layout.grid) == storage.ndim, "bad capacity")
        for path, leaf in leaves_of(layout.root):
            spec = specs[f"rows{list(path)!r}"]
            require(spec[:2] == ((size, *leaf.shape), leaf.dtype), "a column is not as described")
    elif family in ("TensorStorage", "ListStorage"):
        require(not header[LENGTH] or specs["items"][:2] == ((size,), None), "rows are missing")


def shift(storage: Any, indexes: list[Any], ticks: int) -> None:
    """Move a loaded journal, and the indexes loaded with it, `ticks` into the future.

    A clock never goes back. Any other index on the storage then finds that it was emptied and
    filled again, and rebuilds itself.
    """
    header, journal = storage._header, storage._journal
    for tick in (CLOCK, FLOOR, CLEARED):
        header[tick] += ticks
    for start in range(0, extents(storage)[1], 1 << 20):
        stamps = journal.stamps[start : start + (1 << 20)]
        stamps[stamps > 0] += ticks
    if journal.size:
        log = storage._arena.array("log")
        log[:] = np.roll(log, ticks % len(log))
    for index in indexes:
        if index._seen[0] >= 0:
            index._seen[0] += ticks


class ReadOnly:
    """Sits among the calls that a storage makes before any row changes, and refuses."""

    def __init__(self, storage: Any, origin: Any) -> None:
        self._pending, self._origin = storage._deferred, origin
        self._pending.append(self)

    def __call__(self) -> None:
        self._pending.append(self)
        raise CheckpointError(
            f"this buffer is read-only, as it maps {self._origin}. "
            "To write, load it without mmap=True."
        )
