"""An array as a run of bytes, wherever it is held."""

from __future__ import annotations

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest as checksum

from tensorreplay.arena.dtypes import carrier, to_array, to_tensor
from tensorreplay.checkpoint.encoding import pack
from tensorreplay.interrupts import poll

BYTE = np.dtype(np.uint8)
PIECE = 1 << 23
"""How many bytes are moved at a time."""


class Source(ABC):
    """The bytes of a C-ordered array of `shape` and `dtype`."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """Return some bytes, for reading only."""

    def read_into(self, out: np.ndarray, start: int) -> None:
        """Fill the bytes `out` from `start` on."""
        for done in range(0, len(out), PIECE):
            poll()
            stop = min(len(out), done + PIECE)
            out[done:stop] = self.read(start + done, start + stop)

    def copy(self) -> np.ndarray:
        """Return the whole array, as the caller's own."""
        out = np.empty(self.shape, self.dtype)
        self.read_into(as_bytes(out), 0)
        return out

    def copy_rows(self, target: Any, at: int, start: int, stop: int) -> None:
        """Put the rows from `start` to `stop` in an array or a tensor, from its row `at` on."""
        width = self.row_bytes
        if isinstance(target, np.ndarray) and target.flags.c_contiguous:
            self.read_into(as_bytes(target[at : at + stop - start]), start * width)
            return
        step = max(1, PIECE // max(1, width))
        for first in range(start, stop, step):
            rows: Any = np.empty((min(step, stop - first), *self.shape[1:]), self.dtype)
            self.read_into(as_bytes(rows), first * width)
            if isinstance(target, torch.Tensor):
                rows = to_tensor(rows, target.dtype)
            target[at + first - start :][: len(rows)] = rows

    def checksums(self, start: int, stop: int, block: int) -> list[int]:
        """Return the checksum of each block of some bytes."""
        return checksums(self.read(start, stop), block)


def checksums(piece: np.ndarray, block: int) -> list[int]:
    """Return the checksum of each block of `piece`."""
    data = piece.data
    return [checksum(data[start : start + block]) for start in range(0, len(data), block)]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return a flat view of a contiguous array's bytes."""
    return array.reshape(-1).view(BYTE)


class Held(Source):
    """An array or a tensor in memory, on any device and with any strides."""

    def __init__(self, array: np.ndarray | torch.Tensor) -> None:
        if isinstance(array, torch.Tensor) and array.is_cpu:
            array = to_array(array)
        self.array, self.shape = array, tuple(array.shape)
        self._bytes = None
        if isinstance(array, torch.Tensor):
            self.dtype = carrier(array.dtype)[0]
        else:
            self.dtype = array.dtype
            self._bytes = as_bytes(array) if array.flags.c_contiguous else None

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._bytes is not None:
            return self._bytes[start:stop]
        width = self.row_bytes
        first = start // width
        rows = self.array[first : -(-stop // width)]
        rows = np.ascontiguousarray(to_array(rows) if isinstance(rows, torch.Tensor) else rows)
        return as_bytes(rows)[start - first * width : stop - first * width]


def packed(objects: np.ndarray, allow_pickle: bool, folder: Path | None) -> Held:
    """Return an object array as bytes."""
    return Held(spooled((pack(item, allow_pickle) for item in objects.flat), folder))


def spooled(pieces: Iterable[bytes], folder: Path | None) -> np.ndarray:
    """Return pieces end to end. If they are many, they wait in a nameless file in `folder`."""
    limit = 0 if folder is None else PIECE
    with tempfile.SpooledTemporaryFile(limit, dir=None if folder is None else str(folder)) as file:
        for piece in pieces:
            poll()
            file.write(piece)
        size = file.tell()
        file.seek(0)
        if limit and size > limit:
            return np.asarray(np.memmap(file, BYTE, "r", shape=size))
        return np.frombuffer(file.read(), BYTE)
