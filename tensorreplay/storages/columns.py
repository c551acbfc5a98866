"""One array per leaf, and the way into and out of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import CPU, Arena, ArraySpec, Role
from tensorreplay.arena.dtypes import (
    LOW_ADDRESS,
    carrier,
    indexable,
    overlap,
    require_memory,
    selected,
    to_tensor,
)
from tensorreplay.arena.text import CODE, TextColumn
from tensorreplay.checkpoint.journal import column_name
from tensorreplay.errors import plain
from tensorreplay.schema import Path, Schema, as_key, show_key, tree
from tensorreplay.schema.private_api import Guard, make_guard
from tensorreplay.schema.transfers import send
from tensorreplay.schema.tree import Node
from tensorreplay.storages.indexing import last_of_each

_address = torch.Tensor.data_ptr


class Layout(NamedTuple):
    """All that is needed to read a tensor storage's arena. It is the note `layout` there."""

    root: Node
    grid: tuple[int, ...]
    """The capacity along each storage dimension. Arrays hold these dimensions flattened."""
    device: torch.device
    shown_device: torch.device | None
    """The `device` of the TensorDicts that are read."""


def missing_arrays(arena: Arena, layout: Layout) -> dict[str, ArraySpec]:
    """Return the columns of `layout` that `arena` does not hold yet."""
    schema, capacity = Schema(layout.root), math.prod(layout.grid)
    return {
        column_name(path): ArraySpec(
            (capacity, *leaf.shape),
            leaf.dtype or CODE,
            Role.ROWS,
            CPU if leaf.dtype is None else layout.device,
        )
        for path, leaf in zip(schema.paths, schema.leaves, strict=True)
        if column_name(path) not in arena
    }


