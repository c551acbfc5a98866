"""The storages that allocate at their first write, in memory or in files, and can pack rows."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import CPU, ArraySpec, Files
from tensorreplay.arena.memory import ConsolidatedRam, InterleavedRam
from tensorreplay.arena.shared import Shared
from tensorreplay.checkpoint.journal import COLUMN_PREFIX, PACKED, column_name
from tensorreplay.checks import Count, is_overridden
from tensorreplay.journal import CLEARED, Journal
from tensorreplay.schema import Path
from tensorreplay.schema.batches import copy_row
from tensorreplay.schema.declared import Declared
from tensorreplay.schema.flatten import flatten
from tensorreplay.storages.base import Storage
from tensorreplay.storages.columns import Columns, Layout
from tensorreplay.storages.labels import RECORDED
from tensorreplay.storages.packing.options import NOTE, Keys, Options, describe, rooms_in
from tensorreplay.storages.packing.packer import PackedColumns, Packer, check_device
from tensorreplay.storages.tensor import Device, TensorStorage


class LazyTensorStorage(TensorStorage):
    """A storage in RAM or on `device`, allocated for `max_size` rows at its first write.

    With `ndim=2`, rows are laid out as [time, env]. `consolidated` allocates all leaves end to
    end in one block. `interleave` lays a row's small leaves side by side, which samples faster
    but makes the live views strided.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(3))
    >>> rb.extend(torch.arange(4))
    tensor([0, 1, 2, 0])
    >>> rb[:]
    tensor([3, 1, 2])

    `schema` is an example of one row, which fixes the keys, shapes and dtypes in place of the
    first write. `defaults` has the values of those of its keys that a write may lack.

    >>> storage = LazyTensorStorage(3, schema={"reward": 0.0, "lives": 0}, defaults={"lives": -1})
    >>> rb = ReplayBuffer(storage=storage)
    >>> rb.add({"reward": 0}), rb[0]
    (0, {'reward': tensor(0.), 'lives': tensor(-1)})

    Three options save memory. The keys that they name are written and read as ever, but their
    reads are copies and not live views.

    - `deduplicate` stores each observation once. It is a key, a list of keys, or a dict from
      keys to their number of stacked frames or to a dict of `frames`, `dim`, `next_key`,
      `strict`, `traj_key` and `end_key`.
    - `compress` is a key, a list of keys, a dict from keys to `"zstd"` (the default) or `"lz4"`,
      or True for every leaf of 256 bytes or more.
    - `dtypes` maps keys to narrower dtypes to store them in. Only floats are ever rounded.

    >>> frames = torch.arange(6.0).unfold(0, 3, 1)
    >>> steps = TensorDict(x=frames[:-1], next={"x": frames[1:]}, batch_size=[3])
    >>> storage = LazyTensorStorage(8, deduplicate={"x": 3}, dtypes={"x": torch.uint8})
    >>> rb = ReplayBuffer(storage=storage)
    >>> _ = rb.extend(steps)
    >>> rb[2]["next", "x"]
    tensor([3., 4., 5.])

    `ragged` maps the keys whose first dimension varies to their room, in elements along it, for
    all rows together. Batches hold them as jagged tensors. When a key's room runs out, the oldest
    rows are removed.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8, ragged={"ids": 100}))
    >>> _ = rb.extend([{"ids": [1, 2, 3]}, {"ids": []}, {"ids": [4]}])
    >>> rb[0]["ids"], rb[:]["ids"].offsets()
    (tensor([1, 2, 3]), tensor([0, 3, 3, 4]))
    """

    _caches = ("links_rows",)

    def __init__(
        self,
        max_size: Count,
        *,
        device: Device = "cpu",
        ndim: int = 1,
        compilable: bool = False,
        consolidated: bool = False,
        shared_init: bool = False,
        cleanup_memmap: bool = True,
        deduplicate: Keys = None,
        compress: Keys = None,
        dtypes: Mapping[Any, torch.dtype | str] | None = None,
        interleave: bool = False,
        schema: Any = None,
        defaults: Mapping[Any, Any] | None = None,
        ragged: Mapping[Any, Count] | None = None,
    ) -> None:
        note = describe(deduplicate, compress, dtypes, ragged)
        if ragged and ndim != 1:
            raise ValueError(
                f"ragged keys need ndim=1, as a jagged tensor has one batch dimension, got {ndim}"
            )
        if schema is not None:
            schema = copy_row(schema)
            if "schema" in self._arguments[1]:
                self._arguments[1]["schema"] = schema
            self._declared = Declared(schema, defaults, False, tuple(rooms_in(note or {})))
        elif defaults is not None:
            raise ValueError("defaults are for the keys of a schema: pass schema= too")
        super().__init__(None, max_size, device=device, ndim=ndim, compilable=compilable)
        self.shared_init, self.cleanup_memmap = shared_init, cleanup_memmap
        self.consolidated = consolidated
        if consolidated and interleave:
            raise ValueError("consolidated and interleave are two layouts: choose one")
        if consolidated or interleave:
            if self.device not in ("auto", CPU):
                name = "interleave" if interleave else "consolidated"
                raise ValueError(f"{name}=True is for rows on the CPU, not on {self.device}")
            self._arena.memory = (InterleavedRam if interleave else ConsolidatedRam)(COLUMN_PREFIX)
        if note is not None:
            if self.device != "auto":
                check_device(Options.from_note(note), self.device)
            self._arena.note(NOTE, note)
            self._bind()

    def _init(self, data: Any) -> None:
        """Allocate for rows like `data` and store none, as programs written for TorchRL ask."""
        with self.mutex:
            if self.initialized:
                raise RuntimeError("this storage is allocated already")
            self.set(0, data)
            self._empty()

    def _bind(self) -> None:
        super()._bind()
        self.links_rows = self._packs and bool(self._arena.notes[NOTE]["deduplicate"])

    @property
    def _packs(self) -> bool:
        return NOTE in self._arena.notes

    @property
    def _packer(self) -> Packer | None:
        return self._columns.packer if isinstance(self._columns, PackedColumns) else None

    @property
    def keeps_rows_as(self) -> str:
        return PACKED if self._packs else super().keeps_rows_as

    def _make_columns(self) -> Columns:
        if self._packs:
            return PackedColumns(self._arena, self.journal, self._packer)
        return super()._make_columns()

    @property
    def ragged(self) -> dict[Path, int]:
        return rooms_in(self._arena.notes.get(NOTE, {}))

    def read_lengths(self, path: Path, slots: np.ndarray) -> np.ndarray:
        packer = self._packer
        if packer is not None and path in packer.room.rings:
            return packer.room.rings[path].lengths[slots]
        if path in self.ragged:
            return np.zeros(np.shape(slots), np.int64)
        return super().read_lengths(path, slots)

    def _missing_arrays(self, layout: Layout) -> dict[str, ArraySpec]:
        if self._packs:
            return Packer(self._arena, layout, self.journal).missing_arrays()
        return super()._missing_arrays(layout)

    def read_key(self, path: Path) -> Any:
        with self.mutex:
            columns = self._columns
            if not isinstance(columns, PackedColumns) or is_overridden(self, "get"):
                return super().read_key(path)
            return columns.key_view(path, self.live_shape()) if columns.holds(path) else None

    def _check_loaded(self) -> None:
        if self._intake is not None and (target := self._intake.target).declared is not None:
            optional = (*self.optional_keys, *RECORDED)
            target.declared.require_same(target.layout.root, optional, target.layout.device)
        if self._packer is not None:
            self._packer.check_arrays()
            for group in self._packer.groups:
                group.pool.allocate_tables()

    def _restored(self) -> None:
        super()._restored()
        if self._packer is not None:
            self._packer.reset(len(self))
            self._packer.room.recount()

    def _recovered(self) -> None:
        super()._restored()
        if self._packer is None:
            return
        try:
            for group in self._packer.groups:
                length, stamps = len(self), self.journal.stamps
                ahead = length + np.flatnonzero(stamps[length:] > self._header[CLEARED])
                group.pool.allocate_tables()
                group.recount(length, ahead)
            self._packer.room.repair()
            self._packer.room.check()
        except IndexError:  # A load was cut short, and its rows name values that never came.
            self._empty()

    def check_rows(self) -> None:
        if self._packer is not None:
            self._packer.room.check()

    def shed_removed(self) -> None:
        if self._packer is not None:
            self._packer.room.sweep()

    def decode_rows(self) -> None:
        self.check_rows()
        for group in self._packer.groups if self._packer else ():
            group.pool.decode_all()

    def _empty(self) -> None:
        with self.mutex:
            if self._undo is not None:  # The frames of the rows that it holds are about to go.
                self._undo.disarm()
            super()._empty()
            if self._packer is not None:
                self._packer.reset(0)
                self._packer.room.clear()

    def _forked(self, child: bool) -> None:
        super()._forked(child)
        if child and self._packer is not None and self.is_shared:
            self._packer.forget_episodes()  # They are the parent's.

    @property
    def _storage(self) -> Any:
        if self._packer is not None:
            raise _no_container("_storage")
        return super()._storage

    def flatten(self) -> Storage:
        if self._packs and self.ndim > 1:
            raise _no_container("flatten()")
        return super().flatten()


class LazyMemmapStorage(LazyTensorStorage):
    """A storage in memory-mapped files, for more rows than RAM holds.

    The files go in `scratch_dir`, or in a temporary folder. They are working space, not a
    checkpoint. `auto_cleanup`, the default for a temporary folder, deletes them with the
    storage, at exit or on SIGTERM. `existsok` allows a folder that another storage has used.
    `schema`, `defaults`, `deduplicate`, `compress`, `dtypes` and `ragged` are those of
    `LazyTensorStorage`.

    >>> rb = ReplayBuffer(storage=LazyMemmapStorage(8))
    >>> rb.extend(torch.arange(3.0))
    tensor([0, 1, 2])
    >>> rb[1:]
    tensor([1., 2.])
    """

    def __init__(
        self,
        max_size: Count,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        device: Device = "cpu",
        ndim: int = 1,
        existsok: bool = False,
        compilable: bool = False,
        shared_init: bool = False,
        auto_cleanup: bool | None = None,
        deduplicate: Keys = None,
        compress: Keys = None,
        dtypes: Mapping[Any, torch.dtype | str] | None = None,
        schema: Any = None,
        defaults: Mapping[Any, Any] | None = None,
        ragged: Mapping[Any, Count] | None = None,
    ) -> None:
        if device not in ("auto", None) and torch.device(device).type != "cpu":
            raise ValueError(
                f"memory-mapped rows are on the CPU, not on {device}. "
                "Move samples with rb.append_transform(ToDevice(device))."
            )
        self.scratch_dir = None if scratch_dir is None else os.path.join(scratch_dir, "")
        self.existsok = existsok
        remove = scratch_dir is None if auto_cleanup is None else auto_cleanup
        self._arena.memory = Files(
            self.scratch_dir, existsok=existsok, remove=remove, minor=Journal.specs(0)
        )
        super().__init__(
            max_size,
            ndim=ndim,
            compilable=compilable,
            shared_init=shared_init,
            cleanup_memmap=False,
            deduplicate=deduplicate,
            compress=compress,
            dtypes=dtypes,
            schema=schema,
            defaults=defaults,
            ragged=ragged,
        )

    def _forked(self, child: bool) -> None:
        # The files are common to both processes in any case, so the cursor and lock must be too.
        if not child and not self.is_shared and self._columns is not None:
            self.share_if_possible()
        super()._forked(child)

    @property
    def _storage(self) -> Any:
        """As in TorchRL, each tensor tells its `filename`."""
        with self.mutex:
            whole, memory = super()._storage, self._arena.memory
            for path, leaf in () if whole is None else flatten(whole, self.ndim)[1].items():
                if isinstance(leaf, torch.Tensor):
                    vars(leaf)["filename"] = memory.file_of(column_name(path))
            return whole

    def cleanup(self) -> bool:
        """Delete this storage's files, and tell whether there were any. Rows stay readable."""
        memory = self._arena.memory
        files = memory.files if isinstance(memory, Shared) else memory
        with self.mutex:  # Other processes may have added files.
            return isinstance(files, Files) and files.remove()


def _no_container(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} is a live view of all rows, which a storage with deduplicate, compress, dtypes "
        "or ragged does not have. Read copies with storage[index]."
    )
