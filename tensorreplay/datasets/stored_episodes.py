"""Which episode each stored row belongs to, also where episodes are interleaved.

Rows pass by once, in time order, and only the episodes that are under way are remembered.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.datasets.tables.arrays import OBJECT_BYTES, Key, spans
from tensorreplay.indexes.numbering import EpisodeNumbers
from tensorreplay.journal import CURSOR
from tensorreplay.schema import Leaf, Path
from tensorreplay.schema.flatten import flatten
from tensorreplay.schema.tree import leaves_of
from tensorreplay.storages import Storage, TensorStorage
from tensorreplay.storages.labels import END_NAMES, EPISODE_IDS

Columns = Callable[[Key], np.ndarray | None]
"""Returns one key of some rows as [rows, values], or None if they have no such tensor."""


class Numbered(NamedTuple):
    """For each row its episode, counted in the order in which they began, and its flags."""

    episode: np.ndarray
    done: np.ndarray
    terminated: np.ndarray


class Numbering:
    """Numbers the episodes of rows that come in time order, from `lanes` environments in turn."""

    def __init__(self, lanes: int = 1, by_id: bool = False) -> None:
        self.numbers, self._by_id = EpisodeNumbers(lanes), by_id

    def __call__(self, columns: Columns) -> Numbered | None:
        """Take the next rows. Return None if they are not steps, with an id or an end flag."""
        single = functools.partial(_single, columns)
        flags = {
            name: flag != 0 for name in END_NAMES if (flag := single(("next", name))) is not None
        }
        ids = next((ids for ids in map(single, EPISODE_IDS) if ids is not None), None)
        if ids is None and not flags:
            return None
        count = len(ids) if ids is not None else len(next(iter(flags.values())))
        done = np.any([np.zeros(count, bool), *flags.values()], axis=0)
        terminated = flags.get("terminated", done & ~flags.get("truncated", np.False_))
        return Numbered(self.numbers(ids, done & (not self._by_id)), done, terminated)


def _single(columns: Columns, key: Key) -> np.ndarray | None:
    values = columns(key)
    return values[:, 0] if values is not None and values.shape[1] == 1 else None


def as_column(values: Any, count: int) -> np.ndarray | None:
    """Return a tensor of `count` rows as `Columns` do."""
    if not isinstance(values, torch.Tensor) or values.is_complex():
        return None
    wide = values.cpu().double() if values.is_floating_point() else values
    return wide.reshape(count, values.numel() // count).numpy(force=True)


def column(storage: Storage, key: Key, slots: np.ndarray) -> np.ndarray | None:
    """Read one key of the rows in `slots`, as `Columns` do."""
    try:
        return as_column(storage.read_column(key, torch.from_numpy(slots)), len(slots))
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        # Other storages' rows may be anything, and differ from each other.
        if isinstance(storage, TensorStorage) and not isinstance(error, KeyError):
            raise
        return None


def leaves_in(rows: Any, lead: int) -> dict[Path, Leaf]:
    """Describe one of some rows, which their first `lead` dimensions count."""
    return dict(leaves_of(flatten(rows, lead)[0]))


def bytes_of(leaves: dict[Path, Leaf], object_bytes: int = OBJECT_BYTES) -> int:
    """Return the size of a row."""
    sizes = (
        math.prod(shape) * (dtype.itemsize if dtype else object_bytes)
        for dtype, shape in leaves.values()
    )
    return sum(sizes)


def in_time_order(storage: Storage, row_bytes: int) -> Iterator[tuple[np.ndarray, Columns]]:
    """Yield the slots in pieces of whole time steps, oldest first, and a way to their columns."""
    length, lanes = len(storage), storage.grid.width
    read_bytes = 1 << 8 if isinstance(storage, TensorStorage) else row_bytes
    for start, stop in spans(0, length // lanes, read_bytes * lanes):
        slots = (storage.journal.header[CURSOR] + np.arange(start * lanes, stop * lanes)) % length
        yield slots, functools.partial(column, storage, slots=slots)
