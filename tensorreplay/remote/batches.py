"""Cut batches of any kind into the shards' parts, and join the parts again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from tensorreplay.ensemble.labels import BUFFER_IDS
from tensorreplay.schema.private_api import entries, make_tensordict, pytree
from tensorreplay.storages.labels import INDEX

Rows = slice | np.ndarray


def take(data: Any, rows: Rows) -> Any:
    """Return some rows of a batch. A list is a list of rows; other containers hold batches."""
    if type(data) is list:
        return data[rows] if isinstance(rows, slice) else [data[row] for row in rows]
    if type(data) is TensorDict:
        count = len(range(len(data))[rows]) if isinstance(rows, slice) else len(rows)
        return _take_plain(data, rows if isinstance(rows, slice) else torch.from_numpy(rows), count)
    return pytree.tree_map(
        lambda leaf: leaf[rows] if getattr(leaf, "ndim", 0) else leaf,
        data,
        is_leaf=is_tensor_collection,
    )


def _take_plain(data: Any, rows: Any, count: int) -> Any:
    if type(data) is not TensorDict:
        return data[rows]
    source = {key: _take_plain(value, rows, count) for key, value in entries(data).items()}
    return _like(data, source, count)


def _like(data: TensorDict, source: dict[str, Any], count: int) -> TensorDict:
    names = data.names if any(data.names) else None
    return make_tensordict(source, torch.Size((count, *data.batch_size[1:])), data.device, names)


def join(parts: Sequence[Any]) -> Any:
    """Concatenate batches. A key that some shards have never been given is zero in their rows."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, torch.Tensor):
        return torch.cat(list(parts)) if first.ndim else first
    if all(type(part) is TensorDict for part in parts):
        sources = [entries(part) for part in parts]
        counts = [part.batch_size[0] for part in parts]
        found = {key: value for source in sources for key, value in source.items()}
        joined = {
            key: join(
                [
                    source[key] if key in source else _zeros(value, count)
                    for source, count in zip(sources, counts, strict=True)
                ]
            )
            for key, value in found.items()
        }
        return _like(first, joined, sum(counts))
    if is_tensor_collection(first):
        return torch.cat(list(parts))
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if type(first) is list and not _holds_batches(parts):
        return [row for part in parts for row in part]
    if pytree.tree_is_leaf(first):
        return first
    return pytree.tree_map(
        lambda *leaves: join(leaves), *parts, is_leaf=lambda node: node is not first and _ends(node)
    )


def _ends(node: Any) -> bool:
    return is_tensor_collection(node) or type(node) is list


def _holds_batches(parts: Sequence[list[Any]]) -> bool:
    """Tell a stored list of tensors, which comes back leaf by leaf, from a list of rows."""
    return all(
        len(part) == len(parts[0])
        and all(isinstance(leaf, torch.Tensor) and leaf.ndim for leaf in part)
        and len({len(leaf) for leaf in part}) == 1
        for part in parts
    )


def _zeros(like: Any, count: int) -> Any:
    rows = like[torch.zeros(count, dtype=torch.int64)]
    return torch.zeros_like(rows) if isinstance(rows, torch.Tensor) else rows.zero_()


def per_row(values: Sequence[Any], counts: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    """Return a tensor of `shape` that holds each part's value in all of that part's rows."""
    column = np.repeat(values, counts).reshape(-1, *(1,) * (len(shape) - 1))
    return torch.from_numpy(column if len(shape) == 1 else np.broadcast_to(column, shape).copy())


def located(ids: torch.Tensor, index: torch.Tensor, device: Any = None) -> TensorDictBase:
    """Return where rows are, laid out as in an ensemble's sample."""
    return make_tensordict({BUFFER_IDS: ids.to(index.device), INDEX: index}, ids.shape, device)
