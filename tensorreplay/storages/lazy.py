"""The storage that allocates at its first write, and can pack its rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import CPU, ArraySpec, Files
from tensorreplay.arena.blocks import ConsolidatedRam, InterleavedRam
from tensorreplay.checks import is_overridden
from tensorreplay.schema import Path, Schema
from tensorreplay.storages.base import Storage
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.layout import COLUMN_PREFIX, Layout, Write
from tensorreplay.storages.packing.columns import PackedColumns
from tensorreplay.storages.packing.options import NOTE, Options, describe
from tensorreplay.storages.packing.packer import Packer, check_device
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
    """

    _caches = ("_packs",)

    def __init__(
        self,
        max_size: int,
        *,
        device: Device = "cpu",
        ndim: int = 1,
        compilable: bool = False,
        consolidated: bool = False,
        shared_init: bool = False,
        cleanup_memmap: bool = True,
        deduplicate: Any = None,
        compress: Any = None,
        dtypes: Mapping[Any, torch.dtype | str] | None = None,
        interleave: bool = False,
    ) -> None:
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
        note = describe(deduplicate, compress, dtypes)
        if note is not None:
            if self.device != "auto":
                check_device(Options.from_note(note), self.device)
            self._arena.note(NOTE, note)
            self._packs = True

    def _bind(self) -> None:
        self._packs = NOTE in self._arena.notes
        super()._bind()

    def _make_columns(self) -> Columns:
        return PackedColumns(self._arena) if self._packs else super()._make_columns()

    def _missing_arrays(self, layout: Layout) -> dict[str, ArraySpec]:
        if self._packs:
            return Packer(self._arena, layout).missing_arrays()
        return super()._missing_arrays(layout)

    @property
    def _packer(self) -> Packer | None:
        return self._columns.packer if isinstance(self._columns, PackedColumns) else None

    def _pack(self, write: Write, slots: np.ndarray, ring: bool) -> Write:
        if not self._packs:
            return write
        columns: Any = self._columns
        if write.layout is None:
            packer, paths = columns.packer, columns.schema.paths
        else:
            packer, paths = Packer(self._arena, write.layout), Schema(write.layout.root).paths
            if columns is not None:
                packer.inherit(columns.packer)
        if isinstance(write.leaves, dict):
            leaves = columns.with_partners(write.leaves, slots)
        else:
            leaves = dict(zip(paths, write.leaves, strict=True))
        return Write(packer.plan(leaves, slots, ring), write.layout)

    def _one_key(self, path: Path) -> torch.Tensor | None:
        if not self._packs or is_overridden(self, "get"):
            return None
        with self._lock:
            columns = self._columns
            if columns is None or path not in columns._tensors:
                return None
            rows = columns.column(path)[: len(self)]
            return rows.view((*self._live_shape(), *rows.shape[1:]))

    def _restored(self) -> None:
        super()._restored()
        if self._packer is not None:
            self._packer.reset(len(self))

    def decode_rows(self) -> None:
        for group in self._packer.groups if self._packer else ():
            group.pool.decode_all()

    def _empty(self) -> None:
        with self._lock:
            if self._packer is not None:
                self._packer.check_owner()
            super()._empty()
            if self._packer is not None:
                self._packer.reset(0)

    def _forked(self, child: bool) -> None:
        super()._forked(child)
        if child and self._packer is not None and isinstance(self._arena.memory, Files):
            self._packer.borrowed = bool(self._packer.groups)

    def _check_shareable(self) -> None:
        super()._check_shareable()
        if self._packs and Options.from_note(self._arena.notes[NOTE]).pooled:
            raise ValueError(
                "a storage with deduplicate or compress cannot be shared between processes, as "
                "its rows share frames. Write to it from one process, or use a RayReplayBuffer."
            )

    @property
    def _storage(self) -> Any:
        if self._packer is not None:
            raise _no_container("_storage")
        return super()._storage

    def flatten(self) -> Storage:
        if self._packs and self.ndim > 1:
            raise _no_container("flatten()")
        return super().flatten()


def _no_container(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} is a live view of all rows, which a storage with deduplicate, compress or dtypes "
        "does not have. Read copies with storage[index]."
    )
