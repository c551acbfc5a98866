"""The one rule for where episodes end, and the stored keys that it goes by.

Steps follow each other in a stream: a lane, an environment id, or an episode id. A step continues
the one before it, unless that has an end flag or was ended by `end_episodes`, or it has `is_init`
or another episode id itself.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.arena import CPU
from tensorreplay.journal import ENDED
from tensorreplay.kernels.episodes.table import ADJACENT, ARRIVAL, BEGIN, END, FENCE, NUMBERED
from tensorreplay.schema import NestedKey, Path, as_key, as_path, show_key
from tensorreplay.schema.batches import walk_leaves
from tensorreplay.schema.transfers import fetch_all, send
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import BY_ID, DONE, END_NAMES, ENV_IDS, EPISODE_IDS, IS_INIT, NEXT
from tensorreplay.storages.lookup import copied_column, live_numbers

STEP: Path = ("step_count",)
_FIRST_ROW = np.zeros(1, np.int64)
_NO_NUMBERS, _NO_FLAGS = np.zeros(0, np.int64), np.zeros(0, np.uint8)
BARE_IDS: Path = ("traj_ids",)
"""Also holds episode ids by default, except for TorchRL's slices of adjacent rows."""
END_FLAGS: tuple[Path, ...] = tuple((NEXT, name) for name in END_NAMES)
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BEGIN, _MARK_BITS = np.array(BEGIN, np.uint8), np.array([0, END, FENCE], np.uint8)


class Source(NamedTuple):
    """The keys of a `Boundaries` that one storage holds."""

    mode: int
    id_key: Path | None
    """Holds what rows are followed by, or if `ADJACENT` what tells episodes apart."""
    end_keys: tuple[Path, ...]
    label_key: Path | None
    """Holds step numbers if `NUMBERED`, and else the episode ids within an environment's rows."""
    inits: bool
    marks: bool


class Boundaries(NamedTuple):
    """A definition of episodes. Without any key, only `end_episodes` ends one."""

    id_keys: tuple[Path, ...] = ()
    """The first that is stored holds episode ids."""
    end_keys: tuple[Path, ...] = ()
    """A row ends its episode if any that is stored is set."""
    both: bool = False
    """Whether flags count even where adjacent rows have ids. TorchRL's slices say no."""
    required: tuple[Path, ...] = ()
    fragmented: bool | None = False
    """Whether an episode's rows may lie apart. None: if a flat storage has ids."""
    step_key: Path | None = None
    """Orders the rows of a fragmented episode if it is stored. Else they go as written."""
    endless: bool = False
    """Whether not even `end_episodes` counts."""
    spare_ids: tuple[Path, ...] = ()
    """The `id_keys` of rows that have none of `end_keys`."""

    @classmethod
    def of_slices(
        cls,
        traj_key: NestedKey | None = None,
        end_key: NestedKey | None = None,
        end_keys: Sequence[NestedKey] | None = None,
        fragmented: bool = False,
        step_key: NestedKey | None = STEP,
    ) -> Boundaries:
        """Ids if there are any, and else end flags. A key that is named alone has to be there."""
        step = as_path(step_key) if fragmented and step_key is not None else None
        named = () if step is None or step == STEP else (step,)
        ends: tuple[Path, ...] = () if end_key is None else (as_path(end_key),)
        if end_keys is not None and not (ends := tuple(map(as_path, end_keys))):
            raise ValueError("end_keys must name at least one key")
        if traj_key is not None:
            ids = (as_path(traj_key),)
            return cls(ids, ends, False, named if ends else ids + named, fragmented, step)
        if not ends:
            return cls(EPISODE_IDS, (DONE,), False, named, fragmented, step)
        spare = () if end_keys is None else EPISODE_IDS
        return cls((), ends, False, named, fragmented, step, spare_ids=spare)

    @classmethod
    def of_views(
        cls,
        traj_key: NestedKey | None,
        done_key: NestedKey,
        fragmented: bool | None,
        siblings: bool = True,
    ) -> Boundaries:
        """Ids and end flags together. `siblings` adds `terminated` and `truncated`."""
        ids = EPISODE_IDS if traj_key is None else (as_path(traj_key),)
        done = as_path(done_key)
        others = [(*done[:-1], name) for name in END_NAMES[1:] if siblings]
        required = (*(() if traj_key is None else ids), *(() if done == DONE else (done,)))
        return cls(ids, (done, *others), True, required, fragmented)

    def find(self, storage: Storage, streams: bool = True) -> Source:
        """Look the keys up in a storage that has rows. `streams` follows environment ids."""
        for path in self.required:
            require(storage, path)
        if self.spare_ids and not any(holds(storage, path) for path in self.end_keys):
            return self._replace(id_keys=self.spare_ids, spare_ids=()).find(storage, streams)
        streams = streams and has_streams(storage)
        keyed, marks = bool(self.id_keys or self.end_keys), ENDED in storage.journal.marks
        id_key = next((path for path in self.id_keys if holds(storage, path)), None)
        usual = self.id_keys == EPISODE_IDS and (self.both or self.fragmented or streams)
        if id_key is None and usual and holds_one(storage, BARE_IDS):
            id_key = BARE_IDS
        ends = self.end_keys if self.both or id_key is None else ()
        ends = tuple(path for path in ends if holds(storage, path))
        if self.id_keys and not self.both and (streams or self.fragmented):
            ends += tuple(p for p in END_FLAGS if p not in ends and holds_one(storage, p))
        if id_key is not None and storage.about.get(BY_ID):
            ends = tuple(path for path in ends if path not in END_FLAGS)
        if id_key is None and not ends and keyed and not marks:
            raise missing(storage, *self.id_keys, *self.end_keys)
        # Writing a slice back stores its flags, which must not cut up what the ids hold together.
        flagged = keyed and (id_key is None or self.both or streams or self.fragmented)
        resets = bool(flagged and holds(storage, IS_INIT)), marks and not self.endless
        if streams:
            return Source(ARRIVAL, ENV_IDS, ends, id_key, *resets)
        if self.fragmented and id_key is None:
            raise RuntimeError(
                "fragmented=True needs episode ids under traj_key: end flags alone cannot tell "
                f"interleaved episodes apart. The stored keys are {_stored_keys(storage)}"
            )
        apart = storage.ndim == 1 if self.fragmented is None else self.fragmented
        if not apart or id_key is None:
            return Source(ADJACENT, id_key, ends, None, *resets)
        if self.step_key is not None and holds(storage, self.step_key):
            return Source(NUMBERED, id_key, ends, self.step_key, *resets)
        return Source(ARRIVAL, id_key, ends, None, *resets)


