"""Take any supported data apart into a row description and its leaves."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    TensorDict,
    TensorDictBase,
    UnbatchedTensor,
    is_tensor_collection,
    is_tensorclass,
)
from tensordict.utils import is_non_tensor

from tensorreplay.errors import MAX_DEPTH, MAX_LEAVES, LimitError, SchemaError
from tensorreplay.schema import tree
from tensorreplay.schema.private_api import entries, one_level, tensorclass_fields
from tensorreplay.schema.tree import Branch, Kind, Leaf, Node, Path, show_key

_SEQUENCES: dict[type, Kind] = {list: Kind.LIST, tuple: Kind.TUPLE}
_Flat = tuple[Node, dict[Path, Any]]


def flatten(data: Any, lead: int, skip: Collection[str] = ()) -> _Flat:
    """Describe one row of `data`, whose first `lead` dimensions count rows.

    Leaves come back as tensors or as NumPy arrays of objects. Top-level keys in `skip` are
    left out. With `lead` above 0, a top-level list is a list of rows.
    """
    if lead and type(data) is list:
        return _stack_rows([flatten(row, lead - 1, skip) for row in data], 0, ())
    found: dict[Path, Any] = {}
    return _visit(data, lead, (), found, skip), found


def leading_shape(data: Any, lead: int) -> tuple[int, ...]:
    """Return the sizes of the `lead` dimensions that count the rows of `data`."""
    if not lead:
        return ()
    if type(data) is TensorDict:
        shape = data.batch_size
    elif isinstance(data, torch.Tensor) or is_tensor_collection(data):
        if getattr(data, "is_nested", False) is True:
            raise _unsupported(())
        shape = data.shape
    elif type(data) is list:
        return (len(data), *(leading_shape(data[0], lead - 1) if data else (0,) * (lead - 1)))
    else:
        found = flatten(data, 0)[1].values()
        shape = next((leaf.shape for leaf in found if isinstance(leaf, torch.Tensor)), ())
    if len(shape) < lead:
        raise SchemaError(
            f"this write needs data with {lead} leading batch dimension(s), got shape "
            f"{list(shape)}. Use add() for one row, or set the data's batch_size."
        )
    return tuple(shape)[:lead]


def _visit(
    data: Any, lead: int, path: Path, found: dict[Path, Any], skip: Collection[str] = ()
) -> Node:
    if len(path) > MAX_DEPTH:
        raise LimitError(f"the data is nested deeper than the limit of {MAX_DEPTH}")
    if not isinstance(data, torch.Tensor):
        branch = _visit_container(data, lead, path, found, skip)
        if branch is not None:
            return branch
    if len(found) >= MAX_LEAVES:
        raise LimitError(f"the data has more leaves than the limit of {MAX_LEAVES}")
    leaf = found[path] = _as_leaf(data, path)
    return Leaf(leaf.dtype if isinstance(leaf, torch.Tensor) else None, tuple(leaf.shape[lead:]))


def _visit_container(
    data: Any, lead: int, path: Path, found: dict[Path, Any], skip: Collection[str]
) -> Branch | None:
    def branch(kind: Kind, items: Any, *rest: Any) -> Branch:
        kept = [(key, value) for key, value in items if key not in skip]
        children = tuple(_visit(value, lead, (*path, key), found) for key, value in kept)
        return Branch(kind, tuple(key for key, _ in kept), children, *rest)

    if type(data) is TensorDict:
        return branch(Kind.TENSORDICT, entries(data).items(), *_row_dims(data, lead))
    if is_non_tensor(data):
        return None
    if is_tensorclass(data):
        fields = _visit(tensorclass_fields(data), lead, path, found)
        assert isinstance(fields, Branch)
        if fields.kind is not Kind.TENSORDICT:
            raise _unsupported(path)
        return fields._replace(kind=Kind.TENSORCLASS, detail=type(data))
    if isinstance(data, LazyStackedTensorDict) and data.tensordicts:
        return _visit_lazy_stack(data, lead, path, found, skip)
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
    return branch(Kind.PYTREE, enumerate(children), (), None, spec)


def _visit_lazy_stack(
    data: LazyStackedTensorDict,
    lead: int,
    path: Path,
    found: dict[Path, Any],
    skip: Collection[str],
) -> Branch:
    """Stack alike members densely. Unlike ones, such as agents, stay apart within each row."""
    dim = data.stack_dim
    members: list[_Flat] = []
    for member in data.tensordicts:
        leaves: dict[Path, Any] = {}
        members.append((_visit(member, lead - (dim < lead), path, leaves, skip), leaves))
    if dim < lead or all(node == members[0][0] for node, _ in members):
        node, leaves = _stack_rows(members, dim, path)
        found.update(leaves)
        node = node if dim < lead else _widen(node, dim - lead, len(members))
        assert isinstance(node, Branch)
        return node._replace(names=_row_dims(data, lead)[1])
    children = tuple(
        _visit(member, lead, (*path, number), found, skip)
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


def _as_leaf(value: Any, path: Path) -> torch.Tensor | np.ndarray:
    if isinstance(value, torch.Tensor):
        odd = value.is_nested or value.is_quantized or value.layout is not torch.strided
        if odd or isinstance(value, UnbatchedTensor):
            raise _unsupported(path)
        return value
    if is_non_tensor(value):
        return tree.from_tensordict(value)
    if isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
        if array.dtype.kind not in "biufc":
            return array.astype(object)
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if isinstance(value, (bool, int, float, complex)):
        return torch.tensor(value, device="cpu")
    return tree.filled((), value)


def _unsupported(path: Path) -> SchemaError:
    return SchemaError(
        f"{show_key(path)}: a tensor storage holds dense tensors with one shape for all rows, "
        "not nested, sparse, quantized or unbatched ones. Use ListStorage or LazyStackStorage."
    )
