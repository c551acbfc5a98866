"""Columns whose leaves pass through a packer."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.arena import Arena
from tensorreplay.schema import Path
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.indexing import last_of_each
from tensorreplay.storages.journal import LENGTH
from tensorreplay.storages.packing.packer import Packer


class PackedColumns(Columns):
    """Writes take a `Packed`, from the packer. Packed leaves are read as copies."""

    def __init__(self, arena: Arena) -> None:
        self._header = arena.array("header")
        self.packer = Packer(arena, arena.notes["layout"])
        super().__init__(arena, self.packer.name)
        self._build = self.packer.build
        self.form, self.row_bytes = None, self.packer.row_bytes

    def write_ring(self, start: int, count: int, leaves: Any) -> None:
        slots = np.arange(start, start + count) % self.capacity
        stored = self.packer.commit(leaves, slots, slice(max(0, count - self.capacity), None))
        super().write_ring(start, count, list(stored.values()))

    def scatter(self, slots: np.ndarray, leaves: Any, kept: np.ndarray | None) -> None:
        stored = self.packer.commit(leaves, slots, slice(None) if kept is None else kept)
        super().scatter(slots, list(stored.values()), kept)

    def write_keys(self, rows: Any, slots: np.ndarray) -> None:
        kept = last_of_each(slots)
        stored = self.packer.commit(rows, slots, slice(None) if kept is None else kept)
        super().write_keys(stored, slots)

    def with_partners(self, rows: dict[Path, Any], slots: np.ndarray) -> dict[Path, Any]:
        """Add to some keys' rows the stored rows of the keys that share their frames."""
        index = torch.from_numpy(np.ascontiguousarray(slots))
        others = {other for path in rows for other in self.packer.partners(path)} - rows.keys()
        return {**rows, **{path: self.take(path, index) for path in others}}

    def column(self, path: Path) -> torch.Tensor:
        """Like `Columns.column`, but a packed leaf is a copy, and only of the stored rows."""
        if self.packer.is_packed(path):
            return self.take(path, torch.arange(self._header[LENGTH], device="cpu"))
        return super().column(path)

    def take(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        column = super().column(path)
        return self.packer.unpacked(path, column.index_select(0, slots.to(column.device)))
