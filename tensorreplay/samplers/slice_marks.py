"""The flags that show where each slice of a batch begins and ends."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.arena import Part
from tensorreplay.indexes.boundaries import holds
from tensorreplay.schema import Path, as_path
from tensorreplay.storages import Storage

MASK = ("collector", "mask")


class SliceInfo(dict[Any, Any]):
    """A slice sampler's metadata. It also tells views which rows belong together."""

    firsts: np.ndarray
    """True at the first row of each slice."""


class SliceMarks(Part):
    """Makes the flags under `truncated_key`, its siblings and `init_key` from the stored ones."""

    _caches = ("_found", "_added")

    def __init__(self, truncated_key: Any, init_key: Any) -> None:
        self._keys: dict[str, Any] = {}
        if truncated_key is not None:
            *parents, last = as_path(truncated_key)
            for role, name in (("truncated", last), ("done", "done"), ("terminated", "terminated")):
                self._keys[role] = (*parents, name) if parents else name
        self._init_key = init_key
        self._bind()

    def _bind(self) -> None:
        self._found: tuple[Any, int, dict[str, Path]] | None = None
        self._added = self._arena.counters("added", 3)
        """Which flags samples have carried though rows did not."""

    def excuse(self, storage: Storage) -> None:
        """Let writes bring or lack the flags that only samples had. Stored ones stay required."""
        pairs = zip(self._keys.values(), self._added, strict=False)
        storage._optional |= {as_path(key) for key, added in pairs if added}

    def _stored(self, storage: Storage) -> dict[str, Path]:
        found = self._found
        if found is None or found[0] is not storage or found[1] != storage._arena.version:
            keys = {**self._keys, "init": self._init_key}
            paths = {role: as_path(key) for role, key in keys.items() if key is not None}
            paths = {role: path for role, path in paths.items() if holds(storage, path)}
            for place, role in enumerate(self._keys):
                self._added[place] |= role not in paths
            self.excuse(storage)
            found = self._found = (storage, storage._arena.version, paths)
        return found[2]

    def write(
        self, info: SliceInfo, storage: Storage, slots: torch.Tensor, flags: np.ndarray
    ) -> None:
        """Add the flags of `slots` to `info`, given which rows are [real, first, last]."""
        stored, keys = self._stored(storage), self._keys
        if keys:
            last = like(slots, flags[2, :, None])
            info[keys["truncated"]] = last
            if "done" in stored:
                info[keys["done"]] = with_marks(storage._column(stored["done"], slots), flags[2])
            else:
                info[keys["done"]] = last.clone()
            if "terminated" in stored:
                info[keys["terminated"]] = storage._column(stored["terminated"], slots)
            else:
                info[keys["terminated"]] = torch.zeros_like(last)
        if "init" in stored:
            info[self._init_key] = with_marks(storage._column(stored["init"], slots), flags[1])


def like(other: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """Return `values` as a tensor on the device of `other`."""
    tensor = torch.from_numpy(values)
    return tensor if other.is_cpu else tensor.to(other.device)


def with_marks(stored: torch.Tensor, marks: np.ndarray) -> torch.Tensor:
    """Set a copy of stored flags, of any shape and dtype, in the marked rows."""
    marks = marks.reshape(-1, *(1,) * (stored.ndim - 1))
    if stored.is_cpu and stored.dtype is torch.bool:
        array = stored.numpy()
        array |= marks
        return stored
    return stored.logical_or_(like(stored, marks))
