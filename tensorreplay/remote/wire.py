"""Turn a message into one contiguous block, and back.

Torch pickles each tensor through `torch.save`, which costs more than Ray's round trip. Here a
message's structure is a small pickle, and its tensors' bytes follow end to end.
"""

from __future__ import annotations

import functools
import io
import pickle
import struct
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay.arena import Arena
from tensorreplay.arena.dtypes import to_array, to_tensor
from tensorreplay.remote import scratch
from tensorreplay.schema.jagged import is_jagged, jagged, parts_of
from tensorreplay.schema.private_api import entries, make_tensordict
from tensorreplay.storages import Storage

Block = bytes | np.ndarray
_INLINE_BYTES = 100_000
"""Ray sends less than this with the call, and more through its object store."""
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def pack(message: Any, to_host: bool = False) -> Block:
    """Return `message` as a block. With `to_host`, its tensors will arrive on the CPU."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _pickler()(file, protocol=5, buffer_callback=buffers.append)
    pickler.to_host = to_host
    pickler.dump(message)
    pieces = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = struct.pack(f"<{len(pieces) + 1}q", len(pieces), *map(len, pieces))
    block = b"".join([sizes, *pieces])
    # An array is read in place from the object store, where bytes would be copied out.
    return block if len(block) < _INLINE_BYTES else np.frombuffer(block, np.uint8)


def unpack(block: Block) -> Any:
    """Return the message in `block`. Its tensors are the caller's own."""
    view = memoryview(block)  # type: ignore[arg-type]
    (count,) = struct.unpack_from("<q", view)
    start, pieces = 8 * (count + 1), []
    for size in struct.unpack_from(f"<{count}q", view, 8):
        pieces.append(view[start : start + size])
        start += size
    return pickle.loads(pieces[0], buffers=pieces[1:])


@functools.cache
def _pickler() -> Any:
    from ray.cloudpickle import CloudPickler

    class Pickler(CloudPickler):
        to_host = False

        def reducer_override(self, value: Any) -> Any:
            if type(value) is TensorDict or _is_plain(value):
                return _build, (_describe(value, self.to_host),)
            if is_jagged(value):  # Pickle keeps shared offsets shared.
                return jagged, parts_of(value)
            if type(value) is np.ndarray and not value.dtype.hasobject:
                return np.array, (_Borrowed(value),)
            if type(value) is _Borrowed:
                return value.array.__reduce_ex__(5)
            if type(value) is Arena:
                return scratch.reduce_arena(value)
            if Storage in type(value).__mro__:
                return scratch.reduce_storage(value)
            if value is _build:
                return NotImplemented
            return super().reducer_override(value)

    return Pickler


class _Borrowed:
    """An array that will be unpickled as a view of the block, and has to be copied."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


def _is_plain(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_meta)
    )


def _describe(value: Any, to_host: bool) -> tuple[Any, ...]:
    if type(value) is TensorDict:
        children = {key: _describe(child, to_host) for key, child in entries(value).items()}
        device = value.device and ("cpu" if to_host else str(value.device))
        names = value.names if value.ndim and any(value.names) else None
        return children, tuple(value.batch_size), device, names
    if not _is_plain(value):
        return (value,)
    array = np.ascontiguousarray(to_array(value))
    device = None if to_host or value.is_cpu else str(value.device)
    data = pickle.PickleBuffer(array.data if array.size else b"")
    return data, tuple(value.shape), device, _NAMES[value.dtype], array.dtype.str


def _build(node: tuple[Any, ...]) -> Any:
    if len(node) == 1:
        return node[0]
    if len(node) == 4:
        children, shape, device, names = node
        source = {key: _build(child) for key, child in children.items()}
        return make_tensordict(source, torch.Size(shape), device and _reachable(device), names)
    data, shape, device, dtype, carrier = node
    tensor = to_tensor(np.ndarray(shape, carrier, data).copy(), _DTYPES[dtype])
    return tensor if device is None else tensor.to(_reachable(device))


@functools.cache
def _reachable(name: str) -> torch.device:
    """Return the named device, or the CPU in a process that does not have it."""
    device, here = torch.device(name), torch.accelerator.current_accelerator(True)
    if here is not None and here.type == device.type:
        return device if (device.index or 0) < torch.accelerator.device_count() else here
    return torch.device("cpu")
