"""What a folder from TorchRL's `dumps` holds, checked and ready to read.

The flat, nested and H5 checkpointers save the same arrays. Each environment's steps follow each
other, oldest first. An array that `next` also has gets one more row after each episode's end.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.datasets import hdf5, memmaps
from tensorreplay.datasets.errors import DatasetError, blaming, warn
from tensorreplay.datasets.memmaps import Keep, Stored, file_of, raw_array, read_json
from tensorreplay.datasets.tables.arrays import Key, Lazy, Table, spans
from tensorreplay.datasets.tables.episodes import joined
from tensorreplay.datasets.tables.roles import Reading
from tensorreplay.ensemble import ReplayBufferEnsemble
from tensorreplay.errors import MAX_DEPTH
from tensorreplay.kernels.contract import MAX_MASS
from tensorreplay.storages.labels import END_NAMES

_NOTES = ("_storage_shape", "shift", "is_full")
_SETTINGS, _DESCRIPTION = "buffer_metadata.json", "storage_metadata.json"


Flat = tuple[Stored, int, int]
"""Rows in time order, how many there are, and the slot that the first was in."""


def open_folder(folder: Path, length: int, keep: Keep) -> Flat:
    """Open the folder of the flat or the nested checkpointer."""
    shape, shift = (read_json(folder / name / "meta.json")["data"] for name in _NOTES[:2])
    return _unflattened(dict(_leaves(folder, (), keep)), tuple(shape), length, shift, keep)


def open_h5(path: Path, keep: Keep) -> Flat | None:
    """Open the H5 checkpointer's file, for as long as its rows are kept. None if it has none."""
    file = hdf5.open_hdf5(path, contextlib.ExitStack())
    length, episodes = int(file["_len"][()]), hdf5.episodes_in(file)
    if not length or episodes is None:
        return None

    def wanted(name: str) -> Table:
        arrays = episodes.arrays(name)
        return Reading().kept(
            {k: array for k, array in arrays.items() if not array.fault or keep(k)}
        )

    first = wanted(episodes.names[0])
    sizes = np.array([[each[key].rows for key in first] for each in map(wanted, episodes.names)])
    arrays = {
        key: _as_stored(joined(episodes, episodes.names, key, own, array.shape[1:], array.dtype))
        for (key, array), own in zip(first.items(), sizes.T, strict=True)
    }
    shape = tuple(file["_storage_shape"][()].tolist())
    return _unflattened(arrays, shape, length, int(file["shift"][()]), keep)


def _as_stored(array: Lazy) -> Stored:
    return Stored(
        array.shape, array.row_bytes, lambda a, b: torch.from_numpy(array.read(a, b)), None
    )


def _leaves(folder: Path, above: Key, keep: Keep) -> Iterator[tuple[Key, Stored]]:
    """Yield excluded arrays too, as `next` may come from them, unless they are damaged."""
    for key, entry in read_json(folder / "meta.json").items():
        if not isinstance(entry, dict) or (key in _NOTES and not above):
            continue
        try:
            if "dtype" in entry:
                nested, file = entry.get("is_nested"), file_of(folder, key, ".memmap")
                shape = _nested_shape(folder, key, entry) if nested else entry["shape"]
                yield (*above, key), raw_array(file, shape, entry["dtype"])
            elif entry.get("type") == "TensorDict" and len(above) < MAX_DEPTH:
                yield from _leaves(file_of(folder, key), (*above, key), keep)
            else:
                raise DatasetError(f"{key!r} in {folder} is not a plain array")
        except DatasetError:
            if keep((*above, key)):
                raise


def _nested_shape(folder: Path, key: str, entry: Any) -> list[int]:
    """Return the shape of a nested tensor's episodes, end to end."""
    shapes = memmaps.mapped(
        raw_array(file_of(folder, key, ".shape.memmap"), entry["shape"], "int64")
    )
    return [int(shapes[:, 0].sum()), *shapes[0, 1:].tolist()]


