"""A stand-in accelerator: real values in host memory, under CUDA's rules, with every cost counted.

Installing it changes torch for the whole process: it becomes `torch.accelerator`.
"""

import ctypes
import functools
import sys
import types
from typing import Any

import torch

from tests.devices.standin import building, operations
from tests.devices.standin.operations import NAME, on_device
from tests.devices.standin.timeline import TIMELINE

_Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_kept: list[Any] = []  # A registration ends when its object is collected.


@functools.cache
def install() -> ctypes.c_bool:
    """Add the device "standin" to torch, and return the switch that makes it refuse float64."""
    path = str(building.library())
    torch.ops.load_library(path)
    backend = ctypes.CDLL(path)
    observer = _Observer(TIMELINE.observe)
    ctypes.c_void_p.in_dll(backend, "observer").value = ctypes.cast(observer, ctypes.c_void_p).value

    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module())
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(operations.run, "PrivateUse1")
    aten.impl("_copy_from", operations.copy, "PrivateUse1")
    aten.impl("_foreach_copy_", operations.copy_each, "PrivateUse1")
    # Torch's default would move indices and expand masks before the stand-in saw them.
    index = functools.partial(operations.run, torch.ops.aten.index.Tensor)
    aten.impl("index.Tensor", index, "PrivateUse1")
    _kept.extend([observer, everything, aten])
    _patch_tensors()
    return ctypes.c_bool.in_dll(backend, "refuse_float64")


def _device_module() -> types.ModuleType:
    """Return what `torch.cuda` is to CUDA. Default random numbers come from the CPU's stream."""
    module = types.ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        manual_seed_all=lambda seed: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        is_current_stream_capturing=lambda: False,
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
        device=lambda device: torch.accelerator.device_index(0),
        synchronize=torch.accelerator.synchronize,
        current_stream=torch.accelerator.current_stream,
        Stream=torch.Stream,
        Event=torch.Event,
    )
    return module


def _patch_tensors() -> None:
    address_of, assign = torch.Tensor.data_ptr, torch.Tensor.__setitem__

    def data_ptr(tensor: torch.Tensor) -> int:
        """Raise where a host kernel would crash."""
        if on_device(tensor) and "/kernels/cpu/" in sys._getframe(1).f_code.co_filename:
            raise SystemError("The address of a device's tensor was given to a host kernel")
        return address_of(tensor)

    def setitem(tensor: torch.Tensor, index: Any, value: Any) -> None:
        """Put an assigned number on the host, as torch does for CUDA alone: it may cost a wait."""
        if isinstance(value, int | float) and on_device(tensor):
            value = torch.scalar_tensor(value, dtype=tensor.dtype, device="cpu")
        assign(tensor, index, value)

    torch.Tensor.data_ptr, torch.Tensor.__setitem__ = data_ptr, setitem
