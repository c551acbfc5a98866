"""Turn a user's index into checked slots. A slot is a row's position in the flattened storage."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.kernels.contract import slot_error

INTEGERS = (int, np.integer)


def as_array(index: Any) -> np.ndarray:
    """Return an index as a NumPy array of integers or booleans."""
    array = index.numpy(force=True) if isinstance(index, torch.Tensor) else np.asarray(index)
    if not array.size and array.dtype.kind != "b":
        return array.astype(np.int64)
    if array.dtype.kind == "O" and all(type(value) is int for value in array.flat):
        raise IndexError("an index is too large for any storage")
    if array.dtype.kind not in "biu":
        raise TypeError(f"an index must be made of integers, slices or booleans, got {index!r}")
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
        raise IndexError(f"expected 1 to {len(shape)} indices, got {len(parts)}")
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


def coordinates(slots: torch.Tensor, grid: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    """Return one index tensor per dimension of a storage whose shape is `grid`."""
    found = []
    for size in reversed(grid[1:]):
        found.append(slots % size)
        slots = slots // size
    return (slots, *reversed(found))
