"""Take any supported data apart into a row description and its leaves."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    TensorDict,
    TensorDictBase,
    is_tensor_collection,
    is_tensorclass,
)
from tensordict.utils import is_non_tensor

from tensorreplay.errors import MAX_DEPTH, MAX_LEAVES, LimitError, SchemaError
from tensorreplay.schema.leaves import SCALARS, as_leaf, unsupported
from tensorreplay.schema.private_api import entries, one_level, tensorclass_fields
from tensorreplay.schema.ragged import Ragged
from tensorreplay.schema.schema import schema_of
from tensorreplay.schema.tree import Branch, Kind, Leaf, Node, Path, as_path, leaves_of, show_key

_SEQUENCES: dict[type, Kind] = {list: Kind.LIST, tuple: Kind.TUPLE}
_Flat = tuple[Node, dict[Path, Any]]


class Reading(NamedTuple):
    """What is known of the rows that some data is for."""

    leaves: Mapping[Path, Leaf] = MappingProxyType({})
    """Whatever is under one of these paths is a leaf, and is read so that no value changes."""
    keyed: bool = False
    """Whether they are TensorDicts, in which a list is an array, and a tuple has numbered keys."""
    arrays: bool = False
    """Whether a list of numbers or strings is an array even in a single row of a pytree."""


_UNKNOWN = Reading()


def flatten(data: Any, lead: int, skip: Collection[str] = (), reading: Reading = _UNKNOWN) -> _Flat:
    """Describe one row of `data`, whose first `lead` dimensions count rows.

    Leaves come back as tensors, as NumPy arrays of objects, or as `Ragged`. Top-level keys in
    `skip` are left out. With `lead` above 0, a top-level list is a list of rows.
    """
    if lead and type(data) is list:
        return _stack_rows([flatten(row, lead - 1, skip, reading) for row in data], 0, ())
    found: dict[Path, Any] = {}
    if reading.keyed and not isinstance(data, dict):
        reading = reading._replace(keyed=False)
    return _visit(data, lead, (), found, reading, skip), found


def leading_shape(
    data: Any, lead: int, keyed: bool = False, known: Mapping[Path, Leaf] = _UNKNOWN.leaves
) -> tuple[int, ...]:
    """Return the sizes of the `lead` dimensions that count the rows of `data`.

    A list under a key that is `known` to be ragged is one of rows.
    """
    if not lead:
        return ()
    if type(data) is TensorDict:
        shape = data.batch_size
    elif isinstance(data, dict) and (array := _first_array(data, lead)) is not None:
        shape = array.shape
    elif isinstance(data, torch.Tensor) or is_tensor_collection(data):
        if getattr(data, "is_nested", False) is True and not _is_jagged_batch(data, lead):
            raise unsupported(())
        shape = data.shape
    elif type(data) is list:
        inner = leading_shape(data[0], lead - 1, keyed) if data else (0,) * (lead - 1)
        return (len(data), *inner)
    else:
        ragged = {path: leaf for path, leaf in known.items() if leaf.is_ragged}
        found = flatten(data, lead, (), Reading(ragged, keyed))[1].values()
        shape = next((leaf.shape for leaf in found if leaf.ndim >= lead), ())
    if len(shape) < lead:
        raise SchemaError(
            f"this write needs data with {lead} leading batch dimension(s), got shape "
            f"{list(shape)}. Use add() for one row, or set the data's batch_size."
        )
    return tuple(shape)[:lead]


def _first_array(data: dict[Any, Any], lead: int) -> np.ndarray | torch.Tensor | None:
    for value in data.values():
        dense = type(value) is np.ndarray or (type(value) is torch.Tensor and not value.is_nested)
        if (dense and value.ndim >= lead) or _is_jagged_batch(value, lead):
            return value
    return None


def _is_jagged_batch(value: Any, lead: int) -> bool:
    return lead == 1 and isinstance(value, torch.Tensor) and value.layout is torch.jagged


def as_tensordict(data: Any, lead: int, known: Mapping[Path, Leaf] = _UNKNOWN.leaves) -> Any:
    """Return a dict of rows as a TensorDict over the same memory, and other data as it is.

    `known` has the leaves that are stored already, lest a Python float be rounded for nothing.
    """
    if not isinstance(data, dict):
        return data
    shape = leading_shape(data, lead, True, known)
    root, found = flatten(data, lead, (), Reading(known, True))
    require_typed(found, known)
    for path, leaf in found.items():
        if type(leaf) is np.ndarray and not leaf.ndim:
            found[path] = np.broadcast_to(leaf, shape)
        elif tuple(leaf.shape[:lead]) != shape:
            raise SchemaError(
                f"{show_key(path)}: expected {list(shape)} rows, got shape {list(leaf.shape)}"
            )
        elif type(leaf) is Ragged:
            found[path] = leaf.as_tensor(path)
    schema = schema_of(root)
    return schema.build([found[path] for path in schema.paths], shape, None)


def require_typed(found: Mapping[Path, Any], known: Mapping[Path, Leaf]) -> None:
    """Refuse what `flatten` found if it leaves the dtype of a new ragged key open."""
    for path, rows in found.items():
        if type(rows) is Ragged and not rows.typed and known[path].dtype is None:
            raise SchemaError(
                f"{show_key(path)}: an empty list does not tell the dtype of a new key. Write an "
                "empty tensor, or give the storage a schema."
            )


def _visit(
    data: Any,
    lead: int,
    path: Path,
    found: dict[Path, Any],
    reading: Reading,
    skip: Collection[str] = (),
) -> Node:
    if len(path) > MAX_DEPTH:
        raise LimitError(f"the data is nested deeper than the limit of {MAX_DEPTH}")
    known = reading.leaves.get(path)
    if not (isinstance(data, torch.Tensor) or _is_one_leaf(data, path, lead, known, reading)):
        branch = _visit_container(data, lead, path, found, reading, skip)
        if branch is not None:
            return branch
    if len(found) >= MAX_LEAVES:
        raise LimitError(f"the data has more leaves than the limit of {MAX_LEAVES}")
    leaf = found[path] = as_leaf(data, path, lead, known)
    return Leaf(None if isinstance(leaf, np.ndarray) else leaf.dtype, tuple(leaf.shape[lead:]))


def _is_one_leaf(data: Any, path: Path, lead: int, known: Leaf | None, reading: Reading) -> bool:
    if known is not None:
        return known.dtype is None or known.is_ragged or (type(data) in _SEQUENCES and bool(path))
    if type(data) is not list or not path:
        return False
    flat = (lead or reading.arrays) and data and all(isinstance(each, SCALARS) for each in data)
    return reading.keyed or bool(flat)


def _visit_container(
    data: Any,
    lead: int,
    path: Path,
    found: dict[Path, Any],
    reading: Reading,
    skip: Collection[str],
) -> Branch | None:
    def branch(kind: Kind, items: Any, *rest: Any) -> Branch:
        kept = [(key, value) for key, value in items if key not in skip]
        children = tuple(_visit(value, lead, (*path, key), found, reading) for key, value in kept)
        made = Branch(kind, tuple(key for key, _ in kept), children, *rest)
        if made.shape and any(leaf.is_ragged for _, leaf in leaves_of(made)):
            return made._replace(shape=(), names=None)  # Such as an episode's length.
        return made

    if type(data) is TensorDict:
        return branch(Kind.TENSORDICT, entries(data).items(), *_row_dims(data, lead))
    if reading.keyed and isinstance(data, dict | tuple):
        return branch(Kind.TENSORDICT, _nested(keyed_items(data, path), path).items())
    if is_non_tensor(data):
        return None
    if is_tensorclass(data):
        fields = _visit(tensorclass_fields(data), lead, path, found, reading)
        assert isinstance(fields, Branch)
        if fields.kind is not Kind.TENSORDICT:
            raise unsupported(path)
        return fields._replace(kind=Kind.TENSORCLASS, detail=type(data))
    if isinstance(data, LazyStackedTensorDict) and data.tensordicts:
        return _visit_lazy_stack(data, lead, path, found, reading, skip)
    if isinstance(data, TensorDictBase):
        items = ((key, data.get(key)) for key in data.keys())  # noqa: SIM118
        return branch(Kind.TENSORDICT, items, *_row_dims(data, lead))
    if type(data) is dict:
        return branch(Kind.DICT, data.items())
    if type(data) in _SEQUENCES:
        return branch(_SEQUENCES[type(data)], enumerate(data))
    children, spec = one_level(data)
    if not children:
        return None
    if reading.keyed:
        raise SchemaError(f"{show_key(path)}: a TensorDict cannot hold a {type(data).__name__}")
    return branch(Kind.PYTREE, enumerate(children), (), None, spec)


def keyed_items(data: dict[Any, Any] | tuple[Any, ...], path: Path) -> list[tuple[Path, Any]]:
    """Return the values of a dict or a tuple, in order, each with its keys in a TensorDict."""
    if isinstance(data, tuple):
        names = getattr(data, "_fields", None) or map(str, range(len(data)))
        return [((name,), value) for name, value in zip(names, data, strict=True)]
    items = [(as_path(key), value) for key, value in data.items()]
    for keys, _ in items:
        if not (keys and all(isinstance(key, str) for key in keys)):
            raise SchemaError(f"{show_key((*path, *keys))}: a TensorDict's keys are strings")
    return items


def _nested(items: list[tuple[Path, Any]], path: Path) -> dict[str, Any]:
    """Group values by their first key."""
    nested = {keys[0]: value for keys, value in items if len(keys) == 1}
    for keys, value in items:
        if len(keys) > 1:
            if not isinstance(inner := nested.get(keys[0], {}), dict) or keys[1:] in inner:
                raise SchemaError(f"{show_key((*path, keys[0]))} is given twice")
            nested[keys[0]] = {**inner, keys[1:]: value}
    if len({keys for keys, _ in items}) < len(items):
        raise SchemaError(f"{show_key(path)} has one of its keys twice")
    return nested


def _visit_lazy_stack(
    data: LazyStackedTensorDict,
    lead: int,
    path: Path,
    found: dict[Path, Any],
    reading: Reading,
    skip: Collection[str],
) -> Branch:
    """Stack alike members densely. Unlike ones, such as agents, stay apart within each row."""
    dim = data.stack_dim
    members: list[_Flat] = []
    for member in data.tensordicts:
        leaves: dict[Path, Any] = {}
        members.append((_visit(member, lead - (dim < lead), path, leaves, reading, skip), leaves))
    if dim < lead or all(node == members[0][0] for node, _ in members):
        if (dim or not lead) and any(leaf.is_ragged for _, leaf in leaves_of(members[0][0])):
            raise SchemaError(f"{show_key(path)} has a ragged key, so it can only stack whole rows")
        node, leaves = _stack_rows(members, dim, path)
        found.update(leaves)
        node = node if dim < lead else _widen(node, dim - lead, len(members))
        assert isinstance(node, Branch)
        return node._replace(names=_row_dims(data, lead)[1]) if node.shape else node
    children = tuple(
        _visit(member, lead, (*path, number), found, reading, skip)
        for number, member in enumerate(data.tensordicts)
    )
    keys = tuple(range(len(children)))
    return Branch(Kind.LAZY_STACK, keys, children, *_row_dims(data, lead), dim - lead)


def _stack_rows(rows: list[_Flat], dim: int, path: Path) -> _Flat:
    node, first = rows[0]
    for _, leaves in rows:
        if leaves.keys() != first.keys():
            odd = min(leaves.keys() ^ first.keys(), key=repr)
            raise SchemaError(f"{show_key(odd)}: some rows of this write have it and some do not")
    stacked: dict[Path, Any] = {}
    for key in first:
        values = [leaves[key] for _, leaves in rows]
        if type(values[0]) is Ragged:
            stacked[key] = Ragged.stacked(values, key)
            continue
        forms = {(tuple(value.shape), type(value) is np.ndarray) for value in values}
        if len(forms) > 1:
            shapes = sorted(list(shape) for shape, _ in forms)
            raise SchemaError(f"{show_key(key)}: the rows of this write differ in shape: {shapes}")
        stack: Any = np.stack if type(values[0]) is np.ndarray else torch.stack
        stacked[key] = stack(values, dim)
    return _retype(node, path, stacked), stacked


def _retype(node: Node, path: Path, leaves: dict[Path, Any]) -> Node:
    """Follow torch's promotion when rows of unlike dtypes were stacked."""
    if isinstance(node, Leaf):
        if node.is_ragged:
            return Leaf(leaves[path].dtype, leaves[path].shape[leaves[path].lengths.ndim :])
        return node if node.dtype is None else node._replace(dtype=leaves[path].dtype)
    pairs = zip(node.keys, node.children, strict=True)
    return node._replace(children=tuple(_retype(c, (*path, key), leaves) for key, c in pairs))


def _widen(node: Node, dim: int, size: int) -> Node:
    shape = (*node.shape[:dim], size, *node.shape[dim:])
    if isinstance(node, Leaf):
        return node._replace(shape=shape)
    children = tuple(_widen(child, dim, size) for child in node.children)
    detail = node.detail + (node.detail >= dim) if node.kind is Kind.LAZY_STACK else node.detail
    return node._replace(children=children, shape=shape, names=None, detail=detail)


def _row_dims(data: TensorDictBase, lead: int) -> tuple[tuple[int, ...], Any]:
    shape = tuple(data.batch_size[lead:])
    names = tuple(data.names[lead:]) if shape else ()
    return shape, names if any(names) else None
