"""A row description, compiled so that no call walks keys generically."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict

from tensorreplay.errors import MAX_LEAVES, LimitError
from tensorreplay.schema import tree
from tensorreplay.schema.private_api import entries, make_tensordict, pytree
from tensorreplay.schema.tree import Branch, Kind, Leaf, Node, leaves_of

_Getter = Callable[[Any], tuple[Any, ...]]


class Reader(Protocol):
    def __call__(self, data: Any, skip: Collection[str] | None = (), /) -> list[Any] | None: ...


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> types.CodeType:
    return compile(text, "<schema>", "exec")


def generated(lines: Sequence[str], known: dict[str, object]) -> Any:
    """Return the function `made` in `lines`. Users' keys reach it in `known`, and never as code."""
    exec(_compiled("\n".join(lines)), known)
    return known.pop("made")


class _Step(NamedTuple):
    """How to read or build one TensorDict of a row."""

    branch: Branch
    places: list[int]
    """Where its values are among all leaves, followed by the TensorDicts in reverse."""
    values: _Getter


def _getter(keys: Sequence[Any]) -> _Getter:
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    if keys:
        (key,) = keys
        return lambda source: (source[key],)
    return lambda source: ()


def _is_plain(node: Node) -> bool:
    if isinstance(node, Leaf):
        return node.dtype is not None
    return node.kind is Kind.TENSORDICT and all(map(_is_plain, node.children))


