"""Which stored keys tell episodes apart."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.kernels.episodes.table import ADJACENT, ARRIVAL, NUMBERED
from tensorreplay.schema import Path, as_key, as_path, show_key
from tensorreplay.schema.batches import walk_leaves
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import DONE, END_NAMES, EPISODE_IDS
from tensorreplay.storages.lookup import copied_column, live_numbers

STEP: Path = ("step_count",)
_FIRST_ROW = np.zeros(1, np.int64)
_NO_NUMBERS, _NO_FLAGS = np.zeros(0, np.int64), np.zeros(0, np.bool_)


class Source(NamedTuple):
    """The keys of a `Boundaries` that one storage holds."""

    mode: int
    id_key: Path | None
    end_keys: tuple[Path, ...]
    step_key: Path | None


class Boundaries(NamedTuple):
    """A definition of episodes. Without any key, each lane of the storage is one episode."""

    id_keys: tuple[Path, ...] = ()
    """The first that is stored holds episode ids."""
    end_keys: tuple[Path, ...] = ()
    """A row ends its episode if any that is stored is set."""
    both: bool = False
    """Whether `end_keys` count even where there are ids."""
    required: tuple[Path, ...] = ()
    fragmented: bool | None = False
    """Whether an episode's rows may lie apart. None: if a flat storage has ids."""
    step_key: Path | None = None
    """Orders the rows of a fragmented episode if it is stored. Else they go as written."""

    @classmethod
    def of_slices(
        cls,
        traj_key: Any = None,
        end_key: Any = None,
        end_keys: Any = None,
        fragmented: bool = False,
        step_key: Any = STEP,
    ) -> Boundaries:
        """Ids if there are any, and else end flags."""
        step = as_path(step_key) if fragmented and step_key is not None else None
        named = () if step is None or step == STEP else (step,)
        if traj_key is not None:
            path = as_path(traj_key)
            return cls((path,), (), False, (path, *named), fragmented, step)
        if end_key is None and end_keys is None:
            return cls(EPISODE_IDS, (DONE,), False, named, fragmented, step)
        ends = (as_path(end_key),) if end_keys is None else tuple(map(as_path, end_keys))
        if not ends:
            raise ValueError("end_keys must name at least one key")
        return cls((), ends, False, named, fragmented, step)

    @classmethod
    def of_views(
        cls, traj_key: Any, done_key: Any, fragmented: bool | None, siblings: bool = True
    ) -> Boundaries:
        """Ids and end flags together. `siblings` adds `terminated` and `truncated`."""
        ids = EPISODE_IDS if traj_key is None else (as_path(traj_key),)
        done = as_path(done_key)
        others = [(*done[:-1], name) for name in END_NAMES[1:] if siblings]
        required = (*(() if traj_key is None else ids), *(() if done == DONE else (done,)))
        return cls(ids, (done, *others), True, required, fragmented)

    def find(self, storage: Storage) -> Source:
        """Look the keys up in a storage that has rows."""
        for path in self.required:
            require(storage, path)
        id_key = next((path for path in self.id_keys if holds(storage, path)), None)
        ends = self.end_keys if self.both or id_key is None else ()
        ends = tuple(path for path in ends if holds(storage, path))
        if id_key is None and not ends and (self.id_keys or self.end_keys):
            raise missing(storage, *self.id_keys, *self.end_keys)
        if self.fragmented and id_key is None:
            raise RuntimeError(
                "fragmented=True needs episode ids under traj_key: end flags alone cannot tell "
                f"interleaved episodes apart. The stored keys are {_stored_keys(storage)}"
            )
        apart = storage.ndim == 1 if self.fragmented is None else self.fragmented
        if not apart or id_key is None:
            return Source(ADJACENT, id_key, ends, None)
        if self.step_key is not None and holds(storage, self.step_key):
            return Source(NUMBERED, id_key, ends, self.step_key)
        return Source(ARRIVAL, id_key, ends, None)


class MissingKeyError(KeyError, RuntimeError):
    """Rows lack a key that tells episodes apart. TorchRL raises either of the two bases."""

    def __str__(self) -> str:
        return str(self.args[0])


def holds(storage: Storage, path: Path) -> bool:
    """Tell whether the rows of a storage, which has some, have a tensor under `path`."""
    try:
        storage.read_column(path, torch.zeros(1, dtype=torch.int64, device="cpu"))
    except (KeyError, TypeError, IndexError):
        return False
    return True


def require(storage: Storage, path: Path) -> None:
    """Refuse a storage whose rows have no tensor under `path`."""
    if not holds(storage, path):
        raise missing(storage, path)


def missing(storage: Storage, *paths: Path) -> MissingKeyError:
    """Return the error for rows that have none of `paths`."""
    wanted = " or ".join(map(show_key, paths))
    return MissingKeyError(
        f"the rows have no tensor under {wanted}. The stored keys are {_stored_keys(storage)}"
    )


def _stored_keys(storage: Storage) -> list[Any]:
    return [as_key(path) for path, _ in walk_leaves(storage.get(0)) if path]


class Reader:
    """Copies what tells episodes apart out of a storage that has rows. It goes in a `Lookup`.

    With `lend`, ids that are offered as `live_ids` are not read.
    """

    def __init__(self, source: Source, storage: Storage, lend: bool = False) -> None:
        self.mode, id_key = source.mode, source.id_key
        live = live_numbers(storage, id_key) if lend and id_key and self.mode == ADJACENT else None
        fits = live is not None and live.dtype == np.int64 and live.flags.carray
        self.live_ids = live if fits else None
        """The stored ids, if a table can use them in place of a copy."""
        self.copies_ids = id_key is not None and not fits
        self.checksum = zlib.crc32(repr((*source, fits)).encode())
        """Tells other processes whether a table was made from the same keys."""
        self._ids = None if id_key is None or fits else _one_per_row(storage, id_key)
        self._steps = None if source.step_key is None else _one_per_row(storage, source.step_key)
        self._ends = [_one_per_row(storage, path) for path in source.end_keys]
        if self._steps is not None and self._steps(_FIRST_ROW).dtype.kind not in "iu":
            raise TypeError(f"step_key must hold integers, got {self._steps(_FIRST_ROW).dtype}")

    def read(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ids, end flags and step numbers of some slots, each empty if not in use."""
        ids, ends, steps = _NO_NUMBERS, _NO_FLAGS, _NO_NUMBERS
        if not len(slots):
            return ids, ends, steps
        if self._ids is not None:
            ids = as_ids(self._ids(slots))
        for read in self._ends:
            flags = read(slots).astype(np.bool_, copy=False)
            ends = flags if ends is _NO_FLAGS else ends | flags
        if self._steps is not None:
            steps = self._steps(slots).astype(np.int64, copy=False)
        return ids, ends, steps


def _one_per_row(storage: Storage, path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that reads a key with one value in each row, as a flat array."""
    live = live_numbers(storage, path)
    if live is not None:
        return live.__getitem__
    first = copied_column(storage, path, _FIRST_ROW)
    if first.size != 1:
        raise RuntimeError(
            f"{show_key(path)} must hold one value per row to tell episodes apart, but has shape "
            f"{list(first.shape[1:])}. If rows are whole trajectories or several environments, "
            "give the storage a matching ndim."
        )
    return lambda slots: copied_column(storage, path, slots).ravel()


def as_ids(values: np.ndarray) -> np.ndarray:
    """Return int64 that are equal just where `values` are."""
    if values.dtype.kind == "f":
        return (values.astype(np.float64) + 0.0).view(np.int64)  # The sum turns -0.0 into 0.0.
    return values.astype(np.int64, copy=False)
