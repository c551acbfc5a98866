"""Copy rows from several sets of columns, and draw them too if asked, all in one call."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from tensorreplay.kernels.cpu.draws import random_below
from tensorreplay.kernels.cpu.jit import LONG_COPY, helper, kernel
from tensorreplay.kernels.cpu.memory import load_int64, prefetch
from tensorreplay.kernels.cpu.rows import gather_leaf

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
