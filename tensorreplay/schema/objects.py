"""Non-tensor leaves, which are kept as NumPy arrays of objects."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack

_IMMUTABLE = (str, bytes, int, float, complex, bool, type(None))


def filled(shape: tuple[int, ...], value: Any) -> np.ndarray:
    """Return an array with `value`, which may itself be a sequence, in every place."""
    array = np.empty(shape, object)
    array.fill(value)
    return array


def copied(array: np.ndarray) -> np.ndarray:
    """Return an array whose mutable objects are copies. Those that refuse copying are shared."""
    result = array.copy()
    flat = result.reshape(-1)
    for place, value in enumerate(flat):
        if type(value) not in _IMMUTABLE:
            try:
                flat[place] = copy.deepcopy(value)
            except (TypeError, RuntimeError, copy.Error):
                continue
    return result


def from_tensordict(value: Any) -> np.ndarray:
    """Return the objects of a `NonTensorData` or `NonTensorStack`."""
    if isinstance(value, NonTensorStack):
        return np.stack([from_tensordict(part) for part in value.tensordicts], value.stack_dim)
    return filled(tuple(value.batch_size), value.data)


def to_tensordict(array: np.ndarray, device: torch.device | None) -> Any:
    """Return `array` as a TensorDict's non-tensor entry."""
    if array.ndim and array.size:
        return NonTensorStack(*(to_tensordict(array[i, ...], device) for i in range(len(array))))
    value = array.item() if array.size else None
    return NonTensorData(value, batch_size=array.shape, device=device)
