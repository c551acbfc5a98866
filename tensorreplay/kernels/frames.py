"""The inner loops of deduplication: their contract, and their plain NumPy back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorreplay.kernels import contract

UNSHIFTED, DISCONTINUOUS = 1, 2
"""Bits of a row's entry in the flaws that `match` returns."""


class Blocks:
    """Copies blocks of bytes out of and into segments, which are numbered end to end."""

    def __init__(self, segments: list[np.ndarray], width: int) -> None:
        self.segments, self.width = segments, width
        self.starts = np.cumsum([0, *map(len, segments)])

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Return a copy of the blocks `ids`, as uint8[len(ids), width]."""
        out = np.empty((len(ids), self.width), np.uint8)
        for segment, rows, within in self._places(ids):
            out[rows] = segment[within]
        return out

    def write(self, ids: np.ndarray, blocks: np.ndarray) -> None:
        """Overwrite the distinct blocks `ids` with the rows of the contiguous `blocks`."""
        for segment, rows, within in self._places(ids):
            segment[within] = blocks[rows]

    def _places(self, ids: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        outside = ids[(ids < 0) | (ids >= self.starts[-1])]
        if len(outside):
            raise contract.slot_error(int(outside[0]), int(self.starts[-1]))
        numbers = self.starts.searchsorted(ids, "right") - 1
        picks = [(number, np.flatnonzero(numbers == number)) for number in np.unique(numbers)]
        return [(self.segments[n], rows, ids[rows] - self.starts[n]) for n, rows in picks]


def match(
    stacks: np.ndarray,
    afters: np.ndarray,
    previous: np.ndarray,
    tails: np.ndarray,
    tail_ids: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the frames of a write that repeat an earlier one. All arrays are contiguous.

    A row's frames are its stack, uint8[rows, depth, bytes], then the stack after its step, of
    the same depth or of none. Its last frames, its tail, should open the row that continues it.
    `previous` names the row that each continues: an earlier row, none (-1), or the stored tail
    `-2 - previous`, whose frames are in `tails` and `tail_ids`.

    Returns int64[rows, frames] and each row's flaws. An entry is `~id` for a stored frame, or
    else the flat position in this table at which the frame first appears. A frame that is not
    where it should be is still compared with the one before it, which finds padding.
    """
    count, depth = stacks.shape[:2]
    length, carried = depth + afters.shape[1], tails.shape[1]
    frames = [*stacks.swapaxes(0, 1), *afters.swapaxes(0, 1)]
    own = np.arange(count * length).reshape(count, length)
    table, flaws = own.copy(), np.zeros(count, np.uint8)
    inside, stored = np.flatnonzero(previous >= 0), np.flatnonzero(previous < -1)
    for at, frame in enumerate(frames):
        if at:
            table[:, at] -= (frame == frames[at - 1]).all(1)
        if at < carried:
            there, tail = length - carried + at, -2 - previous[stored]
            for rows, wanted, entries in (
                (inside, frames[there][previous[inside]], own[previous[inside], there]),
                (stored, tails[tail, at], ~tail_ids[tail, at]),
            ):
                same = (frame[rows] == wanted).all(1)
                table[rows[same], at] = entries[same]
                flaws[rows[~same]] |= DISCONTINUOUS
        elif depth <= at < length - 1:
            same = (frame == frames[at - depth + 1]).all(1)
            table[same, at] = own[same, at - depth + 1]
            flaws[~same] |= UNSHIFTED
    while True:
        further = np.where(table < 0, table, table.take(table, mode="clip"))
        if np.array_equal(further, table):
            return table, flaws
        table = further


class FrameKernels(NamedTuple):
    """One implementation of the above."""

    Blocks: type[Blocks]
    match: Callable[..., tuple[np.ndarray, np.ndarray]]


PORTABLE = FrameKernels(Blocks, match)
