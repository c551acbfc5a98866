"""Copies of many rows at once, for the storages that keep each row as an object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict

from tensorreplay.schema.batches import copy_row, shallow_copy
from tensorreplay.schema.private_api import entries, frame_of, make_tensordict


def copy_rows(rows: Sequence[Any], deep: bool = True) -> list[Any]:
    """Do `copy_row` for each, or without `deep` make only the containers anew.

    The usual row, a TensorDict of plain tensors, takes a shorter way. Cutting the copies from one
    block would be a fifth faster, but pickle would then write that block once for every row.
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


def have_one_frame(rows: Sequence[Any]) -> bool:
    """Tell whether there are rows, and all are plain TensorDicts of one batch size and device."""
    frames = list(map(frame_of, rows)) if set(map(type, rows)) == {TensorDict} else []
    return bool(frames) and frames.count(frames[0]) == len(frames)
