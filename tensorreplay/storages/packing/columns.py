"""Columns whose leaves pass through a packer."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.arena import Arena
from tensorreplay.arena.dtypes import to_array, to_tensor
from tensorreplay.journal import LENGTH
from tensorreplay.schema import Path
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.packing.packer import Packed, Packer


class PackedColumns(Columns):
    """Writes take a `Packed`, from the packer. Packed leaves are read as copies."""

    def __init__(self, arena: Arena, earlier: Packer | None) -> None:
        self._header = arena.array("header")
        self.packer = Packer(arena, arena.notes["layout"])
        if earlier is not None:
            self.packer.inherit(earlier)
        super().__init__(arena, self.packer.name)
        self._build = self.packer.build
        self.form, self.is_flat, self.row_bytes = None, False, self.packer.row_bytes

    def stage(self, leaves: Any, slots: np.ndarray, kept: np.ndarray | None, ring: bool) -> Packed:
        if isinstance(leaves, dict):  # Keys that share frames are written together.
            index, partners = torch.from_numpy(np.ascontiguousarray(slots)), self.packer.partners
            others = {other for path in leaves for other in partners(path)} - leaves.keys()
            leaves = {**leaves, **{path: self.take(path, index) for path in others}}
        else:
            leaves = super().stage(leaves, slots, kept, ring)
            leaves = dict(zip(self.schema.paths, leaves, strict=True))
        return self.packer.stage(leaves, slots, slice(None) if kept is None else kept, ring)

    def write_ring(self, start: int, count: int, leaves: Any) -> None:
        super().write_ring(start, count, list(self.packer.commit(leaves).values()))

    def scatter(self, slots: np.ndarray, leaves: Any, kept: np.ndarray | None) -> None:
        super().scatter(slots, list(self.packer.commit(leaves).values()), kept)

    def write_keys(self, rows: Any, slots: np.ndarray) -> None:
        super().write_keys(self.packer.commit(rows), slots)

    def live_numbers(self, path: Path) -> np.ndarray | None:
        return None if self.packer.is_packed(path) else super().live_numbers(path)

    def key_view(self, path: Path, shape: tuple[int, ...]) -> torch.Tensor:
        """Return one leaf of the stored rows, which fill `shape`, without reading the others."""
        rows = self.column(path)[: self._header[LENGTH]]
        if rows.is_cpu:  # A tensor of its own, so that the caller cannot move the column's memory.
            rows = to_tensor(to_array(rows), rows.dtype)
        return rows.view((*shape, *rows.shape[1:]))

    def column(self, path: Path) -> torch.Tensor:
        """Like `Columns.column`, but a packed leaf is a copy, and only of the stored rows."""
        if self.packer.is_packed(path):
            return self.take(path, torch.arange(self._header[LENGTH], device="cpu"))
        return super().column(path)

    def take(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        column = super().column(path)
        return self.packer.unpacked(path, column.index_select(0, slots.to(column.device)))
