"""The list storage that compresses each row's tensors."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor

from tensorreplay.arena.dtypes import carrier, to_array, to_tensor
from tensorreplay.checkpoint.checkpointers import CompressedListStorageCheckpointer
from tensorreplay.checkpoint.journal import COMPRESSED
from tensorreplay.checks import Count
from tensorreplay.schema.batches import copy_row, map_children
from tensorreplay.schema.private_api import make_tensordict, one_level, tensorclass_fields
from tensorreplay.storages import labels
from tensorreplay.storages.list import ListStorage, label_rows, payload

_WORTH_COMPRESSING = 64
"""The bytes from which zstd is tried. A user's function is given every tensor."""
_NUMBERS = "?bBhHiIlLefdFD"
"""The NumPy types that torch has too."""
_LEVELS = range(-(1 << 17), 23)


class CompressedTensor(NamedTuple):
    """What a compression function made of a tensor, or with no `device`, of a NumPy array."""

    data: Any
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device | None


class CompressedCollection(NamedTuple):
    """A TensorDict's entries, or a lazy stack's members. `kind` is a tensorclass, or None."""

    content: dict[str, Any] | list[Any]
    detail: Any
    """A TensorDict's batch size, device and names, or a lazy stack's dimension."""
    kind: Any = None


class CompressedListStorage(ListStorage):
    """A `ListStorage` that compresses every tensor and NumPy array of a row, and reads copies.

    The default is zstd at `compression_level`. In its place, `compression_fn(tensor)` may return
    anything, which `decompression_fn(that, metadata)` gets with the tensor's `shape`, `dtype`
    and `device`. For rows that all look alike, `LazyTensorStorage(compress=...)` is faster.

    >>> rb = ReplayBuffer(storage=CompressedListStorage(4))
    >>> rb.extend([torch.zeros(1000), torch.ones(2000)])
    tensor([0, 1])
    >>> rb[1].sum(), rb.storage.bytes() < 100
    (tensor(2000.), True)
    """

    _default_checkpointer = CompressedListStorageCheckpointer

    def __init__(
        self,
        max_size: Count,
        *,
        compression_fn: Callable[[torch.Tensor], Any] | None = None,
        decompression_fn: Callable[[Any, dict[str, Any]], torch.Tensor] | None = None,
        compression_level: int = 3,
        device: torch.device | str | int | None = "cpu",
        compilable: bool = False,
    ) -> None:
        given = [callable(function) for function in (compression_fn, decompression_fn)]
        if not all(given) and not (compression_fn is None and decompression_fn is None):
            raise TypeError("give functions as both compression_fn and decompression_fn, or none")
        if type(compression_level) is not int or compression_level not in _LEVELS:
            raise ValueError(
                f"compression_level must be a level of zstd, up to 22, got {compression_level!r}"
            )
        super().__init__(max_size, compilable=compilable, device=device)
        self.compression_level = compression_level
        self.compression_fn = compression_fn or functools.partial(_zstd, level=compression_level)
        self.decompression_fn = decompression_fn or _unzstd
        self._least = _WORTH_COMPRESSING if compression_fn is None else 0

    def bytes(self) -> int:
        """Return the size of the rows as they are stored. `nbytes` adds the bookkeeping."""
        with self.mutex:
            return payload(self._storage)

    @staticmethod
    def to_bytestream(data_to_bytestream: torch.Tensor | np.ndarray) -> builtins.bytes:
        """Return the bytes of a tensor or an array, in row-major order."""
        data = data_to_bytestream
        if isinstance(data, torch.Tensor):
            data = to_array(data.detach().resolve_conj().resolve_neg())
        if not isinstance(data, np.ndarray) or data.dtype.hasobject:
            raise TypeError(f"expected a tensor or an array of numbers, got {type(data).__name__}")
        return data.tobytes()

    @property
    def keeps_rows_as(self) -> str:
        return COMPRESSED

    def decode_rows(self) -> None:
        for slot in range(len(self)):
            self._fetch(np.array([slot]))

    def _encode(self, rows: list[Any]) -> list[Any]:
        if self.shows_index:  # Reads put the index back.
            rows = [r.exclude(labels.INDEX) if isinstance(r, TensorDictBase) else r for r in rows]
        return list(map(self._compressed, rows))

    def _fetch(self, slots: np.ndarray) -> np.ndarray:
        rows = list(map(self._expanded, super()._fetch(slots)))
        if self.shows_index and rows:
            label_rows(rows, slots)
        return np.fromiter(rows, object, len(rows))

    def _compressed(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            odd = value.layout is not torch.strided or value.is_nested or value.is_quantized
            if odd or value.is_meta or value.nbytes < self._least:
                return value
            data = self.compression_fn(value)
            return CompressedTensor(data, value.shape, value.dtype, value.device)
        if type(value) is np.ndarray and value.nbytes >= self._least:
            if value.dtype.char not in _NUMBERS or not value.dtype.isnative:
                return value
            return self._compressed(torch.from_numpy(value))._replace(device=None)
        if isinstance(value, type) or is_non_tensor(value):
            return value
        if is_tensorclass(value):
            return self._compressed(tensorclass_fields(value))._replace(kind=type(value))
        if isinstance(value, LazyStackedTensorDict):
            members = list(map(self._compressed, value.tensordicts))
            return CompressedCollection(members, value.stack_dim)
        if isinstance(value, TensorDictBase):
            entries = {key: self._compressed(value.get(key)) for key in value.keys()}  # noqa: SIM118
            names = list(value.names) if any(value.names) else None
            return CompressedCollection(entries, (value.batch_size, value.device, names))
        return _mapped(self._compressed, value)

    def _expanded(self, value: Any) -> Any:
        if type(value) is CompressedTensor:
            device = value.device or torch.device("cpu")
            about = {"type": "tensor", "shape": value.shape, "dtype": value.dtype, "device": device}
            tensor = self.decompression_fn(value.data, about)
            return tensor.numpy() if value.device is None else tensor
        if type(value) is not CompressedCollection:
            return _mapped(self._expanded, value)
        if isinstance(value.content, list):
            made = LazyStackedTensorDict(
                *map(self._expanded, value.content), stack_dim=value.detail
            )
        else:
            entries = {key: self._expanded(entry) for key, entry in value.content.items()}
            size, device, names = value.detail
            made = make_tensordict(entries, size, device, names and list(names))
        return made if value.kind is None else value.kind.from_tensordict(made)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to a container's children. Anything else is copied as rows are."""
    if isinstance(value, torch.Tensor) or is_non_tensor(value):
        return copy_row(value)
    return map_children(function, value) if one_level(value)[0] else copy_row(value)


def _zstd(tensor: torch.Tensor, level: int) -> torch.Tensor:
    import zstandard

    data = zstandard.compress(CompressedListStorage.to_bytestream(tensor), level)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _unzstd(data: torch.Tensor, metadata: dict[str, Any]) -> torch.Tensor:
    import zstandard

    dtype, shape = metadata["dtype"], metadata["shape"]
    raw = bytearray(zstandard.decompress(data.numpy().data))
    array = np.frombuffer(raw, carrier(dtype)[0], math.prod(shape)).reshape(shape)
    return to_tensor(array, dtype).to(metadata["device"])
