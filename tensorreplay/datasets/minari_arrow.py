"""Minari's Arrow and Parquet formats, which have a folder with one table for each episode."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay.datasets.errors import DatasetError, blaming, optional_module
from tensorreplay.datasets.streaming import spans
from tensorreplay.datasets.tables.arrays import TEXT, Key, Lazy, Table

_PADDED = ("actions", "rewards", "terminations", "truncations")
"""The columns whose last row is a filler beside the final observation."""


class Folders:
    """Episodes by the name of their folder. `shapes` are those of the spaces' arrays."""

    def __init__(self, folder: Path, names: Sequence[str], shapes: dict[Key, tuple[int, ...]]):
        self.names, self._folder, self._shapes = names, folder, shapes
        self._arrow = optional_module("pyarrow", "reading this Minari dataset", "minari")
        self._parquet = optional_module("pyarrow.parquet", "reading this Minari dataset", "minari")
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
            batches = file.iter_batches(size, columns=[key[0]], use_threads=False)
        else:
            batches = self._mapped(path).select([key[0]]).to_batches(size)
        for batch in batches:
            values = batch.column(0)
            for part in key[1:]:
                values = values.field(part)
            if self._arrow.types.is_fixed_size_list(values.type):
                yield values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), -1)
            else:
                yield values.to_numpy(zero_copy_only=False)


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
