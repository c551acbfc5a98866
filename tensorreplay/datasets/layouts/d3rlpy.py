"""The HDF5 files of d3rlpy 1 and 2."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tensorreplay.datasets import hdf5
from tensorreplay.datasets.errors import DatasetError, blaming
from tensorreplay.datasets.layouts.base import Layout, has, ignoring, with_keys
from tensorreplay.datasets.layouts.parts import flag_ends_only
from tensorreplay.datasets.tables.arrays import Key, Lazy, Table, flags_at
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.datasets.tables.roles import Reading

_ENDS = "episode_terminals"
_SETTINGS = ("discrete_action", "version", "create_mask", "mask_size")


def version_1(arrays: Table, reading: Reading) -> Layout | None:
    """Read `episode_terminals` as the ends. `terminals` only tells of what kind each is."""
    if not has(arrays, _ENDS) or reading.mentions(_ENDS) or "done" in reading.keys:
        return None
    return Layout(ignoring(with_keys(reading, arrays, done=_ENDS), arrays, *_SETTINGS), _arrange)


def _arrange(recording: Recording) -> None:
    recording.cut_at("done")
    flag_ends_only(recording)


def is_version_2(group: Any) -> bool:
    """Tell whether an open HDF5 group is what d3rlpy 2 dumps."""
    return "columns" in group and "num_episodes" in group


class Numbered:
    """Episodes whose arrays are named `COLUMN_N`, or `COLUMN_N_ITEM` for a tuple."""

    def __init__(self, group: Any) -> None:
        self._group, self._origin = group, group.file.filename
        with blaming(self._origin):
            total, listed = int(group["num_episodes"][()]), group["columns"]
            if not 0 <= total <= len(group) or listed.size > len(group):
                raise ValueError(f"it lists {total} episodes, and some are missing")
            self._columns = list(listed.asstr()[()])
        self._flags: dict[str, Lazy] = {}
        self.names = [f"episode {number}" for number in range(total)]

    def arrays(self, name: str) -> Table:
        table: Table = {}
        for column in self._columns:
            keys: list[Key] = [(column,)]
            if _stored(name, (column,)) not in self._group:
                items = ((column, str(item)) for item in itertools.count())
                keys = list(itertools.takewhile(lambda k: _stored(name, k) in self._group, items))
            if not keys:
                raise DatasetError(f"{self._origin} lacks {_stored(name, (column,))}")
            table |= {key: hdf5.array_at(self._group, _stored(name, key)) for key in keys}
        if has(table, "terminated", "actions") and not table["terminated",].fault:
            steps = table["actions",].rows
            with blaming(f"{name} in {self._origin}"):
                ended = bool(self._group[_stored(name, ("terminated",))][()])
            self._flags[name] = flags_at(np.array([steps - 1] * ended, np.int64), steps)
            table["terminated",] = self._flags[name]
        return table

    def read(self, name: str, key: Key, start: int, stop: int) -> np.ndarray:
        if key == ("terminated",):
            return (self._flags.get(name) or self.arrays(name)[key]).read(start, stop)
        return hdf5.array_at(self._group, _stored(name, key)).read(start, stop)


def _stored(episode: str, key: Key) -> str:
    return "_".join([key[0], episode.removeprefix("episode "), *key[1:]])
