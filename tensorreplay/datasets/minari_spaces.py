"""The spaces of a Minari dataset: the widest for some rows, and rows in the form of a given one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorreplay.datasets.errors import DatasetError, optional_module

library = functools.partial(optional_module, purpose="writing a Minari dataset", extra="minari")


def unbounded(rows: Any, text: Callable[[], Any]) -> Any:
    """Return the widest space for rows of arrays, strings, or dicts of those."""
    spaces = library("gymnasium.spaces")
    if isinstance(rows, dict):
        inner = {key: unbounded(item, text) for key, item in rows.items()}
        numbered = list(inner) == list(map(str, range(len(inner))))
        return spaces.Tuple(inner.values()) if numbered else spaces.Dict(inner)
    if isinstance(rows, list):
        return text()
    if rows.dtype.kind == "c":
        raise DatasetError("no space holds complex numbers")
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
        for text in set(rows):
            if text not in space:
                raise _outside(text[:80], space, name)
        return rows
    if isinstance(rows, np.ndarray):
        if {rows.shape[1:], space.shape} == {(), (1,)}:
            rows = rows.reshape(len(rows), *space.shape)
        if rows.shape[1:] == space.shape:
            return _cast(rows, space, name)
        one_hot = space.shape == () and rows.shape[1:] == (getattr(space, "n", None),)
        if one_hot and ((rows == 1).sum(1) == 1).all() and ((rows != 0).sum(1) == 1).all():
            return _cast(rows.argmax(1) + space.start, space, name)
    raise DatasetError(f"the stored {name} does not have the shape of {space}")


def _cast(rows: np.ndarray, space: Any, name: str) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        cast = rows.astype(space.dtype, copy=False)
    if cast is not rows:
        lost = np.isinf(cast) != np.isinf(rows) if cast.dtype.kind == "f" else cast != rows
        if lost.any():
            raise _outside(rows[lost][0].item(), space, name)
    (low, high), extremes = _bounds(space), np.stack([cast.min(0), cast.max(0)])
    inside = (extremes >= low) & (extremes <= high)
    if not inside.all():
        raise _outside(extremes[~inside][0].item(), space, name)
    return cast


def _bounds(space: Any) -> tuple[Any, Any]:
    """Return a space's least and greatest values. Its own `contains` takes one row at a time."""
    if hasattr(space, "low"):
        return space.low, space.high
    if hasattr(space, "start"):
        return space.start, space.start + ((space.nvec if hasattr(space, "nvec") else space.n) - 1)
    return 0, 1


def _outside(value: object, space: Any, name: str) -> DatasetError:
    way_out = f"Pass a wider {name.partition('/')[0]}_space."
    return DatasetError(
        f"the stored {name} has values that {' '.join(str(space).split())} cannot hold, such as "
        f"{value!r}. {way_out if value == value else 'No space holds NaN.'}"
    )
