"""The `deduplicate`, `compress`, `dtypes` and `ragged` arguments, checked and made plain data."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorreplay.checks import positive_int, row_count
from tensorreplay.schema import Path, as_path, show_key
from tensorreplay.storages.packing.codecs import CODECS, DEFAULT_CODEC

NOTE = "packing"
"""The arena's note that holds what `describe` returned."""
Keys = str | Collection[Any] | bool | None
"""A key, a list of keys, or a dict from keys to their options."""


class Overlap(NamedTuple):
    """How one key repeats itself from step to step."""

    key: Path
    next_key: Path | None
    frames: int = 1
    dim: int = 0
    strict: bool = True
    traj_key: Path | None = None
    end_key: Path | None = None

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.key,) if self.next_key is None else (self.key, self.next_key)


class Options(NamedTuple):
    """The four arguments. `compress` has each key's codec, or is True for every large leaf."""

    overlaps: list[Overlap]
    compress: dict[Path, str] | bool
    dtypes: dict[Path, torch.dtype]
    ragged: dict[Path, int]

    @classmethod
    def from_note(cls, note: dict[str, Any]) -> Options:
        overlaps = [
            Overlap._make(tuple(field) if isinstance(field, list) else field for field in row)
            for row in note["deduplicate"]
        ]
        compress = note["compress"] is True or {tuple(p): _codec(c) for p, c in note["compress"]}
        dtypes = {tuple(path): _dtype(name) for path, name in note["dtypes"]}
        return cls(overlaps, compress, dtypes, rooms_in(note))

    @property
    def pooled(self) -> bool:
        """Whether any leaf is kept outside its column."""
        return bool(self.overlaps or self.compress)


def rooms_in(note: dict[str, Any]) -> dict[Path, int]:
    """Return the room of each ragged key."""
    return {tuple(path): room for path, room in note.get("ragged", ())}


def describe(deduplicate: Any, compress: Any, dtypes: Any, ragged: Any) -> dict[str, Any] | None:
    """Check the arguments, and return them in a form that JSON holds. None if all are off.

    A key and its deduplicated twin share their frames, so what is asked of one goes for both.
    """
    if deduplicate is True:
        raise TypeError(
            "deduplicate needs keys, such as 'observation', or {'pixels': 4} for stacks of 4 frames"
        )
    if not isinstance(deduplicate, Mapping):
        deduplicate = dict.fromkeys(_paths("deduplicate", deduplicate), 1)
    overlaps = [_overlap(_path("deduplicate", key), how) for key, how in deduplicate.items()]
    shared = [path for overlap in overlaps for path in overlap.paths]
    for path in shared:
        if shared.count(path) > 1:
            raise ValueError(f"deduplicate names {show_key(path)} twice, as a key or a next key")
    if not isinstance(dtypes, Mapping | None):
        raise TypeError(f"dtypes must map keys to torch dtypes, got {dtypes!r}")
    narrow = {_path("dtypes", key): _dtype(dtype) for key, dtype in (dtypes or {}).items()}
    narrow = _with_twins(narrow, overlaps, "dtype")
    if compress is not True:
        if not isinstance(compress, Mapping):
            compress = dict.fromkeys(_paths("compress", compress), DEFAULT_CODEC)
        codecs = {_path("compress", key): _codec(name) for key, name in compress.items()}
        compress = [[list(p), name] for p, name in _with_twins(codecs, overlaps, "codec").items()]
    pooled = [*shared, *(() if compress is True else (tuple(path) for path, _ in compress))]
    rooms = _rooms(ragged, pooled)
    if not (overlaps or compress or narrow or rooms):
        return None
    return {
        "deduplicate": [[list(f) if isinstance(f, tuple) else f for f in row] for row in overlaps],
        "compress": compress,
        "dtypes": [[list(path), str(dtype)] for path, dtype in narrow.items()],
    } | ({"ragged": rooms} if rooms else {})


def _rooms(ragged: Any, pooled: list[Path]) -> list[list[Any]]:
    if not isinstance(ragged, Mapping | None):
        raise TypeError(
            f"ragged must map keys to their room in elements, as in {{'ids': 2_000_000}}, got "
            f"{ragged!r}"
        )
    rooms = {}
    for key, room in (ragged or {}).items():
        path = _path("ragged", key)
        if path in pooled:
            raise ValueError(f"ragged {show_key(path)} cannot be compressed or deduplicated")
        if path in rooms:
            raise ValueError(f"ragged names {show_key(path)} twice")
        rooms[path] = row_count(f"the room of {show_key(path)}", room)
    return [[list(path), rooms[path]] for path in sorted(rooms, key=repr)]


def _with_twins(chosen: dict[Path, Any], overlaps: list[Overlap], what: str) -> dict[Path, Any]:
    for overlap in overlaps:
        asked = {chosen[path] for path in overlap.paths if path in chosen}
        if len(asked) > 1:
            raise ValueError(f"{show_key(overlap.key)} and its next key must have one {what}")
        chosen = chosen | {path: value for value in asked for path in overlap.paths}
    return chosen


def _codec(name: Any) -> str:
    if not isinstance(name, str) or name not in CODECS:
        raise ValueError(f"compress knows the codecs {list(CODECS)}, got {name!r}")
    return name


def _overlap(key: Path, how: Any) -> Overlap:
    given = dict(how) if isinstance(how, Mapping) else {"frames": how}
    unknown = [name for name in given if name not in Overlap._fields[1:]]
    if unknown:
        raise TypeError(f"deduplicate has no option {unknown[0]!r}, only {Overlap._fields[1:]}")
    overlap = Overlap(key, given.pop("next_key", ("next", *key)), **given)
    keys: dict[str, Any] = {
        name: _path(name, value)
        for name in ("next_key", "traj_key", "end_key")
        if (value := getattr(overlap, name)) is not None
    }
    overlap = overlap._replace(frames=positive_int("frames", overlap.frames), **keys)
    if type(overlap.dim) is not int or type(overlap.strict) is not bool:
        raise TypeError(f"deduplicate takes an int as dim and a bool as strict, got {how!r}")
    if overlap.next_key is None and overlap.frames == 1:
        raise ValueError(f"{show_key(key)} has nothing to share without frames or a next_key")
    return overlap


def _paths(name: str, keys: Any) -> list[Path]:
    """A list or a set holds several keys. A tuple is one nested key."""
    if keys is None or keys is False:
        return []
    several = isinstance(keys, (Sequence, set)) and not isinstance(keys, (str, tuple))
    return [_path(name, key) for key in (keys if several else [keys])]


def _path(name: str, key: Any) -> Path:
    path = as_path(key)
    if not all(type(part) in (str, int) for part in path):
        raise TypeError(f"{name} takes keys, which are strings or tuples of them, got {key!r}")
    return path


def _dtype(given: Any) -> torch.dtype:
    dtype = vars(torch).get(given.removeprefix("torch.")) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtypes must map keys to torch dtypes, got {given!r}")
    return dtype
