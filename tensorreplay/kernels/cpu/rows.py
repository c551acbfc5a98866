"""Move the rows of all leaves in one call, by address."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from tensorreplay import interrupts
from tensorreplay.arena.dtypes import LOW_ADDRESS, carrier, require_memory
from tensorreplay.kernels import contract
from tensorreplay.kernels.cpu.jit import LONG_COPY, helper, kernel
from tensorreplay.kernels.cpu.memory import (
    copy_bytes,
    load_float64,
    load_int64,
    prefetch,
    store_float32,
)
from tensorreplay.schema.private_api import undispatched_empty
from tensorreplay.schema.transfers import strides_of

Allocator = Callable[[], list[torch.Tensor]]
Shape = tuple[int, ...]
_LARGE = 1 << 18
"""Bytes from which NumPy allocates, as its large arrays get huge pages."""
# The lines of a mover's table, which has one entry per column. `_OTHER` is set for each call to
# the caller's leaves. `_LOW` and `_HIGH` are the columns' spans, sorted, to detect overlap.
# Written rows lie `_STEP` bytes apart in time, and `_LANE` bytes from one environment to the next.
# Where `_WIDE` is 1, they are float64 for a column of float32.
_OTHER, _LANE, _STEP, _WIDE, _ADDRESS, _STRIDE, _WIDTH, _LOW, _HIGH = range(9)
_FINE, _OVERLAP, _SUSPECT, _OVERFLOW = -1, -2, -3, -4
_BYTES_A_THREAD, _MOST_THREADS = 6 << 20, 4
_IN_ORDER = np.zeros(0, np.int64)
_AHEAD = 24
_SHORTEST_RUN = 4
"""A batch that begins with this many consecutive slots is taken to be made of slices."""
_RUN_PREFETCH = 768

_address, _stride = torch.Tensor.data_ptr, torch.Tensor.stride


@functools.lru_cache(maxsize=1024)
def allocator(lead: Shape, rows: tuple[tuple[Shape, torch.dtype], ...]) -> Allocator:
    """Return a call that makes a contiguous CPU tensor of `lead` rows of each shape and dtype."""
    shapes, dtypes = [(*lead, *shape) for shape, _ in rows], [dtype for _, dtype in rows]
    pairs = zip(shapes, dtypes, strict=True)
    small = sum(math.prod(shape) * dtype.itemsize for shape, dtype in pairs) < _LARGE
    empty = undispatched_empty() if small else None
    if empty is None:
        return numpy_allocator(shapes, dtypes)
    strides = list(map(strides_of, shapes))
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


@helper(inline=True)
def _first_outside(slots: int, count: int, limit: int) -> int:
    for row in range(count):
        if not 0 <= load_int64(slots + 8 * row) < limit:
            return row
    return _FINE


@helper(inline=True)
def _offset(table: np.ndarray, leaf: int, row: int, lanes: int) -> int:
    return row // lanes * table[_STEP, leaf] + row % lanes * table[_LANE, leaf]


@helper(inline=True)
def _check_leaves(table: np.ndarray, count: int, lanes: int, floor: int) -> int:
    for leaf in range(table.shape[1]):
        start, size = table[_OTHER, leaf], table[_WIDTH, leaf] << table[_WIDE, leaf]
        size = size + _offset(table, leaf, count - 1, lanes) if size and count else 0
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


@helper(inline=True)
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


@helper
def gather_leaf(out: int, base: int, stride: int, width: int, slots: int, count: int) -> None:
    """Copy one column's rows."""
    if width == 1:  # A constant width compiles to one move.
        _copy_rows(out, base, stride, np.int64(1), slots, count)
    elif width == 4:
        _copy_rows(out, base, stride, np.int64(4), slots, count)
    elif width == 8:
        _copy_rows(out, base, stride, np.int64(8), slots, count)
    elif width:
        _copy_rows(out, base, stride, width, slots, count)


@helper
def _run_end(slots: int, row: int, count: int) -> int:
    """Return where the consecutive slots from `row` on end."""
    first, end = load_int64(slots + 8 * row), row + 1
    while end < count and load_int64(slots + 8 * end) == first + end - row:
        end += 1
    return end


@helper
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