class Columns:
    """The arrays of a tensor storage. Leaves are always in the order of `schema.paths`."""

    def __init__(
        self, arena: Arena, name: Callable[[Path], str] = column_name, layout: Layout | None = None
    ) -> None:
        self._arena, self._name = arena, name
        self.layout: Layout = layout or arena.notes["layout"]
        self.schema = schema = Schema(self.layout.root)
        self.capacity = math.prod(self.layout.grid)
        self._places = {path: place for place, path in enumerate(schema.paths)}
        self._objects: dict[Path, TextColumn] = {}
        tensors = {}
        for path, leaf in zip(schema.paths, schema.leaves, strict=True):
            if leaf.dtype is None:
                self._objects[path] = TextColumn(arena, name(path))
            else:
                tensors[path] = arena.tensor(name(path))
        self._tensors = tensors
        self._arrays = {path: arena.arrays[name(path)] for path in tensors}
        held = self._arrays.values()
        self.borrowed = [each for each in held if isinstance(each, torch.Tensor) and each.is_cpu]
        """The columns that are the user's tensors, whose memory can move or be freed."""
        require_memory(self.borrowed, "a tensor of the storage's data")
        self._addresses = list(map(_address, self.borrowed))
        self.devices = {path: tensor.device for path, tensor in tensors.items()}
        self.mover = kernels.row_mover(list(tensors.values()), self.layout.device)
        self._on_host = bool(tensors) and all(tensor.is_cpu for tensor in tensors.values())
        self.form = None if self._objects else hash((self.layout.root, *self.devices.values()))
        """Differs between columns whose rows cannot share one batch. None if they never can."""
        self.is_flat = self.form is not None and schema.is_compiled and not schema.root.shape
        """Whether rows are plain TensorDicts of tensors, without dimensions of their own."""
        self.row_bytes = sum(tensor[:1].nbytes for tensor in tensors.values())
        self._numbers: dict[Path, np.ndarray | None] = {}
        self._output: tuple[int, Guard] | None = None

    @functools.cached_property
    def _build(self) -> Callable[..., Any]:
        return self.schema.build

    def pruned(self, root: Node) -> Columns:
        """Return columns for reading just the leaves under `root`."""
        some = Columns(self._arena, self._name, self.layout._replace(root=root))
        some._objects = {path: self._objects[path] for path in some._objects}
        return some

    def moved(self) -> bool:
        """Tell whether a `borrowed` column is no longer where the kernels look for it."""
        return list(map(_address, self.borrowed)) != self._addresses

    def stage(self, leaves: Any, slots: np.ndarray, kept: np.ndarray | None, ring: bool) -> Any:
        """Make the last checks of rows for `slots`, and return what the three writes take."""
        if type(leaves) is list:
            self.check_memory(leaves)
        if self._objects:
            leaves = leaves.copy()
            for path, column in self._objects.items():
                if type(leaves) is list:
                    leaves[self._places[path]] = column.stage(leaves[self._places[path]])
                elif path in leaves:
                    leaves[path] = column.stage(leaves[path])
        return leaves

    def check_memory(self, leaves: list[Any]) -> None:
        """Refuse freed tensors now. The kernels would too, but only in the commit."""
        tensors = _tensors_among(leaves) if self.form is None else leaves
        if tensors and min(map(_address, tensors)) < LOW_ADDRESS:
            require_memory(tensors, "a written tensor")

    def settle(self, leaves: Any) -> None:
        """End the write of what `stage` returned, now that its new rows are in the journal."""

    def arrays_of(self, paths: Iterable[Path]) -> tuple[str, ...]:
        """Return the names of the arrays that a write of these leaves changes."""
        return tuple(sorted(set(map(self._name, paths))))

    def write_keys(self, rows: dict[Path, Any], slots: np.ndarray) -> None:
        """Write what `check_keys` returned. The last duplicate slot wins."""
        kept = last_of_each(slots)
        kept = np.arange(len(slots)) if kept is None else kept
        away = [path for path in rows if self.devices.get(path, CPU) != CPU]
        if away:
            mover = kernels.row_mover([self._tensors[path] for path in away], self.layout.device)
            some = kept if len(kept) < len(slots) else None
            mover.scatter(slots[kept], [rows[path] for path in away], some)
        for path, value in rows.items():
            if path in self._objects:
                self._objects[path].write(slots[kept], value, len(slots), kept)
            elif path not in away:
                column = indexable(self._tensors[path])
                column[slots[kept]] = indexable(value).reshape(len(slots), *column.shape[1:])[kept]

    def write_ring(self, start: int, count: int, leaves: list[Any]) -> None:
        """Write `count` rows from slot `start` on, wrapping around."""
        if self._objects:
            kept = np.arange(max(0, count - self.capacity), count)
            leaves = self._put_objects((start + kept) % self.capacity, leaves, count, kept)
        self.mover.write_ring(start, count, leaves)

    def scatter(self, slots: np.ndarray, leaves: list[Any], kept: np.ndarray | None) -> None:
        """Write row i to `slots[i]`, for each i in `kept` if that is given."""
        count = len(slots)
        slots = np.ascontiguousarray(slots) if kept is None else slots[kept]
        if self._objects:
            leaves = self._put_objects(slots, leaves, count, slice(None) if kept is None else kept)
        if leaves:
            self.mover.scatter(slots, leaves, kept)

    def gather(self, slots: torch.Tensor, lead: tuple[int, ...], length: int) -> Any:
        """Return copies of the rows in `slots`, shaped as `lead`."""
        if self._on_host:  # Which spares a call.
            leaves: list[Any] = self.mover.allocate(lead)
            self.mover.gather_into(leaves, 0, slots, length)
        else:
            leaves = self.mover.gather(slots, lead, length)
        for path, column in self._objects.items():
            rows = column.array[slots.numpy(force=True)].reshape((*lead, *column.array.shape[1:]))
            leaves.insert(self._places[path], _objects_in(column, rows))
        return self._build(leaves, lead, self.layout.shown_device)

    def objects(self, path: Path, slots: np.ndarray) -> np.ndarray:
        """Return a copy of one leaf that holds no tensors, of the rows in `slots`."""
        return _objects_in(self._objects[path], self._objects[path].array[slots])

    def reusable(self, batch: Any, size: int) -> list[torch.Tensor] | None:
        """Return the leaves of an earlier batch, if `size` rows can be gathered into them."""
        if self._output is None or self._output[0] != size:
            self._output = size, make_guard(self.mover.allocate((size,)))
        leaves = self.schema.read(batch, None)
        return leaves if leaves is not None and self._output[1](leaves) else None

    def gather_batches(self, slots: torch.Tensor, count: int, length: int) -> list[Any]:
        """Return copies of the rows in `slots`, as `count` equal batches."""
        lead, device = (slots.numel() // count,), self.layout.shown_device
        leaves, sizes = self.mover.gather(slots, (slots.numel(),), length), lead * count
        # Unlike other views, these count their own edits, so one batch's spoil no other's graph.
        parts: list[Sequence[Any]] = [leaf.unsafe_split_with_sizes(sizes) for leaf in leaves]
        return list(self.schema.build_each(parts, lead, device))

    def overlaps(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Tell whether any of these tensors lies in a column."""
        return any(overlap(one, other) for one in tensors for other in self._tensors.values())

    def holds(self, path: Path) -> bool:
        """Tell whether rows have a tensor under `path`."""
        return path in self._tensors

    def coded(self, path: Path) -> tuple[np.ndarray, dict[str, int]] | None:
        """Return a text leaf's live codes, and the strings for which a code is a whole write."""
        column = self._objects.get(path)
        if column is None or not column.is_text or column.array.ndim > 1 or self._arena.is_shared:
            return None
        return column.array, column.known

    def dtype_of(self, path: Path) -> torch.dtype | None:
        """Return the dtype in which a leaf is written and read."""
        return self.schema.leaves[self._places[path]].dtype

    def live_numbers(self, path: Path) -> np.ndarray | None:
        """Return the flat column of a leaf with one number a row, if NumPy can read it in place."""
        if path not in self._numbers:
            column, numbers = self._tensors.get(path), None
            single = column is not None and column.is_cpu and math.prod(column.shape[1:]) == 1
            if column is not None and single and carrier(column.dtype)[1] is column.dtype:
                numbers = column.numpy().reshape(-1)
            self._numbers[path] = numbers
        return self._numbers[path]

    def column(self, path: Path) -> torch.Tensor:
        """Return one leaf's live tensor, with one row per slot."""
        if path not in self._tensors:
            stored = [as_key(key) for key in self._tensors]
            raise KeyError(f"{show_key(path)} is not a stored tensor. The stored keys are {stored}")
        return self._tensors[path]

    def take(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        """Return a copy of one leaf of the rows in `slots`."""
        column = Columns.column(self, path)  # As it is stored.
        return selected(column, slots.cpu() if column.is_cpu else send(slots, column.device))

    def describe(self) -> str:
        """List each leaf's key, dtype and shape."""
        shown = [
            f"{'.'.join(map(str, path)) or 'data'}: "
            f"{str(leaf.dtype or self._objects[path].kind).removeprefix('torch.')}"
            f"{list(leaf.shape)}"
            for path, leaf in zip(self.schema.paths, self.schema.leaves, strict=True)
        ]
        return plain("{" + ", ".join(shown) + "}")

    def view(self, shape: tuple[int, ...], index: tuple[Any, ...] = ()) -> Any:
        """Return live rows: the first ones, as many as fill `shape`, cut by ints and slices."""
        count, index = math.prod(shape), (*index, ...)
        leaves = []
        for path in self.schema.paths:
            objects = self._objects.get(path)
            array = self._arrays[path] if objects is None else objects.array
            rows: Any = array[:count].reshape((*shape, *array.shape[1:]))[index]
            if objects is not None:
                rows = _objects_in(objects, rows)
            elif isinstance(rows, np.ndarray):
                # Cut in NumPy, so that saving or sending the view takes these rows alone.
                rows = to_tensor(rows, self._tensors[path].dtype)
            leaves.append(rows)
        lead = np.broadcast_to(False, shape)[index].shape
        return self._build(leaves, lead, self.layout.shown_device)

    def _put_objects(
        self, slots: np.ndarray, leaves: list[Any], count: int, kept: Any
    ) -> list[Any]:
        """Write the non-tensor leaves, and return the others."""
        for path, column in self._objects.items():
            column.write(slots, leaves[self._places[path]], count, kept)
        return _tensors_among(leaves)


def _tensors_among(leaves: list[Any]) -> list[Any]:
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _objects_in(column: TextColumn, rows: np.ndarray) -> np.ndarray:
    return column.read(rows) if column.is_text else tree.copied(rows)