class MissingKeyError(KeyError, RuntimeError):
    """Rows lack a key that tells episodes apart. TorchRL raises either of the two bases."""

    def __str__(self) -> str:
        return str(self.args[0])


class KeylessError(MissingKeyError, TypeError):
    """Rows have no keys at all, for which TorchRL raises a TypeError too."""


def first_of(storage: Storage, path: Path) -> torch.Tensor:
    """Return a key of the first row, which shows its form."""
    return storage.read_column(path, torch.from_numpy(_FIRST_ROW))


def holds(storage: Storage, path: Path) -> bool:
    """Tell whether the rows of a storage, which has some, have a tensor under `path`."""
    try:
        first_of(storage, path)
    except (KeyError, TypeError, IndexError):
        return False
    return True


def holds_one(storage: Storage, path: Path) -> bool:
    """Tell whether that tensor is there, and has one value in each row."""
    if not holds(storage, path):
        return False
    first = first_of(storage, path)
    return isinstance(first, torch.Tensor) and first.numel() == 1


def has_streams(storage: Storage) -> bool:
    """Tell whether the rows of a storage, which has some, are followed by environment id."""
    return storage.ndim == 1 and holds_one(storage, ENV_IDS)


def require(storage: Storage, path: Path, option: str = "") -> None:
    """Refuse a storage whose rows have no tensor under `path`."""
    if not holds(storage, path):
        raise missing(storage, path, option=option)


def missing(storage: Storage, *paths: Path, option: str = "") -> MissingKeyError:
    """Return the error for rows that have none of `paths`, which the argument `option` names."""
    wanted = " or ".join(map(show_key, paths)) + f", the {option}" * bool(option)
    problem = f"the rows have no tensor under {wanted}"
    if not (stored := _stored_keys(storage)):
        return KeylessError(f"{problem}, nor any key: store TensorDicts, as in a LazyTensorStorage")
    return MissingKeyError(f"{problem}. The stored keys are {stored}")


def _stored_keys(storage: Storage) -> list[Any]:
    return [as_key(path) for path, _ in walk_leaves(storage.get(0)) if path]


class Keys(NamedTuple):
    """What tells the episodes of some rows apart, on their device. None if it is not in use."""

    ids: torch.Tensor | None
    labels: torch.Tensor | None
    inits: torch.Tensor | None
    ends: list[torch.Tensor]


