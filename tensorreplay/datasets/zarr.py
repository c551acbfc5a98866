"""The arrays of a zarr store, of format 2 or 3, in a folder or a zip file."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tensorreplay.arena.limits import free_ram
from tensorreplay.datasets.errors import DatasetError, blaming, optional_module, warn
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
from tensorreplay.errors import MAX_DEPTH, MAX_LEAVES

_DESCRIPTIONS = ("zarr.json", ".zgroup", ".zarray")


def is_zarr(path: Path) -> bool:
    """Tell whether a folder or a zip file holds a store."""
    if path.is_dir():
        return any((path / name).is_file() for name in _DESCRIPTIONS)
    if not zipfile.is_zipfile(path):
        return False
    with blaming(path), zipfile.ZipFile(path) as archive:
        return bool(_roots(archive))


def is_group(node: Any) -> bool:
    """Tell whether something is an open zarr group, without importing zarr."""
    return hasattr(node, "members") and hasattr(node, "store_path")


def arrays_in(group: Any) -> Table:
    """Return every array below an open group."""
    table: Table = {}
    with blaming(group.store_path):
        for name, node in sorted(group.members(max_depth=None), key=lambda member: member[0]):
            if not is_group(node):
                table |= with_fields(tuple(name.split("/")), array_of(node))
    return table


def open_zarr(path: Path, stack: contextlib.ExitStack) -> Table:
    """Return every array in the store. One that zarr cannot open may still be excluded."""
    zarr = optional_module("zarr", "reading zarr", "zarr")
    table: Table = {}
    with blaming(path), contextlib.ExitStack() as listing:
        root: Path | zipfile.Path
        if path.is_dir():
            root, inside, store = path, "", zarr.storage.LocalStore(path, read_only=True)
        else:
            archive = listing.enter_context(zipfile.ZipFile(path))
            inside, *others = _roots(archive)
            if others:
                raise DatasetError(f"{path} holds the stores {[inside, *others]}: unpack it first")
            root, store = zipfile.Path(archive, inside), zarr.storage.ZipStore(path, mode="r")
        for key, described in _described(root, ()):
            if not key:
                raise DatasetError(f"{path} is a single array: give the group that it is in")
            if len(table) >= MAX_LEAVES:
                raise DatasetError(f"{path} has more arrays than the limit of {MAX_LEAVES}")
            try:
                with blaming(f"{show(key)} in {path}"):
                    version = described["zarr_format"]
                    at = inside + show(key)
                    array = array_of(zarr.open_array(store, path=at, mode="r", zarr_format=version))
            except DatasetError as error:
                is_pickled = _is_pickled(described)
                array = _pickled(described["shape"]) if is_pickled else faulty(error.args[0])
            table |= with_fields(key, array)
    if not table:
        raise DatasetError(f"{path} is a zarr store without arrays")
    stack.callback(store.close)
    return table


def _roots(archive: zipfile.ZipFile) -> list[str]:
    """Return the topmost described folders. A store is often zipped with a folder around it."""
    paths = map(PurePosixPath, archive.namelist())
    folders = {path.parts[:-1] for path in paths if path.name in _DESCRIPTIONS}
    depth = min(map(len, folders), default=0)
    return sorted("".join(f"{part}/" for part in f) for f in folders if len(f) == depth)


def _described(folder: Path | zipfile.Path, key: Key) -> Iterator[tuple[Key, dict[str, Any]]]:
    """Yield each array's description. Zarr's own listing fails as a whole at one odd array."""
    if len(key) > MAX_DEPTH:
        raise ValueError(f"its groups are nested deeper than {MAX_DEPTH}")
    found = [folder / name for name in _DESCRIPTIONS if (folder / name).is_file()]
    described = json.loads(found[0].read_bytes()) if found else {}
    if "shape" in described:
        yield key, described
    elif found:
        for name in sorted(child.name for child in folder.iterdir() if child.is_dir()):
            yield from _described(folder / name, (*key, name))


def _is_pickled(described: dict[str, Any]) -> bool:
    """Any array may name pickle among its codecs, whatever its dtype."""
    codecs = [described.get(name) for name in ("compressor", "filters", "codecs")]
    return "pickle" in repr(codecs).lower()


def _pickled(shape: tuple[int, ...]) -> Lazy:
    return faulty("pickled objects are never read")._replace(shape=tuple(shape), fault="")


def array_of(array: Any) -> Lazy:
    """Wrap an open array."""
    name = f"{array.path} in {array.store}"
    if _is_pickled(array.metadata.to_dict()):
        return _pickled(array.shape)
    declared = math.prod(array.shape) * array.dtype.itemsize
    if declared > free_ram() and declared > 100_000 * array.nbytes_stored():  # Zarr would fill in.
        return faulty(f"{name} declares the shape {list(array.shape)}, but holds almost nothing")
    is_text = array.dtype.kind == "T"

    @functools.cache
    def check_chunks() -> None:
        if 0 < (stored := array.nchunks_initialized) < array.nchunks:
            warn(
                f"{name} has {stored} of its {array.nchunks} chunks, and the others are read as "
                f"{array.fill_value}. Zarr 3 leaves out chunks that hold nothing else, unless "
                "write_empty_chunks is set; otherwise the copy is incomplete."
            )

    def read(index: Any) -> np.ndarray:
        with blaming(name):
            check_chunks()
            return np.asarray(array[index], object if is_text else None)

    return sliced(array.shape, TEXT if is_text else array.dtype, read)
