"""Storages that keep one contiguous array per leaf."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena import CPU, ArraySpec
from tensorreplay.checks import positive_int
from tensorreplay.errors import SchemaError
from tensorreplay.kernels.contract import slot_error
from tensorreplay.schema import Path
from tensorreplay.schema.flatten import flatten, leading_shape
from tensorreplay.schema.private_api import set_entry
from tensorreplay.storages import indexing, labels
from tensorreplay.storages.adopted import Adopted
from tensorreplay.storages.base import Storage
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.journal import CURSOR, LENGTH, Journal
from tensorreplay.storages.layout import Layout, Write, missing_arrays, plan_write

Device = torch.device | str | int


class TensorStorage(Storage):
    """A storage over existing data, which is used in place and counts as stored rows.

    `storage` is a tensor, a TensorDict, a tensorclass or a pytree of tensors. Its first `ndim`
    dimensions count rows. It stays on its own device, unless `device` names an accelerator.

    >>> data = TensorDict(x=torch.arange(4), batch_size=[4])
    >>> rb = ReplayBuffer(storage=TensorStorage(data))
    >>> rb[0] = TensorDict(x=9)
    >>> len(rb), data["x"]
    (4, tensor([9, 1, 2, 3]))
    """

    device: Any
    _caches: ClassVar[tuple[str, ...]] = ("_columns", "_adopted", "_skip")
    _columns: Columns | None = None
    _adopted: Adopted | None = None
    _skip: frozenset[str] = frozenset()
    _packs = False
    """Whether checked writes pass through `_pack`."""

    def __init__(
        self,
        storage: Any,
        max_size: int | None = None,
        *,
        device: Device = "cpu",
        ndim: int = 1,
        compilable: bool = False,
    ) -> None:
        self.ndim = positive_int("ndim", ndim)
        self.device = device if device == "auto" else _indexed(device)
        if storage is None:
            if max_size is None:
                raise ValueError("a TensorStorage needs either data or a max_size")
            super().__init__(max_size, compilable=compilable)
            return
        if self.device not in ("auto", CPU):
            storage = storage.to(self.device)
        adopted = Adopted(storage, self.ndim, ())
        if max_size not in (None, adopted.grid[0], math.prod(adopted.grid)):
            raise ValueError(f"max_size is {max_size}, but the data has {adopted.grid[0]} rows")
        super().__init__(math.prod(adopted.grid), compilable=compilable)
        self._arguments = ((None, self.max_size), {"ndim": ndim, "compilable": compilable})
        self._arena.allocate(Journal.specs(self.max_size))
        self._adopt(adopted)
        self._header[LENGTH] = self.max_size

    def _bind(self) -> None:
        super()._bind()
        self._adopted = None
        self._columns = self._make_columns() if "layout" in self._arena.notes else None
        self._skip = frozenset()
        if self._columns is not None:
            self.max_size, self.device = self._columns.capacity, self._columns.layout.device
        if self._labelled:
            self._label()

    def _make_columns(self) -> Columns:
        return Columns(self._arena)

    def _missing_arrays(self, layout: Layout) -> dict[str, ArraySpec]:
        return missing_arrays(self._arena, layout)

    def _pack(self, write: Write, slots: np.ndarray, ring: bool) -> Write:
        """Check a write further, and return it as this storage's columns take it."""
        return write

    def _label(self) -> None:
        super()._label()
        if self._columns is None or self._columns.schema.is_tensordict:
            self._skip = labels.RESERVED
            # Adopted data may have such a column, and writes need not bring it.
            self._optional |= {(key,) for key in labels.RESERVED}

    def _adopt(self, adopted: Adopted) -> None:
        adopted.install(self._arena)
        self._bind()
        self._adopted = adopted

    def _current(self) -> Columns:
        """Return the columns, having followed what the user did to a container that they hold."""
        adopted = self._adopted
        if adopted is not None and adopted.changed():
            fresh = Adopted(adopted.container, self.ndim, adopted.skip)
            if fresh.grid != adopted.grid:
                raise SchemaError(f"the storage's data was resized from {list(adopted.grid)} rows")
            self._adopt(fresh)
            self._journal.edit_all()
        if self._columns is None:
            raise RuntimeError("cannot read from a storage that has never been written to")
        return self._columns

    @property
    def initialized(self) -> bool:
        """Whether the arrays exist. A lazy storage makes them at its first write."""
        with self._lock:
            return self._columns is not None

    @property
    def _storage(self) -> Any:
        """The whole capacity as a live container, or None before the first write."""
        with self._lock:
            if self._columns is None:
                return None
            columns = self._current()
            if self._adopted is not None:
                return self._adopted.container
            whole = self._view((), columns.layout.grid[0])
            if columns.form is not None:  # Non-tensor leaves are copies, so those are made anew.
                self._adopted = Adopted(whole, self.ndim, self._skip)
            return whole

    @property
    def shape(self) -> torch.Size | None:
        """The stored rows' shape, or None before the first write."""
        return torch.Size(self._live_shape()) if self.initialized else None

    @property
    def nbytes(self) -> int:
        """The bytes allocated for rows and their bookkeeping. An object counts as a pointer."""
        with self._lock:
            return sum(spec.nbytes for spec in self._arena.specs.values())

    @property
    def _grid(self) -> tuple[int, ...]:
        return (self.max_size,) if self._columns is None else self._columns.layout.grid

    @property
    def _slot_device(self) -> torch.device:
        return CPU if self._columns is None else self._columns.layout.device

    def flatten(self) -> Storage:
        if self.ndim == 1:
            return self
        with self._lock:
            return TensorStorage(self._current().view((len(self),)), device="auto")

    def get(self, index: Any) -> Any:
        """Read rows: live views for ints and slices, copies for any other index."""
        with self._lock:
            parts = index if isinstance(index, tuple) else (index,)
            if self._columns is None and not isinstance(parts[0], slice):
                raise UnwrittenError("the index is out of range: the storage is empty")
            columns, shape = self._current(), self._live_shape()
            parts = tuple(map(_basic, parts))
            if len(parts) > self.ndim or isinstance(parts[0], str):
                return self._view((), shape[0])[index]
            if all(isinstance(part, (int, slice)) for part in parts):
                for part, size in zip(parts, shape, strict=False):
                    if isinstance(part, int) and not -size <= part < size:
                        raise slot_error(part, size)
                if all(isinstance(part, int) or (part.step or 1) > 0 for part in parts):
                    return self._view(parts, shape[0])
            slots = indexing.resolve(parts, shape, shape[0])
            flat = torch.from_numpy(slots.reshape(-1)).to(columns.layout.device)
            return self._labelled_rows(columns.gather(flat, slots.shape, len(self)), slots)

    def _view(self, parts: tuple[Any, ...], steps: int) -> Any:
        shape = (steps, *self._grid[1:])
        rows = self._current().view(shape, parts)
        if not self._skip:
            return rows
        return self._labelled_rows(rows, indexing.resolve(parts or ..., shape, steps))

    def _labelled_rows(self, rows: Any, slots: np.ndarray | torch.Tensor) -> Any:
        if self._skip and isinstance(rows, TensorDictBase):
            index = self._index_of(torch.as_tensor(slots, device=self._slot_device))
            index = torch.stack(index, -1) if isinstance(index, tuple) else index
            set_entry(rows, labels.INDEX, labels.spread(index, slots.ndim, rows.batch_size))
        return rows

    def _gather(self, index: Any, label: bool = True) -> Any:
        slots = self._slots_of(index)
        rows = self._current().gather(slots, (slots.numel(),), self._header[LENGTH])
        return self._labelled_rows(rows, slots.clone()) if label and self._skip else rows

    def _direct_columns(self) -> Columns | None:
        if not self._header[LENGTH]:
            return None
        columns = self._current()
        schema = columns.schema
        return columns if columns.form and schema.is_compiled and not schema.root.shape else None

    def _column(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        return self._current().take(path, slots)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        with self._lock:
            parts = cursor if isinstance(cursor, tuple) else (cursor,)
            first = self._columns is None
            if first and len(parts) > 1:
                raise IndexError("a storage's first write takes an index along one dimension")
            if first:
                single = indexing.positions(parts[0], 0, self.max_size).ndim == 0
                grid = self._first_grid(leading_shape(data, self.ndim - single)[1 - single :])
            else:
                grid = self._grid
            shape = (len(self) // math.prod(grid[1:]), *grid[1:])
            if set_cursor and isinstance(parts[0], slice):
                shape = grid
            slots = indexing.resolve(parts, shape, grid[0])
            if not slots.size:
                return
            write = self._check(data, slots.shape, grid)
            slots = slots.reshape(-1)
            edits = labels.written_back(data, slots, self._journal, grid) if self._skip else None
            self._scatter(write, slots, indexing.last_of_each(slots), set_cursor, edits)

    def _set_new(self, slots: np.ndarray, data: Any, kept: np.ndarray | None = None) -> None:
        plain = kept is None or (type(data) in (TensorDict, torch.Tensor) and not self._packs)
        if plain and self._columns is not None and not self._custom_set:
            self._scatter(self._check(data, slots.shape, None), slots, kept, True, None)
        else:
            super()._set_new(slots, data, kept)

    def _scatter(
        self,
        write: Write,
        slots: np.ndarray,
        kept: np.ndarray | None,
        set_cursor: bool,
        edits: np.ndarray | None,
    ) -> None:
        """Carry out a checked write: of the rows in `kept` alone, if that is given."""
        write = self._pack(write, slots, False)
        columns = self._ready(write)
        written = slots if kept is None else slots[kept]
        if self._undo is not None:
            self._undo.save(written)
        self._arena.changing(written)
        columns.scatter(slots, write.leaves, kept)
        self._record(written, set_cursor, edits if edits is None or kept is None else edits[kept])

    def _append(self, data: Any, batched: bool) -> tuple[int, int]:
        if self._custom_set:
            return super()._append(data, batched)
        start, dims = self._header[CURSOR], self.ndim - 1 + batched
        lead, count, grid = (), 1, None
        if dims:
            lead = leading_shape(data, dims)  # type: ignore[assignment]
            count = math.prod(lead)
            if not count:
                return start, 0
            if self.ndim > 1:
                grid = self._first_grid(lead[batched:]) if self._columns is None else self._grid
                if lead[batched:] != grid[1:]:
                    raise SchemaError(
                        f"expected {list(grid[1:])} environments, got {list(lead[batched:])}"
                    )
        write = self._check(data, lead, grid)
        if self._packs:
            capacity = math.prod(grid) if grid else self.max_size
            write = self._pack(write, np.arange(start, start + count) % capacity, True)
        columns = self._ready(write)
        if self._undo is not None:
            self._undo.save_run(start, count)
        if self._arena.keeper is not None:
            self._arena.changing(np.arange(start, start + count) % self.max_size)
        columns.write_ring(start, count, write.leaves)
        self._journal.append(count, self.max_size)
        if self._eager:
            self._announce(torch.arange(start, start + count) % self.max_size)
        return start, count

    def _write_keys(self, values: dict[Path, Any], slots: np.ndarray) -> None:
        write, found = self._current().check_keys(values, slots.shape, self._skip)
        write = self._pack(write._replace(leaves=found), slots.reshape(-1), False)
        self._ready(write).write_keys(write.leaves, slots.reshape(-1))

    def _first_grid(self, inner: tuple[int, ...]) -> tuple[int, ...]:
        return (-(-self.max_size // math.prod(inner)), *inner)

    def _check(self, data: Any, lead: tuple[int, ...], grid: tuple[int, ...] | None) -> Write:
        if self._columns is not None:
            return self._current().check(data, lead, self._skip, self._optional)
        root, found = flatten(data, len(lead), self._skip)
        device = self.device
        if device == "auto":
            device = next((v.device for v in found.values() if isinstance(v, torch.Tensor)), CPU)
        layout = Layout(root, grid or (self.max_size,), device, device)
        return plan_write(layout, None, found, lead, (), {})

    def _ready(self, write: Write) -> Columns:
        """Allocate what a checked write needs. Nothing can refuse it after this."""
        if self._deferred:
            self._settle()
        if write.layout is not None:
            specs = self._missing_arrays(write.layout)
            if self._columns is None:
                specs.update(Journal.specs(math.prod(write.layout.grid)))
            self._arena.allocate(specs)
            self._arena.note("layout", write.layout)
            adopted = self._adopted
            self._bind()
            if adopted is not None:
                self._adopted = adopted.extended(self._current().view(self._grid))
        return self._columns  # type: ignore[return-value]

    def __repr__(self) -> str:
        keys = self._columns.describe() if self._columns is not None else "unallocated"
        head = super().__repr__()[:-1]
        return f"{head}, device={self.device}, rows={keys})"


class UnwrittenError(IndexError, RuntimeError):
    """A read from a storage without arrays: an index error, and a RuntimeError as in TorchRL."""


def _indexed(device: Device | None) -> torch.device:
    """Return the device as its tensors will name it: `cuda` becomes `cuda:0`."""
    device = CPU if device is None else torch.device(device)
    return CPU if device.type == "cpu" else torch.empty(0, device=device).device


def _basic(part: Any) -> Any:
    """Return an index that picks a single position as an int, and an Ellipsis as it is."""
    if isinstance(part, indexing.INTEGERS) and not isinstance(part, bool):
        return int(part)
    if getattr(part, "ndim", None) == 0 and indexing.as_array(part).dtype.kind != "b":
        return int(part)
    return part
