"""Copy runs of unlike length out of a ring of elements, by address."""

from __future__ import annotations

import math

import numpy as np
import torch

from tensorreplay.arena.dtypes import carrier, to_tensor
from tensorreplay.kernels.cpu.jit import LONG_COPY, kernel
from tensorreplay.kernels.cpu.memory import copy_bytes, prefetch

_AHEAD_BYTES = 512


@kernel(rows="spans")
def _total(spans: np.ndarray, size: int) -> int:
    total = 0
    for row in range(len(spans)):
        if spans[row, 0] < 0 or not 0 <= spans[row, 1] <= size:
            return -1
        total += spans[row, 1]
    return total


@kernel(rows="spans")
def _gather(out: int, ring: int, size: int, width: int, spans: np.ndarray) -> None:
    for row in range(len(spans)):
        if row + 1 < len(spans):
            following = ring + spans[row + 1, 0] % size * width
            for ahead in range(0, min(_AHEAD_BYTES, spans[row + 1, 1] * width), 64):
                prefetch(following + ahead)
        start, length = spans[row, 0] % size, spans[row, 1]
        first = min(length, size - start)
        copy_bytes(out, ring + start * width, first * width)
        if first < length:
            copy_bytes(out + first * width, ring, (length - first) * width)
        out += length * width


@kernel(rows="spans", nogil=True)
def _gather_long(out: int, ring: int, size: int, width: int, spans: np.ndarray) -> None:
    _gather(out, ring, size, width, spans)


def gather(values: torch.Tensor, spans: np.ndarray) -> torch.Tensor:
    size, *element = values.shape
    if (total := _total(spans, size)) < 0:
        raise IndexError(f"a ragged row does not lie within its ring of {size} elements")
    array = np.empty((total, *element), carrier(values.dtype)[0])
    out = to_tensor(array, values.dtype)
    if array.nbytes:
        copy = _gather if array.nbytes < LONG_COPY else _gather_long
        copy(out.data_ptr(), values.data_ptr(), size, math.prod(element) * array.itemsize, spans)
    return out
