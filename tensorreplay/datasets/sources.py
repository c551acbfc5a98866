"""Tells a dataset's format from its contents, and opens it as steps."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from tensorreplay.datasets import hdf5, minari_import
from tensorreplay.datasets.arrays import Key, Lazy, in_memory
from tensorreplay.datasets.episodes import join_episodes
from tensorreplay.datasets.errors import DatasetError
from tensorreplay.datasets.npz import open_npz
from tensorreplay.datasets.steps import Reading, Steps
from tensorreplay.datasets.torchrl_dump import is_dump

_HDF5 = b"\x89HDF\r\n\x1a\n"


def locate(source: str | os.PathLike[str]) -> Path:
    """Return the path that `source` names, which may be the id of a local Minari dataset."""
    path, name = Path(source).expanduser(), os.fspath(source)
    if path.exists():
        return path
    if not minari_import.DATASET_ID.fullmatch(name):
        raise FileNotFoundError(f"{path} does not exist")
    if not (minari_import.datasets_root() / name).exists():
        raise FileNotFoundError(
            f"{name} is neither a path nor a Minari dataset in {minari_import.datasets_root()}. "
            f"Fetch a published one with: minari download {name}"
        )
    return minari_import.datasets_root() / name


def format_of(path: Path) -> str | None:
    """Return "torchrl", "minari", "hdf5" or "npz", or None for anything else."""
    if is_dump(path):
        return "torchrl"
    if minari_import.data_folder(path) is not None:
        return "minari"
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(4096 + len(_HDF5))
    if head.startswith(b"PK"):
        return "npz"
    # HDF5 lets a block of the user's own come first.
    return "hdf5" if any(head.startswith(_HDF5, at) for at in (0, 512, 1024, 2048, 4096)) else None


@contextlib.contextmanager
def open_steps(source: Any, reading: Reading) -> Iterator[Steps]:
    """Open a path, a `MinariDataset` or a mapping of arrays, and check all but its bulk."""
    with contextlib.ExitStack() as stack:
        arrays, cuts = _table(source, reading, stack)
        yield Steps(arrays, reading, cuts)


def _table(
    source: Any, reading: Reading, stack: contextlib.ExitStack
) -> tuple[dict[Key, Lazy], np.ndarray | None]:
    if isinstance(source, (Mapping, TensorDictBase)):
        return dict(_in_memory(source, ())), None
    if hasattr(source, "episode_indices") and hasattr(source, "storage"):
        folder, chosen = Path(source.storage.data_path), source.episode_indices
        return join_episodes(minari_import.minari_episodes(folder, chosen, stack), reading)
    if not isinstance(source, Path):
        kind = type(source).__name__
        raise TypeError(f"expected a path, a MinariDataset or a dict of arrays, got {kind}")
    match format_of(source):
        case "minari":
            data = minari_import.data_folder(source)
            assert data is not None
            return join_episodes(minari_import.minari_episodes(data, None, stack), reading)
        case "npz":
            return open_npz(source, stack), None
        case "hdf5":
            file = hdf5.open_hdf5(source, stack)
            names = hdf5.episode_groups(file)
            if names:
                episodes = ((name, hdf5.arrays_in(file, file[name])) for name in names)
                return join_episodes(episodes, reading)
            return hdf5.arrays_in(file, file), None
    raise DatasetError(f"{source} is not a TorchRL, Minari, HDF5 or .npz dataset")


def _in_memory(arrays: Any, above: Key) -> Iterator[tuple[Key, Lazy]]:
    for name, value in arrays.items():
        key = (*above, *str(name).split("/"))
        if isinstance(value, (Mapping, TensorDictBase)):
            yield from _in_memory(value, key)
        else:
            yield key, in_memory(value)
