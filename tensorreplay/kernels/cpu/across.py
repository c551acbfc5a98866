"""Copy rows from several sets of columns, and draw them too if asked, all in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tensorreplay.kernels.cpu.draws import random_below
from tensorreplay.kernels.cpu.jit import LONG_COPY, helper, kernel
from tensorreplay.kernels.cpu.memory import (
    copy_bytes,
    load_float32,
    load_int64,
    prefetch,
    store_float32,
)
from tensorreplay.kernels.cpu.rows import RowMover, allocator, gather_leaf

__all__ = [
    "Move",
    "Moves",
    "RowMover",
    "Source",
    "allocator",
    "choose",
    "fit_across",
    "read_across",
]

_FINE = _GIVEN = -1
_SHORT = 24
"""Rows up to which a part is too short to hide one leaf's misses, so all are asked for first."""


class Source:
    """Where the rows of some CPU columns are. Each row of each column must be contiguous."""

    __slots__ = ("_columns", "_table", "address", "row_bytes")

    def __init__(self, columns: Sequence[torch.Tensor]) -> None:
        table, self.row_bytes = [len(columns)], 0
        for column in columns:
            width = math.prod(column.shape[1:]) * column.itemsize
            table += column.data_ptr(), column.stride(0) * column.itemsize, width
            self.row_bytes += width
        self._columns, self._table = columns, np.array(table, np.int64)
        self.address: int = self._table.ctypes.data


@helper(inline=True)
def _column(table: int, leaf: int) -> tuple[int, int, int]:
    at = table + 8 + 24 * leaf
    return load_int64(at), load_int64(at + 8), load_int64(at + 16)


@kernel
def _read(
    job: np.ndarray, parts: int, apart: bool, seed: int, ids: np.ndarray, slots: np.ndarray
) -> int:
    start, outs = 0, 4 * parts
    for part in range(parts):
        member, table = job[part], job[parts + part]
        end, length = start + job[2 * parts + part], job[3 * parts + part]
        leaves = load_int64(table)
        for row in range(start, end):
            ids[row] = member
            if seed != _GIVEN:
                slots[row] = random_below(seed, row, length)
            if not 0 <= slots[row] < length:
                return part
        for leaf in range(leaves if end - start <= _SHORT else 0):
            base, stride, width = _column(table, leaf)
            for slot in slots[start:end]:
                prefetch(base + slot * stride)
                prefetch(base + slot * stride + min(width - 1, 64))
        chosen = np.int64(slots.ctypes.data) + 8 * start
        for leaf in range(leaves):
            base, stride, width = _column(table, leaf)
            out = job[outs + leaf] + (0 if apart else start * width)
            gather_leaf(out, base, stride, width, chosen, end - start)
        start, outs = end, outs + leaves * apart
    return _FINE


@kernel(nogil=True)
def _read_long(
    job: np.ndarray, parts: int, apart: bool, seed: int, ids: np.ndarray, slots: np.ndarray
) -> int:
    return _read(job, parts, apart, seed, ids, slots)


