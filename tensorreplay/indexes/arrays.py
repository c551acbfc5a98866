"""One arithmetic for slots on the host and on a device: NumPy's names, served by either library."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np
import torch

from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.schema.transfers import send
from tensorreplay.storages.lookup import on_device

Array: TypeAlias = Any
"""A NumPy array on the host, or a tensor on a device. Its namespace has the functions for it."""


class DeviceArrays:
    """The few NumPy functions that views use, for tensors on one device. None of them waits."""

    copy, where = staticmethod(torch.clone), staticmethod(torch.where)
    minimum = staticmethod(torch.clamp_max)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def asarray(self, values: Array, dtype: type[np.generic] | None = None) -> torch.Tensor:
        """Return values on the device. Those from the host are kept there, so never edit them."""
        if isinstance(values, torch.Tensor):
            return values if dtype is None else values.to(getattr(torch, dtype.__name__))
        array = np.asarray(values, dtype)
        return _constant(array.tobytes(), array.dtype, array.shape, self.device)

    def arange(self, count: int) -> torch.Tensor:
        """Return the numbers below `count`, which are kept likewise."""
        return _numbers(count, self.device)

    def clip(self, values: torch.Tensor, low: Array, high: Array) -> torch.Tensor:
        return values.clamp(self.asarray(low), self.asarray(high))

    def repeat(self, values: torch.Tensor, times: int) -> torch.Tensor:
        return values[:, None].repeat(1, times).view(-1)

    def tile(self, values: Array, times: int) -> torch.Tensor:
        return self.asarray(values).repeat(times)


@functools.lru_cache(maxsize=256)
def _constant(
    data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    with for_keeps():
        return send(np.frombuffer(data, dtype).reshape(shape).copy(), device)


@functools.lru_cache(maxsize=32)
def _numbers(count: int, device: torch.device) -> torch.Tensor:
    with for_keeps():
        return torch.arange(count, device=device)


def namespace(values: Array) -> Any:
    """Return NumPy, or what stands for it on the device of `values`."""
    return np if type(values) is np.ndarray else DeviceArrays(values.device)


def placed(values: Array, device: torch.device) -> torch.Tensor:
    """Return values as a tensor: from the host on `device`, and else where they are."""
    return on_device(values, device) if type(values) is np.ndarray else values