@kernel(rows=lambda table, at, slots, count, limit: count * table.shape[1])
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


@kernel(rows=lambda table, slots, *_: len(slots) * table.shape[1])
def _scatter(table: np.ndarray, slots: np.ndarray, limit: int, rows: np.ndarray, floor: int) -> int:
    count = len(slots)
    for entry in range(count):
        if not 0 <= slots[entry] < limit:
            return entry
    extent = count
    for row in rows:
        extent = max(extent, row + 1)
    problem = _check_leaves(table, extent, np.int64(1), floor)
    if problem != _FINE:
        return problem
    for leaf in range(table.shape[1]):
        base, stride, width = table[_ADDRESS, leaf], table[_STRIDE, leaf], table[_WIDTH, leaf]
        for entry in range(count if width else 0):
            target = base + slots[entry] * stride
            row = rows[entry] if len(rows) else entry
            copy_bytes(target, table[_OTHER, leaf] + row * width, width)
    return _FINE


def _ring_steps(table: np.ndarray, start: int, count: int, lanes: int, *_: int) -> int:
    """Return about how many copies `_write_ring` makes. A dense leaf takes one."""
    width = table[_WIDTH]
    dense = (table[_STRIDE] == width) & (table[_STEP] == width) & (lanes == 1)
    return count * int((~dense * (width > 0) + table[_WIDE] * width // 4).sum())


@kernel(rows=_ring_steps)
def _write_ring(
    table: np.ndarray, start: int, count: int, lanes: int, capacity: int, floor: int
) -> int:
    problem = _check_leaves(table, count, lanes, floor)
    if problem != _FINE:
        return problem
    for leaf in range(table.shape[1]):  # So that the leaves' first misses overlap.
        for line in range(0, min(count * table[_WIDTH, leaf], _RUN_PREFETCH), 64):
            prefetch(table[_OTHER, leaf] + line)
            prefetch(table[_ADDRESS, leaf] + start * table[_STRIDE, leaf] + line)
    for leaf in range(table.shape[1]):
        for row in range(count * table[_WIDE, leaf]):
            source = table[_OTHER, leaf] + _offset(table, leaf, row, lanes)
            for at in range(source, source + 2 * table[_WIDTH, leaf], 8):
                if contract.LARGEST_FLOAT32 < abs(load_float64(at)) < np.inf:
                    return _OVERFLOW
    first = max(0, count - capacity)
    for leaf in range(table.shape[1]):
        base, stride, width = table[_ADDRESS, leaf], table[_STRIDE, leaf], table[_WIDTH, leaf]
        step, across, wide = table[_STEP, leaf], table[_LANE, leaf], table[_WIDE, leaf]
        dense = stride == width and step == lanes * width and (lanes == 1 or across == width)
        row, slot = first, (start + first) % capacity
        time, lane = row // lanes, row % lanes
        while width and row < count:
            target, run = base + slot * stride, 1
            source = table[_OTHER, leaf] + time * step + lane * across
            if wide:
                for at in range(0, width, 4):
                    store_float32(target + at, np.float32(load_float64(source + 2 * at)))
            elif dense:
                run = min(count - row, capacity - slot)
                copy_bytes(target, table[_OTHER, leaf] + row * width, run * width)
            elif width == 1:  # A constant width compiles to one move.
                copy_bytes(target, source, 1)
            else:
                copy_bytes(target, source, width)
            row, slot = row + run, slot + run if slot + run < capacity else 0
            time, lane = (time, lane + 1) if lane + 1 < lanes else (time + 1, 0)
    return _FINE


@kernel(nogil=True)
def _gather_long(table: np.ndarray, at: int, slots: int, count: int, limit: int) -> int:
    return _gather(table, at, slots, count, limit)


@kernel(rows=_ring_steps, nogil=True)
def _write_ring_long(
    table: np.ndarray, start: int, count: int, lanes: int, capacity: int, floor: int
) -> int:
    return _write_ring(table, start, count, lanes, capacity, floor)


class RowMover(contract.RowMover):
    """Calls share one table, so the caller holds the storage's lock."""

    def __init__(self, columns: list[torch.Tensor]) -> None:
        super().__init__(columns)
        self._capacity = len(columns[0]) if columns else 1
        self._table = table = np.zeros((9, len(columns)), np.int64)
        table[_ADDRESS] = [column.data_ptr() for column in columns]
        table[_STRIDE] = [column.stride(0) * column.itemsize for column in columns]
        table[_WIDTH] = [math.prod(column.shape[1:]) * column.itemsize for column in columns]
        table[_STEP] = table[_WIDTH]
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
        if not self.columns:
            return
        count = slots.numel()
        self._set_other(self._table_bytes, 0, *map(_address, out))
        gather = _gather if count < self._long_count else self._gather_in_threads
        if not slots.is_contiguous() or slots.dtype is not torch.int64:
            slots = slots.long().contiguous()
        outside = gather(self._table, at, slots.data_ptr(), count, min(limit, self._capacity))
        if outside != _FINE:
            raise contract.slot_error(int(slots[outside]), limit)

    def _gather_in_threads(
        self, table: np.ndarray, at: int, slots: int, count: int, limit: int
    ) -> int:
        """Share a long copy among as many threads as torch may use, where that pays."""
        worth = count * int(table[_WIDTH].sum()) // _BYTES_A_THREAD
        threads = min(worth, count, torch.get_num_threads(), _MOST_THREADS)
        if threads < 2:
            return _gather_long(table, at, slots, count, limit)
        bounds = [count * part // threads for part in range(threads + 1)]
        jobs = [(table, at + a, slots + 8 * a, b - a, limit) for a, b in itertools.pairwise(bounds)]
        try:
            with interrupts.atomic, ThreadPoolExecutor(threads - 1) as pool:
                others = [pool.submit(_gather_long, *job) for job in jobs[1:]]
                outcomes = [_gather_long(*jobs[0]), *(other.result() for other in others)]
        except RuntimeError:  # No thread can start, as when Python is exiting.
            return _gather_long(table, at, slots, count, limit)
        faults = (a + found for a, found in zip(bounds, outcomes, strict=False) if found != _FINE)
        return next(faults, _FINE)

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
        outcome = write(self._table, start, count, 1, self._capacity, self._floor)
        if outcome != _FINE:
            self.write_ring(start, count, self._mended(leaves, outcome))

    def feeder(self, feeds: Sequence[contract.Feed | None], lane_dim: int) -> contract.Feeder:
        table = self._table.copy()
        for leaf, feed in enumerate(feeds):
            table[_STEP, leaf], table[_WIDE, leaf] = feed or (0, False)
            table[_WIDTH, leaf] *= feed is not None
        pack = struct.Struct("".join("8x" if feed is None else "q" for feed in feeds)).pack_into
        cells, capacity, long_count = table.reshape(-1).data, self._capacity, self._long_count
        lane_line, pairs = 8 * _LANE * len(feeds), zip(self.columns, feeds, strict=True)
        sizes = [column.itemsize << feed.wide for column, feed in pairs if feed is not None]

        def write(start: int, count: int, lanes: int, leaves: Sequence[torch.Tensor]) -> bool:
            pack(cells, 0, *map(_address, leaves))
            if lanes > 1:
                strides = map(_stride, leaves, itertools.repeat(lane_dim))
                pack(cells, lane_line, *map(operator.mul, strides, sizes))
            ring = _write_ring if count < long_count else _write_ring_long
            return ring(table, start, count, lanes, capacity, self._floor) == _FINE

        return write

    def _mended(self, leaves: Sequence[torch.Tensor], problem: int) -> Sequence[torch.Tensor]:
        require_memory(leaves, "a written tensor")
        if problem == _OVERLAP:
            return [leaf.clone() for leaf in leaves]
        self._floor = min(leaf.data_ptr() for leaf in leaves if leaf.numel())
        return leaves


@kernel(rows=lambda writes, stamps, log, start, end, clock: (end - start) // 16)
def mark_run(
    writes: np.ndarray, stamps: np.ndarray, log: np.ndarray, start: int, end: int, clock: int
) -> None:
    at = clock % len(log)
    for slot in range(max(start, 0), min(end, len(writes))):
        writes[slot] += 1
        stamps[slot], log[at] = clock + 1 + slot - start, slot
        at = at + 1 if at + 1 < len(log) else 0


@kernel(rows="out")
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
