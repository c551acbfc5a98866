"""Many files as one dataset, of which only two are open at a time."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tensorreplay.datasets import zarr
from tensorreplay.datasets.tables.arrays import Key, Table
from tensorreplay.datasets.tables.episodes import Episodes

_SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf", ".zarr.zip")
_OPEN_AT_ONCE = 2
"""A piece that spans two large files goes back and forth between them, array by array."""
_SMALL_BYTES, _HELD_BYTES, _OVERHEAD = 1 << 20, 32 << 20, 256
"""A piece may span thousands of small files, so their arrays are read together and held."""


def files_in(folder: Path) -> list[Path]:
    """Return the datasets directly in a folder, with `episode_10` after `episode_9`."""
    found = (
        path
        for path in folder.iterdir()
        if not path.name.startswith(".")
        and (zarr.is_zarr(path) if path.is_dir() else path.name.lower().endswith(_SUFFIXES))
    )
    return sorted(found, key=_natural)


def _natural(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], path.name


class Files:
    """Parts that are each a file, or an episode in a file that stores them apart."""

    def __init__(
        self,
        paths: Sequence[Path],
        opener: Callable[[Path, contextlib.ExitStack], Table | Episodes],
        stack: contextlib.ExitStack,
    ) -> None:
        self._opener = opener
        self._open: dict[Path, tuple[Table | Episodes, contextlib.ExitStack]] = {}
        self._held: collections.OrderedDict[tuple[Path, Key], np.ndarray] = (
            collections.OrderedDict()
        )
        self._held_bytes = 0
        self._wanted: set[Key] = set()
        self._listed: set[Path] = set()
        stack.callback(self._close_all_but, 0)
        self._places: dict[str, tuple[Path, str]] = {}
        self.shards = False
        """Whether a part is a whole file, which may hold many episodes."""
        for number, path in enumerate(paths):
            opened = self._opened(path)
            self.shards |= isinstance(opened, dict)
            for inner in [""] if isinstance(opened, dict) else opened.names:
                name = f"{path}: {inner}" if inner else str(path)
                self._places[f"{number}: {name}" if name in self._places else name] = (path, inner)
        self.names = list(self._places)

    def arrays(self, name: str) -> Table:
        path, inner = self._places[name]
        opened = self._opened(path)
        table = opened if isinstance(opened, dict) else opened.arrays(inner)
        return {
            key: array._replace(read=functools.partial(self.read, name, key), read_within=None)
            for key, array in table.items()
        }

    def read(self, name: str, key: Key, start: int, stop: int) -> np.ndarray:
        path, inner = self._places[name]
        if (path, key) in self._held:
            return self._held[path, key][start:stop]
        opened = self._opened(path)
        if isinstance(opened, dict):
            self._wanted.add(key)
            self._hold(path, opened)
            held = self._held.get((path, key))
            return opened[key].read(start, stop) if held is None else held[start:stop]
        if path not in self._listed:  # Episodes learn their keys by listing an episode.
            opened.arrays(inner)
            self._listed.add(path)
        return opened.read(inner, key, start, stop)

    def _hold(self, path: Path, table: Table) -> None:
        """Read the small arrays of a file whose like have been asked for."""
        for key in self._wanted & table.keys():
            array = table[key]
            if 0 < array.rows * array.row_bytes <= _SMALL_BYTES and (path, key) not in self._held:
                self._held[path, key] = array.read(0, array.rows)
                self._held_bytes += self._held[path, key].nbytes + _OVERHEAD
        while self._held_bytes > _HELD_BYTES:
            self._held_bytes -= self._held.popitem(last=False)[1].nbytes + _OVERHEAD

    def _opened(self, path: Path) -> Table | Episodes:
        if path not in self._open:
            self._close_all_but(_OPEN_AT_ONCE - 1)
            self._listed.discard(path)
            with contextlib.ExitStack() as stack:
                self._open[path] = (self._opener(path, stack), stack.pop_all())
        return self._open[path][0]

    def _close_all_but(self, count: int) -> None:
        while len(self._open) > count:
            self._open.pop(next(iter(self._open)))[1].close()
