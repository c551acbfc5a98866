"""An array on disk: one .npy file, under the patches of later saves.

The array's bytes are cut into blocks. Each file has a line in the checkpoint's block table
for each block that it holds: its number, its length and its checksum.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import re
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from tensorreplay.checkpoint.errors import CheckpointError, MissingFileError, require
from tensorreplay.checkpoint.sources import BYTE, PIECE, Source
from tensorreplay.interrupts import poll

NUMBER, LENGTH, CHECKSUM = range(3)
MIN_BLOCK, MAX_BLOCK = 1 << 16, 1 << 24
MAX_LAYERS = 64
FILE_NAME = re.compile(r"[0-9a-f]{12}-[0-9]+-[A-Za-z0-9_]*(\.npy)?")
_PAGE = 4096
_DAMAGED: set[str] = set()
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_MOST_MAPPINGS = 512


def npy_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    """Return a .npy header. That of a large file fills a page, so that its data can be mapped."""
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape!r}, }}"
    unit = _PAGE if math.prod(shape) * dtype.itemsize >= MIN_BLOCK else 64
    size = -(-(len(text) + 11) // unit) * unit - 10
    return b"\x93NUMPY\x01\x00" + size.to_bytes(2, "little") + f"{text:<{size - 1}}\n".encode()


def shape_from(sizes: Any) -> tuple[int, ...]:
    """Return a shape from a manifest, checked."""
    sound = type(sizes) is list and len(sizes) <= 64
    require(sound and all(type(n) is int and 0 <= n < 2**62 for n in sizes), "bad shape")
    return tuple(sizes)


def file_in(folder: Path, name: Any) -> Path:
    """Return a file that a manifest names, which can only be directly in its folder."""
    require(type(name) is str and FILE_NAME.fullmatch(name), f"bad file name {name!r}")
    return folder / name


def size_of(path: Path) -> int:
    """Return the size of a file, which must not be a pipe, a device or a link that leads away."""
    try:
        found = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"{path} is missing") from None
    if not stat.S_ISREG(found.st_mode):
        raise CheckpointError(f"{path} is not a regular file")
    return found.st_size


class Layer(NamedTuple):
    """One file of an array, and its lines of the block table."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: np.ndarray
    modified: int

    @property
    def header(self) -> bytes:
        return npy_header(self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check_size(self) -> None:
        size, expected = size_of(self.path), len(self.header) + self.nbytes
        if size != expected:
            raise CheckpointError(f"{self.path} is damaged: it has {size} bytes, not {expected}")

    def verify(self, block: int) -> None:
        """Check every byte of the file."""
        scratch = memoryview(bytearray(min(block, self.nbytes)))
        with open(self.path, "rb", buffering=0) as file:
            if file.read(len(self.header)) != self.header:
                raise self._damaged("its header has changed")
            for _, length, expected in self.blocks.tolist():
                poll()
                piece = scratch[:length]
                if file.readinto(piece) != length or checksum(piece) != expected:
                    raise self._damaged("its checksum does not match")

    def _damaged(self, how: str) -> CheckpointError:
        """Return the error, having seen to it that no save builds on this file."""
        _DAMAGED.add(self.path.name)
        with contextlib.suppress(OSError):  # Which tells other processes too.
            os.utime(self.path)
        return CheckpointError(f"{self.path} is damaged: {how}")

    @property
    def is_suspect(self) -> bool:
        """Whether the file was touched since it was written, or was found damaged."""
        return self.path.name in _DAMAGED or self.path.stat().st_mtime_ns != self.modified


class Stored(Source):
    """An array in a folder. Each block comes from the last layer that has it."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, block: int, layers: list[Layer]
    ) -> None:
        self.shape, self.dtype, self.block, self.layers = shape, dtype, block, layers
        require(self.nbytes <= sum(layer.nbytes for layer in layers), "an array lacks data")
        count = -(-self.nbytes // block)
        self.owners, self._offsets = np.full(count, -1), np.zeros(count, np.int64)
        self.blocks = np.zeros((count, 3), np.uint64)
        for number, layer in enumerate(layers):
            live = np.flatnonzero(layer.blocks[:, NUMBER] < count)
            places = layer.blocks[live, NUMBER]
            self.owners[places], self.blocks[places] = number, layer.blocks[live]
            self._offsets[places] = len(layer.header) + live * block
        require((self.blocks[:, LENGTH] == lengths(self.nbytes, block)).all(), "a block is missing")

    @classmethod
    def parse(cls, entry: Any, folder: Path, table: np.ndarray) -> Stored:
        """Return the array that a manifest describes, having checked its files' sizes."""
        require(re.fullmatch(r"[<|][biufc][0-9]{1,2}", entry["dtype"]), "bad dtype")
        dtype, block = np.dtype(entry["dtype"]), entry["block"]
        layers: list[Layer] = []
        require(type(block) is int and MIN_BLOCK <= block <= MAX_BLOCK, "bad block size")
        require(1 <= len(entry["files"]) <= MAX_LAYERS, "an array has too many files, or none")
        for file in entry["files"]:
            first, count = shape_from(file["blocks"])
            path, blocks = file_in(folder, file["name"]), table[first : first + count]
            kind = BYTE if layers else dtype
            layer = Layer(path, shape_from(file["shape"]), kind, blocks, file["modified"])
            layer.check_size()
            sound = np.array_equal(blocks[:, LENGTH], lengths(layer.nbytes, block))
            require(sound, f"the blocks of {path.name} do not add up")
            layers.append(layer)
        return cls(shape_from(entry["shape"]), dtype, block, layers)

    def verify(self) -> None:
        """Check every byte of every file."""
        for layer in self.layers:
            layer.verify(self.block)

    def runs(self, start: int, stop: int) -> Iterator[tuple[Path, int, int, int]]:
        """Yield each stretch that lies together: its file, its offset there, its start and stop."""
        if start == stop:
            return
        first, last = start // self.block, -(-stop // self.block)
        owners, offsets = self.owners[first:last], self._offsets[first:last]
        breaks = np.flatnonzero((np.diff(owners) != 0) | (np.diff(offsets) != self.block)) + 1
        for low, high in zip([0, *breaks.tolist()], [*breaks.tolist(), len(owners)], strict=True):
            begin = max(start, (first + low) * self.block)
            offset = int(offsets[low]) + begin % self.block
            end = min(stop, (first + high) * self.block)
            yield self.layers[owners[low]].path, offset, begin, end

    def read(self, start: int, stop: int) -> np.ndarray:
        out = np.empty(stop - start, BYTE)
        self.read_into(out, start)
        return out

    def read_into(self, out: np.ndarray, start: int) -> None:
        require(start + len(out) <= self.nbytes, "an array is shorter than its description")
        for path, offset, begin, end in self.runs(start, start + len(out)):
            with open(path, "rb") as file:
                file.seek(offset)
                for first in range(begin - start, end - start, PIECE):
                    poll()
                    piece = out[first : min(first + PIECE, end - start)]
                    if file.readinto(piece.data) != len(piece):
                        raise CheckpointError(f"{path} was cut short while it was read")


def lengths(nbytes: int, block: int) -> np.ndarray:
    """Return the length of each block of `nbytes` bytes."""
    return np.minimum(block, nbytes - np.arange(0, nbytes, block)).astype(np.uint64)


def mapped(source: Stored, shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of `shape` that starts with the rows of `source`, and goes on with zeros.

    Its pages are private, so a stray write neither crashes nor reaches the files.
    """
    nbytes = math.prod(shape) * source.dtype.itemsize
    if not nbytes or os.name != "posix":
        array = np.zeros(shape, source.dtype)
        source.copy_rows(array, 0, 0, source.shape[0])
        return array
    flags, access = mmap.MAP_PRIVATE | _MAP_NORESERVE, mmap.PROT_READ | mmap.PROT_WRITE
    # Data begins `_PAGE` bytes into each file, so it must lie as far into a larger page of memory.
    page, skew = mmap.PAGESIZE, _PAGE % mmap.PAGESIZE
    space = np.frombuffer(mmap.mmap(-1, skew + nbytes, flags), BYTE)[skew:]
    place = ctypes.CDLL(None, use_errno=True).mmap
    place.restype = ctypes.c_void_p
    place.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    longest_first = sorted(source.runs(0, source.nbytes), key=lambda run: run[2] - run[3])
    for rank, (path, offset, start, stop) in enumerate(longest_first):
        low, high = start + -(skew + start) % page, stop - (skew + stop) % page
        if rank >= _MOST_MAPPINGS or (offset - skew - start) % page or low >= high:
            source.read_into(space[start:stop], start)
            continue
        source.read_into(space[start:low], start)  # Parts of pages, which a neighbour may share.
        source.read_into(space[high:stop], high)
        address, offset = space.ctypes.data + low, offset + low - start
        with open(path, "rb") as file:
            got = place(address, high - low, access, flags | _MAP_FIXED, file.fileno(), offset)
        if got != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return space.view(source.dtype).reshape(shape)
