"""What TorchRL's flat, nested and H5 checkpointers write: steps without their `next` entries.

All three hold the same arrays. Each environment's steps follow each other, oldest first. An
array that `next` also has, such as the observation, has one more row after each episode's end.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay.datasets import hdf5, memmaps
from tensorreplay.datasets.errors import DatasetError
from tensorreplay.datasets.memmaps import Keep, Stored, file_of, raw_array, read_json
from tensorreplay.datasets.streaming import spans
from tensorreplay.datasets.tables.arrays import Key, Lazy
from tensorreplay.datasets.tables.episodes import joined
from tensorreplay.datasets.tables.steps import FLAGS
from tensorreplay.errors import MAX_DEPTH

_NOTES = ("_storage_shape", "shift", "is_full")


class Flat(NamedTuple):
    """`length` rows. Those of `rows` are in time order, and the first was in slot `shift`."""

    rows: Stored
    length: int
    shift: int


def is_flat(folder: Path) -> bool:
    """Tell whether a storage's folder is from the flat or the nested checkpointer."""
    return all((folder / name).is_dir() for name in _NOTES)


def open_folder(folder: Path, length: int, keep: Keep) -> Flat:
    """Open the folder of the flat or the nested checkpointer."""
    shape, shift = (read_json(folder / name / "meta.json")["data"] for name in _NOTES[:2])
    return _unflattened(dict(_leaves(folder, ())), tuple(shape), length, shift, keep)


def open_h5(path: Path, keep: Keep) -> Flat | None:
    """Open the H5 checkpointer's file, for as long as its rows are kept. None if it has none."""
    file = hdf5.open_hdf5(path, contextlib.ExitStack())
    length, episodes = int(file["_len"][()]), hdf5.episodes_in(file)
    if not length or episodes is None:
        return None
    first = episodes.arrays(episodes.names[0])
    sizes = np.array(
        [[each[key].rows for key in first] for each in map(episodes.arrays, episodes.names)]
    )
    arrays = {
        key: _as_stored(joined(episodes, episodes.names, key, own, array.shape[1:], array.dtype))
        for (key, array), own in zip(first.items(), sizes.T, strict=True)
    }
    shape = tuple(file["_storage_shape"][()].tolist())
    return _unflattened(arrays, shape, length, int(file["shift"][()]), keep)


def _as_stored(array: Lazy) -> Stored:
    return Stored(
        array.shape, array.row_bytes, lambda a, b: torch.from_numpy(array.read(a, b)), None
    )


def _leaves(folder: Path, above: Key) -> Iterator[tuple[Key, Stored]]:
    for key, entry in read_json(folder / "meta.json").items():
        if not isinstance(entry, dict) or (key in _NOTES and not above):
            continue
        if "dtype" in entry:
            shape = _nested_shape(folder, key, entry) if entry.get("is_nested") else entry["shape"]
            yield (*above, key), raw_array(file_of(folder, key, ".memmap"), shape, entry["dtype"])
        elif entry.get("type") == "TensorDict" and len(above) < MAX_DEPTH:
            yield from _leaves(file_of(folder, key), (*above, key))
        else:
            raise DatasetError(f"{key!r} in {folder} is not a plain array")


def _nested_shape(folder: Path, key: str, entry: Any) -> list[int]:
    """Return the shape of a nested tensor's episodes, end to end."""
    shapes = memmaps.mapped(
        raw_array(file_of(folder, key, ".shape.memmap"), entry["shape"], "int64")
    )
    return [int(shapes[:, 0].sum()), *shapes[0, 1:].tolist()]


def _unflattened(
    arrays: dict[Key, Stored], shape: tuple[int, ...], length: int, shift: int, keep: Keep
) -> Flat:
    capacity, width = math.prod(shape), math.prod(shape[1:])
    firsts, steps = range(0, capacity, shape[0]), length // width
    done, found = arrays[("done",)], [np.array(firsts) + steps - 1]
    for first in firsts:
        for start, stop in spans(first, first + steps, done.row_bytes):
            found.append(start + np.flatnonzero(done.read(start, stop).reshape(-1).numpy()))
    ends = np.unique(np.concatenate(found))
    if any(array.shape[0] not in (capacity, capacity + len(ends)) for array in arrays.values()):
        raise ValueError("its arrays do not fit its episodes")

    kept = {
        key: (array, [place for place in _places(key, array.shape[0] > capacity) if keep(place)])
        for key, array in arrays.items()
    }

    def read_run(start: int, stop: int) -> TensorDict:
        rows, now = TensorDict(batch_size=[stop - start]), np.arange(start, stop)
        now += np.searchsorted(ends, now)
        for key, (array, places) in kept.items():
            if places and array.shape[0] > capacity:
                block = array.read(int(now[0]), int(now[-1]) + 2)
                for place in places:
                    rows[place] = block[now - now[0] + (place != key)]
            elif places:
                values = array.read(start, stop)
                for place in places:
                    is_stale = place == key and key[0] in FLAGS
                    rows[place] = torch.zeros_like(values) if is_stale else values
        return rows

    def read(start: int, stop: int) -> Any:
        runs: list[Any] = [read_run(first + start, first + stop) for first in firsts]
        return torch.stack(runs, 1).reshape(stop - start, *shape[1:]) if shape[1:] else runs[0]

    row_bytes = 3 * width * sum(array.row_bytes for array in arrays.values())
    return Flat(Stored(shape, row_bytes, read, None), length, shift % steps)


def _places(key: Key, has_finals: bool) -> list[Key]:
    """Return where in a step an array's values go."""
    if key == ("reward",):
        return [("next", *key)]
    return [key, ("next", *key)] if has_finals or key[0] in FLAGS else [key]
