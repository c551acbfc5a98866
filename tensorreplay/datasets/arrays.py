"""Arrays that stay on disk, and are read a run of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from tqdm.auto import tqdm

from tensorreplay.datasets.errors import DatasetError
from tensorreplay.schema import objects

CHUNK_BYTES = 16 << 20
_CHUNK_ROWS = 1 << 17
_TEXT_BYTES = 256
_STORABLE = "biufcUS"

Key = tuple[str, ...]


class Lazy(NamedTuple):
    """An array whose rows `start` to `stop` come from `read(start, stop)`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]

    @property
    def rows(self) -> int:
        """The first dimension, or -1 for a scalar."""
        return self.shape[0] if self.shape else -1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * (_TEXT_BYTES if self.is_text else self.dtype.itemsize)

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "US"

    @property
    def storable(self) -> bool:
        """Whether it holds numbers that torch has a dtype for, or text."""
        wide = self.dtype.kind in "fc" and self.dtype.type in (np.longdouble, np.clongdouble)
        return self.dtype.kind in _STORABLE and not wide


def in_memory(array: Any) -> Lazy:
    """Wrap an array, a CPU tensor or a list."""
    held = array.numpy(force=True) if isinstance(array, torch.Tensor) else np.asarray(array)
    return Lazy(held.shape, held.dtype, lambda start, stop: held[start:stop])


def spans(start: int, stop: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Cut a run of rows into pieces of about `CHUNK_BYTES`."""
    step = min(max(CHUNK_BYTES // max(row_bytes, 1), 1), _CHUNK_ROWS)
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def joined(parts: Sequence[Lazy], name: str) -> Lazy:
    """Return arrays end to end, in a dtype that holds them all."""
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) > 1 or len({part.is_text for part in parts}) > 1:
        raise DatasetError(f"the rows of {name!r} differ between episodes: {sorted(shapes)}")
    offsets = np.cumsum([0, *(part.rows for part in parts)])
    dtype = np.result_type(*{part.dtype for part in parts})

    def read(start: int, stop: int) -> np.ndarray:
        pieces = []
        number = int(np.searchsorted(offsets, start, "right")) - 1
        while start < stop:
            first, end = int(offsets[number]), min(stop, int(offsets[number + 1]))
            if end > start:
                pieces.append(parts[number].read(start - first, end - first))
            start, number = end, number + 1
        rows = np.concatenate(pieces)
        return rows if parts[0].is_text else rows.astype(dtype, copy=False)

    return Lazy((int(offsets[-1]), *shapes.pop()), dtype, read)


def time_last(array: Lazy, time_dim: int) -> Lazy:
    """Merge the first two dimensions, so that each environment's steps follow each other."""
    steps, inner = array.shape[time_dim], array.shape[2:]

    def by_lane(start: int, stop: int) -> np.ndarray:
        first = start // steps
        block = array.read(first, -(-stop // steps))
        flat = block.reshape(len(block) * steps, *inner)
        return flat[start - first * steps : stop - first * steps]

    def by_time(start: int, stop: int) -> np.ndarray:
        lanes, times = np.divmod(np.arange(start, stop), steps)
        rows = np.empty((stop - start, *inner), object if array.is_text else array.dtype)
        for first, end in spans(int(times.min()), int(times.max()) + 1, array.row_bytes):
            wanted = (times >= first) & (times < end)
            if wanted.any():
                rows[wanted] = array.read(first, end)[times[wanted] - first, lanes[wanted]]
        return rows

    shape = (array.shape[0] * array.shape[1], *inner)
    return Lazy(shape, array.dtype, by_lane if time_dim else by_time)


def picked(array: Lazy, rows: np.ndarray) -> np.ndarray:
    """Read some rows that lie close together, in rising order."""
    return array.read(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]


def as_entry(rows: np.ndarray) -> Any:
    """Return rows as a TensorDict holds them: a tensor of their own, or a stack of strings."""
    if rows.dtype.kind in "USO":
        return objects.to_tensordict(_texts(rows), None)
    native = rows.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(rows, native, ["C", "W", "A"]))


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


def as_rows(columns: dict[Key, np.ndarray], count: int) -> TensorDict:
    """Return arrays of `count` rows as one TensorDict."""
    rows = TensorDict(batch_size=[count])
    for key, values in columns.items():
        rows.set(key, as_entry(values))
    return rows


def show(key: Iterable[Any]) -> str:
    """Return a nested key as files and options spell it."""
    return "/".join(map(str, key))


def progress_bar(total: int, name: str, progress: bool | None) -> Any:
    """Return a bar on stderr that counts rows. With `progress=None`, only a terminal shows it."""
    hidden = None if progress is None else not progress
    return tqdm(total=total, desc=name, unit="row", unit_scale=True, disable=hidden)
