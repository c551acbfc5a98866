"""Minari datasets. Those in HDF5 are read in pieces, without Minari."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay.datasets import hdf5
from tensorreplay.datasets.arrays import Key, Lazy, in_memory
from tensorreplay.datasets.errors import DatasetError, optional_module

DATASET_ID = re.compile(r"(?:[-\w]+/)*[-\w]+-v\d+")
_MAIN = "main_data.hdf5"

Episodes = Iterator[tuple[str, dict[Key, Lazy]]]


def datasets_root() -> Path:
    """Return the folder in which Minari looks for a dataset's id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def data_folder(path: Path) -> Path | None:
    """Return the `data` folder of the Minari dataset at `path`, if that is one."""
    if path.name == _MAIN and path.is_file():
        return path.parent
    for folder in (path / "data", path):
        by_episode = (folder / "metadata.json").is_file() and (folder / "0/metadata.json").is_file()
        if by_episode or (folder / _MAIN).is_file():
            return folder
    return None


def minari_episodes(folder: Path, chosen: Any, stack: contextlib.ExitStack) -> Episodes:
    """Yield each episode's arrays: all episodes, or those whose ids are in `chosen`."""
    file = hdf5.open_hdf5(folder / _MAIN, stack) if (folder / _MAIN).is_file() else None
    described = folder / "metadata.json"
    try:
        # Before version 0.5, the description was in the HDF5 file's attributes.
        old = file is not None and not described.exists()
        metadata = dict(file.attrs if old else json.loads(described.read_bytes()))  # type: ignore[union-attr]
        spaces = {
            f"{name}s": json.loads(metadata.get(f"{name}_space", "{}"))
            for name in ("observation", "action")
        }
        ids = range(int(metadata["total_episodes"])) if chosen is None else chosen
    except (ValueError, TypeError, KeyError) as error:
        raise DatasetError(f"{described} is damaged: {error!r}") from error
    if file is None:
        if not all(spaces.values()):  # Minari would run the environment that the file names.
            raise DatasetError(f"{described} does not describe the observations and actions")
        yield from _through_minari(folder, ids)
        return
    for number in ids:
        name = f"episode_{number}"
        if not hasattr(file.get(name), "keys"):
            raise DatasetError(f"{folder / _MAIN} lacks {name}")
        arrays = hdf5.arrays_in(file, file[name]).items()
        yield name, {_plain(key): _decoded(array, _space(spaces, key)) for key, array in arrays}


def _plain(key: Key) -> Key:
    """Name the items of a tuple 0, 1 and so on."""
    return tuple(re.sub(r"^_index_(\d+)$", r"\1", part) for part in key)


def _space(spaces: dict[str, Any], key: Key) -> dict[str, Any]:
    try:
        space = spaces[key[0]]
        for part in _plain(key)[1:]:
            inner = space["subspaces"]
            space = inner[int(part) if isinstance(inner, list) else part]
    except (LookupError, TypeError, ValueError):
        return {}
    return space if isinstance(space, dict) else {}


def _decoded(array: Lazy, space: dict[str, Any]) -> Lazy:
    """Undo the JPEG encoding that Minari gives image spaces."""
    shape = tuple(space.get("shape", ()))
    if space.get("dtype") != "uint8" or len(shape) < 2 or len(array.shape) > 2:
        return array
    image = optional_module("PIL.Image", "reading JPEG observations")

    def read(start: int, stop: int) -> np.ndarray:
        frames = array.read(start, stop)
        try:
            pixels = [np.asarray(image.open(io.BytesIO(f), formats=["JPEG"])) for f in frames]
            return np.stack(pixels).reshape(len(frames), *shape)
        except (OSError, ValueError) as error:
            raise DatasetError(f"an image of the dataset is damaged: {error}") from error

    return Lazy((array.rows, *shape), np.dtype(np.uint8), read)


def _through_minari(folder: Path, ids: Any) -> Episodes:
    """Arrow and Parquet datasets are read by Minari, one whole episode at a time."""
    module = optional_module("minari.dataset.minari_storage", "reading this Minari dataset")
    storage = module.MinariStorage.read(folder)

    @functools.lru_cache(maxsize=1)
    def load(number: int) -> dict[Key, Lazy]:
        try:
            (episode,) = storage.get_episodes([number])
        except (OSError, ValueError) as error:
            raise DatasetError(f"Minari cannot read {folder / str(number)}: {error}") from error
        return dict(_leaves({name: v for name, v in episode.items() if name != "id"}, ()))

    for number in map(int, ids):
        arrays = load(number).items()
        yield (
            f"episode {number}",
            {key: array._replace(read=_reloading(load, number, key)) for key, array in arrays},
        )


def _reloading(load: Any, number: int, key: Key) -> Callable[[int, int], np.ndarray]:
    return lambda start, stop: load(number)[key].read(start, stop)


def _leaves(value: Any, key: Key) -> Iterator[tuple[Key, Lazy]]:
    if isinstance(value, np.ndarray) and value.dtype == object and isinstance(value[0], dict):
        value = {name: [row[name] for row in value] for name in value[0]}
    if isinstance(value, (dict, tuple)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*key, str(name)))
    elif value is not None:
        yield key, in_memory(value)
