"""The storage whose arrays are memory-mapped files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

from tensorreplay.arena import Files
from tensorreplay.storages.journal import Journal
from tensorreplay.storages.lazy import LazyTensorStorage
from tensorreplay.storages.tensor import Device


class LazyMemmapStorage(LazyTensorStorage):
    """A storage in memory-mapped files, for more rows than RAM holds.

    The files go in `scratch_dir`, or in a temporary folder. They are working space, not a
    checkpoint. `auto_cleanup`, the default for a temporary folder, deletes them with the
    storage. `existsok` allows a folder that another storage has used. `deduplicate`,
    `compress` and `dtypes` are those of `LazyTensorStorage`.

    >>> rb = ReplayBuffer(storage=LazyMemmapStorage(8))
    >>> rb.extend(torch.arange(3.0))
    tensor([0, 1, 2])
    >>> rb[1:]
    tensor([1., 2.])
    """

    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        device: Device = "cpu",
        ndim: int = 1,
        existsok: bool = False,
        compilable: bool = False,
        shared_init: bool = False,
        auto_cleanup: bool | None = None,
        deduplicate: Any = None,
        compress: Any = None,
        dtypes: Mapping[Any, torch.dtype | str] | None = None,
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
            deduplicate=deduplicate,
            compress=compress,
            dtypes=dtypes,
        )

    def _forked(self, child: bool) -> None:
        # The files are common to both processes in any case, so the cursor and lock must be too.
        if not child and self._undo is None and self._columns is not None:
            self._share_if_possible()
        super()._forked(child)

    def cleanup(self) -> bool:
        """Delete this storage's files, and tell whether there were any. Rows stay readable."""
        memory = getattr(self._arena.memory, "files", self._arena.memory)
        return isinstance(memory, Files) and memory.remove()
