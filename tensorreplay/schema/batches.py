"""The one walker of containers: stack, split, cut, join and copy rows, whatever they are made of.

A top-level list is a list of rows. Any other container holds batched leaves. A leaf without
dimensions describes the whole batch, so cutting and joining leave it as it is.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorDict,
    is_tensor_collection,
    is_tensorclass,
)
from tensordict.utils import is_non_tensor

from tensorreplay.arena.devices import held_as, require_device
from tensorreplay.arena.dtypes import from_numbers, selected
from tensorreplay.errors import MAX_DEPTH, LimitError, SchemaError
from tensorreplay.schema import jagged
from tensorreplay.schema.flatten import flatten
from tensorreplay.schema.private_api import (
    entries,
    frame_of,
    make_tensordict,
    one_level,
    pytree,
    tensorclass_fields,
)
from tensorreplay.schema.schema import Schema, schema_of
from tensorreplay.schema.transfers import fetch_all, is_fetchable, send, send_all
from tensorreplay.schema.tree import Node, Path, copied, filled, from_tensordict, to_tensordict

Rows = slice | np.ndarray | torch.Tensor
_frame = operator.attrgetter("batch_size", "device")


def stack_alike(items: Sequence[Any]) -> Any | None:
    """Stack TensorDicts densely, or return None if they differ in keys, shapes or devices."""
    first = items[0]
    if len(set(map(_frame, items))) > 1:
        return None
    try:
        schema = schema_of(flatten(first, 0)[0])
        columns = schema.read_each(items)
        if columns is None:
            rows = (_read_slowly(schema, item) for item in items)
            columns = list(map(list, zip(*rows, strict=True)))
        if any(jagged.is_jagged(c[0]) or c[0].shape != c[-1].shape for c in columns):
            return None  # Most unlike rows show at once, and torch's refusal is slow.
        leaves = [
            copied(np.stack(column)) if type(column[0]) is np.ndarray else torch.stack(column)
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
    if jagged.is_jagged(first):
        return list(map(copy_row, items))
    if isinstance(first, torch.Tensor):
        return torch.stack(list(items))
    if is_tensor_collection(first):
        dense = stack_alike(items) if type(first) is TensorDict else None
        if dense is not None:
            return dense
        return LazyStackedTensorDict.maybe_dense_stack([copy_row(item) for item in items])
    numeric = isinstance(first, (np.ndarray, np.generic, bool, int, float))
    if numeric and (tensor := _stacked_numbers(items)) is not None:
        return tensor
    children, spec = one_level(first)
    split = [one_level(item) for item in items] if children else []
    if not children or any(other != spec for _, other in split):
        return [copy_row(item) for item in items]
    columns = zip(*(children for children, _ in split), strict=True)
    return pytree.tree_unflatten([stack_rows(column) for column in columns], spec)


def _stacked_numbers(items: Sequence[Any]) -> torch.Tensor | None:
    """Return None for what is not numbers, or has integers that no one dtype keeps exactly."""
    array = np.stack(items)
    if array.dtype.kind not in "biufc":
        return None
    tensor = from_numbers(array)
    if type(items[0]) is float and array.dtype.kind == "f":
        tensor = tensor.to(torch.get_default_dtype())
    if array.dtype.kind == "f" and array.ndim == 1:
        pairs = zip(items, tensor.tolist(), strict=True)
        if any(isinstance(item, (int, np.integer)) and int(item) != kept for item, kept in pairs):
            return None
    return tensor


def split_rows(data: Any, copy: bool = True) -> list[Any]:
    """Return the rows of a batch, as copies or else as views."""
    if is_tensor_collection(data) or isinstance(data, torch.Tensor):
        if not data.ndim:
            raise SchemaError("extend() needs a batch dimension. Use add() for one row.")
        data = copy_row(data) if copy else data
        return (type(data) is TensorDict and _split_plain(data)) or list(data.unbind(0))
    if isinstance(data, (list, tuple, range, set, np.ndarray)):
        return [copy_row(row) for row in data] if copy else list(data)
    if isinstance(data, dict):
        columns = [split_rows(value, copy) for value in data.values()]
        if len(set(map(len, columns))) > 1:
            raise SchemaError(f"the values of {list(data)} differ in their number of rows")
        return [dict(zip(data, row, strict=True)) for row in zip(*columns, strict=True)]
    raise TypeError(
        f"cannot split a {type(data).__name__} into rows: pass a list, a tensor or a TensorDict"
    )


def _split_plain(data: TensorDict) -> list[Any] | None:
    try:
        schema = schema_of(flatten(data, 1)[0])
    except SchemaError:
        return None
    leaves = schema.read(data)
    if not (leaves and schema.is_compiled):
        return None
    return list(schema.build_each([leaf.unbind(0) for leaf in leaves], (), data.device))


def copy_row(row: Any, depth: int = 0) -> Any:
    """Copy tensors, arrays and their containers, detached.

    Other objects are copied if they are in an array or a TensorDict, and else shared.
    """
    if isinstance(row, torch.Tensor):
        return (row.detach() if row.requires_grad else row).clone()
    if depth > MAX_DEPTH:
        raise LimitError(f"the data is nested deeper than the limit of {MAX_DEPTH}")
    if type(row) is TensorDict:
        source = {key: copy_row(value, depth + 1) for key, value in entries(row).items()}
        return _like(row, source, row.batch_size, row.device)
    if is_tensor_collection(row):
        with torch.no_grad():
            return _with_own_objects(row.clone())
    if isinstance(row, np.ndarray):
        return copied(row) if row.dtype == object else row.copy()
    if type(row) in (set, bytearray) or (type(row) in (list, dict) and not row):
        return row.copy()
    return map_children(lambda child: copy_row(child, depth + 1), row)


def _with_own_objects(clone: Any) -> Any:
    """Copy the non-tensor values of a clone, which still has those of its original."""
    if isinstance(clone, LazyStackedTensorDict):
        for member in clone.tensordicts:
            _with_own_objects(member)
    elif is_non_tensor(clone):
        clone.data = copied(filled((), clone.data)).item()
    else:
        for value in (tensorclass_fields(clone) if is_tensorclass(clone) else clone).values():
            if is_tensor_collection(value):
                _with_own_objects(value)
    return clone


def take_rows(data: Any, rows: Rows) -> Any:
    """Return some rows of a batch: views for a slice, else copies."""
    rows = torch.from_numpy(rows) if isinstance(rows, np.ndarray) else rows
    return _taken(
        list(data) if type(data) is range else data, rows, {}, type(data) in (list, range)
    )


def take_keyed(data: Any, rows: Rows, count: int | None = None) -> Any:
    """Do that for a TensorDict buffer's write, where a list holds rows. `count` is how many.

    A dict's values stay as they were given, as only a storage knows the dtypes to read them for.
    """
    if isinstance(data, dict):
        return {key: take_keyed(value, rows, count) for key, value in data.items()}
    if isinstance(data, tuple):
        return getattr(data, "_make", tuple)(take_keyed(value, rows, count) for value in data)
    if count is not None and getattr(data, "ndim", type(data) is list) and len(data) != count:
        raise SchemaError(f"expected {count} rows under every key, but one has {len(data)}")
    return take_rows(data, rows)


def _taken(
    data: Any, rows: slice | torch.Tensor, shared: jagged.Shared, listed: bool = False
) -> Any:
    if type(data) is TensorDict:
        count = len(range(len(data))[rows] if isinstance(rows, slice) else rows)
        source = {key: _taken(value, rows, shared) for key, value in entries(data).items()}
        return _like(data, source, torch.Size((count, *data.batch_size[1:])), data.device)
    if type(data) is list and (listed or not _holds_batches(data)):
        return data[rows] if isinstance(rows, slice) else [data[row] for row in rows.tolist()]
    if not hasattr(data, "ndim"):
        return map_children(lambda child: _taken(child, rows, shared), data)
    if jagged.is_jagged(data):
        return jagged.taken(data, rows, shared)
    if not data.ndim or isinstance(rows, slice):
        return data[rows] if data.ndim else data
    if type(data) is torch.Tensor and data.is_cpu:
        return selected(data, rows)
    if type(data) is torch.Tensor:  # An index from the host would wait for the device.
        return selected(data, send(rows, data.device))
    return data[rows.numpy() if isinstance(data, np.ndarray) else rows]


def join_rows(parts: Sequence[Any], fill: bool = False) -> Any:
    """Put batches of one structure end to end. With `fill`, a key that some lack is zero there."""
    if all(type(part) is list for part in parts):
        return [row for part in parts for row in part]
    return _joined(parts, fill, {})


def _joined(parts: Sequence[Any], fill: bool, shared: jagged.Shared) -> Any:
    first = parts[0]
    if len(parts) == 1 or getattr(first, "ndim", None) == 0:
        return first
    if all(type(part) is TensorDict for part in parts):
        sources, counts = list(map(entries, parts)), [part.batch_size[0] for part in parts]
        joined = {}
        for key, like in {key: value for own in sources for key, value in own.items()}.items():
            if not (fill or all(key in own for own in sources)):
                raise SchemaError(f"key {key!r}: some of these rows have it and some do not")
            pairs = zip(sources, counts, strict=True)
            column = [own[key] if key in own else _zeros(like, count) for own, count in pairs]
            joined[key] = _joined(column, fill, shared)
        return _like(first, joined, torch.Size((sum(counts), *first.batch_size[1:])), first.device)
    if any(map(jagged.is_jagged, parts)):
        return jagged.joined(parts, shared)
    if hasattr(first, "ndim"):
        return np.concatenate(parts) if isinstance(first, np.ndarray) else torch.cat(list(parts))
    if type(first) is list and not all(len(p) == len(first) and _holds_batches(p) for p in parts):
        return join_rows(parts)
    children, spec = one_level(first)
    columns = zip(*(spec.flatten_up_to(part) for part in parts), strict=True)
    return (
        spec.unflatten([_joined(column, fill, shared) for column in columns]) if children else first
    )


def _holds_batches(items: list[Any]) -> bool:
    """Tell a list of leaves, each with every row, from a list of rows."""
    leaves = [leaf for _, leaf in walk_leaves(items)]
    batched = all(getattr(leaf, "ndim", 0) for leaf in leaves)
    return batched and len({len(leaf) for leaf in leaves}) == 1


def _zeros(like: Any, count: int) -> Any:
    if jagged.is_jagged(like):
        return jagged.empty_rows(like, count)
    if type(like) is TensorDict:
        source = {key: _zeros(value, count) for key, value in entries(like).items()}
        return _like(like, source, torch.Size((count, *like.batch_size[1:])), like.device)
    rows = like[torch.zeros(count, dtype=torch.int64)]
    return torch.zeros_like(rows) if isinstance(rows, torch.Tensor) else rows.zero_()


def transposed(data: Any, dim: int) -> Any:
    """Swap the first dimension of every leaf with `dim`."""
    return _swapped(data, dim, top=True) if dim else data


def _swapped(value: Any, dim: int, top: bool = False) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _swapped(entry, dim) for key, entry in value.items()}
    if kind is list and not top and not _holds_batches(value):
        array = np.array(value, object)
        numbers = all(isinstance(item, (int, float, complex, np.number)) for item in array.flat)
        value = np.array(value) if numbers else array
    elif not isinstance(value, (torch.Tensor, np.ndarray)) and not is_tensor_collection(value):
        return map_children(lambda child: _swapped(child, dim), value)
    is_array = isinstance(value, np.ndarray)
    if is_array and not value.ndim and value.dtype.kind not in "biufc":
        return value
    if value.ndim <= dim:
        raise SchemaError(f"expected at least {dim + 1} batch dimensions, got {list(value.shape)}")
    if is_array:
        return value.swapaxes(0, dim)
    if kind is not TensorDict or any(value.names):
        return value.transpose(0, dim)
    size = list(value.batch_size)
    size[0], size[dim] = size[dim], size[0]
    source = {
        key: _swapped(entry, dim) if type(entry) is TensorDict else entry.transpose(0, dim)
        for key, entry in entries(value).items()
    }
    return make_tensordict(source, torch.Size(size), value.device)


def pinned(data: Any) -> Any:
    """Copy the CPU tensors of `data` into page-locked memory."""
    return map_plain(lambda leaf: leaf.pin_memory() if leaf.is_cpu else leaf, data)


def sent(data: Any, device: torch.device) -> Any:
    """Return `data` on `device`, after one copy and no wait, in dtypes that the device has."""
    require_device(device)
    leaves = _met_by(data, map_plain)
    for dtype in {leaf.dtype for leaf in leaves}:
        if (held := held_as(dtype, device)) is not dtype:
            leaves = [leaf.to(held) if leaf.dtype is dtype else leaf for leaf in leaves]
    moved = iter(send_all(leaves, device))
    return map_plain(lambda _: next(moved), data, device)


def fetched(data: Any) -> Any:
    """Return `data` with its dense tensors on the host after one wait, as parts of one block."""
    away = {id(leaf): leaf for leaf in _met_by(data, map_tensors) if is_fetchable(leaf)}
    here = dict(zip(away, fetch_all(list(away.values())), strict=True))
    return map_tensors(lambda leaf: here.get(id(leaf), leaf), data) if here else data


def _met_by(data: Any, walk: Callable[..., Any]) -> list[torch.Tensor]:
    leaves: list[torch.Tensor] = []

    def collect(leaf: torch.Tensor) -> torch.Tensor:
        leaves.append(leaf)
        return leaf

    walk(collect, data)
    return leaves


def moved_to(data: Any, device: torch.device) -> Any:
    """Like `sent`, but what is there already stays itself, and any object with a `to` is moved."""
    if not hasattr(data, "to"):
        return map_children(lambda child: moved_to(child, device), data)
    ours = isinstance(data, torch.Tensor) or is_tensor_collection(data)
    if ours and device.type != "cpu" and data.device != device:
        return sent(data, device)
    return data.to(device)


def map_plain(
    function: Callable[[torch.Tensor], torch.Tensor], data: Any, device: torch.device | None = None
) -> Any:
    """Do `map_tensors`, to a jagged leaf by its values and offsets. Shared offsets stay shared."""
    shared: jagged.Shared = {}

    def convert(leaf: torch.Tensor) -> torch.Tensor:
        if not jagged.is_jagged(leaf):
            return function(leaf)
        values, offsets = jagged.parts_of(leaf)
        if id(offsets) not in shared:
            shared[id(offsets)] = function(offsets), offsets
        return jagged.jagged(function(values), shared[id(offsets)][0], jagged.extremes_of(offsets))

    return map_tensors(convert, data, device)


def shallow_copy(data: Any) -> Any:
    """Return new containers over the same leaves."""
    return data.copy() if is_tensor_collection(data) else map_children(shallow_copy, data)


def map_children(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the children of a container. Anything else comes back as it is."""
    children, spec = one_level(value)
    return pytree.tree_unflatten(map(function, children), spec) if children else value


