"""Store a leaf in a narrower dtype than it is written and read in."""

from __future__ import annotations

import torch

from tensorreplay.errors import SchemaError
from tensorreplay.schema import Path, show_key


def check_narrower(written: torch.dtype, stored: torch.dtype, path: Path) -> None:
    """Refuse a stored dtype that saves nothing, or that is of another kind altogether."""
    if stored.is_complex != written.is_complex or (
        stored is not written and stored.itemsize >= written.itemsize
    ):
        raise SchemaError(f"{show_key(path)}: {stored} is not a narrower form of {written}")


def narrowed(value: torch.Tensor, dtype: torch.dtype, path: Path) -> torch.Tensor:
    """Cast `value`. Floats may be rounded to a float dtype; nothing else may change."""
    value = value.detach()
    cast = value.to(dtype)
    if value.is_meta:
        return cast
    back = cast.to(value.dtype)
    if dtype.is_complex:
        lost = back.isinf() != value.isinf()
    elif value.is_floating_point() and dtype.is_floating_point:
        # Some 8-bit floats saturate, or lack an infinity, a sign or a zero.
        kind = torch.finfo(dtype)
        lost = ((value > kind.max) | (value < kind.min)) & (back != value)
    else:
        lost = back != value
        if dtype.is_signed and not value.dtype.is_signed:
            lost |= cast.to(torch.float32) < 0
    if lost.any():
        raise SchemaError(
            f"{show_key(path)} is stored as {dtype}, which cannot hold {value[lost][0].item()}"
        )
    return cast
