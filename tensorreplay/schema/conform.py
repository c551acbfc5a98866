"""Bring one written leaf into its column's form, or refuse it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from tensorreplay.arena.dtypes import require_memory
from tensorreplay.errors import SchemaError
from tensorreplay.schema import tree
from tensorreplay.schema.private_api import is_zero_tensor
from tensorreplay.schema.ragged import Ragged
from tensorreplay.schema.transfers import send
from tensorreplay.schema.tree import Leaf, Path, show_key


def conform(value: Any, leaf: Leaf, lead: tuple[int, ...], device: torch.device, path: Path) -> Any:
    """Return `value` as contiguous rows of `leaf` for a column on `device`: itself, if it is.

    Rows on the host stay there, to be sent along with the other leaves.
    """
    if type(value) is Ragged:
        return _conform_ragged(value, leaf, lead, device, path)
    is_tensor = isinstance(value, torch.Tensor)
    if is_tensor != (leaf.dtype is not None):
        kinds = ("a tensor", "a non-tensor value")
        raise SchemaError(
            f"{show_key(path)}: expected {kinds[is_tensor]}, got {kinds[not is_tensor]}"
        )
    shape = (*lead, *leaf.shape)
    if not is_tensor and not value.ndim:
        value = np.broadcast_to(value, shape)
    if value.shape != shape:
        raise SchemaError(
            f"{show_key(path)}: expected shape {list(shape)}, got {list(value.shape)}"
        )
    if leaf.dtype is None:
        return tree.copied(value)
    if value.is_meta and device.type != "meta":
        raise SchemaError(f"{show_key(path)}: a tensor on the meta device has no values to store")
    device = value.device if value.is_cpu else device
    if type(value) is torch.Tensor:
        value = with_memory(value, path).to(device)
    else:
        value = torch.empty(shape, dtype=value.dtype, device=device).copy_(value.detach())
    if value.dtype is not leaf.dtype:
        value = _cast(value.detach(), leaf.dtype, path)
    return value.resolve_conj().resolve_neg().contiguous()


def _conform_ragged(
    rows: Ragged, leaf: Leaf, lead: tuple[int, ...], device: torch.device, path: Path
) -> Ragged:
    values, element = rows.values.detach(), leaf._replace(shape=leaf.shape[1:])
    if values.shape == (0,) or values.shape == (0, *element.shape):
        values = torch.empty((0, *element.shape), dtype=leaf.dtype, device=device)
    if rows.lengths.shape != lead or values.shape[1:] != element.shape:
        raise SchemaError(
            f"{show_key(path)}: expected shape {[*lead, *leaf.shape]}, got {list(rows.shape)}, "
            "where -1 is the ragged dimension"
        )
    return rows.holding(send(conform(values, element, (len(values),), device, path), device))


def with_memory(tensor: torch.Tensor, name: Path | str) -> torch.Tensor:
    """Return a tensor's values in memory that a kernel can read, or refuse one that was freed."""
    if tensor.is_cpu and is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    require_memory([tensor], name if isinstance(name, str) else show_key(name))
    return tensor.resolve_neg()


def conform_optional(value: Any, leaf: Leaf, lead: tuple[int, ...], device: torch.device) -> Any:
    """Like `conform` for a leaf that is never an error: what does not fit is stored as zeros."""
    shape = (*lead, *leaf.shape)
    if leaf.dtype is None:
        fits = isinstance(value, np.ndarray) and value.shape == shape
        return tree.copied(value) if fits else tree.filled(shape, None)
    if not (isinstance(value, torch.Tensor) and value.numel() == math.prod(shape)):
        return torch.zeros(shape, dtype=leaf.dtype, device=device)
    rows = torch.empty(shape, dtype=leaf.dtype, device=value.device if value.is_cpu else device)
    return rows.copy_(value.detach().reshape(shape).to(rows.device))


def _cast(value: torch.Tensor, dtype: torch.dtype, path: Path) -> torch.Tensor:
    """Cast if no value changes. Double precision may also be rounded to single."""
    source = value.dtype
    inexact = dtype.is_floating_point or dtype.is_complex
    if (source.is_floating_point and not inexact) or (source.is_complex and not dtype.is_complex):
        kept = False
    else:
        cast = value.to(dtype)
        if (source, dtype) in ((torch.float64, torch.float32), (torch.cdouble, torch.cfloat)):
            kept = not cast.isinf().any() or torch.equal(cast.isinf(), value.isinf())
        else:
            same = (cast.to(source) == value) | (value != value)
            if source.is_signed != dtype.is_signed and not inexact:
                same &= (value if source.is_signed else cast) >= 0
            kept = bool(same.all())
    if not kept:
        raise SchemaError(
            f"{show_key(path)}: expected dtype {dtype}, got {source}, which would lose information"
        )
    return cast
