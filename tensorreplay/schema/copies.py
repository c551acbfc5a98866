"""Copies of many rows at once, for the storages that keep each row as an object."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from tensordict import TensorDict

from tensorreplay.schema.batches import copy_row, shallow_copy
from tensorreplay.schema.private_api import entries, frame_of, make_tensordict

_MANY = 16
_form = operator.attrgetter("dtype", "shape")


def copy_rows(rows: Sequence[Any], deep: bool = True) -> list[Any]:
    """Do `copy_row` for each, or without `deep` make only the containers anew.

    The usual row, a TensorDict of plain tensors, takes a shorter way.
    """
    other, tensor, clone = copy_row if deep else shallow_copy, torch.Tensor, torch.Tensor.clone

    def copy(row: Any) -> Any:
        if type(row) is not TensorDict:
            return other(row)
        (size, device, names), source = frame_of(row), entries(row).copy()
        for key, value in source.items():
            if type(value) is not tensor or (deep and value.requires_grad):
                source[key] = other(value)
            elif deep:
                source[key] = clone(value)
        return make_tensordict(source, size, device, names and list(names))

    return list(map(copy, rows))


def copy_batch(rows: Sequence[Any]) -> list[Any]:
    """Do that for a sample, whose rows may share one block for each key as in a dense batch."""
    if len(rows) < _MANY or not have_one_frame(rows):
        return copy_rows(rows)
    sources, (size, device, names) = list(map(entries, rows)), frame_of(rows[0])
    keys = tuple(sources[0])
    if names or not keys or set(map(tuple, sources)) != {keys}:
        return copy_rows(rows)
    with torch.no_grad():
        columns = list(map(_copied, zip(*map(dict.values, sources), strict=True)))
    copies = (dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True))
    return [make_tensordict(source, size, device) for source in copies]


def have_one_frame(rows: Sequence[Any]) -> bool:
    """Tell whether there are rows, and all are plain TensorDicts of one batch size and device."""
    frames = list(map(frame_of, rows)) if set(map(type, rows)) == {TensorDict} else []
    return bool(frames) and frames.count(frames[0]) == len(frames)


def _copied(values: Sequence[Any]) -> Sequence[Any]:
    """Join and cut tensors where that can be done, as it allocates once."""
    first = values[0]
    if set(map(type, values)) == {torch.Tensor} and first.is_cpu and not first.is_quantized:
        with contextlib.suppress(RuntimeError, TypeError):
            dtypes, shapes = zip(*map(_form, values), strict=True)
            if len(set(dtypes)) == 1 and set(map(len, shapes)) == {first.ndim} != {0}:
                # Cut in NumPy, so that saving or sending one piece does not take the whole block.
                block, ends = torch.cat(values).numpy(), [0, *accumulate(s[0] for s in shapes)]
                return [torch.from_numpy(block[start:end]) for start, end in pairwise(ends)]
    return copy_batch(values) if type(first) is TensorDict else list(map(copy_row, values))
