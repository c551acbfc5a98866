"""Copies between the host and a device, as few as can be, and with no wait that can be spared.

A copy that does not wait is only safe from page-locked memory that nobody else holds: torch
keeps such a block from being reused until the copy has ended. So whatever is sent is first
copied into one, and the caller may change its own memory at once.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tensorreplay.arena.dtypes import INTEGER_OF, LOW_ADDRESS, from_numbers, require_memory
from tensorreplay.schema.private_api import copy_all

MAX_BLOCK = 1 << 28
"""More bytes than this go tensor by tensor, and wait: torch never gives page-locked memory back."""
_THREADED = 1 << 20
"""From this many bytes on, torch's threads copy faster than one `memmove`."""
COMMON = {*INTEGER_OF.values(), torch.bool, torch.half, torch.bfloat16, torch.float, torch.double}
"""The dtypes that torch can index and copy in bulk, wherever it has them."""

Forms = tuple[tuple[torch.dtype, torch.Size], ...]


class Place(NamedTuple):
    """Where a tensor lies in a block. `start` and `nbytes` are in bytes."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    start: int
    nbytes: int


class Packing:
    """How tensors of some dtypes and shapes lie in one block of bytes.

    They follow each other without gaps in `order`, the widest dtype first, which aligns each.
    """

    def __init__(self, forms: Forms) -> None:
        self.order = sorted(range(len(forms)), key=lambda n: -forms[n][0].itemsize)
        places, end = {}, 0
        for n in self.order:
            dtype, shape = forms[n]
            places[n] = Place(dtype, shape, strides_of(shape), end, shape.numel() * dtype.itemsize)
            end += places[n].nbytes
        self.places = [places[n] for n in range(len(forms))]
        self._groups = {
            dtype: [n for n in self.order if forms[n][0] is dtype] for dtype, _ in forms
        }
        self.nbytes = end + -end % 16  # So that the block can be viewed as any dtype.

    def send(self, tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        """Return a block on `device` that holds tensors of the host."""
        ahead = has_pinned_memory(device)
        block = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu", pin_memory=ahead)
        base = block.data_ptr()
        for tensor, (dtype, shape, _, start, nbytes) in zip(tensors, self.places, strict=True):
            address = tensor.data_ptr()
            if address < LOW_ADDRESS:
                require_memory([tensor], "a tensor")
            plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
            if plain and nbytes < _THREADED:
                ctypes.memmove(base + start, address, nbytes)
            else:
                block[start : start + nbytes].view(dtype).view(shape).copy_(tensor.detach())
        return block.to(device, non_blocking=ahead)

    def views(self, block: torch.Tensor) -> list[torch.Tensor]:
        """Return the tensors in a block, as views of it."""
        typed = {dtype: block.view(dtype) for dtype in self._groups}
        return [
            typed[dtype].as_strided(shape, strides, start // dtype.itemsize)
            for dtype, shape, strides, start, _ in self.places
        ]

    def copies(self, block: torch.Tensor) -> list[torch.Tensor]:
        """Return the tensors in a block, each with memory of its own."""
        parts = self.views(block)
        copies = list(map(torch.empty_like, parts))
        for dtype, group in self._groups.items():
            copy_alike(dtype, [copies[n] for n in group], [parts[n] for n in group])
        return copies


_packing = functools.lru_cache(256)(Packing)


def packing_of(tensors: Sequence[torch.Tensor]) -> Packing:
    """Return how to pack these tensors, which is worked out once for their dtypes and shapes."""
    return _packing(tuple([(tensor.dtype, tensor.shape) for tensor in tensors]))


@functools.cache
def has_pinned_memory(device: torch.device) -> bool:
    """Tell whether `device` can copy from page-locked memory while the host goes on."""
    if device.type in ("cpu", "meta", "mps"):
        return False
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == device.type


def send(value: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """Return a tensor or an array on `device`, with no copy if it is there already.

    From the host, that does not wait for the device. To the host, it does.
    """
    tensor = from_numbers(value) if isinstance(value, np.ndarray) else value
    ahead = has_pinned_memory(device) and is_sendable(tensor) and tensor.nbytes <= MAX_BLOCK
    if ahead:
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        tensor = staged.copy_(tensor)
    return tensor.to(device, non_blocking=ahead)


def send_all(
    values: Sequence[torch.Tensor | np.ndarray], device: torch.device, *, views: bool = False
) -> list[torch.Tensor]:
    """Like `send` for each value, but those on the host go in one copy, whatever their dtypes.

    With `views` they arrive as parts of one block, which spares a launch for each dtype. Such
    parts must never reach a user: they share a version counter, and cannot be saved together.
    """
    tensors = [from_numbers(each) if isinstance(each, np.ndarray) else each for each in values]
    chosen = [n for n, tensor in enumerate(tensors) if is_sendable(tensor)]
    packed = [tensors[n] for n in chosen]
    packing = packing_of(packed)
    if device.type == "cpu" or packing.nbytes > MAX_BLOCK:
        return [tensor.to(device) for tensor in tensors]
    if len(packed) < 2 or not packing.nbytes:
        return [send(tensor, device) for tensor in tensors]
    parts = (packing.views if views else packing.copies)(packing.send(packed, device))
    if len(parts) == len(tensors):
        return parts
    moved = dict(zip(chosen, parts, strict=True))
    return [moved[n] if n in moved else tensor.to(device) for n, tensor in enumerate(tensors)]


def fetch_all(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return dense tensors on the host, detached, in one copy and one wait for each device.

    Those from a device arrive as parts of one block, so clone any that is to reach a user.
    """
    found = [tensor.detach() for tensor in tensors]
    for device in {tensor.device for tensor in found if not tensor.is_cpu}:
        chosen = [n for n, tensor in enumerate(found) if tensor.device == device]
        packing = packing_of([found[n] for n in chosen])
        if len(chosen) < 2 or not 0 < packing.nbytes <= MAX_BLOCK:
            for n in chosen:
                found[n] = found[n].cpu()
            continue
        block = torch.cat([as_bytes(found[chosen[n]]) for n in packing.order]).cpu()
        for n, (dtype, shape, _, start, nbytes) in zip(chosen, packing.places, strict=True):
            found[n] = block[start : start + nbytes].view(dtype).view(shape)
    return found


@functools.lru_cache(1024)
def strides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of a contiguous tensor."""
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def is_sendable(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is on the host, and is nothing but its bytes."""
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    odd = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return plain and tensor.is_cpu and not odd


def is_fetchable(value: object) -> bool:
    """Tell whether a value is a dense tensor whose numbers are on a device."""
    if type(value) is not torch.Tensor or value.is_cpu or value.is_meta:
        return False
    return value.layout is torch.strided and not value.is_nested


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bytes in one dimension: a view if it is contiguous."""
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


def copy_alike(
    dtype: torch.dtype, targets: list[torch.Tensor], sources: list[torch.Tensor]
) -> None:
    """Copy each source to its target: in one launch, if they are dense and on one device."""
    if dtype not in COMMON:
        targets, sources = list(map(as_bits, targets)), list(map(as_bits, sources))
    copy_all(targets, sources)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor of a rare dtype as integers, which every kernel of torch takes."""
    dtype = tensor.dtype
    return tensor if dtype in COMMON else tensor.view(INTEGER_OF.get(dtype.itemsize, dtype))
