"""Move between torch tensors and NumPy arrays, also for dtypes that NumPy lacks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tensorreplay.errors import SchemaError

LOW_ADDRESS = 1 << 40
"""A freed tensor's address is just its offset, so those below this are looked into."""
INTEGER_OF = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By their width in bytes, the integers that every kernel of torch takes."""
_SIGNED = {each: INTEGER_OF[each.itemsize] for each in (torch.uint16, torch.uint32, torch.uint64)}
_ALREADY = contextlib.nullcontext()


@functools.cache
def carrier(dtype: torch.dtype) -> tuple[np.dtype, torch.dtype]:
    """Return the NumPy dtype that carries `dtype`, and its torch twin.

    For bfloat16 and its like, that is an integer of the same width.
    """
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype, dtype
    except TypeError:
        return carrier(INTEGER_OF[dtype.itemsize])


def has_float64(device: torch.device) -> bool:
    """Tell whether a device computes in float64, which Apple's GPUs and some of Intel's do not.

    Asking is a launch, so do it when choosing where something lives.
    """
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        if not any(word in str(error).lower() for word in ("float64", "fp64", "double")):
            raise
        return False
    return True


def to_tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor of `dtype` over the memory of its carrier `array`."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def from_numbers(array: np.ndarray) -> torch.Tensor:
    """Return a tensor over an array. Torch knows only one of NumPy's two types of uint64."""
    return torch.from_numpy(array.view(array.dtype.str))


def native(array: np.ndarray) -> np.ndarray:
    """Return an array in the byte order, and of the type of uint64, that torch knows."""
    dtype = array.dtype.newbyteorder("=").str
    return array.astype(dtype, copy=False).view(dtype)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Return the carrier array of `tensor`: a view of a CPU tensor, a copy of any other."""
    twin = carrier(tensor.dtype)[1]
    return (tensor if twin is tensor.dtype else tensor.view(twin)).numpy(force=True)


def indexable(tensor: torch.Tensor) -> torch.Tensor:
    """View the wider unsigned dtypes as signed ones, as torch cannot always index them."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def selected(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return a copy of some rows, of any dtype."""
    found = indexable(tensor).index_select(0, rows)
    return found if found.dtype is tensor.dtype else found.view(tensor.dtype)


def for_keeps() -> contextlib.AbstractContextManager[object]:
    """Return the context in which to make tensors that outlive the call.

    Those made in inference mode can never be edited, or take part in autograd, outside it.
    """
    return _outside_inference() if torch.is_inference_mode_enabled() else _ALREADY


@contextlib.contextmanager
def _outside_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def extent(tensor: torch.Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and (1 + sum((n - 1) * step for n, step in steps)) * tensor.itemsize


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Tell whether two tensors share memory. Off the CPU, strided ones count with their gaps."""
    if one.device != other.device or one.is_meta or not (one.numel() and other.numel()):
        return False
    gap = other.data_ptr() - one.data_ptr()
    if not -extent(other) < gap < extent(one):
        return False
    return not one.is_cpu or np.shares_memory(to_array(one), to_array(other))


def require_memory(tensors: Sequence[torch.Tensor], what: str) -> None:
    """Refuse tensors that have less memory than their shapes say, before a kernel meets them."""
    for tensor in tensors:
        if tensor.is_cpu and tensor.numel():
            memory, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
            if not tensor.data_ptr() or memory.nbytes() < start + extent(tensor):
                raise SchemaError(f"{what} has no memory behind it: its storage has been freed")