def read_across(
    choice: int | np.ndarray,
    ids: Sequence[int],
    sources: Sequence[Source],
    counts: Sequence[int],
    lengths: Sequence[int],
    out: Sequence[torch.Tensor],
    apart: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Copy `counts[i]` rows from the first `lengths[i]` of each source.

    `choice` holds the slots of all sources end to end, or is a seed to draw them uniformly with.
    `out` has one leaf for each column, which all sources fill in turn; or with `apart`, such
    leaves for each source. Returns every row's entry of `ids`, and its slot.
    """
    tables, rows = [source.address for source in sources], sum(counts)
    job = np.array([*ids, *tables, *counts, *lengths, *map(torch.Tensor.data_ptr, out)], np.int64)
    owners = np.empty(rows, np.int64)
    if isinstance(choice, int):
        seed, slots = choice, np.empty(rows, np.int64)
    else:
        seed, slots = _GIVEN, np.ascontiguousarray(choice).reshape(rows)
    read = _read if rows * sources[0].row_bytes < LONG_COPY else _read_long
    outside = read(job, len(sources), apart, seed, owners, slots)
    if outside != _FINE:
        raise IndexError(f"a drawn index is out of range for {lengths[outside]} rows")
    return owners, slots


_NOTHING = Source([])


def choose(
    choice: int | np.ndarray, ids: Sequence[int], counts: Sequence[int], lengths: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return what `read_across` does, and copy nothing."""
    return read_across(choice, ids, [_NOTHING] * len(ids), counts, lengths, (), False)


class Move(NamedTuple):
    """How one source fills its rows of one leaf of a batch."""

    leaf: int
    pattern: torch.Tensor
    """One row of the batch, which shows wherever nothing else is written."""
    column: torch.Tensor | None = None
    """Its rows go to the start of each step."""
    steps: slice | None = None
    """The columns of the window to read. None reads the drawn row."""
    terms: np.ndarray | None = None
    """In float32, three for each number of a row, which becomes `(x - a) * b + c`."""
    flags: bool = False
    """Whether the window's flags go there, in place of a column."""


_LEAF, _PATTERN, _LINE, _BASE, _STRIDE, _WIDTH, _FIRST, _STEPS, _TERMS, _FIELDS = range(0, 80, 8)
"""Where a move's numbers lie in its table, in bytes."""


class Moves:
    """The moves of one source, whose windows have `width` columns in all, as a table."""

    __slots__ = ("_moves", "_table", "address")

    def __init__(self, moves: Sequence[Move], width: int) -> None:
        self._moves = [move._replace(pattern=move.pattern.contiguous()) for move in moves]
        table = [len(moves), width]
        for leaf, pattern, column, steps, terms, flags in self._moves:
            first, count = (steps.start, steps.stop - steps.start) if steps else (-1, 1)
            base, stride, size = 0, 0, int(flags)
            if column is not None:
                base, stride = column.data_ptr(), column.stride(0) * column.itemsize
                size = column[0].nbytes
            shown = pattern.data_ptr() if size * count < pattern.nbytes else 0
            table += leaf, shown, pattern.nbytes, base, stride, size, first, count if size else 0
            table.append(0 if terms is None else terms.ctypes.data)
        self._table = np.array(table, np.int64)
        self.address: int = self._table.ctypes.data


@helper(inline=True)
def _scale(out: int, source: int, width: int, terms: int) -> None:
    for at in range(0, width, 4):
        above = np.float32(load_float32(source + at)) - np.float32(load_float32(terms + at))
        scaled = above * np.float32(load_float32(terms + width + at))
        store_float32(out + at, scaled + np.float32(load_float32(terms + 2 * width + at)))


@helper(inline=True)
def _move(move: int, out: int, count: int, slots: int, wide: int, flags: int) -> None:
    """Fill `count` rows. Each has `wide` entries in `slots` and in `flags`."""
    pattern, line = load_int64(move + _PATTERN), load_int64(move + _LINE)
    base, stride = load_int64(move + _BASE), load_int64(move + _STRIDE)
    width, steps = load_int64(move + _WIDTH), load_int64(move + _STEPS)
    terms, room = load_int64(move + _TERMS), line // max(steps, 1)
    for row in range(count if base else 0):
        for step in range(steps):
            prefetch(base + load_int64(slots + 8 * (row * wide + step)) * stride)
    for row in range(count):
        if pattern:
            copy_bytes(out + row * line, pattern, line)
        if not base:
            copy_bytes(out + row * line, flags + row * wide, steps)
        for step in range(steps if base else 0):
            source = base + load_int64(slots + 8 * (row * wide + step)) * stride
            if terms:
                _scale(out + row * line + step * room, source, width, terms)
            else:
                copy_bytes(out + row * line + step * room, source, width)


@kernel(rows=lambda job, parts, slots, windows, flags: 32 * (len(slots) + len(windows)))
def _fit(
    job: np.ndarray, parts: int, slots: np.ndarray, windows: np.ndarray, flags: np.ndarray
) -> None:
    start, seen = 0, 0
    for part in range(parts):
        table, count = job[part], job[parts + part]
        wide = load_int64(table + 8)
        for number in range(load_int64(table)):
            move = table + 16 + _FIELDS * number
            out = job[2 * parts + load_int64(move + _LEAF)] + start * load_int64(move + _LINE)
            first = load_int64(move + _FIRST)
            held = np.int64(flags.ctypes.data) + seen + max(first, 0)
            if first < 0:
                _move(move, out, count, np.int64(slots.ctypes.data) + 8 * start, np.int64(1), held)
            else:
                chosen = np.int64(windows.ctypes.data) + 8 * (seen + first)
                _move(move, out, count, chosen, wide, held)
        start, seen = start + count, seen + count * wide


def fit_across(
    sources: Sequence[Moves],
    counts: Sequence[int],
    slots: np.ndarray,
    windows: Sequence[np.ndarray],
    flags: Sequence[np.ndarray],
    out: Sequence[torch.Tensor],
) -> None:
    """Carry out each source's moves for `counts[i]` rows of `out`, at slots that are in range.

    `slots` has the drawn rows of all sources. Each has its own `windows` and their `flags`.
    """
    tables = [source.address for source in sources]
    job = np.array([*tables, *counts, *map(torch.Tensor.data_ptr, out)], np.int64)
    _fit(job, len(tables), slots, np.concatenate(windows, None), np.concatenate(flags, None))
