"""Name a device without touching it, and learn at its first use whether this machine has it."""

from __future__ import annotations

import functools

import torch

from tensorreplay.arena.dtypes import has_float64

_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def indexed(device: torch.device | str | int | None) -> torch.device:
    """Return the device as its tensors will name it: `cuda` becomes `cuda:0`."""
    device = torch.device("cpu" if device is None else device)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is not None:
        return device
    chosen = started_accelerator() == device.type  # Choosing another one starts it.
    return torch.device(device.type, torch.accelerator.current_device_index() if chosen else 0)


def started_accelerator() -> str | None:
    """Return the type of accelerator that this process has begun to use, without starting one."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    started = getattr(torch.get_device_module(accelerator), "is_initialized", None)
    return accelerator.type if started is not None and started() else None


@functools.cache
def require_device(device: torch.device) -> None:
    """Refuse a device that this process cannot use."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise RuntimeError(
            f"the device {device} cannot be used in this process ({reason}). Choose another, such "
            "as 'cpu'. A checkpoint loads there with tensorreplay.load(path, device='cpu')."
        ) from error


def held_as(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return `dtype`, or its single precision if it is double and `device` has no float64."""
    narrow = dtype in _SINGLE and device.type != "cpu" and not has_float64(device)
    return _SINGLE[dtype] if narrow else dtype
