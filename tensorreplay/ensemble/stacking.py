"""Join the members' batches, whatever they are made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensor_collection

from tensorreplay.schema.batches import stack_alike, stack_rows
from tensorreplay.schema.private_api import lazy_stack, pytree


def is_tensordict(value: Any) -> bool:
    """Like `isinstance`, which is slow for an abstract class."""
    return type(value) is TensorDict or isinstance(value, TensorDictBase)


def stack_parts(parts: Sequence[Any], lazy: bool) -> Any:
    """Stack densely if the parts agree in keys and shapes and `lazy` is off, else lazily."""
    if not all(map(is_tensordict, parts)):
        return stack_rows(parts)
    if len({part.device for part in parts}) > 1:
        parts = [part.copy().clear_device_() for part in parts]
    dense = None if lazy else stack_alike(parts)
    if dense is not None:
        return dense
    alike = len({part.batch_size for part in parts}) == 1
    return lazy_stack(parts) if alike else LazyStackedTensorDict(*parts)


def chain(parts: Sequence[Any]) -> Any:
    """Put batches of one structure end to end."""
    if all(type(part) is list for part in parts):
        return [row for part in parts for row in part]
    return pytree.tree_map(lambda *leaves: torch.cat(leaves), *parts, is_leaf=is_tensor_collection)


def take(batch: Any, rows: torch.Tensor) -> Any:
    """Return some rows of a batch of any structure."""
    if type(batch) is list:
        return [batch[row] for row in rows.tolist()]
    return pytree.tree_map(lambda leaf: leaf[rows], batch, is_leaf=is_tensor_collection)
