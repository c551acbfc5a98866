"""The flags that show where each slice of a batch begins and ends."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.arena import Part
from tensorreplay.indexes.boundaries import holds
from tensorreplay.schema import Path, as_path
from tensorreplay.storages import Storage
from tensorreplay.storages.lookup import Lookup, live_array, on_device, taking

MASK = ("collector", "mask")


class SliceInfo(dict[Any, Any]):
    """A slice sampler's metadata. It also tells views which rows belong together."""

    firsts: np.ndarray
    """True at the first row of each slice."""


class SliceMarks(Part):
    """Makes the flags under `truncated_key`, its siblings and `init_key` from the stored ones."""

    _caches = ("_stored", "_added")

    def __init__(self, truncated_key: Any, init_key: Any) -> None:
        self._keys: dict[str, Any] = {}
        if truncated_key is not None:
            *parents, last = as_path(truncated_key)
            for role, name in (("truncated", last), ("done", "done"), ("terminated", "terminated")):
                self._keys[role] = (*parents, name) if parents else name
        self._init_key = init_key
        self._bind()

    def _bind(self) -> None:
        self._stored: Lookup[dict[str, Flag]] = Lookup()
        self._added = self._arena.counters("added", 3)
        """Which flags samples have carried though rows did not."""

    def excuse(self, storage: Storage) -> None:
        """Let writes bring or lack the flags that only samples had. Stored ones stay required."""
        pairs = zip(self._keys.values(), self._added, strict=False)
        storage._optional |= {as_path(key) for key, added in pairs if added}

    def _find(self, storage: Storage) -> dict[str, Flag]:
        keys = {**self._keys, "init": self._init_key}
        paths = {role: as_path(key) for role, key in keys.items() if key is not None}
        stored = {role: Flag(storage, path) for role, path in paths.items() if holds(storage, path)}
        for place, role in enumerate(self._keys):
            self._added[place] |= role not in stored
        self.excuse(storage)
        return stored

    def write(
        self, info: SliceInfo, storage: Storage, slots: np.ndarray, flags: np.ndarray
    ) -> None:
        """Add the flags of `slots` to `info`, given which rows are [real, first, last]."""
        stored, keys = self._stored.get(storage, self._find), self._keys
        if keys:
            last = flags[2]
            info[keys["truncated"]] = marked = on_device(last.reshape(-1, 1), storage._slot_device)
            done, terminated = stored.get("done"), stored.get("terminated")
            info[keys["done"]] = marked.clone() if done is None else done.read(slots, last)
            info[keys["terminated"]] = (
                torch.zeros_like(marked) if terminated is None else terminated.read(slots)
            )
        if "init" in stored:
            info[self._init_key] = stored["init"].read(slots, flags[1])


class Flag:
    """A stored flag, of any shape and dtype."""

    def __init__(self, storage: Storage, path: Path) -> None:
        self._storage, self._path = storage, path
        array = live_array(storage, path)
        self._take = None
        if array is not None and array.dtype == np.bool_ and array[0].size == 1:
            self._take = taking(array)

    def read(self, slots: np.ndarray, marks: np.ndarray | None = None) -> torch.Tensor:
        """Return a copy of it for the rows in `slots`, set wherever `marks` are."""
        if self._take is not None:
            values = self._take(slots)
            if marks is not None:
                flat = values.ravel()
                flat |= marks
            return torch.from_numpy(values)
        stored = self._storage._column(self._path, torch.from_numpy(slots))
        if marks is not None:
            marks = marks.reshape(-1, *(1,) * (stored.ndim - 1))
            stored.logical_or_(on_device(marks, stored.device))
        return stored
