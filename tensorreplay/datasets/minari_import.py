"""Minari datasets, which are read in pieces and without Minari."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay.datasets import hdf5
from tensorreplay.datasets.errors import DatasetError, blaming, optional_module
from tensorreplay.datasets.tables.arrays import TEXT, Key, Lazy, Table, show, spans
from tensorreplay.datasets.tables.episodes import Episodes

_library = functools.partial(optional_module, purpose="reading this Minari dataset", extra="minari")
DATASET_ID = re.compile(r"(?:[-\w]{2,}(?:/[-\w]+)*/)?[-\w]+-v\d+")
_MAIN, _METADATA = "main_data.hdf5", "metadata.json"
_TUPLE_ITEM = re.compile(r"^_index_(\d+)$")
_PADDED = ("actions", "rewards", "terminations", "truncations")
"""The columns whose last row is a filler beside the final observation."""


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
        image = _library("PIL.Image")
        pixels = np.empty((len(rows), *self._shapes[key]), np.uint8)
        with blaming(f"an image of {show(key)} in {name}"):
            for frame, encoded in zip(pixels, rows, strict=True):
                decoded = image.open(io.BytesIO(encoded), formats=["JPEG"])
                frame[...] = np.asarray(decoded).reshape(frame.shape)
        return pixels


class Folders:
    """Episodes by the name of their folder. `shapes` are those of the spaces' arrays."""

    def __init__(self, folder: Path, names: Sequence[str], shapes: dict[Key, tuple[int, ...]]):
        self.names, self._folder, self._shapes = names, folder, shapes
        self._arrow, self._parquet = _library("pyarrow"), _library("pyarrow.parquet")
        self._forms: dict[Key, tuple[tuple[int, ...], np.dtype]] = {}
        self._cursors: dict[Key, _Cursor] = {}

    def arrays(self, name: str) -> Table:
        table, path = {}, self._path(name)
        with blaming(path):
            if path.suffix == ".parquet":
                with self._parquet.ParquetFile(path) as file:
                    schema, rows = file.schema_arrow, file.metadata.num_rows
            else:
                whole = self._mapped(path)
                schema, rows = whole.schema, whole.num_rows
            for key, field in _leaves(schema, ()):
                shape, dtype = self._forms[key] = self._form(key, field)
                read = functools.partial(self.read, name, key)
                table[key] = Lazy((rows - (key[0] in _PADDED), *shape), dtype, read)
        return table

    def read(self, name: str, key: Key, start: int, stop: int) -> np.ndarray:
        shape, cursor = self._forms[key][0], self._cursors.get(key)
        with blaming(self._folder / name):
            if cursor is None or cursor.name != name or start < cursor.start:
                cursor = self._cursors[key] = _Cursor(name, self._batches(name, key))
            return cursor.take(start, stop).reshape(stop - start, *shape)

    def _path(self, name: str) -> Path:
        for suffix in ("arrow", "parquet"):
            if (path := self._folder / name / f"part-0.{suffix}").is_file():
                return path
        raise DatasetError(f"{self._folder / name} is missing, or holds no episode")

    def _mapped(self, path: Path) -> Any:
        with self._arrow.memory_map(str(path)) as source:
            return self._arrow.ipc.open_file(source).read_all()

    def _form(self, key: Key, field: Any) -> tuple[tuple[int, ...], np.dtype]:
        kind, types = field.type, self._arrow.types
        shape: tuple[int, ...] = ()
        if types.is_fixed_size_list(kind):
            noted = (field.metadata or {}).get(b"shape", b"%d" % kind.list_size)
            shape = self._shapes.get(key, tuple(int(size) for size in noted.split(b",") if size))
            kind = kind.value_type
        if types.is_boolean(kind) or types.is_integer(kind) or types.is_floating(kind):
            return shape, self._arrow.array([], kind).to_numpy(zero_copy_only=False).dtype
        return shape, TEXT if types.is_string(kind) else np.dtype(object)

    def _batches(self, name: str, key: Key) -> Iterator[np.ndarray]:
        """Yield one array of an episode, a bounded number of rows at a time."""
        path, (shape, dtype) = self._path(name), self._forms[key]
        _, size = next(spans(0, 1 << 12, 4 * int(np.prod(shape)) * dtype.itemsize))
        if path.suffix == ".parquet":
            file = self._parquet.ParquetFile(path, memory_map=True, pre_buffer=False)
            rows = file.metadata.num_rows
            batches = file.iter_batches(size, columns=[".".join(key)], use_threads=False)
        else:
            column = self._mapped(path).select([key[0]])
            rows, batches = column.num_rows, column.to_batches(size)
        left = rows - (key[0] in _PADDED)
        for batch in batches:
            values, left = batch.column(0).slice(0, left), left - len(batch)
            for part in key[1:]:  # Unlike `field`, `flatten` passes a struct's nulls on.
                values = values.flatten()[values.type.get_field_index(part)]
            is_list = self._arrow.types.is_fixed_size_list(values.type)
            flat = values.flatten() if is_list else values
            if values.null_count or flat.null_count:
                raise DatasetError(
                    f"{show(key)!r} in {path} has null values. "
                    f"Leave it out with exclude=[{show(key)!r}]."
                )
            items = flat.to_numpy(zero_copy_only=False)
            yield items.reshape(len(values), values.type.list_size) if is_list else items


class _Cursor:
    """Reads forward through the batches of one episode's array."""

    def __init__(self, name: str, batches: Iterator[np.ndarray]) -> None:
        self.name, self.start, self._batches = name, 0, batches
        self._held = next(batches)

    def take(self, start: int, stop: int) -> np.ndarray:
        pieces = [self._held[start - self.start : stop - self.start]]
        while self.start + len(self._held) < stop:
            self.start, self._held = self.start + len(self._held), next(self._batches)
            pieces.append(self._held[max(start - self.start, 0) : stop - self.start])
        return np.concatenate(pieces)


def _leaves(fields: Any, above: Key) -> Iterator[tuple[Key, Any]]:
    for field in fields:
        if str(field.type).startswith("struct"):
            yield from _leaves(field.type, (*above, field.name))
        else:
            yield (*above, field.name), field