def map_blocks(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply `function` to each TensorDict as a whole, and to each other leaf as a tensor."""
    if isinstance(data, torch.Tensor) or is_tensor_collection(data):
        return function(data)
    if one_level(data)[1].is_leaf():
        return function(torch.as_tensor(data))
    return map_children(lambda child: map_blocks(function, child), data)


def map_tensors(
    function: Callable[[torch.Tensor], Any], data: Any, device: torch.device | None = None
) -> Any:
    """Apply `function` to every tensor. With a `device`, the new TensorDicts say that one."""
    if isinstance(data, torch.Tensor):
        return function(data)
    if type(data) is TensorDict:
        source = {key: map_tensors(function, each, device) for key, each in entries(data).items()}
        return _like(data, source, data.batch_size, device or data.device)
    if is_non_tensor(data):
        if device is not None and type(data) is NonTensorStack:
            return to_tensordict(from_tensordict(data), device)
        return data if device is None else data.to(device, non_blocking=True)  # It has no tensors.
    if isinstance(data, LazyStackedTensorDict):
        members = (map_tensors(function, member, device) for member in data.tensordicts)
        name = data.names[data.stack_dim]
        return LazyStackedTensorDict(*members, stack_dim=data.stack_dim, stack_dim_name=name)
    if is_tensor_collection(data):
        return data.apply(function) if device is None else data.apply(function, device=device)
    return map_children(lambda child: map_tensors(function, child, device), data)


def walk_leaves(data: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the live leaves of `data` with their paths. A lazy stack's are in its members."""
    if isinstance(data, (torch.Tensor, type)) or is_non_tensor(data):
        children = None
    elif isinstance(data, LazyStackedTensorDict):
        children = enumerate(data.tensordicts)
    elif type(data) is dict or is_tensor_collection(data):
        children = data.items()
    else:
        children = enumerate(found) if (found := one_level(data)[0]) else None
    if children is None:
        yield path, data
    for key, child in children or ():
        yield from walk_leaves(child, (*path, key))


def jagged_in(data: Any) -> dict[Path, torch.Tensor]:
    """Return the jagged leaves of a batch."""
    return {path: leaf for path, leaf in walk_leaves(data) if jagged.is_jagged(leaf)}


def flatten_batch(data: Any, lead: int, skip: Collection[str] = ()) -> tuple[Node, dict[Path, Any]]:
    """Do `flatten` for a sample, whose jagged leaves stay as they are."""
    ragged = {} if isinstance(data, LazyStackedTensorDict) else jagged_in(data)
    if ragged:
        data = map_tensors(lambda x: jagged.empty_rows(x, x.size(0)) if x.is_nested else x, data)
    root, leaves = flatten(data, lead, skip)
    return root, leaves | ragged


def _like(data: TensorDict, source: dict[str, Any], shape: torch.Size, device: Any) -> TensorDict:
    size, _, names = frame_of(data)
    names = list(names) if size and names and any(names) else None
    return make_tensordict(source, shape, device, names)
