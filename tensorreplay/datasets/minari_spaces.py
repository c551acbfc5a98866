"""Stored values as members of Gymnasium's spaces, which is how Minari keeps them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorreplay.datasets.errors import DatasetError, optional_module


def unbounded(rows: Any) -> Any:
    """Return the widest space for rows of arrays, strings, or dicts of those."""
    spaces = optional_module("gymnasium.spaces", "writing a Minari dataset", "minari")
    if isinstance(rows, dict):
        inner = {key: unbounded(item) for key, item in rows.items()}
        numbered = list(inner) == list(map(str, range(len(inner))))
        return spaces.Tuple(inner.values()) if numbered else spaces.Dict(inner)
    if isinstance(rows, list):
        return spaces.Text(1 << 16, min_length=0)
    low, high = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(rows.dtype.kind) or (
        np.iinfo(rows.dtype).min,
        np.iinfo(rows.dtype).max,
    )
    return spaces.Box(low, high, rows.shape[1:], rows.dtype)


def fitted(rows: Any, space: Any, name: str) -> Any:
    """Give rows their space's form. TorchRL stores a discrete value one-hot, or in a column."""
    inner = getattr(space, "spaces", None)
    if inner is not None:
        named = inner if isinstance(inner, Mapping) else {str(n): s for n, s in enumerate(inner)}
        if not isinstance(rows, dict) or rows.keys() != named.keys():
            raise DatasetError(f"the stored {name} does not have the keys of {space}")
        parts = {key: fitted(rows[key], named[key], f"{name}/{key}") for key in named}
        return parts if isinstance(inner, Mapping) else tuple(parts.values())
    if isinstance(rows, list) and space.shape is None:
        return rows
    if isinstance(rows, np.ndarray):
        if {rows.shape[1:], space.shape} == {(), (1,)}:
            rows = rows.reshape(len(rows), *space.shape)
        if rows.shape[1:] == space.shape:
            return _cast(rows, space, name)
        one_hot = space.shape == () and rows.shape[1:] == (getattr(space, "n", None),)
        if one_hot and ((rows == 1).sum(1) == 1).all() and ((rows != 0).sum(1) == 1).all():
            return rows.argmax(1) + space.start
    raise DatasetError(f"the stored {name} does not have the shape of {space}")


def _cast(rows: np.ndarray, space: Any, name: str) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        cast = rows.astype(space.dtype, copy=False)
    if cast.dtype.kind != "f" and not np.array_equal(cast, rows):
        raise DatasetError(f"the stored {name} has values that {space} cannot hold")
    return cast
