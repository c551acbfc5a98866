"""The arrays of an HDF5 file."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay.arena.limits import free_ram
from tensorreplay.datasets.errors import DatasetError, blaming, optional_module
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

_EPISODE = re.compile(r"(?:episode|demo|traj|trajectory|ep)?[-_]?(\d+)", re.IGNORECASE)
_METADATA_CACHE = 1 << 20
"""HDF5 counts this cache in bytes on disk. In memory it is many times that."""
_LARGE = 1 << 30
"""Past this many bytes, it is worth counting how much of an array was ever written."""


def is_hdf5(path: Path) -> bool:
    """Tell whether a file is HDF5, which may start with a block of the user's own."""
    return bool(optional_module("h5py", "reading a file that is not .npz", "hdf5").is_hdf5(path))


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
                raise DatasetError(f"{self._origin} lacks {name}{_target(self._parent, name)}")
            table: Table = {}
            for key, array in _arrays(group, self._origin):
                fields = with_fields(key, array)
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


def array_at(group: Any, name: str) -> Lazy:
    """Return one array, without a walk through the others."""
    origin = group.file.filename
    try:
        with blaming(f"{name!r} in {origin}"):
            return _lazy(group, (name,), _followed(group, (name,), origin), origin)
    except DatasetError as error:
        return faulty(str(error))


def _arrays(group: Any, origin: str) -> Iterator[tuple[Key, Lazy]]:
    """Yield each array by the links that lead to it. Its own name may be of another file."""
    waiting: list[tuple[Key, list[Any]]] = [((name,), [group]) for name in reversed(list(group))]
    for _ in range(2 * MAX_LEAVES):
        if not waiting:
            return
        key, above = waiting.pop()
        try:
            with blaming(f"{show(key)!r} in {origin}"):
                node = _followed(above[-1], key, origin)
                if hasattr(node, "keys"):
                    if len(key) >= MAX_DEPTH or node in above:
                        raise ValueError(f"it has groups nested deeper than {MAX_DEPTH}")
                    waiting += [((*key, inner), [*above, node]) for inner in reversed(list(node))]
                elif hasattr(node, "shape"):
                    yield key, _lazy(group, key, node, origin)
        except DatasetError as error:
            yield key, faulty(str(error))
    raise DatasetError(f"{origin} has more arrays than the limit of {MAX_LEAVES}")


def _followed(parent: Any, key: Key, origin: str) -> Any:
    node = parent.get(key[-1])
    if node is None:
        raise DatasetError(f"{origin} lacks {show(key)!r}{_target(parent, key[-1])}")
    return node


def _target(group: Any, name: str) -> str:
    """Say where a link leads, if `name` is one."""
    link = group.get(name, getlink=True)
    file = f" in {link.filename}" if hasattr(link, "filename") else ""
    return f": it is a link to {link.path}{file}" if hasattr(link, "path") else ""


def fault_of(dataset: Any, depth: int = 0) -> str:
    """Say why HDF5 would make up values for a dataset, which it does in silence. Else ""."""
    if dataset.is_virtual:
        gap = _virtual_gap(dataset, depth)
    elif dataset.external:
        gap = _external_gap(dataset)
    else:
        gap = _unwritten(dataset)
    return gap and f"{dataset.name!r} in {dataset.file.filename} {gap}"


def _unwritten(dataset: Any) -> str:
    """An array may rest on its fill value, but a small file must not keep us busy for hours."""
    declared = math.prod(dataset.shape or ()) * dataset.id.get_type().get_size()
    if declared < _LARGE:
        return ""
    written = dataset.id.get_storage_size()
    if dataset.chunks:
        written = dataset.id.get_num_chunks() * math.prod(dataset.chunks) * dataset.dtype.itemsize
    if declared - written <= free_ram():
        return ""
    return f"declares {declared} bytes, more than fit in RAM, and only {written} were written"


def _external_gap(dataset: Any) -> str:
    left, folder = dataset.nbytes, os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    for name, offset, size in dataset.external:
        path, needed = Path(folder, name), min(size, left)
        if needed and not (path.is_file() and path.stat().st_size >= offset + needed):
            return f"keeps its values in {path.absolute()}, which is missing or cut short"
        left -= needed
    return ""


