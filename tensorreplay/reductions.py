"""Reduce several values per row, such as a trajectory's errors, to one."""

from __future__ import annotations

import math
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


def reduce_masked(values: torch.Tensor, mask: torch.Tensor, reduction: str) -> torch.Tensor:
    """Reduce each row of `values` over the places in `mask`. A row with none gives -inf."""
    counts = mask.sum(1)
    if reduction == "median":
        found = values.masked_fill(~mask, math.nan).nanmedian(1).values
        found = found.masked_fill((values.isnan() & mask).any(1), math.nan)
    elif reduction == "mean":
        found = values.masked_fill(~mask, 0).sum(1) / counts
    else:
        neutral = {"max": -math.inf, "min": math.inf, "sum": 0}[reduction]
        found = reduce_rows(values.masked_fill(~mask, neutral), len(values), reduction)
    return found.masked_fill(counts == 0, -math.inf)
