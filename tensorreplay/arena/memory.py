"""The places that an arena's host arrays can live in: RAM and memory-mapped files."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import math
import mmap
import os
import re
import secrets
import shutil
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.arena import leftovers
from tensorreplay.arena.dtypes import carrier
from tensorreplay.arena.limits import free_ram
from tensorreplay.errors import CapacityError, explaining_descriptors

CPU = torch.device("cpu")
_ALWAYS_FITS = 1 << 24
_HUGE_PAGE = 1 << 21
_SMALL_FILE = 1 << 22
"""Bytes up to which a file is first written with zeros: half the cost of a fault for each page."""
_PIECE = 1 << 16
_SMALL = 256
"""The most bytes per row that gain from sharing cache lines."""
_LINE = 64
_BYTE = np.dtype(np.uint8)


class Role(enum.Enum):
    """What an array is for, which decides how much of it a copy needs."""

    STATE = "state"
    """Kept whole."""
    ROWS = "rows"
    """One entry per slot along the first dimension; entries past the length mean nothing."""
    DERIVED = "derived"
    """Recomputed by its owner's `_restored`."""


class ArraySpec(NamedTuple):
    """An array's description. A `dtype` of None means Python objects."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    role: Role = Role.STATE
    device: torch.device = CPU

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (8 if self.dtype is None else self.dtype.itemsize)


Settle = Callable[[bool], None]
"""Given True it puts an array that was set aside back in its place, and given False lets it go."""


def refuse_past(free: int, needed: int, place: str, way_out: str) -> None:
    """Raise a `CapacityError` if `needed` bytes are more than the `free` ones."""
    if needed > free:
        raise CapacityError(
            f"{needed} bytes are needed in {place}, but only {free} are free. {way_out}"
        )


class Memory(ABC):
    """Hands out zeroed host arrays by name."""

    def check_specs(self, specs: dict[str, ArraySpec]) -> None:  # noqa: B027
        """Refuse arrays of a kind that cannot live here."""

    def changed(self, specs: dict[str, ArraySpec], notes: dict[str, Any]) -> None:  # noqa: B027
        """Hear that the arena's arrays or notes are now these."""

    @abstractmethod
    def check_room(self, nbytes: int) -> None:
        """Raise a `CapacityError` unless `nbytes` more bytes fit."""

    @abstractmethod
    def zeros(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return a new array, under a name that is free."""

    def make_special(self, specs: dict[str, ArraySpec]) -> dict[str, np.ndarray]:
        """Return those of `specs` that this memory makes in a way of its own, not by `zeros`."""
        return {}

    def set_aside(self, name: str) -> Settle:
        """Free a name. Any array that had it stays valid for whoever holds it."""
        return _needs_no_settling

    def file_of(self, name: str) -> str | None:
        """Return the file that an array is mapped from, if any."""
        return None


def _needs_no_settling(back: bool) -> None:
    pass


class Ram(Memory):
    """This process's own memory. Pages are only taken when first written."""

    def check_room(self, nbytes: int) -> None:
        if nbytes > _ALWAYS_FITS:
            refuse_past(free_ram(), nbytes, "RAM", "Lower max_size, or use LazyMemmapStorage.")

    def zeros(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _HUGE_PAGE // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
            return np.zeros(shape, dtype)
        # Random reads are bound by address translation, so even a column of flags gets a huge
        # page. The odd offset keeps one slot's leaves out of the same cache set.
        offset = 64 * (zlib.crc32(name.encode(errors="replace")) % 61)
        size = (nbytes + offset + 3 * _HUGE_PAGE // 4) // _HUGE_PAGE * _HUGE_PAGE
        size = max(size, nbytes + offset)
        block = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        start = -np.frombuffer(block, np.uint8).ctypes.data % _HUGE_PAGE
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE, start, size)
        return np.ndarray(shape, dtype, block, start + offset)


class Files(Memory):
    """Memory-mapped files in one folder, a temporary one if `folder` is None.

    Blocks are reserved up front, so that a full disk is an error and not a SIGBUS. The arrays
    named in `minor` stay in RAM while they are small, as a file costs more to make than to fill.
    """

    way_out = "Lower max_size, or choose a scratch_dir on a larger disk."

    def __init__(
        self,
        folder: str | None,
        *,
        existsok: bool = False,
        remove: bool = False,
        minor: Collection[str] = (),
    ) -> None:
        self._minor = frozenset(minor)
        self._folder = None if folder is None else Path(folder).absolute()
        self._existsok = existsok
        self._remove = remove
        self._paths: set[Path] = set()
        self._moved: dict[str, str] = {}
        """The files of the arrays whose usual ones could not be renamed."""
        if remove:  # The first write may come from another thread, which cannot.
            leftovers.catch_termination()

    @property
    def folder(self) -> Path:
        """The folder, made on first use."""
        temporary = self._folder is None
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="tensorreplay-"))
        elif not os.path.isdir(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        if self._remove:
            self._remove = False
            leftovers.remove_with(self, self._folder, self._paths, temporary)
        return self._folder

    def path(self, name: str) -> Path:
        """Return the file of an array."""
        return self.folder / (self._moved.get(name) or _file_name(name))

    def claim(self, path: str) -> None:
        """Count a file that another process made as one of these."""
        self._paths.add(Path(path))

    def holds(self, name: str) -> bool:
        """Tell whether the array called `name` is one of these files."""
        return self.path(name) in self._paths

    def file_of(self, name: str) -> str | None:
        return str(self.path(name)) if self._paths and self.holds(name) else None

    def check_room(self, nbytes: int) -> None:
        folder = self.folder
        with explaining_descriptors():
            taken = not self._existsok and leftovers.files_in(folder)
        if taken:
            raise RuntimeError(
                f"{folder} already holds a memory-mapped storage. "
                "Pass existsok=True to replace it, or choose another scratch_dir."
            )
        self._existsok = True  # From here on, the files that we find are our own.
        refuse_past(shutil.disk_usage(folder).free, nbytes, str(folder), self.way_out)

    def make_special(self, specs: dict[str, ArraySpec]) -> dict[str, np.ndarray]:
        return {
            name: np.zeros(spec.shape, carrier(spec.dtype)[0])
            for name, spec in specs.items()
            if name in self._minor and spec.nbytes <= _HUGE_PAGE // 4
            if spec.dtype is not None
        }

    def zeros(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return np.zeros(shape, dtype)
        path = self.path(name)
        self._paths.add(path)
        with explaining_descriptors(), open(path, "x+b", buffering=0) as file:
            try:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, nbytes)
                else:
                    file.truncate(nbytes)
                for start in range(0, nbytes if nbytes <= _SMALL_FILE else 0, _PIECE):
                    file.write(bytes(min(_PIECE, nbytes - start)))
            except OSError as error:
                self.set_aside(name)(False)
                raise CapacityError(
                    f"{nbytes} bytes are needed in {path.parent}, where "
                    f"{shutil.disk_usage(path.parent).free} are free: {error}. {self.way_out}"
                ) from error
        return map_file(path, shape, dtype)

    def set_aside(self, name: str) -> Settle:
        file = self._moved.get(name) or _file_name(name)
        if self._folder is None or not os.path.exists(os.path.join(self._folder, file)):
            return _needs_no_settling
        path = self.path(name)
        spare, ours = path.with_name(secrets.token_hex(8) + leftovers.SUFFIX), path in self._paths
        try:
            path.rename(spare)
        except PermissionError:  # On Windows a mapped file stays put, so the next gets the name.
            self._moved[name], spare = spare.name, path
        self._paths.discard(path)
        self._paths.add(spare)

        def settle(back: bool) -> None:
            self._paths.discard(spare)
            if not back:
                leftovers.delete(spare)
                return
            if spare != path:
                spare.rename(path)
            self._moved[name] = path.name
            self._paths.update([path] if ours else [])

        return settle

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_paths": set(), "_existsok": True, "_remove": False}

    def remove(self) -> bool:
        """Delete the files, and the folder if that empties it. Tell whether there were any."""
        found = any(map(os.path.exists, self._paths))
        if self._folder is not None:
            leftovers.remove(self._folder, self._paths, os.getpid())
        return found


@functools.lru_cache(maxsize=4096)
def _file_name(name: str) -> str:
    """The digest keeps any two names apart on any disk."""
    hint = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:40]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    return f"{hint}.{digest}{leftovers.SUFFIX}"


