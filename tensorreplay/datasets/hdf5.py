"""The arrays of an HDF5 file."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay.datasets.errors import DatasetError, blaming, optional_module
from tensorreplay.datasets.tables.arrays import TEXT, Key, Lazy, Table, show, with_fields
from tensorreplay.errors import MAX_DEPTH, MAX_LEAVES

_EPISODE = re.compile(r"(?:episode|demo|traj|trajectory|ep)?[-_]?(\d+)", re.IGNORECASE)
_METADATA_CACHE = 1 << 20
"""HDF5 counts this cache in bytes on disk. In memory it is many times that."""


def open_hdf5(path: Path, stack: contextlib.ExitStack) -> Any:
    """Open the file for reading until `stack` closes."""
    h5py = optional_module("h5py", "reading HDF5", "hdf5")
    with blaming(path):
        file = stack.enter_context(h5py.File(path, "r"))
    cache = file.id.get_mdc_config()
    cache.set_initial_size = True
    cache.min_size = cache.initial_size = cache.max_size = _METADATA_CACHE
    file.id.set_mdc_config(cache)
    return file


def is_group(node: Any) -> bool:
    """Tell whether something is an open HDF5 file or group, without importing h5py."""
    return hasattr(node, "visititems") and hasattr(node, "file")


class Groups:
    """Episodes that are the groups of these `names` in `parent`."""

    def __init__(self, parent: Any, names: Sequence[str]) -> None:
        self.names, self._parent, self._origin = names, parent, parent.file.filename
        self._fields: dict[Key, Key] = {}

    def arrays(self, name: str) -> Table:
        with blaming(f"{name} in {self._origin}"):
            if not is_group(group := self._parent.get(name)):
                raise DatasetError(f"{self._origin} lacks {name}")
            table: Table = {}
            for key, dataset in _datasets(group, self._origin):
                fields = with_fields(key, _lazy(group, key, dataset, self._origin))
                self._fields |= dict.fromkeys(fields, key)
                table |= fields
        return table

    def read(self, name: str, key: Key, start: int, stop: int) -> np.ndarray:
        stored = self._fields[key]
        rows = _read(self._parent, (name, *stored), slice(start, stop), self._origin)
        for field in key[len(stored) :]:
            rows = rows[field]
        return rows


def episodes_in(group: Any) -> Groups | None:
    """Return groups such as `episode_0` or `data/demo_0` in order, if the file is laid out so."""
    with blaming(group.file.filename):
        for parent in filter(is_group, (group, group.get("data"))):
            found = {name: match for name in parent if (match := _EPISODE.fullmatch(str(name)))}
            names = sorted(found, key=lambda name: int(found[name][1]))
            if names and is_group(parent.get(names[0])):
                return Groups(parent, names)
    return None


def arrays_in(group: Any) -> Table:
    """Return every array below `group`."""
    return Groups(group, ["."]).arrays(".")


def _datasets(group: Any, origin: str) -> Iterator[tuple[Key, Any]]:
    """Yield each dataset by the links that lead to it. Its own name may be of another file."""
    waiting: list[Key] = [(name,) for name in reversed(list(group))]
    for _ in range(2 * MAX_LEAVES):
        if not waiting:
            return
        key = waiting.pop()
        if len(key) > MAX_DEPTH:
            raise DatasetError(f"{origin} has groups nested deeper than {MAX_DEPTH}")
        node = group[show(key)]
        if hasattr(node, "keys"):
            waiting += [(*key, name) for name in reversed(list(node))]
        elif hasattr(node, "shape"):
            yield key, node
    raise DatasetError(f"{origin} has more arrays than the limit of {MAX_LEAVES}")


def _lazy(group: Any, key: Key, dataset: Any, origin: str) -> Lazy:
    dtype = dataset.dtype
    is_text = (dtype.metadata or {}).get("vlen") in (str, bytes)
    return Lazy(
        () if dataset.shape is None else (*dataset.shape, *dtype.shape),
        TEXT if is_text else dtype.base,
        lambda start, stop: _read(group, key, slice(start, stop), origin),
        lambda row, start, stop: _read(group, key, (row, slice(start, stop)), origin),
    )


def _read(group: Any, key: Key, index: Any, origin: str) -> np.ndarray:
    # The dataset is opened for each read: thousands of open ones would each keep a cache.
    with blaming(f"{show(key)} in {origin}"):
        return np.asarray(group[show(key)][index])
