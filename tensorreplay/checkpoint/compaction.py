"""Save a column under `next` only where it differs from the following step's column."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay.checkpoint.errors import require
from tensorreplay.checkpoint.journal import column_name
from tensorreplay.checkpoint.sources import BYTE, PIECE, Held, Source, spooled
from tensorreplay.schema.tree import leaves_of


class Succession:
    """A column whose row i mostly equals row i + `step` of the column called `base`."""

    def __init__(self, entries: dict[str, Any], name: str, base: str, step: int) -> None:
        self._entry, self._base_name, self._step = entries[name], base, step
        self._key, self._base = entries[name]["data"], entries[base]["data"]
        self.keys = {self._key, self._base}
        self._done = False

    def compact(self, sources: dict[str, Source], folder: Path) -> None:
        """Replace the column's source by its exceptions, if those are few."""
        if self._done:
            return
        self._done = True
        column, step = sources[self._key], self._step
        predicted = Following(sources[self._base], step, np.zeros(0, np.int64), column)
        width, found = column.row_bytes, [np.zeros(0, np.int64)]
        stride = max(1, PIECE // width) * width

        def exceptions() -> Iterator[Any]:
            for start in range(0, column.nbytes, stride):
                stop = min(column.nbytes, start + stride)
                rows = column.read(start, stop).reshape(-1, width)
                differ = (rows != predicted.read(start, stop).reshape(-1, width)).any(1)
                found.append(start // width + np.flatnonzero(differ))
                yield rows[differ].tobytes()

        values, places = spooled(exceptions(), folder), np.concatenate(found)
        if values.nbytes + places.nbytes < column.nbytes:
            sources[self._key] = Held(values.view(column.dtype).reshape(-1, *column.shape[1:]))
            sources[f"{self._key} places"] = Held(places)
            follows = {"array": self._base_name, "step": step, "places": f"{self._key} places"}
            self._entry["follows"] = follows


def successions(entries: dict[str, Any], layout: Any, spared: Collection[Any]) -> list[Succession]:
    """Pair each column under `next` with the like one at the root, unless that key is `spared`."""
    leaves, step, found = dict(leaves_of(layout.root)), int(np.prod(layout.grid[1:])), []
    for path, leaf in leaves.items():
        base = path[1:]
        if path[:1] != ("next",) or base[:1] == ("next",) or base in spared:
            continue
        pair = column_name(path), column_name(base)
        has_bytes = leaf.dtype is not None and 0 not in leaf.shape
        if leaves.get(base) == leaf and has_bytes and all("data" in entries[n] for n in pair):
            found.append(Succession(entries, *pair, step))
    return found


class Following(Source):
    """The rows of `base` from row `step` on, then zeros, but for `values` at ascending `places`."""

    def __init__(self, base: Source, step: int, places: np.ndarray, values: Source) -> None:
        self.shape, self.dtype = base.shape, base.dtype
        require(type(step) is int and step > 0 and places.ndim == 1, "bad step")
        require(places.dtype == np.int64 and len(places) <= values.shape[0], "bad exceptions")
        require((values.shape[1:], values.dtype) == (base.shape[1:], base.dtype), "bad exceptions")
        require((np.diff(places, prepend=-1, append=base.shape[0]) > 0).all(), "bad exceptions")
        self._base, self._step, self._places, self._values = base, step, places, values

    def read(self, start: int, stop: int) -> np.ndarray:
        width, count = self.row_bytes, self.shape[0]
        first, last = start // width, -(-stop // width)
        rows = np.zeros((last - first, width), BYTE)
        known = min(count, last + self._step) - first - self._step
        if known > 0:
            self._base.read_into(rows[:known].reshape(-1), (first + self._step) * width)
        low, high = self._places.searchsorted([first, last]).tolist()
        if low < high:
            values = self._values.read(low * width, high * width)
            rows[self._places[low:high] - first] = values.reshape(-1, width)
        return rows.reshape(-1)[start - first * width : stop - first * width]
