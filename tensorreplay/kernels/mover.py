"""Row copies in plain torch, for any device."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from tensorreplay.arena.dtypes import LOW_ADDRESS, extent, require_memory, selected
from tensorreplay.kernels import contract
from tensorreplay.schema.transfers import (
    COMMON,
    MAX_BLOCK,
    as_bits,
    copy_alike,
    send,
    send_all,
    strides_of,
)


def check_slots(slots: torch.Tensor, limit: int) -> None:
    # Slots on a device come from our own samplers, or were checked on their way there.
    if slots.is_cpu:
        places = slots.numpy()
        bad = places[(places < 0) | (places >= limit)]
        if len(bad):
            raise contract.slot_error(int(bad[0]), limit)


class RowMover(contract.RowMover):
    """It also takes strided leaves, and leaves and slots on the host for columns on a device.

    A call of torch costs more than the rows that it moves, so there are as few as can be.
    """

    def __init__(self, columns: list[torch.Tensor]) -> None:
        super().__init__(columns)
        self._places: dict[torch.device, list[int]] = {}
        self._alike: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        for n, column in enumerate(columns):
            self._places.setdefault(column.device, []).append(n)
            self._alike.setdefault((column.dtype, column.device), []).append(n)
        self._sizes = [math.prod(column.shape[1:]) for column in columns]
        self._row_bytes = sum(
            n * each.itemsize for n, each in zip(self._sizes, columns, strict=True)
        )
        self._dense = all(column.is_contiguous() for column in columns)
        self._common = all(column.dtype in COMMON for column in columns)

    def allocate(self, lead: tuple[int, ...]) -> list[torch.Tensor]:
        return [column.new_empty((*lead, *column.shape[1:])) for column in self.columns]

    def gather(self, slots: torch.Tensor, lead: tuple[int, ...], limit: int) -> list[torch.Tensor]:
        if not (self._common and len(self._places) == 1 and len(lead) == 1):
            return super().gather(slots, lead, limit)
        check_slots(slots, limit)
        slots = send(slots, *self._places)
        return [column.index_select(0, slots) for column in self.columns]

    def gather_into(
        self, out: Sequence[torch.Tensor], at: int, slots: torch.Tensor, limit: int
    ) -> None:
        check_slots(slots, limit)
        for device, places in self._places.items():
            index, count = send(slots, device), slots.numel()
            for n in places:
                column, rows = self.columns[n], out[n]
                if not rows.numel():
                    continue
                if rows.ndim != column.ndim or rows.shape[0] != count:
                    rows = rows.view(-1, *column.shape[1:])[at : at + count]
                torch.index_select(as_bits(column), 0, index, out=as_bits(rows))

    def scatter(
        self, slots: np.ndarray, leaves: Sequence[torch.Tensor], rows: np.ndarray | None = None
    ) -> None:
        if not (self.columns and len(slots)):
            return
        index, leaves = torch.from_numpy(slots), self._apart(leaves)
        check_slots(index, len(self.columns[0]))
        for device, places in self._places.items():
            places = [n for n in places if self._sizes[n]]
            given = [leaves[n].reshape(-1, *self.columns[n].shape[1:]) for n in places]
            late = [rows is not None and not leaf.is_cpu for leaf in given]
            picks = [] if rows is None else [torch.from_numpy(rows)]
            if picks:  # Only the rows that stay leave the host.
                given = [selected(leaf, *picks) if leaf.is_cpu else leaf for leaf in given]
            there = send_all([*given, index, *picks[: any(late)]], device, views=True)
            for n, new, is_late in zip(places, there, late, strict=False):
                new = as_bits(new).index_select(0, there[-1]) if is_late else as_bits(new)
                as_bits(self.columns[n]).index_copy_(0, there[len(given)], new)

    def write_ring(self, start: int, count: int, leaves: Sequence[torch.Tensor]) -> None:
        if not (self.columns and count):
            return
        leaves, capacity = self._apart(leaves), self.columns[0].shape[0]
        if count * self._row_bytes <= MAX_BLOCK:  # More goes straight into place, and waits.
            for device, places in self._places.items():
                if any([leaves[n].is_cpu for n in places]):
                    there = send_all([leaves[n] for n in places], device, views=True)
                    for n, leaf in zip(places, there, strict=True):
                        leaves[n] = leaf
        skipped = max(0, count - capacity)
        first = (start + skipped) % capacity
        head = min(count - skipped, capacity - first)
        runs = [(first, skipped, head), (0, skipped + head, count - skipped - head)]
        for (dtype, _), places in self._alike.items():
            targets, sources = [], []
            for n in places:
                column, leaf, size = self.columns[n], leaves[n], self._sizes[n]
                if size and head == count and self._dense:
                    offset, shape = column.storage_offset() + first * size, leaf.shape
                    targets.append(column.as_strided(shape, strides_of(shape), offset))
                    sources.append(leaf)
                elif size:
                    rows = leaf.reshape(count, *column.shape[1:])
                    targets += [column[slot : slot + n] for slot, _, n in runs if n]
                    sources += [rows[row : row + n] for _, row, n in runs if n]
            if targets:
                copy_alike(dtype, targets, sources)

    def _apart(self, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return detached leaves, with copies of those that lie in a column."""
        if min(map(torch.Tensor.data_ptr, leaves)) < LOW_ADDRESS:
            require_memory(leaves, "a written tensor")
        (starts, ends), found = self._spans, []
        for leaf in leaves:
            leaf, address = leaf.detach() if leaf.requires_grad else leaf, leaf.data_ptr()
            end = address + (leaf.nbytes if leaf.is_contiguous() else extent(leaf))
            before = bisect.bisect_left(starts, end)
            found.append(leaf.clone() if before and address < ends[before - 1] else leaf)
        return found

    @functools.cached_property
    def _spans(self) -> tuple[list[int], list[int]]:
        """The columns' addresses in order, and how far each and those before it reach."""
        held = [column for column in self.columns if not column.is_meta]
        spans = sorted((each.data_ptr(), each.data_ptr() + extent(each)) for each in held)
        return [low for low, _ in spans], list(itertools.accumulate((end for _, end in spans), max))