def map_file(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a file as an array. Unlike `mmap`, torch keeps no descriptor open for it."""
    size = math.prod(shape) * dtype.itemsize
    if path.stat().st_size < size:  # Torch would make it, or fill it up with zeros.
        raise OSError(f"{path} has been cut short")
    memory = torch.from_file(str(path), shared=True, size=size, dtype=torch.uint8, device=CPU)
    return memory.numpy().view(dtype).reshape(shape)


class _BlockRam(Ram):
    """Joins the arrays whose names begin with `prefix`, if they are allocated together."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def _chosen(self, specs: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
        return {
            name: spec
            for name, spec in specs.items()
            if name.startswith(self._prefix) and spec.dtype is not None
            if spec.device == CPU and spec.nbytes
        }


class ConsolidatedRam(_BlockRam):
    """Lays whole arrays end to end."""

    def make_special(self, specs: dict[str, ArraySpec]) -> dict[str, np.ndarray]:
        chosen = self._chosen(specs)
        sizes = [math.ceil(spec.nbytes / _LINE) * _LINE for spec in chosen.values()]
        block, made, start = self.zeros(self._prefix, (sum(sizes),), _BYTE), {}, 0
        for (name, spec), size in zip(chosen.items(), sizes, strict=True):
            made[name] = _typed(block[start : start + spec.nbytes], spec)
            start += size
        return made


class InterleavedRam(_BlockRam):
    """Makes the arrays with small rows strided fields of one record per row.

    Reading a row then misses the cache and the address translation once, not once per leaf.
    """

    def make_special(self, specs: dict[str, ArraySpec]) -> dict[str, np.ndarray]:
        chosen = self._chosen(specs).items()
        small = {name: spec for name, spec in chosen if spec.nbytes <= _SMALL * spec.shape[0]}
        if len(small) < 2 or len({spec.shape[0] for spec in small.values()}) > 1:
            return {}
        # Widest elements first, so that every field is aligned without padding.
        sizes = {name: carrier(spec.dtype)[0].itemsize for name, spec in small.items()}
        names = sorted(small, key=lambda name: -sizes[name])
        rows, alignment = small[names[0]].shape[0], sizes[names[0]]
        width = math.ceil(sum(spec.nbytes for spec in small.values()) / rows / alignment)
        block, made, start = self.zeros(self._prefix, (rows, width * alignment), _BYTE), {}, 0
        for name in names:
            end = start + small[name].nbytes // rows
            made[name], start = _typed(block[:, start:end], small[name]), end
        return made


def _typed(raw: np.ndarray, spec: ArraySpec) -> np.ndarray:
    return raw.view(carrier(spec.dtype)[0]).reshape(spec.shape)
