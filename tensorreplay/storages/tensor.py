"""Storages that keep one contiguous array per leaf."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena import CPU, ArraySpec
from tensorreplay.arena.devices import indexed
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.arena.locks import Mutex
from tensorreplay.arena.part import Savepoint
from tensorreplay.arena.shared import OnDeviceError
from tensorreplay.checkpoint.journal import ADDED, COLUMNS, PACKED, VIDEO
from tensorreplay.checks import Count, is_overridden, positive_int
from tensorreplay.errors import SchemaError
from tensorreplay.interrupts import atomic, raises_at_once
from tensorreplay.journal import CLOCK, CURSOR, LENGTH, Journal
from tensorreplay.schema import Leaf, Path
from tensorreplay.schema.batches import moved_to
from tensorreplay.schema.declared import Declared
from tensorreplay.schema.flatten import Reading, leading_shape
from tensorreplay.schema.private_api import set_entry
from tensorreplay.schema.tree import ANY_RAGGED
from tensorreplay.storages import indexing, labels
from tensorreplay.storages.adopted import Adopted
from tensorreplay.storages.base import Storage
from tensorreplay.storages.columns import (
    Columns,
    Layout,
    missing_arrays,
)
from tensorreplay.storages.indexing import Grid
from tensorreplay.storages.intake import Intake, Write, first_row
from tensorreplay.storages.lookup import on_device
from tensorreplay.storages.plans import InputPlan
from tensorreplay.storages.target import Target
from tensorreplay.storages.video.columns import VideoColumns, refer
from tensorreplay.storages.video.decoding import Videos
from tensorreplay.transaction import Pending

Device = torch.device | str | int | None
T = TypeVar("T")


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
    supports_conditional_update = True
    _caches: ClassVar[tuple[str, ...]] = (
        "_columns",
        "_adopted",
        "_skip",
        "_intake",
        "reads_slowly",
    )
    _columns: Columns | None = None
    _intake: Intake | None = None
    _declared: Declared | None = None
    _adopted: Adopted | None = None
    _skip: frozenset[str] = frozenset()

    def __init__(
        self,
        storage: Any,
        max_size: Count | None = None,
        *,
        device: Device = "cpu",
        ndim: int = 1,
        compilable: bool = False,
    ) -> None:
        self.ndim = positive_int("ndim", ndim)
        self.device = device if device == "auto" else indexed(device)
        if storage is None:
            if max_size is None:
                raise ValueError("a TensorStorage needs either data or a max_size")
            super().__init__(max_size, compilable=compilable)
            return
        if self.device not in ("auto", CPU):
            storage = moved_to(storage, self.device)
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
        arena = self._arena
        if self._adopted is not None and not self._adopted.is_in(arena):
            self._adopted = None
        self._columns = self._make_columns() if "layout" in arena.notes else None
        self._skip, self.reads_slowly = frozenset(), VIDEO in arena.notes
        if self._columns is not None:
            layout = self._columns.layout
            self.grid, self.device = Grid(layout.grid, self.ndim, layout.device), layout.device
            vars(self)["max_size"] = self.grid.capacity
        if self.shows_index:
            self.show_index()
        else:
            self._plan_intake()

    def _plan_intake(self) -> None:
        columns, self._intake = self._columns, None
        if columns is not None:
            self._intake = self._intake_for(columns.layout, columns)

    def _intake_for(self, layout: Layout, columns: Columns | None) -> Intake:
        added = self._arena.notes.get(ADDED, ())
        return Intake(Target(layout, columns, self._skip, self._declared, self.ragged, added))

    def _make_columns(self) -> Columns:
        return (VideoColumns if VIDEO in self._arena.notes else Columns)(self._arena)

    def _missing_arrays(self, layout: Layout) -> dict[str, ArraySpec]:
        return missing_arrays(self._arena, layout)

    @property
    def keeps_rows_as(self) -> str:
        return PACKED if VIDEO in self._arena.notes else COLUMNS

    def refer_to(self, videos: Videos, sizes: Mapping[Path, Sequence[int]]) -> None:
        """Read some keys, whose rows are references into `videos`, as frames of these sizes."""
        with self.mutex:
            refer(self._arena, videos, sizes)
            self._bind()

    @property
    def video_folder(self) -> str | None:
        """Where the videos are that rows are decoded from, if any. Assign if they have moved."""
        with self.mutex:
            return self._columns.videos.folder if isinstance(self._columns, VideoColumns) else None

    @video_folder.setter
    def video_folder(self, folder: str | os.PathLike[str]) -> None:
        with self.mutex:
            if not isinstance(self._columns, VideoColumns):
                raise AttributeError("these rows are not decoded from videos on demand")
            self._columns.move(os.path.abspath(os.path.expanduser(folder)))
            self._bind()

    def read_key(self, path: Path) -> Any:
        with self.mutex:
            columns = self._columns
            if not isinstance(columns, VideoColumns) or is_overridden(self, "get"):
                return None
            if len(path) == 1 and path[0] in self._skip:
                return self.with_index(TensorDict({}, [len(self)]), np.arange(len(self)))[path]
            return columns.only(path).view(self.live_shape())[path]

    def hand_over(self) -> Self:
        if VIDEO in self._arena.notes:
            raise NotImplementedError(
                "rows that refer to videos cannot be moved. Import fewer with episodes=."
            )
        return super().hand_over()

    def show_index(self) -> None:
        super().show_index()
        if self._columns is None or self._columns.schema.is_tensordict:
            self._skip = labels.RESERVED
            # Adopted data may have such a column, and writes need not bring it.
            self.optional_keys |= {(key,) for key in labels.RESERVED}
        self._plan_intake()

    def _adopt(self, adopted: Adopted) -> None:
        adopted.install(self._arena)
        self._bind()
        self._adopted = adopted

    def current_columns(self) -> Columns | None:
        adopted, columns = self._adopted, self._columns
        if adopted is not None:  # Follow what the user did to a container that they hold.
            if adopted.changed():
                fresh = Adopted(adopted.container, self.ndim, adopted.skip)
                if fresh.grid != adopted.grid:
                    raise SchemaError(
                        f"the storage's data was resized from {list(adopted.grid)} rows"
                    )
                self._adopt(fresh)
                self.journal.edit_all()
        elif columns is not None and columns.borrowed and columns.moved():
            self._arena.changed()
            self._bind()
        return self._columns

    def _current(self) -> Columns:
        columns = self.current_columns()
        if columns is None:
            raise indexing.RangeError("cannot read from a storage that has never been written to")
        return columns

    @property
    def initialized(self) -> bool:
        """Whether the arrays exist. A lazy storage makes them at its first write."""
        with self.mutex:
            return self._columns is not None

    @property
    def _storage(self) -> Any:
        """The whole capacity as a live container, or None before the first write."""
        with self.mutex:
            columns = self.current_columns()
            if columns is None:
                return None
            if isinstance(columns, VideoColumns):
                raise RuntimeError("frames in videos have no live view: read storage[index]")
            if self._adopted is not None:
                return self._adopted.container
            with for_keeps():
                whole = self._view((), columns.layout.grid[0])
            if columns.form is not None:  # Non-tensor leaves are copies, so those are made anew.
                self._adopted = Adopted(whole, self.ndim, self._skip)
            return whole

    @property
    def shape(self) -> torch.Size | None:
        """The stored rows' shape, or None before the first write."""
        return torch.Size(self.live_shape()) if self.initialized else None

    @property
    def nbytes(self) -> int:
        """The bytes allocated for rows and their bookkeeping. An object counts as a pointer."""
        with self.mutex:
            return sum(spec.nbytes for spec in self._arena.specs.values())

    def flatten(self) -> Storage:
        if self.ndim == 1:
            return self
        with self.mutex:
            return TensorStorage(self._current().view((len(self),)), device="auto")

    def get(self, index: Any) -> Any:
        """Read rows: live views for ints and slices, copies for any other index."""
        with self.mutex:
            columns, shape = self._current(), self.live_shape()
            parts = tuple(map(indexing.basic, index if isinstance(index, tuple) else (index,)))
            if not 0 < len(parts) <= self.ndim or index is None or isinstance(parts[0], str):
                return self._view((), shape[0])[index]
            if indexing.gives_view(parts, shape):
                return self._view(parts, shape[0])
            slots = indexing.resolve(parts, shape, shape[0])
            flat = torch.from_numpy(slots.reshape(-1))
            return self.with_index(columns.gather(flat, slots.shape, len(self)), slots)

    def _view(self, parts: tuple[Any, ...], steps: int) -> Any:
        shape = (steps, *self.grid.shape[1:])
        rows = self._current().view(shape, parts)
        if not self._skip:
            return rows
        return self.with_index(rows, indexing.resolve(parts or ..., shape, steps))

    def with_index(self, rows: Any, slots: np.ndarray | torch.Tensor) -> Any:
        """Return rows that were copied from the columns, showing their `slots` if rows do."""
        if self._skip and isinstance(rows, TensorDictBase):
            there = on_device(slots, self.grid.device) if type(slots) is np.ndarray else slots
            index = self.grid.stacked_index_of(torch.as_tensor(there, device=self.grid.device))
            set_entry(rows, labels.INDEX, labels.spread(index, slots.ndim, rows.batch_size))
        return rows

    def gather_rows(self, index: indexing.Index, label: bool = True) -> Any:
        flat = self.ndim == 1 and type(index) is torch.Tensor
        slots: Any = index if flat else self.grid.drawn_slots(index)
        columns = self.current_columns() or self._current()
        rows = columns.gather(slots, (slots.numel(),), self._header[LENGTH])
        return self.with_index(rows, slots.clone()) if label and self._skip else rows

    def read_column(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        return self._current().take(path, slots)

    def live_rows(self) -> Any:
        return self._current().view(self.live_shape())

    def overlaps_rows(self, tensors: Sequence[torch.Tensor]) -> bool:
        columns = self.current_columns()
        return columns is not None and columns.overlaps(tensors)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        with self.mutex:
            self._prepare_set(cursor, data, set_cursor).commit()

    def _prepare_set(self, cursor: Any, data: Any, set_cursor: bool) -> Pending[None]:
        parts, grid = cursor if isinstance(cursor, tuple) else (cursor,), self.grid.shape
        if self._columns is None:
            if len(parts) > 1:
                raise IndexError("a storage's first write takes an index along one dimension")
            single = indexing.positions(parts[0], 0, self.max_size).ndim == 0
            grid = self._first_grid(self._lead_of(data, self.ndim - single)[1 - single :])
        shape = (len(self) // math.prod(grid[1:]), *grid[1:])
        if isinstance(span := parts[0], slice):
            past = not shape[0] or (span.stop or 0) > shape[0]
            if set_cursor or (past and self._lead_of(data, 1)[0] > len(range(shape[0])[span])):
                shape = grid  # As with an int, rows past the length are written but not counted.
        slots = indexing.resolve(parts, shape, grid[0])
        if not slots.size:
            return Pending(lambda: None)
        write, slots = self._check(data, slots.shape, grid), slots.reshape(-1)
        edits = labels.written_back(data, slots, self.journal, grid) if self._skip else None
        kept = indexing.last_of_each(slots)
        store = functools.partial(self._store_at, slots, kept, set_cursor, edits)
        return self._reserve(write, slots, kept, False, store)

    def prepare_new(self, slots: np.ndarray, data: Any, kept: np.ndarray | None) -> Pending[None]:
        columns = self.current_columns()
        whole = kept is None or (
            type(data) in (TensorDict, torch.Tensor) and type(columns) is Columns
        )
        if whole and columns is not None and not self._custom_set:
            write = self._check(data, slots.shape)
            store = functools.partial(self._store_at, slots, kept, True, None)
            return self._reserve(write, slots, kept, False, store)
        return super().prepare_new(slots, data, kept)

    def _store_at(
        self,
        slots: np.ndarray,
        kept: np.ndarray | None,
        set_cursor: bool,
        edits: np.ndarray | None,
        columns: Columns,
        leaves: Any,
    ) -> None:
        columns.scatter(slots, leaves, kept)
        if kept is not None:
            slots, edits = slots[kept], None if edits is None else edits[kept]
        self.record_write(slots, set_cursor, edits)

    def add_unguarded(self, data: Any, tally: memoryview) -> int | None:
        lock = self.mutex
        if type(lock) is not Mutex or not raises_at_once():
            return None
        with lock.threads:
            intake, header = self._intake, self._header
            if intake is None or self._undo or self._eager or self._adopted or self.ndim > 1:
                return None
            for plan in intake.plans[0]:
                if (values := plan.check(data, ())) is not None:
                    break
            else:
                return None
            if self._is_busy() or self._columns.borrowed:  # type: ignore[union-attr]
                return None
            slot, clock, written = header[CURSOR], header[CLOCK], tally[0] + 1
            try:
                if not plan.put(values, slot, 1):
                    return None
                self.journal.append(1, self.max_size)
                tally[0] = written
            except KeyboardInterrupt:  # Finish, since the old row may be gone already.
                with atomic:
                    if header[CLOCK] == clock and plan.put(values, slot, 1):
                        self.journal.append(1, self.max_size)
                    tally[0] = written - (header[CLOCK] == clock)
                raise
        return slot

    def _is_busy(self) -> object:
        """Tell whether anyone has to hear of a write beforehand."""
        return self._deferred or self._arena.keeper or self.mapped_from or self._custom_set

    def append_rows(self, data: Any, batched: bool) -> tuple[int, int]:
        self.current_columns()
        intake = self._intake
        lead = self._ring_lead(data, batched)
        count = math.prod(lead)
        found = None if intake is None or self._is_busy() else intake.match(data, lead)
        if found is None or not count:
            return self.prepare_append(data, batched).commit()
        run = self._put(*found, count)
        if run is None:
            write = Write(found[0].leaves(found[1], lead))
            return self._prepare_ring(write, count, self.grid).commit()
        return run

    def append_turned(self, data: Any) -> tuple[int, int] | None:
        columns, intake = self.current_columns(), self._intake
        if intake is None or type(columns) is not Columns or self._is_busy():
            return None
        lead = self._lead_of(data, 2)[::-1]
        if not (lead[0] and lead[1:] == self.grid.shape[1:] and intake.target.reading.keyed):
            return None
        found = intake.match_turned(data, lead, self.optional_keys)
        return None if found is None else self._put(*found, lead[0] * lead[1])

    def _put(self, plan: InputPlan, values: list[Any], count: int) -> tuple[int, int] | None:
        start, undo = self._header[CURSOR], self._undo
        if undo is not None:
            undo.save(*undo.reserve(self.grid.ring(start, min(count, self.max_size))))
        return self._record_ring(start, count) if plan.put(values, start, count) else None

    def prepare_append(self, data: Any, batched: bool) -> Pending[tuple[int, int]]:
        if self._custom_set:
            return super().prepare_append(data, batched)
        lead, grid = self._ring_lead(data, batched), self.grid
        if not (count := math.prod(lead)):
            return Pending(lambda: (self._header[CURSOR], 0))
        if self._columns is None:
            grid = Grid(self._first_grid(lead[batched:]), self.ndim)
        write, columns = self._check(data, lead, grid.shape), self._columns
        if write.layout or columns is None or columns.form is None or self._undo or self._is_busy():
            return self._prepare_ring(write, count, grid)
        columns.check_memory(write.leaves)  # Nothing has to be reserved, so the slots can wait.
        return Pending(
            functools.partial(self._store_ring, count, columns, write.leaves), steady=True
        )

    def _lead_of(self, data: Any, dims: int) -> tuple[int, ...]:
        return leading_shape(data, dims, self.shows_index, self.known_leaves())

    def _ring_lead(self, data: Any, batched: bool) -> tuple[int, ...]:
        """Return the shape of the rows in a write at the cursor, which covers every lane."""
        if self._custom_set or not (dims := self.ndim - 1 + batched):
            return ()
        lead = self._lead_of(data, dims)
        lanes = self.ndim > 1 and self.grid.shape[1:]
        if lanes and lead[batched:] != lanes and all(lead):
            raise SchemaError(f"expected {list(lanes)} environments, got {list(lead[batched:])}")
        return lead

    def _prepare_ring(self, write: Write, count: int, grid: Grid) -> Pending[tuple[int, int]]:
        store = functools.partial(self._store_ring, count)
        kept = np.arange(count - grid.capacity, count) if count > grid.capacity else None
        slots = grid.ring(self._header[CURSOR], count)
        return self._reserve(write, slots, kept, True, store)

    def _store_ring(self, count: int, columns: Columns, leaves: Any) -> tuple[int, int]:
        start = self._header[CURSOR]
        columns.write_ring(start, count, leaves)
        return self._record_ring(start, count)

    def prepare_addition(self, values: dict[Path, Any], index: Any) -> Pending[None]:
        return self._prepare_adding(values, values, index)

    def prepare_edit(self, values: dict[Path, Any], index: Any) -> Pending[None]:
        return self._prepare_adding(self.ragged.keys() & values.keys(), values, index)

    def _prepare_adding(
        self, paths: Iterable[Path], values: dict[Path, Any], index: Any
    ) -> Pending[None]:
        known = self.known_leaves()
        if not (new := tuple(path for path in paths if known.get(path, ANY_RAGGED) is ANY_RAGGED)):
            return super().prepare_edit(values, index)
        self.begin_write()
        savepoint = Savepoint(self)
        try:  # The note comes first, so that no writer ever meets the column without it.
            self._arena.note(ADDED, (*self._arena.notes.get(ADDED, ()), *new))
            edit = super().prepare_edit(values, index)
        except BaseException:
            savepoint.roll_back()
            raise

        def abandon() -> None:
            edit.abandon()
            savepoint.roll_back()

        return Pending(edit.then(lambda _: savepoint.keep()).commit, abandon)

    def _prepare_keys(self, values: dict[Path, Any], slots: np.ndarray) -> Pending[None]:
        self._current()
        assert self._intake is not None
        write, flat = self._intake.check_keys(values, slots.shape), slots.reshape(-1)
        kept = indexing.last_of_each(flat)
        return self._reserve(write, flat, kept, False, lambda to, rows: to.write_keys(rows, flat))

    def _first_grid(self, inner: tuple[int, ...]) -> tuple[int, ...]:
        return (-(-self.max_size // math.prod(inner)), *inner)

    def _check(self, data: Any, lead: tuple[int, ...], grid: tuple[int, ...] = ()) -> Write:
        """Hold rows to the schema. A first write makes one, for the slots of `grid`."""
        self.current_columns()
        if self._intake is not None:
            return self._intake.check(data, lead, self.optional_keys)
        reading = Reading(self._untyped(), self.shows_index)
        root, device = first_row(data, len(lead), self._skip, reading, self._declared, self.device)
        intake = self._intake_for(Layout(root, grid, device, device), None)
        return intake.check(data, lead, self.optional_keys if self._declared else ())

    def known_leaves(self) -> Mapping[Path, Leaf]:
        if self._intake is not None:
            return self._intake.target.reading.leaves
        if self._declared is None:
            return self._untyped()
        return self._declared.read_as(self.shows_index).leaves

    def _untyped(self) -> dict[Path, Leaf]:
        return dict.fromkeys(self.ragged, ANY_RAGGED)

    def _reserve(
        self,
        write: Write,
        slots: np.ndarray,
        kept: np.ndarray | None,
        ring: bool,
        store: Callable[[Columns, Any], T],
    ) -> Pending[T]:
        """Get the memory for a checked write, whose rows in `kept` stay. `store` carries it out."""
        plain = self._columns
        busy = self._undo or self._deferred or self._arena.keeper or self.mapped_from
        if not busy and write.layout is None and type(plain) is Columns:
            return Pending(
                functools.partial(store, plain, plain.stage(write.leaves, slots, kept, ring))
            )
        self.begin_write()
        written, adopted, undo = slots if kept is None else slots[kept], self._adopted, self._undo
        grows = write.layout is not None or type(self._columns) is not Columns
        savepoint = Savepoint(self) if grows else None
        try:
            if write.layout is not None:
                self._allocate(write.layout)
            columns = self._columns
            assert columns is not None
            leaves = columns.stage(write.leaves, slots, kept, ring)
            if undo is not None:
                keys = write.leaves if isinstance(write.leaves, dict) else ()
                overwritten = undo.reserve(written, columns.arrays_of(keys) or None)
        except BaseException:
            if savepoint is not None:
                savepoint.roll_back()
            raise

        def commit() -> T:
            if savepoint is not None:
                savepoint.keep()
            if adopted is not None and write.layout is not None:
                with for_keeps():
                    self._adopted = adopted.extended(columns.view(self.grid.shape))
            if undo is not None:
                undo.save(*overwritten)
            self._arena.changing(written)
            result = store(columns, leaves)
            columns.settle(leaves)
            return result

        return Pending(commit) if savepoint is None else Pending(commit, savepoint.roll_back)

    def _allocate(self, layout: Layout) -> None:
        specs = self._missing_arrays(layout)
        if self._columns is None:
            specs.update(Journal.specs(math.prod(layout.grid)))
        self._arena.allocate(specs)
        self._arena.note("layout", layout)
        self._bind()

    def set_length(self, length: int) -> None:
        with self.mutex:
            stored, width = len(self), self.grid.width
            if length == stored or type(self._columns) is not Columns:
                return super().set_length(length)
            if not 0 <= length <= self.max_size or length % width:
                raise ValueError(
                    f"_len must be a multiple of {width} from 0 to {self.max_size}, got {length}"
                )
            self.begin_write()
            if length < stored:
                self.journal.shrink(int(length))
            else:
                self.journal.append(int(length) - stored, self.max_size)

    def check_capacity(self, size: int) -> None:
        if self._columns is not None:
            raise self._fixed_capacity()

    def check_shareable(self) -> None:
        if self.device not in ("auto", CPU):
            raise OnDeviceError(self.device)

    def __repr__(self) -> str:
        keys = self._columns.describe() if self._columns is not None else "unallocated"
        head = super().__repr__()[:-1]
        return f"{head}, device={self.device}, rows={keys})"
