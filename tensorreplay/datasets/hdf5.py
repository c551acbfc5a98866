"""The arrays of an HDF5 file."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay.datasets.arrays import Key, Lazy
from tensorreplay.datasets.errors import DatasetError, optional_module
from tensorreplay.errors import MAX_DEPTH

_EPISODE = re.compile(r"(?:episode|demo|traj|trajectory|ep)?_?(\d+)")


def open_hdf5(path: Path, stack: contextlib.ExitStack) -> Any:
    """Open the file for reading until `stack` closes."""
    h5py = optional_module("h5py", "reading HDF5")
    try:
        return stack.enter_context(h5py.File(path, "r"))
    except OSError as error:
        raise DatasetError(f"{path} is not a readable HDF5 file: {error}") from error


def episode_groups(file: Any) -> list[str]:
    """Return groups such as `episode_0` or `data/demo_0` in order, if the file is laid out so."""
    for parent in (file, file.get("data")):
        if hasattr(parent, "keys"):
            found = {name: match for name in parent if (match := _EPISODE.fullmatch(name))}
            names = sorted(found, key=lambda name: int(found[name][1]))
            if names and all(hasattr(parent.get(name), "keys") for name in names):
                return [f"{parent.name.rstrip('/')}/{name}" for name in names]
    return []


def arrays_in(file: Any, group: Any, prefix: Key = ()) -> dict[Key, Lazy]:
    """Return every dataset below `group`."""
    if len(prefix) > MAX_DEPTH:
        raise DatasetError(f"{file.filename} has groups nested deeper than {MAX_DEPTH}")
    arrays = {}
    for name, node in group.items():
        if hasattr(node, "keys"):
            arrays.update(arrays_in(file, node, (*prefix, name)))
        elif hasattr(node, "shape"):
            arrays[(*prefix, name)] = _lazy(file, node.name, node)
    return arrays


def _lazy(file: Any, name: str, dataset: Any) -> Lazy:
    # The dataset is opened for each read: thousands of open ones would each keep a cache.
    def read(start: int, stop: int) -> np.ndarray:
        try:
            return file[name][start:stop]  # type: ignore[no-any-return]
        except OSError as error:
            raise DatasetError(f"{name} in {file.filename} is damaged: {error}") from error

    dtype = dataset.dtype
    is_text = (dtype.metadata or {}).get("vlen") in (str, bytes)
    return Lazy(dataset.shape or (), np.dtype(str) if is_text else dtype, read)
