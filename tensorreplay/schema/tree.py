"""The description of one row, without any batch dimensions."""

from __future__ import annotations

import copy
import enum
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack

from tensorreplay.arena.devices import held_as
from tensorreplay.errors import SchemaError
from tensorreplay.schema.private_api import non_tensor_stack, non_tensor_values

NestedKey = str | Sequence["NestedKey"]
"""A key as users give it: a name, or names in a tuple or a list."""
Path = tuple[Any, ...]
"""The keys from a row's root down to a leaf. A bare tensor's path is empty."""
_IMMUTABLE = frozenset({str, bytes, int, float, complex, bool, type(None)})


class Kind(enum.Enum):
    """The containers that a row can be made of, and what each keeps in `Branch.detail`."""

    TENSORDICT = "TensorDict"
    TENSORCLASS = "tensorclass"
    """The class."""
    LAZY_STACK = "lazy stack"
    """The stack's dimension, counted within the row."""
    DICT = "dict"
    LIST = "list"
    TUPLE = "tuple"
    PYTREE = "pytree"
    """The one-level `TreeSpec` of any other container that torch can flatten."""


class Leaf(NamedTuple):
    """A tensor, or with a `dtype` of None, Python objects."""

    dtype: torch.dtype | None
    shape: tuple[int, ...]

    @property
    def is_ragged(self) -> bool:
        """Whether it is a tensor whose first dimension differs from row to row."""
        return self.shape[:1] == (VARIES,)


VARIES = -1
ANY_RAGGED = Leaf(None, (VARIES,))
"""What is known of a ragged key before its first write."""


class Branch(NamedTuple):
    """A container. `shape` and `names` are a TensorDict's batch dimensions within the row."""

    kind: Kind
    keys: tuple[Any, ...]
    children: tuple[Branch | Leaf, ...]
    shape: tuple[int, ...] = ()
    names: tuple[str | None, ...] | None = None
    detail: Any = None


Node = Branch | Leaf
_TEXT = frozenset({str})
KEYED = (Kind.TENSORDICT, Kind.TENSORCLASS, Kind.DICT)


def as_path(key: Any) -> Path:
    """Return a TensorDict key as a flat tuple. Configuration files give nested ones as lists."""
    if type(key) is str:
        return (key,)
    if type(key) is tuple and _TEXT.issuperset(map(type, key)):
        return key
    if isinstance(key, Sequence) and not isinstance(key, (str, bytes)):
        return tuple(name for part in key for name in as_path(part))
    return (key,)


def as_key(key: Any) -> Any:
    """Return a key or a path as TensorDicts spell it, and None as it is."""
    path = as_path(key)
    return path[0] if len(path) == 1 else path


def show_key(path: Path) -> str:
    """Name a leaf in a message."""
    if not path:
        return "the data"
    return f"key {as_key(path)!r}"


def leaves_of(node: Node, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    """Yield every leaf in order."""
    if isinstance(node, Leaf):
        yield path, node
    else:
        for key, child in zip(node.keys, node.children, strict=True):
            yield from leaves_of(child, (*path, key))


def merge(stored: Node, given: Node, optional: Collection[Path], path: Path = ()) -> Node:
    """Return `stored` with the keys that only `given` has. Leaves keep their stored form."""
    if path in optional or (isinstance(stored, Leaf) and isinstance(given, Leaf)):
        return stored
    if isinstance(stored, Leaf) or isinstance(given, Leaf) or not _same_container(stored, given):
        raise SchemaError(f"{show_key(path)}: expected {_show(stored)}, got {_show(given)}")
    children = dict(zip(stored.keys, stored.children, strict=True))
    for key, child in zip(given.keys, given.children, strict=True):
        known = children.get(key)
        children[key] = child if known is None else merge(known, child, optional, (*path, key))
    return stored._replace(keys=tuple(children), children=tuple(children.values()))


def storable(node: Node, device: torch.device) -> Node:
    """Return a row's description in dtypes that `device` has."""
    if isinstance(node, Leaf):
        return node if node.dtype is None else node._replace(dtype=held_as(node.dtype, device))
    return node._replace(children=tuple(storable(child, device) for child in node.children))


def _same_container(stored: Branch, given: Branch) -> bool:
    if stored.kind in KEYED and given.kind in KEYED:
        return stored.kind is not Kind.TENSORCLASS or given.detail in (None, stored.detail)
    return (stored.kind, stored.keys, stored.detail) == (given.kind, given.keys, given.detail)


def _show(node: Node) -> str:
    if isinstance(node, Leaf):
        return "a non-tensor value" if node.dtype is None else "a tensor"
    name = node.detail.__name__ if node.kind is Kind.TENSORCLASS else node.kind.value
    return f"a {name} with keys {list(node.keys)}"


def filled(shape: tuple[int, ...], value: Any) -> np.ndarray:
    """Return an array with `value`, which may itself be a sequence, in every place."""
    array = np.empty(shape, object)
    array.fill(value)
    return array


def copied(array: np.ndarray) -> np.ndarray:
    """Return an array whose mutable objects are copies. Those that refuse copying are shared."""
    result = array.copy()
    flat = result.reshape(-1)
    if _IMMUTABLE.issuperset(map(type, flat.tolist())):
        return result
    for place, value in enumerate(flat):
        if type(value) not in _IMMUTABLE:
            try:
                flat[place] = copy.deepcopy(value)
            except (TypeError, RuntimeError, copy.Error):
                continue
    return result


def from_tensordict(value: Any) -> np.ndarray:
    """Return the objects of a `NonTensorData` or `NonTensorStack`."""
    if isinstance(value, NonTensorStack):
        members = value.tensordicts
        if value.ndim == 1 and set(map(type, members)) == {NonTensorData}:
            return np.fromiter(non_tensor_values(members), object, len(members))
        return np.stack([from_tensordict(part) for part in value.tensordicts], value.stack_dim)
    return filled(tuple(value.batch_size), value.data)


def to_tensordict(array: np.ndarray, device: torch.device | None) -> Any:
    """Return `array` as a TensorDict's non-tensor entry."""
    if array.ndim == 1 and array.size:
        return non_tensor_stack(array.tolist(), device)
    if array.ndim and array.size:
        return NonTensorStack(*(to_tensordict(array[i, ...], device) for i in range(len(array))))
    value = array.item() if array.size else None
    return NonTensorData(value, batch_size=array.shape, device=device)
