"""Rows that live in a container which the user also holds."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from tensordict import TensorDictBase

from tensorreplay.arena import CPU, Arena, Role
from tensorreplay.arena.dtypes import for_keeps, require_memory
from tensorreplay.arena.text import TextColumn, drop_tables
from tensorreplay.checkpoint.journal import column_name
from tensorreplay.errors import SchemaError
from tensorreplay.schema import Schema, show_key
from tensorreplay.schema.flatten import flatten, leading_shape
from tensorreplay.schema.private_api import is_zero_tensor
from tensorreplay.storages.columns import Layout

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

    def is_in(self, arena: Arena) -> bool:
        """Tell whether the container's tensors are still all the columns of `arena`."""
        layout = arena.notes.get("layout")
        if layout is None or set(Schema(layout.root).paths) != self._found.keys():
            return False
        tensors = {p: leaf for p, leaf in self._found.items() if isinstance(leaf, torch.Tensor)}
        return all(
            column_name(path) in arena
            and arena.specs[column_name(path)].dtype is leaf.dtype
            and _address(arena.tensor(column_name(path))) == _address(leaf)
            for path, leaf in tensors.items()
        )

    def extended(self, whole: Any) -> Adopted:
        """Give a TensorDict container the leaves that a write added to `whole`, and watch it."""
        container, dims = self.container, len(self.grid)
        if not isinstance(container, TensorDictBase) or container.is_locked:
            return Adopted(whole, dims, self.skip)
        for path in flatten(whole, dims, self.skip)[1].keys() - self._found.keys():
            container.set(path, whole.get(path))
        return Adopted(container, dims, self.skip)

    def install(self, arena: Arena) -> None:
        """Make the container's leaves the columns of `arena`, without copying them."""
        ndim, capacity = len(self.grid), math.prod(self.grid)
        columns = {}
        for path, leaf in self._found.items():
            if tuple(leaf.shape[:ndim]) != self.grid:
                raise SchemaError(
                    f"{show_key(path)}: expected {list(self.grid)} rows, got {list(leaf.shape)}"
                )
            with for_keeps():
                columns[column_name(path)] = _flat_view(leaf, ndim, capacity, path)
        old = arena.notes.get("layout")
        for path in Schema(old.root).paths if old else ():
            if column_name(path) not in columns:
                arena.put(column_name(path), None)
                drop_tables(arena, column_name(path))
        for name, column in columns.items():
            if isinstance(column, torch.Tensor):
                arena.adopt(name, column, Role.ROWS)
            elif name not in arena:
                TextColumn.store(arena, name, column)
        devices = {tensor.device for tensor in self._tensors}
        shown = getattr(self.container, "device", None)
        device = devices.pop() if len(devices) == 1 else CPU
        arena.note("layout", Layout(self._root, self.grid, device, shown))


def _flat_view(leaf: Any, ndim: int, capacity: int, path: tuple[Any, ...]) -> Any:
    shape = (capacity, *leaf.shape[ndim:])
    if not isinstance(leaf, torch.Tensor):
        return leaf.reshape(shape)
    if leaf.is_cpu and is_zero_tensor(leaf):
        raise SchemaError(f"{show_key(path)} is a ZeroTensor, which has no memory: use its clone()")
    require_memory([leaf.as_subclass(torch.Tensor)], show_key(path))
    plain = leaf.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    try:
        return plain.view(shape)
    except RuntimeError:
        raise SchemaError(
            f"{show_key(path)}: with ndim={ndim} the storage's dimensions must be contiguous. "
            "Call .contiguous() on the data first."
        ) from None
