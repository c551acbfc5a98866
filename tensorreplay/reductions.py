"""Reduce several values per row, such as a trajectory's errors, to one."""

from __future__ import annotations

from collections.abc import Callable

import torch

_REDUCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "max": lambda values: values.amax(1),
    "min": lambda values: values.amin(1),
    "mean": lambda values: values.mean(1),
    "median": lambda values: values.median(1).values,
    "sum": lambda values: values.sum(1),
}


def check_reduction(name: str) -> str:
    """Return `name` if it is a known reduction."""
    if name not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {sorted(_REDUCTIONS)}, got {name!r}")
    return name


def reduce_rows(values: torch.Tensor, rows: int, name: str) -> torch.Tensor:
    """Return one value for each of the `rows` equal parts of `values`."""
    if values.numel() == rows:
        return values if values.ndim == 1 else values.reshape(rows)
    return _REDUCTIONS[name](values.reshape(rows, -1).double())
