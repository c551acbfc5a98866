"""Move the rows of all leaves in one call, by address."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence

import numba
import numpy as np
import torch

from tensorreplay.arena.dtypes import LOW_ADDRESS, carrier, require_memory
from tensorreplay.kernels import contract
from tensorreplay.kernels.cpu.jit import LONG_COPY, copy_bytes, kernel, load_int64, prefetch
from tensorreplay.schema.private_api import undispatched_empty

Allocator = Callable[[], list[torch.Tensor]]
Shape = tuple[int, ...]
_LARGE = 1 << 18
"""Bytes from which NumPy allocates, as its large arrays get huge pages."""
# The lines of a mover's table, which has one entry per column. `_OTHER` is set for each call to
# the caller's leaves. `_LOW` and `_HIGH` are the columns' spans, sorted, to detect overlap.
_OTHER, _ADDRESS, _STRIDE, _WIDTH, _LOW, _HIGH = range(6)
_FINE, _OVERLAP, _SUSPECT = -1, -2, -3
_IN_ORDER = np.zeros(0, np.int64)
_AHEAD = 24
_SHORTEST_RUN = 4
"""A batch that begins with this many consecutive slots is taken to be made of slices."""
_RUN_PREFETCH = 768

_address = torch.Tensor.data_ptr


@functools.lru_cache(maxsize=1024)
def allocator(lead: Shape, rows: tuple[tuple[Shape, torch.dtype], ...]) -> Allocator:
    """Return a call that makes a contiguous CPU tensor of `lead` rows of each shape and dtype."""
    shapes, dtypes = [(*lead, *shape) for shape, _ in rows], [dtype for _, dtype in rows]
    pairs = zip(shapes, dtypes, strict=True)
    small = sum(math.prod(shape) * dtype.itemsize for shape, dtype in pairs) < _LARGE
    empty = undispatched_empty() if small else None
    if empty is None:
        return numpy_allocator(shapes, dtypes)
    strides = [_strides(shape) for shape in shapes]
    return lambda: list(map(empty, shapes, strides, dtypes))


def numpy_allocator(shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> Allocator:
    """Return an allocator of public means only. They are three times as fast as `torch.empty`."""
    carriers = [carrier(dtype)[0] for dtype in dtypes]
    carried = [(leaf, dtype) for leaf, dtype in enumerate(dtypes) if carrier(dtype)[1] is not dtype]

    def allocate() -> list[torch.Tensor]:
        leaves = list(map(torch.from_numpy, map(np.empty, shapes, carriers)))
        for leaf, dtype in carried:
            leaves[leaf] = leaves[leaf].view(dtype)
        return leaves

    return allocate


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


@numba.njit(inline="always")
def _first_outside(slots: int, count: int, limit: int) -> int:
    for row in range(count):
        if not 0 <= load_int64(slots + 8 * row) < limit:
            return row
    return _FINE


@numba.njit(inline="always")
def _check_leaves(table: np.ndarray, count: int, floor: int) -> int:
    for leaf in range(table.shape[1]):
        start, size = table[_OTHER, leaf], count * table[_WIDTH, leaf]
        if size and start < floor:
            return _SUSPECT
        before, after = 0, table.shape[1]
        while before < after:
            middle = (before + after) // 2
            if table[_LOW, middle] < start + size:
                before = middle + 1
            else:
                after = middle
        if size and before and table[_HIGH, before - 1] > start:
            return _OVERLAP
    return _FINE


@numba.njit(inline="always")
def _copy_rows(out: int, base: int, stride: int, width: int, slots: int, count: int) -> None:
    for row in range(min(count, _AHEAD)):
        prefetch(base + load_int64(slots + 8 * row) * stride)
    for row in range(count):
        if row + _AHEAD < count:
            ahead = base + load_int64(slots + 8 * (row + _AHEAD)) * stride
            prefetch(ahead)
            if width > 8:
                prefetch(ahead + min(width - 1, 64))
        target, source = out + row * width, base + load_int64(slots + 8 * row) * stride
        if 16 <= width <= 256:  # Cheaper than a call to memcpy.
            for offset in range(0, width - 16, 16):
                copy_bytes(target + offset, source + offset, 16)
            copy_bytes(target + width - 16, source + width - 16, 16)
        else:
            copy_bytes(target, source, width)


@kernel
def gather_leaf(out: int, base: int, stride: int, width: int, slots: int, count: int) -> None:
    """Copy one column's rows. `across.py` caches this too: touch it after a change."""
    if width == 1:  # A constant width compiles to one move.
        _copy_rows(out, base, stride, 1, slots, count)
    elif width == 4:
        _copy_rows(out, base, stride, 4, slots, count)
    elif width == 8:
        _copy_rows(out, base, stride, 8, slots, count)
    elif width:
        _copy_rows(out, base, stride, width, slots, count)


