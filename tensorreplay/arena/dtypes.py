"""Move between torch tensors and NumPy arrays, also for dtypes that NumPy lacks."""

from __future__ import annotations

import functools

import numpy as np
import torch


@functools.cache
def carrier(dtype: torch.dtype) -> tuple[np.dtype, torch.dtype]:
    """Return the NumPy dtype that carries `dtype`, and its torch twin.

    For bfloat16 and its like, that is an integer of the same width.
    """
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype, dtype
    except TypeError:
        return carrier({1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize])


def to_tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor of `dtype` over the memory of its carrier `array`."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Return the carrier array of `tensor`: a view of a CPU tensor, a copy of any other."""
    twin = carrier(tensor.dtype)[1]
    return (tensor if twin is tensor.dtype else tensor.view(twin)).numpy(force=True)