def _unflattened(
    arrays: dict[Key, Stored], shape: tuple[int, ...], length: int, shift: int, keep: Keep
) -> Flat:
    capacity, width = math.prod(shape), math.prod(shape[1:])
    if arrays[("done",)].shape[0] < capacity:
        raise ValueError(f"it declares {capacity} rows, which its arrays do not hold")
    firsts, steps = range(0, capacity, shape[0]), length // width
    done, found = arrays[("done",)], [np.array(firsts) + steps - 1]
    for first in firsts:
        for start, stop in spans(first, first + steps, done.row_bytes):
            found.append(start + np.flatnonzero(done.read(start, stop).reshape(-1).numpy()))
    ends = np.unique(np.concatenate(found))
    if any(array.shape[0] not in (capacity, capacity + len(ends)) for array in arrays.values()):
        raise ValueError("its arrays do not fit its episodes")

    kept = {
        key: (array, [place for place in _places(key, array.shape[0] > capacity) if keep(place)])
        for key, array in arrays.items()
    }

    def read_run(start: int, stop: int) -> TensorDict:
        rows, now = TensorDict(batch_size=[stop - start]), np.arange(start, stop)
        now += np.searchsorted(ends, now)
        for key, (array, places) in kept.items():
            if places and array.shape[0] > capacity:
                block = array.read(int(now[0]), int(now[-1]) + 2)
                for place in places:
                    rows[place] = block[now - now[0] + (place != key)]
            elif places:
                values = array.read(start, stop)
                for place in places:
                    is_stale = place == key and key[0] in END_NAMES
                    rows[place] = torch.zeros_like(values) if is_stale else values
        return rows

    def read(start: int, stop: int) -> Any:
        runs: list[Any] = [read_run(first + start, first + stop) for first in firsts]
        return torch.stack(runs, 1).reshape(stop - start, *shape[1:]) if shape[1:] else runs[0]

    row_bytes = 3 * width * sum(array.row_bytes for array in arrays.values())
    return Stored(shape, row_bytes, read, None), length, shift % steps


def _places(key: Key, has_finals: bool) -> list[Key]:
    """Return where in a step an array's values go."""
    if key == ("reward",):
        return [("next", *key)]
    return [key, ("next", *key)] if has_finals or key[0] in END_NAMES else [key]


def is_dump(path: Path) -> bool:
    """Tell whether TorchRL saved a buffer, or only its storage, in `path`."""
    return (path / _SETTINGS).is_file() or (path / _DESCRIPTION).is_file()


def members_of(buffer: object) -> list[ReplayBuffer]:
    """Return an ensemble's members. Anything else has none."""
    return list(buffer.members.values()) if isinstance(buffer, ReplayBufferEnsemble) else []


def open_dump(path: Path, reading: Reading, target: object = None) -> Dump:
    """Open and check the whole folder. A `target` buffer settles an `ndim` that is in doubt."""
    if reading != Reading(exclude=reading.exclude):
        raise DatasetError(
            f"{path} is TorchRL's, whose rows are read as they were saved. Of the options for "
            "reading, it only takes exclude."
        )
    seen: set[Key] = set()

    def keep(key: Key) -> bool:
        seen.add(key)
        return not reading.excludes(key)

    is_buffer = (path / _SETTINGS).is_file()
    dump = Dump(
        path / "storage" if is_buffer else path, path / "sampler", path / "writer", keep, target
    )
    dump.path = path
    reading.check_excluded(seen)
    dump.settings = read_json(path / _SETTINGS) if is_buffer else {}
    for name in ("batch_size", "consume_after_n_samples", "sample_calls", "sampled_items"):
        if dump.settings.get(name) is not None:
            _count(dump.settings, name, path / _SETTINGS)
    if (path / "rng_state").is_dir():
        dump.generator = _generator(path / "rng_state")
    return dump


def _generator(folder: Path) -> torch.Generator | None:
    meta = read_json(folder / "meta.json")
    if meta.get("device") != "cpu":
        warn(f"{folder} is an accelerator's generator, and is not restored.")
        return None
    with blaming(folder):
        entry = meta["rng_state"]
        state = raw_array(folder / "rng_state.memmap", entry["shape"], entry["dtype"])
        return torch.Generator().set_state(state.read(0, state.shape[0]))


