"""Tells a dataset's format from its contents, and opens it as steps."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

from tensorreplay.checkpoint.reading import MANIFEST
from tensorreplay.datasets import hdf5, minari_import
from tensorreplay.datasets.errors import DatasetError
from tensorreplay.datasets.npz import open_npz
from tensorreplay.datasets.tables.arrays import TEXT, Key, Lazy, Table, show, with_fields
from tensorreplay.datasets.tables.episodes import Episodes, join_episodes
from tensorreplay.datasets.tables.roles import Reading
from tensorreplay.datasets.tables.steps import Steps
from tensorreplay.datasets.torchrl_dump import is_dump
from tensorreplay.errors import MAX_DEPTH

_HDF5 = b"\x89HDF\r\n\x1a\n"
_HDF5_OFFSETS = (0, 512, 1024, 2048, 4096)
"""HDF5 lets a block of the user's own come first."""
_LOOKALIKES = {
    b"\x80": "It seems to be a pickle, which is never read. If you trust it, load it yourself "
    "and pass the arrays to import_dataset.",
    b"\x93NUMPY": "It is a single array. Put it in one file with the others, by numpy.savez.",
    b"\x1f\x8b": "It is compressed with gzip: unpack it first.",
    b"version https://git-lfs": "It is a Git LFS pointer: fetch the file with git lfs pull.",
}


def locate(source: str | os.PathLike[str]) -> Path:
    """Return the path that `source` names, which may be the id of a local Minari dataset."""
    path, name = Path(source).expanduser(), os.fspath(source)
    if name and path.exists():
        return path
    if not minari_import.DATASET_ID.fullmatch(name):
        raise FileNotFoundError(f"{name or 'an empty path'} does not exist")
    if not (minari_import.datasets_root() / name).exists():
        raise FileNotFoundError(
            f"{name} is neither a path nor a Minari dataset in {minari_import.datasets_root()}. "
            f"Fetch a published one with: minari download {name}"
        )
    return minari_import.datasets_root() / name


def format_of(path: Path) -> str:
    """Return "checkpoint", "torchrl", "minari", "hdf5" or "npz", or refuse anything else."""
    if (path / MANIFEST).exists():
        return "checkpoint"
    if is_dump(path):
        return "torchrl"
    if minari_import.data_folder(path) is not None:
        return "minari"
    if not path.is_file():
        raise DatasetError(
            f"{path} is not a checkpoint (it has no {MANIFEST}), a TorchRL folder or a Minari "
            "dataset."
            + (" Open it with TensorDict.load_memmap." if (path / "meta.json").exists() else "")
        )
    with path.open("rb") as file:
        head = file.read(_HDF5_OFFSETS[-1] + len(_HDF5))
    if any(head.startswith(_HDF5, offset) for offset in _HDF5_OFFSETS):
        return "hdf5"
    if head.startswith(b"PK"):
        return "npz"
    hints = [hint for start, hint in _LOOKALIKES.items() if head.startswith(start)]
    raise DatasetError(" ".join([f"{path} is not an HDF5 or .npz file.", *hints]))


@contextlib.contextmanager
def open_steps(source: Any, reading: Reading) -> Iterator[Steps]:
    """Open anything but a TorchRL folder that `import_dataset` takes. Check all but its bulk."""
    with contextlib.ExitStack() as stack:
        opened = _open(source, stack)
        if isinstance(opened, dict):
            arrays = _unwrapped(opened, reading)
            reading.check_excluded(arrays)
            yield Steps(reading.kept(arrays), None, reading, stack)
        else:
            yield Steps(*join_episodes(opened, reading), reading, stack)


def _open(source: Any, stack: contextlib.ExitStack) -> Table | Episodes:
    if isinstance(source, Path):
        return _open_path(source, stack)
    if hdf5.is_group(source):
        return hdf5.episodes_in(source) or hdf5.arrays_in(source)
    if is_table(source):
        return arrays_of(source)
    if isinstance(source, (list, tuple)) and all(map(is_table, source)):
        return Listed(source)
    if hasattr(source, "episode_indices") and hasattr(source, "storage"):
        folder = Path(source.storage.data_path)
        return minari_import.open_minari(folder, source.episode_indices, stack)
    raise TypeError(
        "expected a path, a MinariDataset, a dict of arrays or a list of such dicts, "
        f"got {type(source).__name__}"
    )


def _open_path(path: Path, stack: contextlib.ExitStack) -> Table | Episodes:
    kind = format_of(path)
    if kind == "npz":
        return open_npz(path, stack)
    if kind == "hdf5":
        return _open(hdf5.open_hdf5(path, stack), stack)
    folder = minari_import.data_folder(path)
    if folder is None:
        raise DatasetError(f"{path} is a checkpoint: open it with tensorreplay.load")
    return minari_import.open_minari(folder, None, stack)


def _unwrapped(arrays: Table, reading: Reading) -> Table:
    """Take off a group that holds everything, unless the user's names include it."""
    tops = {key[0] if len(key) > 1 else None for key in arrays}
    named = {name.split("/")[0] for name in (*reading.exclude, *reading.keys.values()) if name}
    if len(tops) != 1 or None in tops or tops & named:
        return arrays
    return {key[1:]: array for key, array in arrays.items()}


def is_table(value: Any) -> bool:
    """Tell whether a value holds arrays by name."""
    return isinstance(value, (Mapping, TensorDictBase)) and not is_non_tensor(value)


def arrays_of(arrays: Any, above: Key = ()) -> Table:
    """Return the arrays, tensors and lists in nested dicts."""
    if len(above) > MAX_DEPTH:
        raise DatasetError(f"the arrays are nested deeper than {MAX_DEPTH}")
    table: Table = {}
    for name, value in arrays.items():
        key = (*above, *(show(name) if isinstance(name, tuple) else str(name)).split("/"))
        table |= arrays_of(value, key) if is_table(value) else with_fields(key, _lazy(value))
    return table


class Listed:
    """Episodes that are each a dict of arrays."""

    def __init__(self, episodes: Sequence[Any]) -> None:
        self._tables = {f"episode {n}": arrays_of(episode) for n, episode in enumerate(episodes)}
        self.names = list(self._tables)

    def arrays(self, name: str) -> Table:
        return self._tables[name]

    def read(self, name: str, key: Key, start: int, stop: int) -> np.ndarray:
        return self._tables[name][key].read(start, stop)


def _lazy(value: Any) -> Lazy:
    """Wrap a value. Chunked arrays, such as h5py's, stay where they are."""
    on_disk = hasattr(value, "chunks") and isinstance(getattr(value, "dtype", None), np.dtype)
    held = value if on_disk else _as_array(value)
    objects = held.dtype == object and held.size and not on_disk
    is_text = objects and all(isinstance(item, str) for item in held.flat)
    return Lazy(
        held.shape,
        TEXT if is_text else held.dtype,
        lambda start, stop: np.asarray(held[start:stop]),
        lambda row, start, stop: np.asarray(held[row, start:stop]),
    )


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    listed = value.tolist() if is_non_tensor(value) else value
    try:
        return np.asarray(listed)
    except ValueError:  # Rows of different lengths.
        return np.empty(len(listed), object)
