"""Compare frames, and move blocks of a pool by address."""

from __future__ import annotations

import numba
import numpy as np

from tensorreplay.kernels import contract, frames
from tensorreplay.kernels.cpu.jit import LONG_COPY, helper, kernel
from tensorreplay.kernels.cpu.memory import copy_bytes, load_int64, prefetch
from tensorreplay.kernels.frames import DISCONTINUOUS, UNSHIFTED

_FINE = -1
_AHEAD = 8


@helper(inline=True)
def _address(starts: np.ndarray, bases: np.ndarray, width: int, block: int) -> int:
    low, high = 0, len(bases)
    while high - low > 1:
        middle = (low + high) // 2
        if starts[middle] <= block:
            low = middle
        else:
            high = middle
    return bases[low] + (block - starts[low]) * width


@kernel
def _move(
    starts: np.ndarray, bases: np.ndarray, ids: np.ndarray, other: np.ndarray, inward: bool
) -> int:
    for row in range(len(ids)):
        if not 0 <= ids[row] < starts[-1]:
            return row
    width, outside = other.shape[1], np.int64(other.ctypes.data)
    for row in range(len(ids)):
        if row + _AHEAD < len(ids):
            prefetch(_address(starts, bases, width, ids[row + _AHEAD]))
        inside = _address(starts, bases, width, ids[row])
        if inward:
            copy_bytes(inside, outside + row * width, width)
        else:
            copy_bytes(outside + row * width, inside, width)
    return _FINE


@kernel(nogil=True)
def _move_long(
    starts: np.ndarray, bases: np.ndarray, ids: np.ndarray, other: np.ndarray, inward: bool
) -> int:
    return _move(starts, bases, ids, other, inward)


class Blocks(frames.Blocks):
    def __init__(self, segments: list[np.ndarray], width: int) -> None:
        super().__init__(segments, width)
        self._bases = np.array([segment.ctypes.data for segment in segments], np.int64)

    def read(self, ids: np.ndarray) -> np.ndarray:
        out = np.empty((len(ids), self.width), np.uint8)
        self._run(ids, out, False)
        return out

    def write(self, ids: np.ndarray, blocks: np.ndarray) -> None:
        assert blocks.shape == (len(ids), self.width) and blocks.flags.c_contiguous
        self._run(ids, blocks, True)

    def _run(self, ids: np.ndarray, other: np.ndarray, inward: bool) -> None:
        move = _move if other.size < LONG_COPY else _move_long
        outside = move(self.starts, self._bases, ids, other, inward)
        if outside != _FINE:
            raise contract.slot_error(int(ids[outside]), int(self.starts[-1]))


@numba.njit(inline="always")  # A `helper` cannot return a view of an array.
def _frame(stacks: np.ndarray, afters: np.ndarray, row: int, at: int) -> np.ndarray:
    depth = stacks.shape[1]
    return stacks[row, at] if at < depth else afters[row, at - depth]


@helper
def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    one, other, size = np.int64(first.ctypes.data), np.int64(second.ctypes.data), len(first)
    for start in range(0, size - 63, 64):
        differing = 0
        for offset in range(start, start + 64, 8):
            differing |= load_int64(one + offset) ^ load_int64(other + offset)
        if differing:
            return False
    for offset in range(size - size % 64, size):  # noqa: SIM110
        if first[offset] != second[offset]:
            return False
    return True


@kernel
def _match(
    stacks: np.ndarray,
    afters: np.ndarray,
    previous: np.ndarray,
    tails: np.ndarray,
    tail_ids: np.ndarray,
    table: np.ndarray,
    flaws: np.ndarray,
) -> None:
    depth, length, carried = stacks.shape[1], table.shape[1], tails.shape[1]
    for row in range(len(table)):
        before = previous[row]
        for at in range(length):
            frame = _frame(stacks, afters, row, at)
            if at < carried and before != -1:
                there = length - carried + at
                if before >= 0 and _equal(frame, _frame(stacks, afters, before, there)):
                    table[row, at] = table[before, there]
                    continue
                if before < 0 and _equal(frame, tails[-2 - before, at]):
                    table[row, at] = ~tail_ids[-2 - before, at]
                    continue
                flaws[row] |= DISCONTINUOUS
            elif depth <= at < length - 1:
                if _equal(frame, stacks[row, at - depth + 1]):
                    table[row, at] = table[row, at - depth + 1]
                    continue
                flaws[row] |= UNSHIFTED
            repeats = at > 0 and _equal(frame, _frame(stacks, afters, row, at - 1))
            table[row, at] = table[row, at - 1] if repeats else row * length + at


def match(
    stacks: np.ndarray,
    afters: np.ndarray,
    previous: np.ndarray,
    tails: np.ndarray,
    tail_ids: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    table = np.empty((len(stacks), stacks.shape[1] + afters.shape[1]), np.int64)
    flaws = np.zeros(len(stacks), np.uint8)
    _match(stacks, afters, previous, tails, tail_ids, table, flaws)
    return table, flaws
