"""Rows that live in a container which the user also holds."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from tensordict import TensorDictBase

from tensorreplay.arena import CPU, Arena, ArraySpec, Role
from tensorreplay.errors import SchemaError
from tensorreplay.schema import Schema, show_key
from tensorreplay.schema.flatten import flatten, leading_shape
from tensorreplay.storages.layout import Layout, column_name

_address = torch.Tensor.data_ptr


class Adopted:
    """Watches the container behind a `TensorStorage`, or one handed out as `_storage`.

    Its owner can swap a leaf, add one, or move one with `share_memory_`. Kernels work on
    addresses, so the storage asks `changed` before each use.
    """

    def __init__(self, container: Any, ndim: int, skip: Collection[str]) -> None:
        self.container, self.skip = container, skip
        self.grid = leading_shape(container, ndim)
        self._root, self._found = flatten(container, ndim, skip)
        self._schema = Schema(self._root)
        self._leaves = self._schema.read(container, skip)
        self._tensors = [leaf for leaf in self._found.values() if isinstance(leaf, torch.Tensor)]
        self._addresses = list(map(_address, self._tensors))

    def changed(self) -> bool:
        """Tell whether any leaf is another one, or elsewhere, than when it was adopted."""
        if self._leaves is not None:
            leaves = self._schema.read(self.container, self.skip)
            if leaves is None or not all(map(operator.is_, leaves, self._leaves)):
                return True
        return list(map(_address, self._tensors)) != self._addresses

    def extended(self, whole: Any) -> Adopted:
        """Give a TensorDict container the leaves that a write added to `whole`, and watch it."""
        container, grown = self.container, Adopted(whole, len(self.grid), self.skip)
        if not isinstance(container, TensorDictBase) or container.is_locked:
            return grown
        for path in grown._found.keys() - self._found.keys():
            container.set(path, whole.get(path))
        return Adopted(container, len(self.grid), self.skip)

    def install(self, arena: Arena) -> None:
        """Make the container's leaves the columns of `arena`, without copying them."""
        ndim, capacity = len(self.grid), math.prod(self.grid)
        columns = {}
        for path, leaf in self._found.items():
            if tuple(leaf.shape[:ndim]) != self.grid:
                raise SchemaError(
                    f"{show_key(path)}: expected {list(self.grid)} rows, got {list(leaf.shape)}"
                )
            columns[column_name(path)] = _flat_view(leaf, ndim, capacity, path)
        old = arena.notes.get("layout")
        for path in Schema(old.root).paths if old else ():
            if column_name(path) not in columns:
                arena.drop(column_name(path))
        for name, column in columns.items():
            if isinstance(column, torch.Tensor):
                arena.adopt(name, column, Role.ROWS)
            elif name not in arena:
                arena.allocate({name: ArraySpec(column.shape, None, Role.ROWS)})
                arena.array(name)[...] = column
        devices = {tensor.device for tensor in self._tensors}
        shown = getattr(self.container, "device", None)
        device = devices.pop() if len(devices) == 1 else CPU
        arena.note("layout", Layout(self._root, self.grid, device, shown))


def _flat_view(leaf: Any, ndim: int, capacity: int, path: tuple[Any, ...]) -> Any:
    shape = (capacity, *leaf.shape[ndim:])
    if not isinstance(leaf, torch.Tensor):
        return leaf.reshape(shape)
    plain = leaf.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    try:
        return plain.view(shape)
    except RuntimeError:
        raise SchemaError(
            f"{show_key(path)}: with ndim={ndim} the storage's dimensions must be contiguous. "
            "Call .contiguous() on the data first."
        ) from None