@kernel
def _run_end(slots: int, row: int, count: int) -> int:
    """Return where the consecutive slots from `row` on end."""
    first, end = load_int64(slots + 8 * row), row + 1
    while end < count and load_int64(slots + 8 * end) == first + end - row:
        end += 1
    return end


@kernel
def _copy_runs(table: np.ndarray, at: int, slots: int, count: int) -> None:
    """Gather slices: each leaf of a run in one copy, while the next runs are being loaded."""
    row = ahead = 0
    while row < count:
        end = _run_end(slots, row, count)
        while ahead < min(end + _AHEAD, count):
            first, stop = load_int64(slots + 8 * ahead), _run_end(slots, ahead, count)
            for leaf in range(table.shape[1]):
                start = table[_ADDRESS, leaf] + first * table[_STRIDE, leaf]
                size = min((stop - ahead) * table[_STRIDE, leaf], _RUN_PREFETCH)
                for line in range(start & -64, start + size, 64):
                    prefetch(line)
            ahead = stop
        first = load_int64(slots + 8 * row)
        for leaf in range(table.shape[1]):
            stride, width = table[_STRIDE, leaf], table[_WIDTH, leaf]
            source = table[_ADDRESS, leaf] + first * stride
            target = table[_OTHER, leaf] + (at + row) * width
            if stride == width:
                copy_bytes(target, source, (end - row) * width)
            else:
                for step in range(end - row):
                    copy_bytes(target + step * width, source + step * stride, width)
        row = end


@kernel
def _gather(table: np.ndarray, at: int, slots: int, count: int, limit: int) -> int:
    outside = _first_outside(slots, count, limit)
    if outside != _FINE:
        return outside
    if count and _run_end(slots, np.int64(0), count) >= _SHORTEST_RUN:
        _copy_runs(table, at, slots, count)
        return _FINE
    for leaf in range(table.shape[1]):
        base, stride, width = table[_ADDRESS, leaf], table[_STRIDE, leaf], table[_WIDTH, leaf]
        out = table[_OTHER, leaf] + at * width
        gather_leaf(out, base, stride, width, slots, count)
    return _FINE


@kernel
def _scatter(table: np.ndarray, slots: np.ndarray, limit: int, rows: np.ndarray, floor: int) -> int:
    count = len(slots)
    for entry in range(count):
        if not 0 <= slots[entry] < limit:
            return entry
    extent = count
    for row in rows:
        extent = max(extent, row + 1)
    problem = _check_leaves(table, extent, floor)
    if problem != _FINE:
        return problem
    for leaf in range(table.shape[1]):
        base, stride, width = table[_ADDRESS, leaf], table[_STRIDE, leaf], table[_WIDTH, leaf]
        for entry in range(count if width else 0):
            target = base + slots[entry] * stride
            row = rows[entry] if len(rows) else entry
            copy_bytes(target, table[_OTHER, leaf] + row * width, width)
    return _FINE


@kernel
def _write_ring(table: np.ndarray, start: int, count: int, capacity: int, floor: int) -> int:
    problem = _check_leaves(table, count, floor)
    if problem != _FINE:
        return problem
    for leaf in range(table.shape[1]):
        base, stride, width = table[_ADDRESS, leaf], table[_STRIDE, leaf], table[_WIDTH, leaf]
        row = max(0, count - capacity)
        while width and row < count:
            slot = (start + row) % capacity
            run = min(count - row, capacity - slot) if stride == width else 1
            copy_bytes(base + slot * stride, table[_OTHER, leaf] + row * width, run * width)
            row += run
    return _FINE


@kernel(nogil=True)
def _gather_long(table: np.ndarray, at: int, slots: int, count: int, limit: int) -> int:
    return _gather(table, at, slots, count, limit)


@kernel(nogil=True)
def _write_ring_long(table: np.ndarray, start: int, count: int, capacity: int, floor: int) -> int:
    return _write_ring(table, start, count, capacity, floor)


