"""Make a batch's uninitialised leaves, which costs as much as filling them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tensorreplay.arena.dtypes import carrier
from tensorreplay.schema.private_api import undispatched_empty

Allocator = Callable[[], list[torch.Tensor]]
Shape = tuple[int, ...]
_LARGE = 1 << 18
"""Bytes from which NumPy allocates, as its large arrays get huge pages."""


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