class Reader:
    """Copies what tells episodes apart out of a storage that has rows. It goes in a `Lookup`.

    With `lend`, what is offered as `live_ids` or `live_labels` is not read.
    """

    def __init__(self, source: Source, storage: Storage, lend: bool = False) -> None:
        self.mode, id_key, label_key = source.mode, source.id_key, source.label_key
        self.live_ids = _lent(storage, id_key) if lend and self.mode == ADJACENT else None
        """The stored ids, if a table can use them in place of a copy."""
        self.live_labels = _lent(storage, label_key) if lend else None
        lent = self.live_ids is not None, self.live_labels is not None
        self.copies_ids = id_key is not None and not lent[0]
        self.copies_labels = label_key is not None and not lent[1]
        self.checksum = zlib.crc32(repr((*source, lent)).encode())
        """Tells other processes whether a table was made from the same keys."""
        self._ids = None if id_key is None or lent[0] else one_per_row(storage, id_key)
        self._labels = None if label_key is None or lent[1] else one_per_row(storage, label_key)
        self._ends = [one_per_row(storage, path) for path in source.end_keys]
        self._inits = _inits(storage) if source.inits else None
        self._journal = storage.journal if source.marks else None
        self.reads_marks = source.marks
        self._source, self._storage = source, storage
        self._packs = storage.grid.device != CPU and storage.current_columns() is not None
        if self.mode == NUMBERED and self._labels is not None:
            dtype = self._labels(_FIRST_ROW).dtype
            if dtype.kind not in "iu":
                raise TypeError(f"step_key must hold integers, got {dtype}")

    def read(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ids, `Table.ends` and labels of some slots, each empty if not in use."""
        ids, ends, labels = _NO_NUMBERS, _NO_FLAGS, _NO_NUMBERS
        if not len(slots):
            return ids, ends, labels
        if self._packs:
            ids, ends, labels = self._fetch(slots)
        else:
            if self._ids is not None:
                ids = as_ids(self._ids(slots))
            for read in self._ends:
                flags = read(slots).astype(np.bool_, copy=False).view(np.uint8)
                ends = flags if ends is _NO_FLAGS else ends | flags
            if self._inits is not None:
                flags = self._inits(slots).astype(np.bool_, copy=False).view(np.uint8) * _BEGIN
                ends = flags if ends is _NO_FLAGS else ends | flags
            if self._labels is not None:
                labels = as_ids(self._labels(slots))
        if self._journal is not None:
            flags = _MARK_BITS.take(self._journal.marks[ENDED][slots], mode="clip")
            ends = flags if ends is _NO_FLAGS else ends | flags
        return ids, ends, labels

    def _fetch(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Read stored keys from a device in one copy, which is one wait."""
        keys = self.gather(send(slots, self._storage.grid.device))
        used = [each for each in (*keys[:3], *keys.ends) if each is not None]
        arrived = (each.numpy() for each in fetch_all(used))
        ids, labels = (_NO_NUMBERS if key is None else as_ids(next(arrived)) for key in keys[:2])
        flags = [] if keys.inits is None else [next(arrived).view(np.uint8) * _BEGIN]
        flags += [each.view(np.uint8) for each in arrived]
        return ids, np.bitwise_or.reduce(flags) if flags else _NO_FLAGS, labels

    def gather(self, slots: torch.Tensor) -> Keys:
        """Return the stored keys of slots on a device, in their shape and without a wait."""
        source, flat, inits = self._source, slots.reshape(-1), None
        read = self._storage.read_column
        if source.inits and (flags := read(IS_INIT, flat).bool()).numel():
            flags = flags.reshape(*slots.shape, -1)
            inits = flags[..., 0] if flags.shape[-1] == 1 else flags.all(-1)
        ids, labels = (
            None if path is None else _comparable(read(path, flat)).reshape(slots.shape)
            for path in (source.id_key, source.label_key)
        )
        ends = [read(path, flat).bool().reshape(slots.shape) for path in source.end_keys]
        return Keys(ids, labels, inits, ends)

    def gather_ids(self, slots: torch.Tensor) -> torch.Tensor:
        """Return only the ids that rows are followed by."""
        assert self._source.id_key is not None
        return _comparable(self._storage.read_column(self._source.id_key, slots)).reshape(-1)


def _comparable(values: torch.Tensor) -> torch.Tensor:
    """Do for a tensor what `as_ids` does, in the signed integers that every device has."""
    values = values + 0.0 if values.is_floating_point() else values
    wanted = _SIGNED[values.element_size()]
    return values if values.dtype in (wanted, torch.uint8) else values.view(wanted)


def _lent(storage: Storage, path: Path | None) -> np.ndarray | None:
    live = None if path is None else live_numbers(storage, path)
    return live if live is not None and live.dtype == np.int64 and live.flags.carray else None


def _inits(storage: Storage) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that reads `is_init`. Of several values in a row, all must be set."""
    live = live_numbers(storage, IS_INIT)
    if live is not None:
        return live.__getitem__

    def read(slots: np.ndarray) -> np.ndarray:
        try:
            flags = copied_column(storage, IS_INIT, slots).reshape(len(slots), -1)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            if storage.current_columns() is not None or len(slots) == 1:  # It is no tensor.
                return np.zeros(len(slots), np.bool_)
            return np.concatenate([read(one) for one in slots[:, None]])  # A list's rows differ.
        return np.all(flags, 1) & (flags.size > 0)

    return read


def one_per_row(storage: Storage, path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that reads a key with one value in each row, as a flat array."""
    live = live_numbers(storage, path)
    if live is not None:
        return live.__getitem__
    first = first_of(storage, path)
    if first.numel() != 1:
        raise RuntimeError(
            f"Expected the end-of-trajectory signal to be {storage.ndim}-dimensional: "
            f"{show_key(path)} must hold one value per row, but has shape {list(first.shape[1:])}. "
            "If rows are whole trajectories or several environments, give the storage a matching "
            "ndim."
        )
    return lambda slots: copied_column(storage, path, slots).ravel()


def as_ids(values: np.ndarray) -> np.ndarray:
    """Return int64 that are equal just where `values` are."""
    if values.dtype.kind == "f":
        return (values.astype(np.float64) + 0.0).view(np.int64)  # The sum turns -0.0 into 0.0.
    return values.astype(np.int64, copy=False)
