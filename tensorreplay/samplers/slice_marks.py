"""The flags that show where each slice of a batch begins and ends."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.arena import Part
from tensorreplay.indexes.boundaries import holds
from tensorreplay.kernels import episode_kernels
from tensorreplay.kernels.episodes.reading import CLOSES, OPENS
from tensorreplay.schema import Path, as_key, as_path
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import END_NAMES
from tensorreplay.storages.lookup import Lookup, live_numbers, on_device

MASK = ("collector", "mask")
_UNMARKED = -1


class SliceInfo(dict[Any, Any]):
    """A slice sampler's metadata. It also tells views which rows belong together."""

    slots: np.ndarray
    flags: np.ndarray
    """The drawn rows, as `EpisodeIndex.lay_out` returned them."""

    @property
    def firsts(self) -> np.ndarray:
        """True at the first row of each slice."""
        return self.flags[OPENS]


class SliceMarks(Part):
    """Makes the flags under `truncated_key`, its siblings and `init_key` from the stored ones."""

    _caches = ("_flags", "_added")

    def __init__(self, truncated_key: Any, init_key: Any) -> None:
        self._keys: dict[str, Any] = {}
        if truncated_key is not None:
            *parents, last = as_path(truncated_key)
            for role in ("truncated", *END_NAMES[:2]):
                self._keys[role] = as_key((*parents, last if role == "truncated" else role))
        self._init_key = init_key
        self._bind()

    def _bind(self) -> None:
        self._flags: Lookup[list[tuple[Any, Flag]]] = Lookup()
        self._added = self._arena.counters("added", 3)
        """Which flags samples have carried though rows did not."""

    def excuse(self, storage: Storage) -> None:
        """Let writes bring or lack the flags that only samples had. Stored ones stay required."""
        pairs = zip(self._keys.values(), self._added, strict=False)
        storage.optional_keys |= {as_path(key) for key, added in pairs if added}

    def _find(self, storage: Storage) -> list[tuple[Any, Flag]]:
        found = []
        for place, (role, key) in enumerate(self._keys.items()):
            stored = holds(storage, as_path(key))
            self._added[place] |= not stored
            path = as_path(key) if stored and role != "truncated" else None
            found.append((key, Flag(storage, path, _UNMARKED if role == "terminated" else CLOSES)))
        if self._init_key is not None and holds(storage, as_path(self._init_key)):
            found.append((self._init_key, Flag(storage, as_path(self._init_key), OPENS)))
        self.excuse(storage)
        return found

    def write(self, info: SliceInfo, storage: Storage) -> None:
        """Add the flags of its rows to `info`."""
        for key, flag in self._flags.get(storage, self._find):
            info[key] = flag.read(info.slots, info.flags)


class Flag:
    """The flag under `path`, of any shape and dtype, or with None one that is never set.

    Reads also set it in the rows of the line `which` of a slice's flags.
    """

    def __init__(self, storage: Storage, path: Path | None, which: int) -> None:
        self._storage, self._path, self._which = storage, path, which
        self._column = np.zeros(0, np.bool_) if path is None else live_numbers(storage, path)
        self._device = storage.grid.device
        self._shape: tuple[int, ...] = (1,)
        if path is not None:
            first = storage.read_column(path, torch.zeros(1, dtype=torch.int64, device="cpu"))
            self._device, self._shape = first.device, tuple(first.shape[1:])
            self._column = self._column if first.dtype is torch.bool else None

    def read(self, slots: np.ndarray, flags: np.ndarray) -> torch.Tensor:
        """Return a copy of it for the rows in `slots`."""
        if self._column is not None:
            out = np.empty((len(slots), *self._shape), np.bool_)
            episode_kernels().read_flag(self._column, slots, flags, self._which, out)
            return on_device(out, self._device)
        assert self._path is not None
        stored = self._storage.read_column(self._path, torch.from_numpy(slots))
        if self._which != _UNMARKED:
            marks = flags[self._which].reshape(-1, *(1,) * len(self._shape))
            stored.logical_or_(on_device(marks, self._device))
        return stored
