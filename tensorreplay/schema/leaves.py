"""Read one written value as a tensor, or as an array of objects, without changing it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import UnbatchedTensor
from tensordict.utils import is_non_tensor

from tensorreplay.arena.dtypes import native
from tensorreplay.errors import SchemaError
from tensorreplay.schema import tree
from tensorreplay.schema.ragged import Ragged
from tensorreplay.schema.tree import Leaf, Path, show_key

_NUMBERS = (bool, int, float, complex)
SCALARS = (*_NUMBERS, str, bytes, np.generic, type(None))
_DEFAULT_PRECISION = {torch.float64: 0.0, torch.complex128: 0j}


def as_leaf(
    value: Any, path: Path, lead: int, known: Leaf | None
) -> torch.Tensor | np.ndarray | Ragged:
    """Return the leaf of `lead` dimensions of rows, for a column of `known` if there is one.

    Python's floats get torch's default dtype, unless that column is to decide.
    """
    if known is not None and known.is_ragged:
        return as_ragged(value, path, lead, known)
    if is_non_tensor(value):
        return tree.from_tensordict(value)
    if known is not None and known.dtype is None:
        return _objects(value, lead + len(known.shape), path)
    if isinstance(value, torch.Tensor):
        odd = value.is_nested or value.is_quantized or value.layout is not torch.strided
        if odd or isinstance(value, UnbatchedTensor):
            raise unsupported(path)
        return value
    listed = type(value) in (list, tuple) and (len(value) or known is not None)
    if not (listed or isinstance(value, (np.ndarray, np.generic, *_NUMBERS))):
        return tree.filled((), value)
    if listed and all(isinstance(each, torch.Tensor) for each in value) and value:
        return _stacked(value, path)
    try:
        array = np.asarray(value)
    except ValueError:  # Lists of unlike lengths.
        return _objects(value, lead, path)
    if array.dtype.kind not in "biufc":
        if type(value) is int:
            raise SchemaError(f"{show_key(path)}: {value} does not fit in 64 bits")
        return _objects(value, lead, path) if listed else array.astype(object)
    try:
        tensor = from_numpy(native(array))
    except TypeError:
        raise SchemaError(f"{show_key(path)}: torch has no dtype for {array.dtype}") from None
    if known is not None:
        return tensor[..., None] if known.shape == (1,) and tensor.ndim == lead else tensor
    if tensor.dtype in _DEFAULT_PRECISION and _is_pythons(value):
        return tensor.to(torch.tensor(_DEFAULT_PRECISION[tensor.dtype], device="cpu").dtype)
    return tensor


def as_ragged(value: Any, path: Path, lead: int, known: Leaf) -> Ragged:
    """Return `lead` dimensions of rows of a ragged key."""
    if not isinstance(value, torch.Tensor):
        if is_non_tensor(value):
            value = tree.from_tensordict(value)
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.tolist()
        if type(value) in (list, tuple) and lead:
            return Ragged.stacked([as_ragged(row, path, lead - 1, known) for row in value], path)
        if type(value) in (list, tuple) and not value:
            return Ragged.empty(())
    elif value.layout is torch.jagged:
        return Ragged.of_jagged(value, lead, path)
    elif value.is_nested:
        return as_ragged(value.unbind(), path, lead, known)
    tensor = as_leaf(value, path, 0, None if known.dtype is None else Leaf(known.dtype, ()))
    if not isinstance(tensor, torch.Tensor):
        raise SchemaError(
            f"{show_key(path)} is ragged, so a row is a tensor, an array or a list of numbers that "
            f"differs from others in its first dimension only, got this {type(value).__name__}"
        )
    return Ragged.of_tensor(tensor, lead, path)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """Return a contiguous tensor of an array, over the same memory if torch can use that."""
    flags = array.flags
    usable = flags.c_contiguous and flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if usable else array.copy())


def _is_pythons(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_pythons, value))
    return not isinstance(value, np.ndarray | np.generic | torch.Tensor)


def _stacked(tensors: list[torch.Tensor], path: Path) -> torch.Tensor:
    try:
        return torch.stack(tensors)
    except RuntimeError as error:
        raise SchemaError(f"{show_key(path)}: a list of tensors is stacked, but {error}") from None


def _objects(value: Any, dims: int, path: Path) -> np.ndarray:
    """Return the objects `dims` levels down. A value without such levels stands for all rows."""
    if isinstance(value, torch.Tensor):
        value = value.detach() if value.ndim else value.item()
    if isinstance(value, np.ndarray) and value.ndim <= dims:
        return value.astype(object)
    if not (dims and isinstance(value, list | tuple | np.ndarray | torch.Tensor) and len(value)):
        return tree.filled((), value)
    try:
        return np.stack([_objects(each, dims - 1, path) for each in value])
    except ValueError:
        raise SchemaError(f"{show_key(path)}: the rows of this write differ in shape") from None


def unsupported(path: Path) -> SchemaError:
    """Return the error for a tensor that no column can hold."""
    return SchemaError(
        f"{show_key(path)}: a tensor storage holds dense tensors with one shape for all rows, "
        "not nested, sparse, quantized or unbatched ones. Use ListStorage or LazyStackStorage, or "
        "name a key whose length varies in the storage's ragged=."
    )
