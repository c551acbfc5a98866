"""Map an array's files side by side, so that rows larger than RAM can be read in place."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys

import numpy as np

from tensorreplay.checkpoint.arrays import Stored
from tensorreplay.checkpoint.sources import BYTE

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_MOST_MAPPINGS = 512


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
    space = np.frombuffer(mmap.mmap(-1, nbytes, flags), BYTE)
    place = ctypes.CDLL(None, use_errno=True).mmap
    place.restype = ctypes.c_void_p
    place.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    longest_first = sorted(source.runs(0, source.nbytes), key=lambda run: run[2] - run[3])
    for rank, (path, offset, start, stop) in enumerate(longest_first):
        if rank >= _MOST_MAPPINGS or offset % mmap.PAGESIZE or start % mmap.PAGESIZE:
            source.read_into(space[start:stop], start)
            continue
        address = space.ctypes.data + start
        with open(path, "rb") as file:
            got = place(address, stop - start, access, flags | _MAP_FIXED, file.fileno(), offset)
        if got != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return space.view(source.dtype).reshape(shape)
