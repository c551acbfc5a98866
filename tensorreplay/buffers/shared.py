"""Reads and writes that hold a shared buffer's lock briefly, so that other processes get in."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from tensorreplay import interrupts
from tensorreplay.arena import CPU
from tensorreplay.arena.space import Space
from tensorreplay.arena.text import is_text
from tensorreplay.buffers.prefetch import Claim
from tensorreplay.buffers.reads import ReadPlan, Sample
from tensorreplay.buffers.writes import WritePath
from tensorreplay.indexes.drawable import is_restricted
from tensorreplay.journal import CLOCK, Journal
from tensorreplay.samplers.base import Info
from tensorreplay.schema import Path, Schema
from tensorreplay.schema.batches import join_rows
from tensorreplay.schema.conform import conform
from tensorreplay.schema.flatten import Reading, as_tensordict, flatten, leading_shape
from tensorreplay.storages import Storage, TensorStorage
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.labels import DONE, INDEX, RESERVED

PIECE_BYTES = 1 << 22
_FEW = 16
"""Up to this many rows are copied again one by one."""


def _space_of(storage: Storage) -> Space:
    assert isinstance(storage.mutex, Space)
    return storage.mutex


class SharedReadPlan(ReadPlan):
    """For independent rows that are only copied under the lock."""

    _storage: TensorStorage
    _last: Columns | None = None
    """The columns as of our last hold of the lock."""

    def sample(self, size: int, counted: bool = True) -> Sample:
        columns = self._last or self._look()
        taken = None
        if columns is not None:
            if self._draws_unlocked:
                taken = self._unlocked(columns, size, counted)
            if taken is None and columns.row_bytes * size > PIECE_BYTES:
                taken = self._in_pieces(columns, size, counted)
        if columns is None or taken is None:
            return super().sample(size, counted)
        leaves, info = taken
        rows = columns.schema.build(leaves, (size,), columns.layout.shown_device)
        if self.steps.label is None:
            rows = self._storage.with_index(rows, self._storage.grid.slots_of(info[INDEX]).clone())
        return self.finish(rows, info)

    @functools.cached_property
    def _draws_unlocked(self) -> bool:
        parts = self.parts
        counted = parts.watch is not None and parts.watch.counts is not None
        return self.traits.uniform and not (parts.writer.tracks_generations or counted)

    def claim(self, size: int, ahead: bool) -> Claim:
        columns = self._look()
        if columns is None or columns.row_bytes * size <= PIECE_BYTES:
            return super().claim(size, ahead)
        return Claim(functools.partial(self.sample, size, False), size, [self._storage])

    def _look(self) -> Columns | None:
        with self._storage.mutex:
            columns = self._source.current_columns()
            self._last = columns if columns is not None and columns.form is not None else None
        return self._last

    def _unlocked(
        self, columns: Columns, size: int, counted: bool
    ) -> tuple[list[Any], Info] | None:
        """Copy a uniform batch without the lock, and check it under the lock.

        A write changes its rows before it enters the journal, and none is under way while we hold
        the lock. So the journal then names every row that may have changed during the copy.
        """
        storage, mover = self._storage, columns.mover
        with _space_of(storage).local:  # This process's threads share the mover.
            if is_restricted(storage, self._sampler.subset_index):
                return None
            tick = storage.journal.header[CLOCK]
            info = self.draw(size)
            slots, leaves = storage.grid.slots_of(info[INDEX]), mover.allocate((size,))
            try:
                mover.gather_into(leaves, 0, slots, columns.capacity)
            except IndexError:  # The storage has grown since we last looked.
                self._last = None
                return None
            with storage.mutex:
                if self._source.current_columns() is not columns:
                    self._last = None
                    return None
                if storage.journal.header[CLOCK] != tick:
                    changed = _changed(storage.journal, tick, slots.numpy())
                    if changed is None:
                        return None
                    if len(changed) > _FEW:
                        mover.gather_into(leaves, 0, slots, len(storage))
                    else:
                        for row in changed.tolist():
                            mover.gather_into(leaves, row, slots[row : row + 1], len(storage))
                self.count(size * counted, counted)
        return leaves, info

    def _in_pieces(
        self, columns: Columns, size: int, counted: bool
    ) -> tuple[list[Any], Info] | None:
        storage, step = self._storage, max(1, PIECE_BYTES // columns.row_bytes)
        leaves, infos = columns.mover.allocate((size,)), []
        for start in range(0, size, step):
            with storage.mutex:
                if self._source.current_columns() is not columns:  # Another process added a key.
                    self._last = None
                    return None
                infos.append(self.draw(min(step, size - start)))
                slots = storage.grid.slots_of(infos[-1][INDEX])
                columns.mover.gather_into(leaves, start, slots, len(storage))
                if counted and start + step >= size:
                    self.count(size)
            _space_of(storage).let_others_in()
        return leaves, join_rows(infos)


def _changed(journal: Journal, tick: int, slots: np.ndarray) -> np.ndarray | None:
    """Return the places in `slots` that may have been written since `tick`, or None if unknown."""
    entries = journal.since(tick)
    if entries is None or (low := entries.min()) < 0:
        return None
    return ((slots >= low) & (slots <= entries.max())).nonzero()[0]


class SharedWritePath(WritePath):
    """Readers get in between the pieces of a large write, and writers between its runs of them."""

    def store(self, rows: Any, batched: bool, with_priorities: bool) -> Any:
        space, store = _space_of(self.parts.storage), super().store
        with space:
            columns = self.parts.storage.current_columns()
            small = columns is not None and (
                not batched or columns.row_bytes * self.count(rows, True) <= PIECE_BYTES
            )
            if (small and not space.turn_taken) or space.depth > 1:
                return store(rows, batched, with_priorities)
        runs = None if small or not batched else self._split(rows, columns, with_priorities)
        with interrupts.deferred:
            if runs is None:
                with space.turn():
                    return store(rows, batched, with_priorities)
            indices = []
            for run in runs:
                with space.turn():
                    for piece in run:
                        interrupts.poll()
                        indices.append(store(piece, True, with_priorities))
                        space.let_others_in()
        return torch.cat(indices)

    def _split(
        self, data: Any, columns: Columns | None, with_priorities: bool
    ) -> Iterator[list[Any]] | None:
        """Cut a large batch into runs of pieces, having checked what the first would not show."""
        storage = self.parts.storage
        # A later piece could hold a value that a narrow dtype refuses, or not follow on.
        if type(data) is list or storage.keeps_rows_as != "columns" or storage.ragged:
            return None
        known = storage.known_leaves()
        data = as_tensordict(data, storage.ndim, known) if self.parts.labelled else data
        lead = leading_shape(data, storage.ndim)
        if lead[0] < 2 or not self.parts.writer.follows_ring:
            return None
        skip = RESERVED if storage.shows_index else ()
        root, found = flatten(data, len(lead), skip, Reading(known))
        if any(leaf.shape[: len(lead)] != lead for leaf in found.values()):
            return None
        arrays = (leaf for leaf in found.values() if isinstance(leaf, np.ndarray))
        if not all(is_text(leaf) for leaf in arrays if leaf.dtype == object):
            return None
        step = max(1, PIECE_BYTES * lead[0] // max(1, sum(leaf.nbytes for leaf in found.values())))
        if step >= lead[0]:
            return None
        if columns is not None:
            for path, leaf in zip(columns.schema.paths, columns.schema.leaves, strict=True):
                recast = path in found and found[path].dtype != leaf.dtype
                if recast and path not in storage.optional_keys:
                    conform(found[path], leaf, lead, CPU, path)
        if with_priorities:
            self.priorities.brought_by(data, math.prod(lead))
        schema = Schema(root)

        def piece(rows: slice) -> Any:
            if is_tensor_collection(data):
                return data[rows]
            return schema.build([found[path][rows] for path in schema.paths], (), None)

        return (
            [piece(slice(start, min(start + step, end))) for start in range(first, end, step)]
            for first, end in itertools.pairwise(self._breaks(found, lead[0], step))
        )

    def _breaks(self, found: dict[Path, Any], count: int, step: int) -> list[int]:
        """Return where, at most about every `step` rows, other writers would cut no episode."""
        wanted, parts = np.arange(step, count, step), self.parts
        if parts.storage.ndim > 1 or parts.views or parts.sampler.draw_traits.slices:
            wanted = wanted[:0]  # These have their own ideas of which rows belong together.
        elif isinstance(done := found.get(DONE), torch.Tensor) and done.numel():
            ends = np.flatnonzero(done.reshape(count, -1).bool().all(1).numpy(force=True)) + 1
            wanted = np.append(0, ends)[np.searchsorted(ends, wanted, "right")]
        return sorted({0, *wanted.tolist(), count})
