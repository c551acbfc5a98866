"""Tells a dataset's format from its contents, and opens it as steps."""

from __future__ import annotations

import contextlib
import functools
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

from tensorreplay.checkpoint.reading import MANIFEST
from tensorreplay.datasets import hdf5, minari_import, zarr
from tensorreplay.datasets.errors import DatasetError, has_gaps
from tensorreplay.datasets.files import Files, files_in
from tensorreplay.datasets.layouts import d3rlpy, record
from tensorreplay.datasets.lerobot.folder import LFS_POINTER, is_lerobot
from tensorreplay.datasets.lerobot.frames import Choice, Frames
from tensorreplay.datasets.npz import open_npz
from tensorreplay.datasets.tables.arrays import (
    TEXT,
    Key,
    Lazy,
    Table,
    faulty,
    show,
    sliced,
    with_fields,
)
from tensorreplay.datasets.tables.episodes import Episodes, Listed
from tensorreplay.datasets.tables.roles import Reading
from tensorreplay.datasets.tables.steps import Steps
from tensorreplay.datasets.torchrl_dump import is_dump
from tensorreplay.errors import MAX_DEPTH, plain

FORMATS = {
    "checkpoint": "tensorreplay checkpoint",
    "torchrl": "TorchRL folder",
    "minari": "Minari dataset",
    "hdf5": "HDF5 dataset",
    "npz": "NumPy .npz dataset",
    "zarr": "zarr store",
    "files": "folder of files",
    "lerobot": "LeRobot dataset",
}
_LOOKALIKES = {
    b"\x80": "It seems to be a pickle, which is never read. If you trust it, load it yourself "
    "and pass the arrays to import_dataset.",
    b"\x93NUMPY": "It is a single array. Put it in one file with the others, by numpy.savez.",
    b"\x1f\x8b": "It is compressed with gzip: unpack it first.",
    LFS_POINTER: "It is a Git LFS pointer: fetch the file with git lfs pull.",
}


def locate(source: str | os.PathLike[str]) -> Path:
    """Return the path that `source` names, which may be the id of a local Minari dataset."""
    path, name = Path(source).expanduser(), os.fspath(source)
    if name and path.exists():
        return path
    if not minari_import.DATASET_ID.fullmatch(name):
        raise FileNotFoundError(plain(f"{name or 'an empty path'} does not exist"))
    if not (minari_import.datasets_root() / name).exists():
        raise FileNotFoundError(
            f"{name} is neither a path nor a Minari dataset in {minari_import.datasets_root()}. "
            f"Fetch a published one with: minari download {name}"
        )
    return minari_import.datasets_root() / name


def format_of(path: Path) -> str:
    """Return a key of `FORMATS`, or refuse."""
    if is_lerobot(path):
        return "lerobot"
    if (path / MANIFEST).exists():
        return "checkpoint"
    if is_dump(path):
        return "torchrl"
    if minari_import.data_folder(path) is not None:
        return "minari"
    if not path.is_file():
        return _folder_format(path)
    with path.open("rb") as file:
        head = file.read(64)
    if not (head.startswith(b"PK") and zipfile.is_zipfile(path)) and hdf5.is_hdf5(path):
        return "hdf5"
    if head.startswith(b"PK"):
        return "zarr" if zarr.is_zarr(path) else "npz"
    hints = [hint for start, hint in _LOOKALIKES.items() if head.startswith(start)]
    raise DatasetError(" ".join([f"{path} is not an HDF5 or .npz file.", *hints]))


def _folder_format(path: Path) -> str:
    hint = ""
    if path.is_dir():
        if zarr.is_zarr(path):
            return "zarr"
        if files_in(path):
            return "files"
        if (path / "meta.json").exists():
            hint = " Open it with TensorDict.load_memmap."
        elif inner := next(path.glob("*/*.npz"), None) or next(path.glob("*/*.h*5"), None):
            hint = f" There are some in {inner.parent}: give that, or a list of folders."
    raise DatasetError(
        f"{path} is not a checkpoint (it has no {MANIFEST}), a TorchRL folder, a Minari dataset "
        f"or a zarr store, and holds no .npz or HDF5 files.{hint}"
    )


