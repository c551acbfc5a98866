"""Minari datasets, which are read in pieces and without Minari."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay.datasets import hdf5
from tensorreplay.datasets.errors import blaming, optional_module
from tensorreplay.datasets.minari_arrow import Folders
from tensorreplay.datasets.tables.arrays import Key, Lazy, Table, show
from tensorreplay.datasets.tables.episodes import Episodes

DATASET_ID = re.compile(r"(?:[-\w]{2,}(?:/[-\w]+)*/)?[-\w]+-v\d+")
_MAIN, _METADATA = "main_data.hdf5", "metadata.json"
_TUPLE_ITEM = re.compile(r"^_index_(\d+)$")


def datasets_root() -> Path:
    """Return the folder in which Minari looks for a dataset's id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def data_folder(path: Path) -> Path | None:
    """Return the `data` folder of the Minari dataset at `path`, if that is one."""
    if path.name == _MAIN and path.is_file():
        return path.parent
    for folder in (path / "data", path):
        by_episode = (folder / _METADATA).is_file() and any(folder.glob("0/part-*"))
        if by_episode or (folder / _MAIN).is_file():
            return folder
    return None


def open_minari(
    folder: Path, chosen: Iterable[int] | None, stack: contextlib.ExitStack
) -> Episodes:
    """Return all episodes, or those whose ids are `chosen`."""
    file = hdf5.open_hdf5(folder / _MAIN, stack) if (folder / _MAIN).is_file() else None
    described = folder / _METADATA
    with blaming(described):
        if file is None or described.exists():
            metadata = json.loads(described.read_bytes())
        else:  # Before version 0.5, the description was in the HDF5 file's attributes.
            metadata = {"total_episodes": len(file), **file.attrs}
        spaces = {
            f"{name}s": json.loads(metadata.get(f"{name}_space", "{}"))
            for name in ("observation", "action")
        }
        shapes = dict(_shapes({"subspaces": spaces}, ()))
        total = int(metadata["total_episodes"])
        present = len(os.listdir(folder) if file is None else file)
        if total > present:
            raise ValueError(f"it lists {total} episodes, and some are missing")
    ids = range(total) if chosen is None else chosen
    if file is None:
        return _Decoded(Folders(folder, [str(number) for number in ids], shapes), shapes)
    return _Decoded(hdf5.Groups(file, [f"episode_{number}" for number in ids]), shapes)


def _shapes(space: Any, key: Key) -> Iterable[tuple[Key, tuple[int, ...]]]:
    """Yield the shape of each array in a serialized space."""
    inner = space.get("subspaces")
    if inner is not None:
        for name, item in inner.items() if isinstance(inner, dict) else enumerate(inner):
            yield from _shapes(item, (*key, str(name)))
    elif space.get("type") == "Box":
        yield key, tuple(map(int, space["shape"]))
    elif space.get("type") == "MultiDiscrete":
        yield key, np.shape(space["nvec"])
    elif space.get("type") == "MultiBinary":
        yield key, tuple(map(int, np.atleast_1d(space["n"])))


class _Decoded:
    """Names the items of a tuple 0, 1 and so on, and undoes the JPEG encoding of images."""

    def __init__(self, stored: Episodes, shapes: dict[Key, tuple[int, ...]]) -> None:
        self.names, self._stored, self._shapes = stored.names, stored, shapes
        self._keys: dict[Key, Key] = {}
        self._images: set[Key] = set()

    def arrays(self, name: str) -> Table:
        table = {}
        for stored, array in self._stored.arrays(name).items():
            key = tuple(_TUPLE_ITEM.sub(r"\1", part) for part in stored)
            self._keys[key], shape = stored, self._shapes.get(key, ())
            is_bytes = array.dtype in (object, np.uint8) and 0 < len(array.shape) <= 2
            if is_bytes and len(shape) >= 2:
                self._images.add(key)
                array = self._image(name, key, (array.rows, *shape))
            table[key] = array
        return table

    def _image(self, name: str, key: Key, shape: tuple[int, ...]) -> Lazy:
        return Lazy(shape, np.dtype(np.uint8), lambda a, b: self.read(name, key, a, b))

    def read(self, name: str, key: Key, start: int, stop: int) -> np.ndarray:
        rows = self._stored.read(name, self._keys[key], start, stop)
        if key not in self._images:
            return rows
        image = optional_module("PIL.Image", "reading JPEG observations", "minari")
        pixels = np.empty((len(rows), *self._shapes[key]), np.uint8)
        with blaming(f"an image of {show(key)} in {name}"):
            for frame, encoded in zip(pixels, rows, strict=True):
                decoded = image.open(io.BytesIO(encoded), formats=["JPEG"])
                frame[...] = np.asarray(decoded).reshape(frame.shape)
        return pixels
