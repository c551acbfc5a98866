"""Stack, split and copy whole rows, whatever they are made of."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection

from tensorreplay.errors import MAX_DEPTH, LimitError, SchemaError
from tensorreplay.schema.flatten import flatten
from tensorreplay.schema.private_api import entries, make_tensordict, one_level, pytree
from tensorreplay.schema.schema import Schema

_frame = operator.attrgetter("batch_size", "device")
_schema = functools.lru_cache(maxsize=256)(Schema)


def stack_alike(items: Sequence[Any]) -> Any | None:
    """Stack TensorDicts densely, or return None if they differ in keys, shapes or devices."""
    first = items[0]
    if len(set(map(_frame, items))) > 1:
        return None
    try:
        schema = _schema(flatten(first, 0)[0])
        columns = schema.read_each(items)
        if columns is None:
            rows = (_read_slowly(schema, item) for item in items)
            columns = list(map(list, zip(*rows, strict=True)))
        if any(column[0].shape != column[-1].shape for column in columns):
            return None  # Most unlike rows show at once, and torch's refusal is slow.
        leaves = [
            np.stack(column) if type(column[0]) is np.ndarray else torch.stack(column)
            for column in columns
        ]
    except (RuntimeError, ValueError, TypeError, AttributeError):
        return None
    return schema.build(leaves, (len(items),), first.device)


def _read_slowly(schema: Schema, item: Any) -> list[Any]:
    found = flatten(item, 0)[1]
    if found.keys() != set(schema.paths):
        raise SchemaError("the keys differ")
    return [found[path] for path in schema.paths]


def stack_rows(items: Sequence[Any]) -> Any:
    """Stack copies of rows along a new first dimension. What cannot be stacked stays a list."""
    if not len(items):
        return items
    first = items[0]
    if isinstance(first, torch.Tensor):
        return torch.stack(list(items))
    if is_tensor_collection(first):
        dense = stack_alike(items) if type(first) is TensorDict else None
        if dense is not None:
            return dense
        return LazyStackedTensorDict.maybe_dense_stack([copy_row(item) for item in items])
    if isinstance(first, (np.ndarray, np.generic, bool, int, float)):
        array = np.stack(items)
        if array.dtype.kind in "biufc":
            tensor = torch.from_numpy(array)
            return tensor.to(torch.get_default_dtype()) if type(first) is float else tensor
    children, spec = one_level(first)
    split = [one_level(item) for item in items] if children else []
    if not children or any(other != spec for _, other in split):
        return [copy_row(item) for item in items]
    columns = zip(*(children for children, _ in split), strict=True)
    return pytree.tree_unflatten([stack_rows(column) for column in columns], spec)


def split_rows(data: Any) -> list[Any]:
    """Return copies of the rows of a batch."""
    if is_tensor_collection(data) or isinstance(data, torch.Tensor):
        if not data.ndim:
            raise SchemaError("extend() needs a batch dimension. Use add() for one row.")
        data = copy_row(data)
        return (type(data) is TensorDict and _split_plain(data)) or list(data.unbind(0))
    if isinstance(data, (list, tuple, range, set, np.ndarray)):
        return [copy_row(row) for row in data]
    if isinstance(data, dict):
        columns = [split_rows(value) for value in data.values()]
        if len(set(map(len, columns))) > 1:
            raise SchemaError(f"the values of {list(data)} differ in their number of rows")
        return [dict(zip(data, row, strict=True)) for row in zip(*columns, strict=True)]
    raise TypeError(
        f"cannot split a {type(data).__name__} into rows: pass a list, a tensor or a TensorDict"
    )


def _split_plain(data: TensorDict) -> list[Any] | None:
    try:
        schema = _schema(flatten(data, 1)[0])
    except SchemaError:
        return None
    leaves = schema.read(data)
    if not (leaves and schema.is_compiled):
        return None
    return list(schema.build_each([leaf.unbind(0) for leaf in leaves], (), data.device))


def copy_row(row: Any, depth: int = 0) -> Any:
    """Copy tensors, arrays and their containers, detached. Other objects are shared."""
    if isinstance(row, torch.Tensor):
        return (row.detach() if row.requires_grad else row).clone()
    if depth > MAX_DEPTH:
        raise LimitError(f"the data is nested deeper than the limit of {MAX_DEPTH}")
    if type(row) is TensorDict:
        source = {key: copy_row(value, depth + 1) for key, value in entries(row).items()}
        names = row.names if row.batch_size and any(row.names) else None
        return make_tensordict(source, row.batch_size, row.device, names)
    if is_tensor_collection(row):
        with torch.no_grad():
            return row.clone()
    if isinstance(row, np.ndarray):
        return row.copy()
    children, spec = one_level(row)
    if not children:
        return row.copy() if type(row) in (list, dict) else row
    return pytree.tree_unflatten([copy_row(child, depth + 1) for child in children], spec)


def take_rows(data: Any, rows: torch.Tensor) -> Any:
    """Return some rows of a batch of any kind that `extend` takes."""
    if type(data) is torch.Tensor and data.is_cpu and data.ndim:
        return data.index_select(0, rows)
    if type(data) is TensorDict and not any(data.names):
        source = {key: take_rows(value, rows) for key, value in entries(data).items()}
        shape = torch.Size((rows.shape[0], *data.batch_size[1:]))
        return make_tensordict(source, shape, data.device)
    if isinstance(data, (list, range)):
        return [data[row] for row in rows.tolist()]
    if isinstance(data, np.ndarray):
        return data[rows.numpy()]
    if isinstance(data, torch.Tensor) or is_tensor_collection(data):
        return data[rows]
    return pytree.tree_map(lambda leaf: take_rows(leaf, rows), data, is_leaf=is_tensor_collection)