@contextlib.contextmanager
def open_steps(source: object, reading: Reading, choice: Choice) -> Iterator[Steps | Frames]:
    """Open anything but a TorchRL folder that `import_dataset` takes. Check all but its bulk."""
    if isinstance(source, Path) and is_lerobot(source):
        yield Frames(source, reading, choice)
        return
    choice.refuse()
    with contextlib.ExitStack() as stack:
        paths = _files_of(source)
        if paths is None:
            yield Steps(record(_open(reading, source, stack), reading, stack, shards=False))
            return
        names = {path.name for path in paths}
        kept = [path for path in paths if path.name not in reading.exclude]
        reading = replace(reading, exclude=[name for name in reading.exclude if name not in names])
        files = Files(kept, functools.partial(_open, reading), stack)
        yield Steps(record(files, reading, stack, files.shards))


def _files_of(source: Any) -> list[Path] | None:
    """Return the files of a folder, or of a list of files and folders."""
    if isinstance(source, Path):
        return files_in(source) if format_of(source) == "files" else None
    is_list = isinstance(source, (list, tuple)) and len(source) > 0
    if is_list and all(isinstance(item, (str, os.PathLike)) for item in source):
        return [file for path in map(locate, source) for file in _files_of(path) or [path]]
    return None


def _open(reading: Reading, source: Any, stack: contextlib.ExitStack) -> Table | Episodes:
    opened = _open_path(source, stack) if isinstance(source, Path) else _open_held(source, stack)
    return _unwrapped(opened, reading) if isinstance(opened, dict) else opened


def _open_held(source: Any, stack: contextlib.ExitStack) -> Table | Episodes:
    if hdf5.is_group(source):
        if d3rlpy.is_version_2(source):
            return d3rlpy.Numbered(source)
        return hdf5.episodes_in(source) or hdf5.arrays_in(source)
    if zarr.is_group(source):
        return zarr.arrays_in(source)
    if is_table(source):
        return arrays_of(source)
    if isinstance(source, (list, tuple)) and all(map(is_table, source)):
        return Listed({f"episode {n}": arrays_of(episode) for n, episode in enumerate(source)})
    if hasattr(source, "episode_indices") and hasattr(source, "storage"):
        folder = Path(source.storage.data_path)
        return minari_import.open_minari(folder, source.episode_indices, stack)
    raise TypeError(
        "expected a path, a MinariDataset, a dict of arrays, or a list of paths or of such dicts, "
        f"got {type(source).__name__}"
    )


def _open_path(path: Path, stack: contextlib.ExitStack) -> Table | Episodes:
    kind = format_of(path)
    if kind == "npz":
        return open_npz(path, stack)
    if kind == "zarr":
        return zarr.open_zarr(path, stack)
    if kind == "hdf5":
        return _open_held(hdf5.open_hdf5(path, stack), stack)
    if kind == "checkpoint":
        raise DatasetError(f"{path} is a checkpoint: open it with tensorreplay.load")
    folder = minari_import.data_folder(path)
    if folder is None:
        raise DatasetError(f"{path} cannot be one of several files: import it by itself")
    return minari_import.open_minari(folder, None, stack)


def _unwrapped(arrays: Table, reading: Reading) -> Table:
    """Take off a group that holds everything, unless the user's names include it."""
    tops = {key[0] if len(key) > 1 else None for key in arrays}
    if len(tops) != 1 or None in tops or tops & {name.split("/")[0] for name in reading.names}:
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


def _lazy(value: Any) -> Lazy:
    """Wrap a value. Chunked arrays, such as h5py's, stay where they are."""
    if hasattr(value, "is_virtual") and (fault := hdf5.fault_of(value)):
        return faulty(fault)
    if hasattr(value, "store_path"):
        return zarr.array_of(value)
    if has_gaps(value):
        return faulty("an array has masked or null values")
    on_disk = hasattr(value, "chunks") and isinstance(getattr(value, "dtype", None), np.dtype)
    held = value if on_disk else _as_array(value)
    objects = held.dtype == object and held.size and not on_disk
    is_text = objects and all(isinstance(item, str) for item in held.flat)
    return sliced(held.shape, TEXT if is_text else held.dtype, lambda at: np.asarray(held[at]))


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    listed = value.tolist() if is_non_tensor(value) else value
    try:
        return np.asarray(listed)
    except ValueError:  # Rows of different lengths.
        return np.empty(len(listed), object)
