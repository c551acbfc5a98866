"""Arrays that stay on disk, and the work on them in pieces of a bounded size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay.arena.dtypes import native
from tensorreplay.arena.limits import free_ram
from tensorreplay.arena.memory import refuse_past
from tensorreplay.datasets.errors import DatasetError
from tensorreplay.schema import tree

if TYPE_CHECKING:
    from tqdm.std import tqdm

Key = tuple[str, ...]
TEXT = np.dtype(str)
"""The dtype of an array of strings of any length. Its rows may be read as objects or bytes."""
NO_ROWS = np.zeros(0, np.int64)
CHUNK_BYTES = 16 << 20
CHUNK_ROWS = 1 << 17
OBJECT_BYTES = 4096
"""What one string or other object takes while it passes through a TensorDict."""


class Lazy(NamedTuple):
    """An array for which `read(start, stop)` is `array[start:stop]`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]
    read_within: Callable[[int, int, int], np.ndarray] | None = None
    """Returns `array[row, start:stop]` without reading the whole row."""
    fault: str = ""
    """Why it cannot be read. That is only an error if it is not excluded."""

    @property
    def rows(self) -> int:
        """The first dimension, or -1 for a scalar."""
        return self.shape[0] if self.shape else -1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize + self.is_text * OBJECT_BYTES

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "US"

    @property
    def storable(self) -> bool:
        """Whether it holds numbers that torch has a dtype for, or text."""
        wide = self.dtype.type in (np.longdouble, np.clongdouble)
        return self.dtype.kind in "biufcUS" and not wide


Table = dict[Key, Lazy]


def sliced(shape: tuple[int, ...], dtype: np.dtype, get: Callable[[Any], np.ndarray]) -> Lazy:
    """Return the array for which `get(index)` is `array[index]`."""
    return Lazy(shape, dtype, lambda a, b: get(np.s_[a:b]), lambda row, a, b: get(np.s_[row, a:b]))


def show(key: Iterable[Any]) -> str:
    """Return a nested key as files and options spell it."""
    return "/".join(map(str, key))


def with_fields(key: Key, array: Lazy) -> Table:
    """Return an array under its key, or each field of a structured array under its own."""
    if array.dtype.names is None:
        return {key: array}
    table: Table = {}
    for name in array.dtype.names:
        table |= with_fields((*key, name), _field(array, name))
    return table


def _field(array: Lazy, name: str) -> Lazy:
    dtype = array.dtype[name]
    shape = (*array.shape, *dtype.shape)
    return Lazy(shape, dtype.base, lambda start, stop: array.read(start, stop)[name])


def faulty(reason: str) -> Lazy:
    """Return a stand-in for an array that is damaged, or lacks values."""

    def read(start: int, stop: int) -> np.ndarray:
        raise DatasetError(reason)

    return Lazy((), np.dtype(object), read, fault=reason)


def flags_at(rising: np.ndarray, count: int) -> Lazy:
    """Return `count` flags, of which those at some sorted rows are set."""
    return Lazy((count,), np.dtype(bool), lambda start, stop: among(np.arange(start, stop), rising))


def skipping(array: Lazy, rising: np.ndarray) -> Lazy:
    """Return an array without some sorted rows."""
    kept_before = rising - np.arange(len(rising))

    def read(start: int, stop: int) -> np.ndarray:
        rows = np.arange(start, stop)
        return rows_at(array, rows + np.searchsorted(kept_before, rows, "right"))

    return Lazy((array.rows - len(rising), *array.shape[1:]), array.dtype, read)


def rows_at(array: Lazy, rising: np.ndarray) -> np.ndarray:
    """Return some sorted rows, reading only the pieces that they lie in."""
    pieces, done = [], 0
    while done < len(rising):
        start, stop = next(spans(int(rising[done]), array.rows, array.row_bytes))
        rows = rising[done : np.searchsorted(rising, stop)]
        pieces.append(array.read(start, int(rows[-1]) + 1)[rows - start])
        done += len(rows)
    return np.concatenate(pieces) if pieces else np.zeros((0, *array.shape[1:]), array.dtype)


def among(rows: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """Tell for each row whether it is one of some sorted ones."""
    return np.searchsorted(rising, rows, "right") > np.searchsorted(rising, rows)


def check_room(arrays: Iterable[Lazy], floats: torch.dtype | None) -> None:
    """Refuse arrays that RAM cannot hold, before time is spent on scanning them."""
    needed = sum(
        math.prod(a.shape) * (floats if floats and a.dtype.kind == "f" else a.dtype).itemsize
        for a in arrays
        if not a.is_text
    )
    refuse_past(free_ram(), needed, "RAM", "Pass a buffer with a LazyMemmapStorage.")


def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tell which rows differ, at the lower precision of the two. NaN equals NaN."""
    if first.dtype.kind == second.dtype.kind == "f":
        narrow = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        first, second = first.astype(narrow, copy=False), second.astype(narrow, copy=False)
        unequal = (first != second) & ~(np.isnan(first) & np.isnan(second))
    else:
        unequal = first != second
    return any_in_rows(unequal)


def any_in_rows(values: np.ndarray) -> np.ndarray:
    """Tell which rows hold anything but zeros."""
    return np.asarray(values.any(axis=tuple(range(1, values.ndim))))


def as_rows(columns: dict[Key, np.ndarray], count: int, floats: torch.dtype | None) -> TensorDict:
    """Return arrays of `count` rows as one TensorDict, with all floats in one dtype if given."""
    rows = TensorDict(batch_size=[count])
    for key, values in columns.items():
        if values.dtype.kind in "USO":
            rows.set(key, tree.to_tensordict(_texts(values), None))
            continue
        leaf = torch.from_numpy(np.require(native(values), None, ["C", "W", "A"]))
        rows.set(key, leaf.to(floats) if floats and leaf.is_floating_point() else leaf)
    return rows


def _texts(rows: np.ndarray) -> np.ndarray:
    """Return one object per row: a string, or a list of them."""
    texts = np.empty(len(rows), object)
    for place, row in enumerate(rows.tolist()):
        texts[place] = _text(row)
    return texts


def _text(value: Any) -> Any:
    if isinstance(value, list):
        return [_text(item) for item in value]
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def spans(start: int, stop: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Cut a run of rows into pieces of about `CHUNK_BYTES`."""
    step = min(max(CHUNK_BYTES // max(row_bytes, 1), 1), CHUNK_ROWS)
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def progress_bar(total: int, task: str, progress: bool | None, unit: str = "row") -> tqdm[Any]:
    """Return a bar on stderr. With `progress=None`, only a terminal shows it."""
    from tqdm.auto import tqdm

    hidden = None if progress is None else not progress
    return tqdm(total=total, desc=task, unit=unit, unit_scale=True, disable=hidden)