def _virtual_gap(dataset: Any, depth: int) -> str:
    if depth > MAX_DEPTH:
        return "is a virtual dataset that is its own source"
    h5py = optional_module("h5py", "reading HDF5", "hdf5")
    plist, unmapped = dataset.id.get_create_plist(), dataset.id.get_space()
    unmapped.select_all()
    for number in range(plist.get_virtual_count()):
        file, name = plist.get_virtual_filename(number), plist.get_virtual_dsetname(number)
        region = plist.get_virtual_vspace(number)
        count = _points(h5py, region, dataset.shape)
        if count:
            _deselect(h5py, unmapped, region)
        if not count or "%b" in file + name:  # A numbered series ends at its first missing file.
            continue
        file, name = file.replace("%%", "%"), name.replace("%%", "%")
        with contextlib.ExitStack() as stack:
            source, said = (
                _source(dataset, file, name, stack),
                f"takes values from {name!r} in {file}",
            )
            if not hasattr(source, "is_virtual"):
                return f"{said}, which is missing"
            if _points(h5py, plist.get_virtual_srcspace(number), source.shape) < count:
                return f"{said}, which is too short"
            if fault := fault_of(source, depth + 1):
                return f"{said}, which lacks some" if depth else f"{said}, but {fault}"
    return "is a virtual dataset with unmapped parts" if unmapped.get_select_npoints() else ""


def _deselect(h5py: Any, space: Any, region: Any) -> None:
    """Take a region out of a selection. Regions may overlap, so counting them would not do."""
    if region.get_select_type() == h5py.h5s.SEL_ALL:
        space.select_none()
    elif region.is_regular_hyperslab():
        start, stride, count, block = region.get_regular_hyperslab()
        space.select_hyperslab(start, count, stride, block, h5py.h5s.SELECT_NOTB)
    else:
        for first, last in region.get_select_hyper_blocklist():
            space.select_hyperslab(tuple(first), tuple(last - first + 1), op=h5py.h5s.SELECT_NOTB)


def _points(h5py: Any, space: Any, shape: tuple[int, ...]) -> int:
    """Count the points of a selection, which may be endless, that lie within `shape`."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return math.prod(shape) * (space.get_select_type() == h5py.h5s.SEL_ALL)
    if len(space.shape) != len(shape) or not all(shape):
        return 0
    inside = space.copy()
    inside.select_hyperslab((0,) * len(shape), (1,) * len(shape), None, shape, h5py.h5s.SELECT_AND)
    return int(inside.get_select_npoints())


def _source(dataset: Any, file: str, name: str, stack: contextlib.ExitStack) -> Any:
    """Open a virtual dataset's source, looking where HDF5 does. None if there is none."""
    if file == ".":
        return dataset.file.get(name)
    given, own = Path(file), Path(dataset.file.filename)
    prefixes = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()).split(os.pathsep)
    folders = (*map(Path, filter(None, prefixes)), own.parent, Path(), own.resolve().parent)
    places = [given] if given.is_absolute() else []
    places += [folder / (given.name if given.is_absolute() else given) for folder in folders]
    path = next(filter(Path.is_file, places), None)
    return path and open_hdf5(path, stack).get(name)


def _lazy(group: Any, key: Key, dataset: Any, origin: str) -> Lazy:
    if fault := fault_of(dataset):
        return faulty(fault)
    dtype = dataset.dtype
    is_text = (dtype.metadata or {}).get("vlen") in (str, bytes)
    shape = () if dataset.shape is None else (*dataset.shape, *dtype.shape)
    return sliced(shape, TEXT if is_text else dtype.base, lambda at: _read(group, key, at, origin))


def _read(group: Any, key: Key, index: Any, origin: str) -> np.ndarray:
    # The dataset is opened for each read: thousands of open ones would each keep a cache.
    with blaming(f"{show(key)} in {origin}"):
        return np.asarray(group[show(key)][index])