def _count(found: dict[str, Any], name: str, path: Path) -> int:
    value = found.get(name)
    if type(value) is not int or not 0 <= value < 2**63:
        raise DatasetError(f"{path} is damaged: {name} is {value!r}")
    return value


class Dump:
    """One saved buffer: `members` if it is an ensemble, else `rows` unless it is empty.

    `steps` and `cursor` count along the first dimension, and `lanes` are the storage's others.
    """

    def __init__(
        self, storage: Path, sampler: Path, writer: Path, keep: Keep, target: object, depth: int = 0
    ) -> None:
        self.path, self.folder, self.sampler_folder = storage, storage, sampler
        self._keep, self._target = keep, target
        self.settings: dict[str, Any] = {}
        self.generator: torch.Generator | None = None
        self.members: list[Dump] = []
        self.rows: Stored | None = None
        self.masses: Stored | None = None
        self.lanes: tuple[int, ...] = ()
        self.steps = self.cursor = self.write_count = self._saved_cursor = self._shift = 0
        self.highest = 1.0
        self.writer: dict[str, Any] = {}
        self.sampler: dict[str, Any] = {}
        with blaming(storage):
            if (storage / _DESCRIPTION).exists() or any(storage.glob("*.h5")):
                self._open_writer(writer)
                self.open_rows(keep)
            elif depth and not storage.exists():
                self._open_writer(writer)
            else:
                self._open_members(writer, depth)
        with blaming(sampler):
            self._open_sampler()

    @property
    def capacity(self) -> int:
        """The saved capacity, the largest of an ensemble's, or 0 for an empty buffer."""
        if self.rows is not None:
            return self.rows.shape[0] * math.prod(self.lanes)
        return max((member.capacity for member in self.members), default=0)

    def only(self, keys: Collection[Key]) -> Dump:
        """Return this dump with no other keys in its rows."""
        light = copy.copy(self)
        light.open_rows(lambda key: any(wanted[: len(key)] == key for wanted in keys))
        return light

    def _open_members(self, writer: Path, depth: int) -> None:
        storage, listed = self.folder, self.folder / "metadata.json"
        if (storage / "data_indices.json").exists():
            raise DatasetError(
                f"{storage} was written by a CompressedListStorage, whose codec is not "
                "saved. In TorchRL, copy the rows to a LazyMemmapStorage and save that."
            )
        empty = read_json(listed)["empty_members"] if listed.exists() else []
        numbered = [int(path.name) for path in storage.glob("*") if path.name.isdecimal()]
        if depth >= MAX_DEPTH or not (empty or numbered):
            raise DatasetError(f"{storage / _DESCRIPTION} is missing")
        present = {*empty, *numbered}
        written = {int(path.name) for path in writer.glob("*") if path.name.isdecimal()}
        missing = (set(range(len(present))) | written) - present
        if missing:
            raise DatasetError(f"{storage / str(min(missing))} is missing")
        targets = dict(enumerate(members_of(self._target)))
        for number in range(len(present)):
            name = str(number)
            # A member that has been emptied may have left an earlier save's rows behind.
            rows = storage / (f"{name}-empty" if number in empty else name)
            folders = (rows, self.sampler_folder / name, writer / name)
            self.members.append(Dump(*folders, self._keep, targets.get(number), depth + 1))

    def _open_writer(self, folder: Path) -> None:
        path = folder / "metadata.json"
        if folder.exists():
            self.writer = read_json(path)
            self._saved_cursor = _count(self.writer, "cursor", path)
            if "write_count" in self.writer:
                self.write_count = _count(self.writer, "write_count", path)

    def open_rows(self, keep: Keep) -> None:
        """Find the saved arrays, with the keys that pass `keep`."""
        path = self.folder / _DESCRIPTION
        if not path.exists():
            self._take_flat(open_h5(min(self.folder.glob("*.h5")), keep))
            return
        meta = read_json(path)
        length = _count(meta, "len", path)
        if not length:
            return
        if meta["is_pytree"]:
            rows = memmaps.open_pytree(self.folder, meta["metadata"], keep)
        elif all((self.folder / name).is_dir() for name in _NOTES):
            self._take_flat(open_folder(self.folder, length, keep))
            return
        else:
            rows = memmaps.open_tensordict(self.folder, keep)
        self._take(rows, self._lanes(rows.shape, length), length)

    def _take_flat(self, flat: Flat | None) -> None:
        if flat is not None:
            rows, length, self._shift = flat
            self._take(rows, rows.shape[1:], length)

    def _take(self, rows: Stored, lanes: tuple[int, ...], length: int) -> None:
        self.rows, self.lanes = rows, lanes
        self.steps, rest = divmod(length, math.prod(lanes))
        if rest or self.steps > rows.shape[0] or self._saved_cursor > rows.shape[0]:
            raise DatasetError(
                f"{self.folder / _DESCRIPTION} is damaged: {length} rows with the cursor at "
                f"{self._saved_cursor} do not fit arrays of {list(rows.shape)}"
            )
        ring = self.steps == rows.shape[0] and "rank_key" not in self.writer
        self.cursor = self._saved_cursor % self.steps if ring else 0

    def _lanes(self, shape: tuple[int, ...], length: int) -> tuple[int, ...]:
        """Work out `ndim`, which is not saved: the length counts rows, and the cursor steps."""
        possible = (self._saved_cursor, shape[0]) if self.writer else range(shape[0] + 1)
        fitting = [
            lanes
            for lanes in (shape[1:ndim] for ndim in range(2, len(shape) + 1))
            if (width := math.prod(lanes)) > 1
            and length % width == 0
            and length // width in possible
        ]
        if not fitting or (length == shape[0] and self.write_count >= length):
            return ()
        if self.write_count or length > shape[0] or (self.writer and length < shape[0]):
            return fitting[0]
        if self._target is None:
            warn(
                f"{self.folder} does not say whether its storage had ndim=1, which is assumed. "
                "Otherwise, build the buffer and call its loads."
            )
        ndim = getattr(getattr(self._target, "storage", None), "ndim", 1)
        return next((each for each in fitting if len(each) == ndim - 1), ())

    def _open_sampler(self) -> None:
        path = self.sampler_folder / "sampler_metadata.json"
        if not (path.exists() or (self.sampler_folder / "sumtree.memmap").exists()):
            return
        meta = read_json(path)
        self.sampler = {name: float(meta[f"_{name}"]) for name in ("alpha", "beta", "eps")}
        highest = meta["_max_priority"]
        highest = highest[0] if isinstance(highest, list) else highest
        self.highest = 1.0 if highest is None else float(highest)
        if not all(0 <= value < math.inf for value in (*self.sampler.values(), self.highest)):
            raise DatasetError(f"{path} is damaged: it holds a negative or non-finite number")
        self._check_priorities(torch.tensor([1.0, self.highest], dtype=torch.float64), path)
        if self.steps and self.sampler["alpha"]:
            file = self.sampler_folder / "sumtree.memmap"
            self.masses = raw_array(file, [self.steps, *self.lanes], "float64")
            for start, stop in spans(0, self.steps, self.masses.row_bytes):
                self._check_priorities(self.priorities(start, stop), file)

    def _check_priorities(self, priorities: torch.Tensor, path: Path) -> None:
        masses = (priorities + self.sampler["eps"]) ** self.sampler["alpha"]
        if not (masses < MAX_MASS).all():
            raise DatasetError(f"{path} is damaged: it holds an impossible priority")

    def priorities(self, start: int, stop: int) -> torch.Tensor:
        """Return the priorities behind the saved masses, (priority + eps) ** alpha."""
        assert self.masses is not None
        masses = self.masses.read(start, stop).reshape(-1)
        priorities = (masses ** (1 / self.sampler["alpha"]) - self.sampler["eps"]).clamp(min=0)
        return priorities.masked_fill(masses < 0, math.nan)

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, int, Any]]:
        """Yield the rows of a run of slots, piece by piece, with each piece's own run."""
        assert self.rows is not None
        shift = self._shift
        for first, last in ((start, min(stop, shift)), (max(start, shift), stop)):
            for a, b in spans(first, last, self.rows.row_bytes):
                place = (a - shift) % self.steps
                yield a, b, self.rows.read(place, place + b - a)
