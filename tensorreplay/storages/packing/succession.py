"""Which earlier step each written step continues."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.errors import SchemaError
from tensorreplay.schema import Leaf, Path, as_key, show_key
from tensorreplay.storages.labels import END_NAMES, EPISODE_IDS, IS_INIT
from tensorreplay.storages.packing.options import Overlap

_MOST_OPEN = 1 << 16
"""Episodes that never say that they ended are forgotten, oldest first, past this many."""


class Links(NamedTuple):
    """The outcome of `Succession.link`."""

    previous: np.ndarray
    """For each row: an earlier row of the write, -1 for none, or `-2 - i` for `stored[i]`."""
    stored: list[int]
    """The slots of the stored rows that are continued."""
    latest: dict[Any, tuple[int, Any] | None]
    """For each stream in the write, its last row and episode id, or None if that has ended."""


class Succession:
    """Remembers the last stored step of each unfinished episode.

    A stream is an environment of a storage with `ndim` above 1, else an episode id. This is
    only a hint: whatever is shared is compared first. A copied or loaded storage starts
    without it, and so lets its environments start afresh.
    """

    def __init__(self, overlap: Overlap, leaves: dict[Path, Leaf]) -> None:
        tensors = [path for path, leaf in leaves.items() if leaf.dtype is not None]
        for path in (overlap.traj_key, overlap.end_key):
            if path is not None and path not in tensors:
                raise missing_key(path, "deduplicate", tensors)
        ids = (overlap.traj_key,) if overlap.traj_key else EPISODE_IDS
        self._traj = next((path for path in ids if path in tensors), None)
        self._ends = (
            ([overlap.end_key] if overlap.end_key else [])
            or [("next", name) for name in END_NAMES if ("next", name) in tensors]
            or [(name,) for name in END_NAMES if (name,) in tensors]
        )
        self._starts = [IS_INIT] if IS_INIT in tensors else []
        self._open: dict[Any, tuple[int, Any]] = {}
        self._streams: dict[int, Any] = {}

    def link(self, leaves: dict[Path, Any], count: int, width: int, ring: bool) -> Links:
        """Link `count` rows, `width` to a time step. Only `ring` writes continue stored rows.

        An edit of some keys may lack the ids and flags.
        """
        ids: list[Any] = [None] * count
        if self._traj in leaves:
            rows = _rows(leaves[self._traj], count)
            ids = rows[:, 0].tolist() if rows.shape[1] == 1 else list(map(tuple, rows.tolist()))
        streams = ids if width == 1 else itertools.cycle(range(width))
        starts, ends = _any(leaves, self._starts, count), _any(leaves, self._ends, count)
        previous, stored = [-1] * count, []
        latest: dict[Any, tuple[int, Any] | None] = {}
        for row, (stream, episode) in enumerate(zip(streams, ids, strict=False)):
            inside = stream in latest
            last = latest[stream] if inside else self._open.get(stream) if ring else None
            if last is not None and last[1] == episode and not starts[row]:
                if not inside:
                    stored.append(last[0])
                previous[row] = last[0] if inside else -1 - len(stored)
            latest[stream] = None if ends[row] else (row, episode)
        return Links(np.array(previous, np.int64), stored, latest if ring else {})

    def advance(self, links: Links | None, slots: np.ndarray, first_kept: int) -> None:
        """Hear that the rows from `first_kept` on were written, each to its entry of `slots`."""
        for slot in self._streams.keys() & slots.tolist():
            del self._open[self._streams.pop(slot)]
        for stream, last in links.latest.items() if links else ():
            self._close(stream)
            if last is not None and last[0] >= first_kept:
                slot = int(slots[last[0]])
                self._open[stream], self._streams[slot] = (slot, last[1]), stream
        if len(self._open) > 2 * _MOST_OPEN:
            for stream in list(self._open)[:-_MOST_OPEN]:
                self._close(stream)

    def inherit(self, other: Succession) -> None:
        """Go on with the episodes that `other` knows."""
        self._open, self._streams = other._open, other._streams

    def clear(self) -> None:
        """Forget every episode."""
        self._open, self._streams = {}, {}

    def _close(self, stream: Any) -> None:
        if stream in self._open:
            del self._streams[self._open.pop(stream)[0]]


def missing_key(path: Path, argument: str, tensors: list[Path]) -> SchemaError:
    """Return the error for a key that an argument names and the data lacks."""
    known = [as_key(key) for key in tensors]
    return SchemaError(f"{argument} needs {show_key(path)}, but the data's tensors are {known}")


def _rows(leaf: torch.Tensor, count: int) -> np.ndarray:
    leaf = leaf.float() if leaf.itemsize < 4 and leaf.is_floating_point() else leaf
    return leaf.numpy(force=True).reshape(count, math.prod(leaf.shape) // count)


def _any(leaves: dict[Path, Any], paths: list[Path], count: int) -> list[Any]:
    """Tell for each row whether any entry of any of these flags is set."""
    paths = [path for path in paths if path in leaves]
    if count == 1:
        return [any(any(_rows(leaves[path], 1).tolist()[0]) for path in paths)]
    found = np.zeros(count, bool)
    for path in paths:
        found |= _rows(leaves[path], count).any(1)
    return found.tolist()
