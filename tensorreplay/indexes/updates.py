"""Bring the many forms of a priority update into one: flat slots, and one value for each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay.arena.dtypes import has_float64
from tensorreplay.errors import PriorityError
from tensorreplay.kernels.contract import slot_error
from tensorreplay.schema.private_api import get_entry
from tensorreplay.schema.transfers import fetch_all
from tensorreplay.storages import Storage, indexing

_REDUCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "max": lambda values: values.amax(1),
    "min": lambda values: values.amin(1),
    "mean": lambda values: values.mean(1),
    "median": lambda values: values.median(1).values,
    "sum": lambda values: values.sum(1),
}


class Update(NamedTuple):
    """One priority per flat slot, and the generation that each row had when it was sampled."""

    slots: torch.Tensor
    values: torch.Tensor
    generations: torch.Tensor | None = None


def as_slots(index: Any, storage: Storage | None, *, late: bool = False) -> torch.Tensor:
    """Return an index of any form as int64 slots. Negative entries stay negative.

    A `late` one may be from before a resize, and so name time steps past the capacity.
    """
    if isinstance(index, tuple):
        index = torch.stack(torch.broadcast_tensors(*map(_integers, index)), -1)
    elif isinstance(index, slice) and storage is not None:
        return torch.arange(*index.indices(len(storage)))
    else:
        index = _integers(index)
    if storage is not None and storage.ndim > 1 and index.ndim > 1:
        grid = storage.grid.shape
        if index.shape[-1] != len(grid):
            raise IndexError(
                f"expected an index of shape [n, {len(grid)}], got {list(index.shape)}"
            )
        if index.is_cpu and index.numel():
            highest = index.reshape(-1, len(grid)).amax(0).tolist()
            for high, size in zip(highest[late:], grid[late:], strict=True):
                if high >= size:
                    raise slot_error(high, size)
        index = storage.grid.slots_of(index)
    return index


def _integers(index: Any) -> torch.Tensor:
    if isinstance(index, torch.Tensor) and index.dtype is torch.int64:
        return index.contiguous()
    if isinstance(index, torch.Tensor) and index.dtype is torch.int32:  # Without leaving a device.
        return index.long().contiguous()
    array = indexing.as_array(index)
    return torch.from_numpy(
        np.flatnonzero(array) if array.dtype.kind == "b" else array.astype(np.int64)
    )


def as_values(priority: Any) -> torch.Tensor:
    """Return priorities of any form as a detached float32 or float64 tensor."""
    if type(priority) is not torch.Tensor and not isinstance(priority, torch.Tensor):
        if isinstance(priority, (list, tuple)) and any(map(torch.is_tensor, priority)):
            return _stacked(list(map(as_values, priority)))
        array = np.asarray(priority)
        if array.dtype.kind not in "biuf":
            raise PriorityError(f"priorities must be real numbers, got {priority!r}")
        return torch.from_numpy(array.astype(np.float64))
    if priority.is_nested:
        raise PriorityError("priorities cannot be jagged: reduce each row to one number")
    if priority.requires_grad:
        priority = priority.detach()
    if priority.dtype is torch.float32 or priority.dtype is torch.float64:
        return priority
    if priority.is_complex():
        raise PriorityError(f"priorities must be real numbers, got {priority.dtype}")
    exact = not priority.is_cpu and priority.itemsize <= 2  # And a device need not have float64.
    return priority.float() if exact else widened(priority)


def _stacked(values: list[torch.Tensor]) -> torch.Tensor:
    """Stack values where they are, or on the host if they are in several places."""
    return torch.stack(values if len({each.device for each in values}) == 1 else fetch_all(values))


def widened(values: torch.Tensor) -> torch.Tensor:
    """Return values as float64: on the host, if their device has none."""
    return (values if values.is_cpu or has_float64(values.device) else values.cpu()).double()


def on_host(*values: Any) -> list[Any]:
    """Return `values` with the tensors among them on the host, after one copy and one wait."""
    fetched = iter(fetch_all([each for each in values if isinstance(each, torch.Tensor)]))
    return [next(fetched) if isinstance(each, torch.Tensor) else each for each in values]


def entries_on_host(
    samples: Sequence[Any], keys: Iterable[Any], *others: Any
) -> tuple[list[TensorDict], list[Any]]:
    """Do the same for what `samples` have under `keys`, along with `others`."""
    parts = [TensorDict() for _ in samples]
    found = [
        (part, key, value)
        for key in dict.fromkeys(keys)
        for part, sample in zip(parts, samples, strict=True)
        if (value := get_entry(sample, key)) is not None
    ]
    fetched = on_host(*others, *(value for _, _, value in found))
    for (part, key, _), value in zip(found, fetched[len(others) :], strict=True):
        part.set(key, value)
    return parts, fetched[: len(others)]


def per_row(values: torch.Tensor, rows: int, reduction: str | None) -> torch.Tensor:
    """Return one value for each of `rows`. Several per row are only taken with a `reduction`."""
    count = values.numel()
    if count == rows:
        return values if values.ndim == 1 else values.reshape(rows)
    if count == 1:
        return values.reshape(1).expand(rows).contiguous()
    if reduction is None or rows not in np.cumprod((1, *values.shape)) or not count:
        raise PriorityError(
            f"expected one priority for each of {rows} rows, got shape {list(values.shape)}"
        )
    # A reduction could hide a bad value, so one takes its row's place, to be refused with it.
    values = widened(values.reshape(rows, -1))
    bad = ~(values.isfinite() & (values >= 0))
    first = values.gather(1, bad.byte().argmax(1, keepdim=True))[:, 0]
    return torch.where(bad.any(1), first, reduce_rows(values, rows, reduction))


def check_reduction(name: str) -> str:
    """Return `name` if it is a known reduction."""
    if name not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {sorted(_REDUCTIONS)}, got {name!r}")
    return name


def reduce_rows(values: torch.Tensor, rows: int, name: str) -> torch.Tensor:
    """Return one value for each of the `rows` equal parts of `values`."""
    if values.numel() == rows:
        return values if values.ndim == 1 else values.reshape(rows)
    return _REDUCTIONS[name](widened(values.reshape(rows, -1)))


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


def greatest(values: torch.Tensor) -> float:
    """Return the greatest of some values, or NaN if there is one. NumPy is sooner at it."""
    array = (values if values.is_cpu else values.max()).numpy(force=True)
    return array.item(array.argmax())


def extremes(values: torch.Tensor) -> tuple[float, float]:
    """Return the least of some values too."""
    array = (values if values.is_cpu else torch.stack(values.aminmax())).numpy(force=True)
    return array.item(array.argmin()), array.item(array.argmax())
