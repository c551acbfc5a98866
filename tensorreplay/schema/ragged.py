"""Written rows of unlike length, in whatever form they come, as flat values and lengths."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from tensorreplay.arena import CPU
from tensorreplay.errors import SchemaError
from tensorreplay.schema.jagged import jagged, parts_of
from tensorreplay.schema.transfers import send
from tensorreplay.schema.tree import VARIES, Path, show_key


@dataclasses.dataclass(frozen=True, slots=True)
class Ragged:
    """One leaf of some rows. `values` has their elements end to end, and `lengths` their shape."""

    values: torch.Tensor
    lengths: np.ndarray
    typed: bool = True
    """False for nothing but empty lists, which say nothing of a dtype."""

    @classmethod
    def empty(cls, lead: tuple[int, ...]) -> Ragged:
        """Return rows without elements, which fit any ragged key."""
        return cls(torch.empty(0, device="cpu"), np.zeros(lead, np.int64), False)

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor, lead: int, path: Path) -> Ragged:
        """Read a plain tensor, whose rows happen to have one length."""
        if tensor.ndim <= lead:
            raise SchemaError(
                f"{show_key(path)} is ragged, so each row needs a dimension for its length, "
                f"got shape {list(tensor.shape)} for rows of shape {list(tensor.shape[:lead])}"
            )
        return cls(tensor.flatten(0, lead), np.full(tensor.shape[:lead], tensor.shape[lead]))

    @classmethod
    def of_jagged(cls, tensor: torch.Tensor, lead: int, path: Path) -> Ragged:
        """Read a jagged tensor, whose offsets torch has never checked."""
        if lead != 1:
            raise SchemaError(f"{show_key(path)}: a jagged tensor is a batch, of one dimension")
        values, offsets = parts_of(tensor)
        ends = offsets.numpy(force=True).astype(np.int64, copy=False)
        lengths = ends[1:] - ends[:-1]
        if ends[0] < 0 or ends[-1] > len(values) or lengths.min(initial=0) < 0:
            raise SchemaError(f"{show_key(path)}: the offsets fall, or lie outside the values")
        return cls(values[int(ends[0]) : int(ends[-1])], lengths)

    @classmethod
    def stacked(cls, rows: Sequence[Ragged], path: Path) -> Ragged:
        """Stack along a new first dimension. Empty rows have no say in the dtype or the shape."""
        full = [row.values for row in rows if len(row.values)]
        full = full or [row.values for row in rows if row.typed][:1]
        try:
            lengths = np.array([row.lengths for row in rows], np.int64)
            return cls(torch.cat(full), lengths) if full else cls.empty(lengths.shape)
        except (RuntimeError, ValueError):
            shapes = sorted({tuple(values.shape[1:]) for values in full})
            raise SchemaError(
                f"{show_key(path)}: rows may differ in their first dimension only, and must be on "
                f"one device, but their elements have the shapes {list(map(list, shapes))}"
            ) from None

    @property
    def dtype(self) -> torch.dtype:
        """That of the elements."""
        return self.values.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the rows, then `VARIES`, then that of an element."""
        return (*self.lengths.shape, VARIES, *self.values.shape[1:])

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    def holding(self, values: torch.Tensor) -> Ragged:
        """Return the same rows with other elements."""
        return Ragged(values, self.lengths)

    def as_tensor(self, path: Path) -> torch.Tensor:
        """Return one row as a plain tensor, and a batch as a jagged one."""
        if self.lengths.ndim > 1:
            raise flat_only(path, self.lengths.shape)
        if not self.lengths.ndim:
            return self.values
        return jagged(self.values, *offsets_on(self.values.device, self.lengths))


def flat_only(path: Path, lead: tuple[int, ...]) -> SchemaError:
    """Return the error for rows that no jagged tensor can hold."""
    return SchemaError(
        f"{show_key(path)} is ragged, and a jagged tensor has one batch dimension, so its rows "
        f"cannot be shaped as {list(lead)}. Use a flat index, or sample with keys= and without it."
    )


def offsets_on(device: torch.device, lengths: np.ndarray) -> tuple[torch.Tensor, tuple[int, int]]:
    """Return a jagged tensor's offsets, and its shortest and longest rows' lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    extremes = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
    held = torch.from_numpy(offsets)
    return held if device == CPU else send(held, device), extremes
