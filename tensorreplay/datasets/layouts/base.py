"""What a producer's reader tells the shared table code."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from tensorreplay.datasets.tables.arrays import Table, show
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.datasets.tables.roles import Reading, Roles


class Layout(NamedTuple):
    """`reading` is the user's, with the producer's defaults."""

    reading: Reading
    arrange: Callable[[Recording], None] | None = None
    """Puts the rows and ends of the whole dataset right."""
    unpack: Callable[[Table], Table] | None = None
    """Turns one file's arrays into such with a row for each step."""


def has(arrays: Table, *names: str) -> bool:
    """Tell whether there is an array of each name."""
    return all(tuple(name.split("/")) in arrays for name in names)


def with_keys(reading: Reading, arrays: Table, **names: str) -> Reading:
    """Give roles to those of the named arrays that exist, unless the user has decided on them."""
    free = {
        role: name
        for role, name in names.items()
        if has(arrays, name) and not reading.mentions(name)
    }
    return dataclasses.replace(reading, keys={**free, **reading.keys})


def ignoring(reading: Reading, arrays: Table, *names: str) -> Reading:
    """Exclude what the producer writes beside the steps."""
    found = [name for name in names if has(arrays, name) and not reading.mentions(name)]
    return dataclasses.replace(reading, exclude=(*reading.exclude, *found))


def needing_nothing(reading: Reading, arrays: Table, *unseen: str) -> Reading:
    """Do without rewards or actions that are not there, and observe what has no other role.

    Names that start with one of `unseen` are not observed.
    """
    roles = Roles(reading.kept(arrays), reading.keys, needed=())
    keys = {role: None for role in ("action", "reward") if role not in roles.groups}
    defaults: dict[str, str | list[str] | None] = dict(keys)
    if "observation" not in roles.groups:
        rows = {array.rows for group in roles.groups.values() for array in group.values()}
        seen = [
            show(key)
            for key, array in roles.others.items()
            if array.storable and array.rows >= min(rows, default=0)
            if not show(key).startswith(unseen)
        ]
        if seen:
            defaults["observation"] = seen[0] if len(seen) == 1 else seen
    return dataclasses.replace(reading, keys={**defaults, **reading.keys})


def keeping_frames(reading: Reading) -> Reading:
    """Keep last steps if there are no rewards: no value is learned, and each action counts."""
    if reading.final_step is None and reading.keys.get("reward", "") is None:
        return dataclasses.replace(reading, final_step="keep")
    return reading
