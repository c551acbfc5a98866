"""What a folder from TorchRL's `dumps` holds, checked and ready to read."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tensorreplay.datasets import memmaps
from tensorreplay.datasets.arrays import spans
from tensorreplay.datasets.errors import DatasetError
from tensorreplay.datasets.memmaps import Stored, read_json
from tensorreplay.errors import MAX_DEPTH


def is_dump(path: Path) -> bool:
    """Tell whether TorchRL saved a buffer, or only its storage, in `path`."""
    return (path / "buffer_metadata.json").is_file() or (path / "storage_metadata.json").is_file()


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report a description that lacks an entry, or has one of the wrong type, as damage."""
    try:
        yield
    except DatasetError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise DatasetError(f"a JSON file in {path} is damaged: {error!r}") from error


def open_dump(path: Path) -> Dump:
    """Open and check the whole folder."""
    if not (path / "buffer_metadata.json").is_file():
        return Dump(path, path / "sampler", path / "writer")
    dump = Dump(path / "storage", path / "sampler", path / "writer")
    dump.settings = read_json(path / "buffer_metadata.json")
    for name in ("batch_size", "consume_after_n_samples", "sample_calls", "sampled_items"):
        if dump.settings.get(name) is not None:
            _count(dump.settings, name, path / "buffer_metadata.json")
    if (path / "rng_state").is_dir():
        with parsing(path / "rng_state"):
            entry = read_json(path / "rng_state" / "meta.json")["rng_state"]
            file = path / "rng_state" / "rng_state.memmap"
            dump.rng_state = (
                memmaps.raw_array(file, entry["shape"], entry["dtype"]).mapped().clone()
            )
    return dump


def _count(found: dict[str, Any], name: str, path: Path) -> int:
    value = found.get(name)
    if type(value) is not int or not 0 <= value < 2**63:
        raise DatasetError(f"{path} is damaged: {name} is {value!r}")
    return value


class Dump:
    """One saved buffer: `members` if it is an ensemble, else `rows` unless it is empty.

    `steps` and `cursor` count along the first dimension, and `lanes` are the storage's others.
    """

    def __init__(self, storage: Path, sampler: Path, writer: Path, depth: int = 0) -> None:
        self.folder, self.sampler_folder = storage, sampler
        self.settings: dict[str, Any] = {}
        self.rng_state: torch.Tensor | None = None
        self.members: list[Dump] = []
        self.rows: Stored | None = None
        self.masses: Stored | None = None
        self.lanes: tuple[int, ...] = ()
        self.steps = self.cursor = self.write_count = self.shift = 0
        self.writer: dict[str, Any] = {}
        self.sampler: dict[str, Any] = {}
        with parsing(storage):
            if (storage / "storage_metadata.json").exists():
                self._open_writer(writer)
                self._open_rows()
            elif depth and not storage.exists():
                self._open_writer(writer)
            else:
                self._open_members(writer, depth)
        with parsing(sampler):
            self._open_sampler()

    def _open_members(self, writer: Path, depth: int) -> None:
        storage, listed = self.folder, self.folder / "metadata.json"
        if (storage / "data_indices.json").exists() or any(storage.glob("*.h5")):
            raise DatasetError(
                f"{storage} was written by a compressed storage or by H5StorageCheckpointer, which "
                "is not supported. In TorchRL, copy the rows to a LazyMemmapStorage and save that."
            )
        empty = read_json(listed)["empty_members"] if listed.exists() else []
        numbered = [int(path.name) for path in storage.glob("*") if path.name.isdecimal()]
        if depth >= MAX_DEPTH or not (empty or numbered):
            raise DatasetError(f"{storage / 'storage_metadata.json'} is missing")
        present = {*empty, *numbered}
        written = {int(path.name) for path in writer.glob("*") if path.name.isdecimal()}
        missing = (set(range(len(present))) | written) - present
        if missing:
            raise DatasetError(f"{storage / str(min(missing))} is missing")
        for number in range(len(present)):
            name = str(number)
            # A member that has been emptied may have left an earlier save's rows behind.
            rows = storage / (f"{name}-empty" if number in empty else name)
            self.members.append(Dump(rows, self.sampler_folder / name, writer / name, depth + 1))

    def _open_writer(self, folder: Path) -> None:
        path = folder / "metadata.json"
        if folder.exists():
            self.writer = read_json(path)
            self.cursor = _count(self.writer, "cursor", path)
            if "write_count" in self.writer:
                self.write_count = _count(self.writer, "write_count", path)

    def _open_rows(self) -> None:
        path = self.folder / "storage_metadata.json"
        meta = read_json(path)
        length = _count(meta, "len", path)
        if not length:
            return
        if meta["is_pytree"]:
            rows = memmaps.open_pytree(self.folder, meta["metadata"])
        elif (self.folder / "is_full").is_dir() and (self.folder / "shift").is_dir():
            rows = memmaps.open_flattened(self.folder, length)
            if length == rows.shape[0]:
                self.shift = int(read_json(self.folder / "shift" / "meta.json")["data"]) % length
        else:
            rows = memmaps.open_tensordict(self.folder)
        self.rows, self.lanes = rows, self._lanes(rows.shape, length)
        self.steps, rest = divmod(length, math.prod(self.lanes))
        if rest or self.steps > rows.shape[0] or self.cursor > rows.shape[0]:
            raise DatasetError(
                f"{path} is damaged: {length} rows with the cursor at {self.cursor} do not fit "
                f"arrays of {list(rows.shape)}"
            )
        ring = self.steps == rows.shape[0] and "rank_key" not in self.writer
        self.cursor = self.cursor % self.steps if ring else 0

    def _lanes(self, shape: tuple[int, ...], length: int) -> tuple[int, ...]:
        """Work out `ndim`, which is not saved: the length counts rows, and the cursor steps."""
        wrapped = length == shape[0] and self.write_count >= length
        for ndim in range(2, len(shape) + 1):
            width = math.prod(shape[1:ndim])
            filling = length == self.cursor * width and not wrapped
            if width > 1 and (filling or length == shape[0] * width):
                return shape[1:ndim]
        return ()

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
        if self.steps and self.sampler["alpha"]:
            file = self.sampler_folder / "sumtree.memmap"
            self.masses = memmaps.raw_array(file, [self.steps, *self.lanes], "float64")
            for start, stop in spans(0, self.steps, self.masses.row_bytes):
                if not (self.priorities(start, stop) < math.inf).all():
                    raise DatasetError(f"{file} is damaged: it holds an impossible priority")

    def priorities(self, start: int, stop: int) -> torch.Tensor:
        """Return the priorities behind the saved masses, (priority + eps) ** alpha."""
        assert self.masses is not None
        masses = self.masses.read(start, stop).reshape(-1)
        priorities = (masses ** (1 / self.sampler["alpha"]) - self.sampler["eps"]).clamp(min=0)
        return priorities.masked_fill(masses < 0, math.nan)  # type: ignore[no-any-return]

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, int, Any]]:
        """Yield the rows of a run of slots, piece by piece, with each piece's own run."""
        assert self.rows is not None
        shift = self.shift
        for first, last in ((start, min(stop, shift)), (max(start, shift), stop)):
            for a, b in spans(first, last, self.rows.row_bytes):
                place = (a - shift) % self.steps
                yield a, b, self.rows.read(place, place + b - a)