class RowMover(contract.RowMover):
    """Calls share one table, so the caller holds the storage's lock."""

    def __init__(self, columns: list[torch.Tensor]) -> None:
        super().__init__(columns)
        self._capacity = len(columns[0]) if columns else 1
        self._table = table = np.zeros((6, len(columns)), np.int64)
        table[_ADDRESS] = [column.data_ptr() for column in columns]
        table[_STRIDE] = [column.stride(0) * column.itemsize for column in columns]
        table[_WIDTH] = [math.prod(column.shape[1:]) * column.itemsize for column in columns]
        ends = table[_ADDRESS] + (self._capacity - 1) * table[_STRIDE] + table[_WIDTH]
        order = table[_ADDRESS].argsort()
        ends[table[_WIDTH] == 0] = 0
        table[_LOW], table[_HIGH] = table[_ADDRESS, order], np.maximum.accumulate(ends[order])
        self._set_other = struct.Struct(f"{len(columns)}q").pack_into
        self._table_bytes = table.reshape(-1).data
        self._long_count = LONG_COPY // max(1, int(table[_WIDTH].sum()))
        self._rows = tuple((tuple(column.shape[1:]), column.dtype) for column in columns)
        self._floor = LOW_ADDRESS
        self._allocator: tuple[tuple[int, ...] | None, Allocator] = (None, list)

    def allocate(self, lead: tuple[int, ...]) -> list[torch.Tensor]:
        known, allocate = self._allocator
        if lead != known:
            allocate = allocator(lead, self._rows)
            self._allocator = (lead, allocate)
        return allocate()

    def gather_into(
        self, out: Sequence[torch.Tensor], at: int, slots: torch.Tensor, limit: int
    ) -> None:
        count = slots.numel()
        self._set_other(self._table_bytes, 0, *map(_address, out))
        gather = _gather if count < self._long_count else _gather_long
        if not slots.is_contiguous() or slots.dtype is not torch.int64:
            slots = slots.long().contiguous()
        outside = gather(self._table, at, slots.data_ptr(), count, min(limit, self._capacity))
        if outside != _FINE:
            raise contract.slot_error(int(slots[outside]), limit)

    def scatter(
        self, slots: np.ndarray, leaves: Sequence[torch.Tensor], rows: np.ndarray | None = None
    ) -> None:
        if not self.columns:
            return
        self._set_other(self._table_bytes, 0, *map(_address, leaves))
        chosen = _IN_ORDER if rows is None else rows
        outcome = _scatter(self._table, slots, self._capacity, chosen, self._floor)
        if outcome >= 0:
            raise contract.slot_error(int(slots[outcome]), self._capacity)
        if outcome != _FINE:
            self.scatter(slots, self._mended(leaves, outcome), rows)

    def write_ring(self, start: int, count: int, leaves: Sequence[torch.Tensor]) -> None:
        self._set_other(self._table_bytes, 0, *map(_address, leaves))
        write = _write_ring if count < self._long_count else _write_ring_long
        outcome = write(self._table, start, count, self._capacity, self._floor)
        if outcome != _FINE:
            self.write_ring(start, count, self._mended(leaves, outcome))

    def _mended(self, leaves: Sequence[torch.Tensor], problem: int) -> Sequence[torch.Tensor]:
        require_memory(leaves, "a written tensor")
        if problem == _OVERLAP:
            return [leaf.clone() for leaf in leaves]
        self._floor = min(leaf.data_ptr() for leaf in leaves if leaf.numel())
        return leaves


@kernel
def mark_run(
    writes: np.ndarray, stamps: np.ndarray, log: np.ndarray, start: int, end: int, clock: int
) -> None:
    at = clock % len(log)
    for slot in range(max(start, 0), min(end, len(writes))):
        writes[slot] += 1
        stamps[slot], log[at] = clock + 1 + slot - start, slot
        at = at + 1 if at + 1 < len(log) else 0


@kernel
def _look_up(out: np.ndarray, writes: np.ndarray, slots: int) -> int:
    outside = _first_outside(slots, len(out), len(writes))
    for row in range(len(out) if outside == _FINE else 0):
        out[row] = writes[load_int64(slots + 8 * row)] - 1
    return outside


def generations(writes: np.ndarray, slots: torch.Tensor) -> torch.Tensor:
    out = np.empty(slots.numel(), np.int64)
    outside = _look_up(out, writes, slots.data_ptr())
    if outside != _FINE:
        raise contract.slot_error(int(slots[outside]), len(writes))
    return torch.from_numpy(out)
