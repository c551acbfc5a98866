"""Slots, and the indices that users see. A slot is a row's position in the flattened storage."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import CPU
from tensorreplay.kernels.contract import slot_error

INTEGERS = (int, np.integer)
Index = torch.Tensor | tuple[torch.Tensor, ...]
"""Rows as samplers report them: slots, or with `ndim` above 1 one tensor for each dimension."""


class RangeError(IndexError, RuntimeError):
    """An index error that is a RuntimeError in TorchRL."""


class IndexTypeError(TypeError, IndexError):
    """An index of the wrong type: a TypeError to a list, and an IndexError to a tensor."""


class Grid:
    """A storage's capacity along each dimension, and the device that samplers put slots on.

    Before its first write, a storage with `ndim` above 1 knows only its total, as the one size.
    """

    __slots__ = ("capacity", "device", "ndim", "shape", "width")

    def __init__(self, shape: tuple[int, ...], ndim: int, device: torch.device = CPU) -> None:
        self.shape, self.ndim, self.device = shape, ndim, device
        self.capacity = math.prod(shape)
        self.width = math.prod(shape[1:])
        """The slots in one time step."""

    def index_of(self, slots: torch.Tensor) -> Any:
        """Return slots as an `Index`."""
        if self.ndim == 1:
            return slots
        if len(self.shape) == 2 and slots.is_cpu and slots.ndim:  # NumPy's calls cost far less.
            times = (array := slots.numpy()) // self.width
            return torch.from_numpy(times), torch.from_numpy(array - times * self.width)
        found = []
        for size in reversed(self.shape[1:]):
            found.append(slots % size)
            slots = slots // size
        return (slots, *reversed(found))

    def stacked_index_of(self, slots: torch.Tensor) -> torch.Tensor:
        """Return slots as rows show them: with `ndim` above 1, coordinates in a last dimension."""
        return slots if self.ndim == 1 else torch.stack(self.index_of(slots), -1)

    def slots_of(self, index: Index) -> torch.Tensor:
        """Undo either of the two, unchecked. Any negative coordinate gives a negative slot."""
        if not isinstance(index, tuple):
            if self.ndim == 1:
                return index
            index = index.unbind(-1)
        slots = index[0]
        for coordinate, size in zip(index[1:], self.shape[1:], strict=True):
            slots = (slots * size + coordinate).masked_fill(coordinate < 0, -1)
        return slots

    def drawn_slots(self, index: Index) -> torch.Tensor:
        """Do the same in fewer steps, for an index with no negative coordinate."""
        if not isinstance(index, tuple):
            return self.slots_of(index)
        slots = index[0]
        for dim in range(1, len(index)):
            slots = torch.add(index[dim], slots, alpha=self.shape[dim])
        return slots

    def ring(self, start: int, count: int) -> np.ndarray:
        """Return `count` slots from `start` on, wrapping around."""
        slots = np.arange(start, start + count)
        return slots if start + count <= self.capacity else slots % self.capacity


def is_single(index: Any) -> bool:
    """Tell whether an index picks one position, and so drops its dimension."""
    return isinstance(index, INTEGERS) or getattr(index, "ndim", None) == 0


def basic(part: Any) -> Any:
    """Return an index that picks a single position as an int, and an Ellipsis as it is."""
    if isinstance(part, INTEGERS) and not isinstance(part, bool):
        return int(part)
    if getattr(part, "ndim", None) == 0 and as_array(part).dtype.kind != "b":
        return int(part)
    return part


def gives_view(parts: tuple[Any, ...], shape: tuple[int, ...]) -> bool:
    """Tell whether an index is all ints and rising slices, and then refuse an int out of range."""
    if not all(isinstance(part, (int, slice)) for part in parts):
        return False
    for part, size in zip(parts, shape, strict=False):
        if isinstance(part, int) and not -size <= part < size:
            raise slot_error(part, size)
    return all(isinstance(part, int) or (part.step or 1) > 0 for part in parts)


def as_array(index: Any) -> np.ndarray:
    """Return an index as a NumPy array of integers or booleans."""
    array = index.numpy(force=True) if isinstance(index, torch.Tensor) else np.asarray(index)
    if not array.size and array.dtype.kind != "b":
        return array.astype(np.int64)
    if array.dtype.kind == "O" and all(type(value) is int for value in array.flat):
        raise IndexError("an index is too large for any storage")
    if array.dtype.kind not in "biu":
        raise IndexTypeError(
            f"an index must be made of integers, slices or booleans, got {index!r}"
        )
    return array


def positions(index: Any, length: int, limit: int) -> np.ndarray:
    """Resolve an index along one dimension. Negatives count from `length`; `limit` bounds all."""
    if index is Ellipsis:
        index = slice(None)
    if isinstance(index, slice):
        return np.arange(*index.indices(length))
    array = as_array(index)
    if array.dtype.kind == "b":
        if array.shape != (length,):
            raise IndexError(f"a mask of shape {list(array.shape)} does not fit {length} rows")
        return np.flatnonzero(array)
    if array.size:
        low, high = int(array.min()), int(array.max())
        if low < -length or high >= limit:
            raise slot_error(*((low, length) if low < -length else (high, limit)))
        if low < 0:
            return np.where(array < 0, array.astype(np.int64) + length, array)
    return array.astype(np.int64)


def resolve(index: Any, shape: tuple[int, ...], limit: int) -> np.ndarray:
    """Return the slots that `index` picks from stored rows of `shape`, in the result's shape.

    Positions along the first dimension may reach up to `limit`.
    """
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) == len(shape) == 1:
        return positions(parts[0], shape[0], limit)
    if not parts or len(parts) > len(shape):
        raise RangeError(f"got {len(parts)} indices for a storage with ndim={len(shape)}")
    if any(part is Ellipsis or part is None for part in parts) or _is_mask(parts[0]):
        grid = np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)
        return np.asarray(grid[tuple(map(_for_numpy, parts))])
    first = positions(parts[0], shape[0], limit)
    width = int(np.prod(shape[1:], dtype=np.int64))
    grid = first.reshape(-1, *(1,) * (len(shape) - 1)) * width + np.arange(width).reshape(shape[1:])
    pick = (
        slice(None) if isinstance(parts[0], slice) else np.arange(first.size).reshape(first.shape)
    )
    return np.asarray(grid[(pick, *map(_for_numpy, parts[1:]))])


def _is_mask(part: Any) -> bool:
    return getattr(part, "ndim", 0) > 1 and as_array(part).dtype.kind == "b"


def _for_numpy(part: Any) -> Any:
    return part if part is None or part is Ellipsis or isinstance(part, slice) else as_array(part)


def last_of_each(slots: np.ndarray) -> np.ndarray | None:
    """Return the positions that stay when the last duplicate wins, or None if all do."""
    if len(slots) < 2 or (slots[1:] > slots[:-1]).all():
        return None
    first_from_end = np.unique(slots[::-1], return_index=True)[1]
    return None if len(first_from_end) == len(slots) else np.sort(len(slots) - 1 - first_from_end)
