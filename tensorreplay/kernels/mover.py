"""Row copies in plain torch, for any device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from tensorreplay.arena.dtypes import require_memory
from tensorreplay.kernels import contract

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers, which torch can index on every device."""
    return tensor.view(_SAME_WIDTH.get(tensor.dtype.itemsize, tensor.dtype))


def check_slots(slots: torch.Tensor, limit: int) -> None:
    # Slots on a device come from our own samplers, or were checked on their way there.
    if slots.is_cpu:
        bad = slots[(slots < 0) | (slots >= limit)]
        if len(bad):
            raise contract.slot_error(int(bad[0]), limit)


class RowMover(contract.RowMover):
    def allocate(self, lead: tuple[int, ...]) -> list[torch.Tensor]:
        return [column.new_empty((*lead, *column.shape[1:])) for column in self.columns]

    def gather_into(
        self, out: Sequence[torch.Tensor], at: int, slots: torch.Tensor, limit: int
    ) -> None:
        check_slots(slots, limit)
        for column, leaf in zip(self.columns, out, strict=True):
            if leaf.numel():
                rows = leaf.view(-1, *column.shape[1:])[at : at + len(slots)]
                torch.index_select(_bits(column), 0, slots.to(column.device), out=_bits(rows))

    def scatter(
        self, slots: np.ndarray, leaves: Sequence[torch.Tensor], rows: np.ndarray | None = None
    ) -> None:
        if rows is not None:
            pairs = zip(leaves, self.columns, strict=True)
            leaves = [
                leaf.reshape(-1, *column.shape[1:])[rows] if leaf.numel() else column[: len(rows)]
                for leaf, column in pairs
            ]
        index = torch.from_numpy(slots)
        if self.columns:
            check_slots(index, len(self.columns[0]))
        for column, new in zip(self.columns, self._rows(len(slots), leaves), strict=True):
            _bits(column).index_copy_(0, index.to(column.device), _bits(new))

    def write_ring(self, start: int, count: int, leaves: Sequence[torch.Tensor]) -> None:
        for column, rows in zip(self.columns, self._rows(count, leaves), strict=True):
            capacity = len(column)
            skipped = max(0, count - capacity)
            first = (start + skipped) % capacity
            head = min(count - skipped, capacity - first)
            column[first : first + head] = rows[skipped : skipped + head]
            column[: count - skipped - head] = rows[skipped + head :]

    def _rows(self, count: int, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Shape leaves as `count` rows, copying those that share memory with a column."""
        require_memory(leaves, "a written tensor")
        spans = [_span(column) for column in self.columns]
        shaped = []
        for column, leaf in zip(self.columns, leaves, strict=True):
            rows = leaf.detach().reshape(count, *column.shape[1:])
            low, high = _span(rows)
            shaped.append(rows.clone() if any(a < high and low < b for a, b in spans) else rows)
        return shaped


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    memory = tensor.untyped_storage()
    return memory.data_ptr(), memory.data_ptr() + memory.nbytes()