class Schema:
    """Turns rows into flat lists of leaves, in the order of `paths`, and back."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self._steps: list[_Step] = []
        leaves = dict(leaves_of(root))
        if len(leaves) > MAX_LEAVES:
            raise LimitError(f"rows would have more leaves than the limit of {MAX_LEAVES}")
        self.paths = list(leaves)
        if isinstance(root, Branch) and _is_plain(root):
            self._compile(root)
        self.leaves = [leaves[path] for path in self.paths]

    @property
    def is_tensordict(self) -> bool:
        """Whether rows are TensorDicts, which can carry metadata."""
        return isinstance(self.root, Branch) and self.root.kind in (
            Kind.TENSORDICT,
            Kind.LAZY_STACK,
        )

    @property
    def is_compiled(self) -> bool:
        """Whether rows are plain TensorDicts of tensors, which are read and built fastest."""
        return bool(self._steps)

    def _compile(self, root: Branch) -> None:
        """Order TensorDicts breadth first. They are built in reverse, children before parents."""
        queue: list[tuple[tuple[Any, ...], Branch]] = [((), root)]
        self.paths = []
        for path, branch in queue:
            for key, child in zip(branch.keys, branch.children, strict=True):
                if isinstance(child, Leaf):
                    self.paths.append((*path, key))
                else:
                    queue.append(((*path, key), child))
        order = [*self.paths, *(path for path, _ in reversed(queue))]
        place = {path: number for number, path in enumerate(order)}
        for path, branch in queue:
            places = [place[(*path, key)] for key in branch.keys]
            self._steps.append(_Step(branch, places, _getter(places)))

    @functools.cached_property
    def read(self) -> Reader:
        """Returns the unchecked leaves of a plain TensorDict with exactly these keys, else None.

        Other top-level keys may only be those in `skip`; with None, any other key is let through.
        A bare tensor is its own leaf.
        """
        if not self._steps:
            bare = self.paths == [()]
            return lambda data, skip=(): [data] if bare and type(data) is torch.Tensor else None
        lines, root = ["def made(value_root, skip=()):", " try:"], self._steps[0].branch
        for number, (branch, places, _) in enumerate(self._steps):
            node = (
                f"value_{len(self.paths) + len(self._steps) - 1 - number}"
                if number
                else "value_root"
            )
            excused = "" if number else " and not all_skipped(source, root, skip)"
            lines += [
                f"  if type({node}) is not TensorDict: return None",
                f"  source = entries({node})",
                f"  if len(source) != {len(branch.keys)} and skip is not None{excused}:",
                "   return None",
                *(f"  value_{place} = source[key_{place}]" for place in places),
            ]
        leaves = ", ".join(f"value_{place}" for place in range(len(self.paths)))
        lines += [" except KeyError: return None", f" return [{leaves}]"]
        return self._function(lines, root=root, all_skipped=_all_skipped, entries=entries)

    @functools.cached_property
    def build(self) -> Callable[[list[Any], tuple[int, ...], torch.device | None], Any]:
        """Returns rows made of `leaves`, whose first dimensions are `lead`, on a `device`."""
        root, count = self.root, len(self.paths)
        if not self._steps:
            return lambda leaves, lead, device: _build(root, iter(leaves), lead, device, False)
        lines = ["def made(leaves, lead, device):", " size = Size(lead)"]
        branches = [step.branch for step in reversed(self._steps)]
        for number, (branch, places, _) in enumerate(reversed(self._steps)):
            values = (
                f"key_{at}: " + (f"leaves[{at}]" if at < count else f"value_{at}") for at in places
            )
            size = f"size + branches[{number}].shape" if branch.shape else "size"
            names = "None" if branch.names is None else f"names(branches[{number}], lead)"
            lines.append(
                f" value_{count + number} = make({{{', '.join(values)}}}, {size}, device, {names})"
            )
        lines.append(f" return value_{count + len(branches) - 1}")
        return self._function(
            lines, make=make_tensordict, Size=torch.Size, names=_names, branches=branches
        )

    def _function(self, lines: list[str], **known: object) -> Any:
        for branch, places, _ in self._steps:
            known.update({f"key_{at}": key for at, key in zip(places, branch.keys, strict=True)})
        known["TensorDict"] = TensorDict
        return generated(lines, known)

    def read_each(self, rows: Sequence[Any]) -> list[list[Any]] | None:
        """Like `read` for many rows, a leaf at a time: return each leaf's value in every row."""
        columns: list[list[Any]] = []
        queue = [rows]
        for nodes, step in zip(queue, self._steps):  # noqa: B905
            if set(map(type, nodes)) != {TensorDict}:
                return None
            sources, branch = list(map(entries, nodes)), step.branch
            if set(map(len, sources)) != {len(branch.keys)}:
                return None
            for key, child in zip(branch.keys, branch.children, strict=True):
                try:
                    values = list(map(operator.itemgetter(key), sources))
                except KeyError:
                    return None
                (columns if isinstance(child, Leaf) else queue).append(values)
        return columns or None

    def build_each(
        self, columns: list[Sequence[Any]], lead: tuple[int, ...], device: torch.device | None
    ) -> Sequence[Any]:
        """Like `build` for many compiled rows, given each leaf's value in every one of them."""
        count = len(columns[0])
        for branch, _, values in reversed(self._steps):
            rows = zip(*values(columns), strict=True) if branch.keys else repeat((), count)
            sources = map(dict, map(zip, repeat(branch.keys), rows))
            size, names = torch.Size((*lead, *branch.shape)), _names(branch, lead)
            each_names = repeat(None) if names is None else map(list, repeat(names))
            made = map(make_tensordict, sources, repeat(size), repeat(device), each_names)
            columns.append(list(made))
        return columns[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, (self.root,)


def _all_skipped(source: dict[str, Any], branch: Branch, skip: Any) -> bool:
    return all(key in skip for key in source.keys() - branch.keys)


def _names(branch: Branch, lead: tuple[int, ...]) -> list[str | None] | None:
    return None if branch.names is None else [*(None for _ in lead), *branch.names]


def _build(
    node: Node,
    leaves: Iterator[Any],
    lead: tuple[int, ...],
    device: torch.device | None,
    in_tensordict: bool,
) -> Any:
    if isinstance(node, Leaf):
        leaf = next(leaves)
        if not isinstance(leaf, np.ndarray):
            return leaf
        return tree.to_tensordict(leaf, device) if in_tensordict else leaf.tolist()
    inside = node.kind in (Kind.TENSORDICT, Kind.TENSORCLASS)
    values = [_build(child, leaves, lead, device, inside) for child in node.children]
    if node.kind is Kind.LAZY_STACK:
        return LazyStackedTensorDict(*values, stack_dim=len(lead) + node.detail)
    if node.kind is Kind.PYTREE:
        return pytree.tree_unflatten(values, node.detail)
    if node.kind in (Kind.LIST, Kind.TUPLE):
        return values if node.kind is Kind.LIST else tuple(values)
    source = dict(zip(node.keys, values, strict=True))
    if node.kind is Kind.DICT:
        return source
    made = make_tensordict(source, torch.Size((*lead, *node.shape)), device, _names(node, lead))
    return made if node.kind is Kind.TENSORDICT else node.detail.from_tensordict(made)


schema_of = functools.lru_cache(maxsize=256)(Schema)
"""Returns the schema of a row's description, compiled once."""
