"""The three steps of a sample: draw, fetch and finish."""

from __future__ import annotations

import functools
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from tensorreplay.buffers import metadata
from tensorreplay.buffers.access import Access, pinned
from tensorreplay.buffers.prefetch import Ahead, defer
from tensorreplay.buffers.wiring import SAMPLE_CALLS, SAMPLED_ROWS
from tensorreplay.checks import is_overridden
from tensorreplay.samplers.base import Info
from tensorreplay.schema.batches import copy_row
from tensorreplay.schema.private_api import set_flat_entries, set_nested_entries
from tensorreplay.storages import ListStorage, TensorStorage, indexing
from tensorreplay.storages.labels import GENERATION, INDEX

_WORTH_A_THREAD = 1 << 18
"""Bytes in a plain batch below which handing it to a thread costs more than copying it."""


class Reading(Access):
    """How a buffer makes a batch. Drawing and fetching run under the storage's lock."""

    def _next_batch(self, size: int) -> tuple[Any, Any]:
        prefetcher, sampler = self._prefetcher, self._sampler
        if prefetcher is None or size != self._batch_size or not self._worth_prefetching(size):
            return self._sample(size)
        return prefetcher.take(lambda: self._draw_ahead(size), lambda: not sampler.ran_out)

    def _count(self, info: Any) -> int:
        counts, rows = self._counts, self._rows_in(info)
        counts[SAMPLE_CALLS] += 1
        counts[SAMPLED_ROWS] += rows
        return rows

    def _rows_in(self, info: Any) -> int:
        index = info[INDEX]
        return (index[0] if type(index) is tuple else index).numel()

    def _sample(self, batch_size: int) -> tuple[Any, Any]:
        with self._storage._lock:
            info = self._draw(batch_size)
            rows = self._fetch(info)
        return self._finish(rows, info)

    def _draw(self, batch_size: int, generations: bool = False) -> Info:
        """Choose the rows. Returns their metadata, with the `index`."""
        index, info = self._sampler.sample(self._storage, batch_size)
        return self._expand(index, info, generations)

    def _expand(self, index: Any, info: Info, generations: bool = False) -> Info:
        storage, sampler = self._storage, self._sampler
        if not self._own_draws:
            index, info = _owned(index), dict(info)
        for view in self._views:
            index, info = view.expand(index, info, storage)
        info[INDEX] = index
        if generations or sampler._needs_generations or self._writer.tracks_generations:
            slots = storage._slots_of(index) if self._own_draws else self._checked_slots(index)
            info[GENERATION] = storage._journal.generations(slots)
        return info

    def _checked_slots(self, index: Any) -> torch.Tensor:
        shape = self._storage._live_shape()
        return torch.from_numpy(indexing.resolve(index, shape, shape[0]))

    def _fetch(self, info: Info, label: bool | None = None) -> Any:
        """Copy the drawn rows out of the storage. `label` says whether they must show `index`."""
        storage, index, dims = self._storage, info[INDEX], self._sampler._batch_dims
        if dims > 1 and index[0].ndim > 1:  # Read flat; `_finish` gives the batch its shape.
            flat = metadata.reshaped(info, dims, (index[0].numel(),))
            rows = self._fetch(flat, label)
            info.clear()
            info.update(metadata.reshaped(flat, 1, index[0].shape))
            return rows
        if self._own_reads:
            if label is None:
                seen = self._collate_fn is not None or bool(self._transform.reads)
                label = seen or not self._is_tensordict
            rows = storage._gather(index, label)
            if self._collate_fn is not None and storage._collate is not None:
                rows = copy_row(rows)
        else:
            rows = storage.get(index)
            if isinstance(storage, ListStorage):
                rows = copy_row(rows)
        if self._views:
            rows = self._collate(rows)
            for view in self._views:
                rows = view.apply(rows, index, info, storage)
        return rows

    def _finish(self, rows: Any, info: Info) -> tuple[Any, Info]:
        """Collate, transform, attach the metadata, and pin."""
        if self._plain and not self._transform.reads and set_flat_entries(rows, info):
            return rows, info
        if self._bare and not self._transform.reads and set_nested_entries(rows, info):
            return rows, info
        batch = rows if self._views else self._collate(rows)
        if self._sampler._batch_dims > 1:
            batch = self._sampler._shaped(batch, info[INDEX][0].shape)
        places = None
        if self._transform.reads:
            labelled = self._is_tensordict and isinstance(batch, TensorDictBase)
            before = batch.batch_size if labelled else None
            batch = self._transform(batch)
            if before is not None and isinstance(batch, TensorDictBase):
                places = self._trace(batch, info, before)
        if self._is_tensordict:
            self._attach_info(batch, info, places)
        return pinned((batch, info)) if self._pin_memory else (batch, info)

    def _trace(self, batch: TensorDictBase, info: Info, before: torch.Size) -> Any:
        storage = self._storage
        drawn, after = storage._slots_of(info[INDEX]), batch.batch_size
        carried: Any = batch.get(INDEX, None)
        if (
            isinstance(carried, torch.Tensor)
            and carried.shape == (*after, storage.ndim)
            and storage.ndim > 1
        ):
            carried = storage._slots_of(carried)
        if before == after and (carried is None or (len(after) == 1 and _same(carried, drawn))):
            return None
        drawn = drawn if self._sampler._batch_dims > 1 else drawn.reshape(-1)
        return metadata.trace(drawn, carried, before, after)

    def _attach_info(self, batch: Any, info: Info, places: torch.Tensor | None) -> None:
        if type(batch) is TensorDict or isinstance(batch, TensorDictBase):
            metadata.attach(batch, info, places, self._sampler._batch_dims)
        elif not is_tensor_collection(batch):
            raise RuntimeError(
                f"{type(self).__name__} puts metadata in its samples, and cannot in a "
                f"{type(batch).__name__}. Use a ReplayBuffer with return_info=True."
            )

    def _worth_prefetching(self, batch_size: int) -> bool:
        storage = self._storage
        if self._prefetcher or not isinstance(storage, TensorStorage) or storage._columns is None:
            return True
        plain = self._own_reads and not (self._views or self._transform.reads or self._collate_fn)
        small = storage._columns.row_bytes * batch_size < _WORTH_A_THREAD
        return self._pin_memory or not (plain and small)

    def _draw_ahead(self, batch_size: int) -> Ahead:
        storage = self._storage
        if is_overridden(self, "_sample"):
            return Ahead(functools.partial(self._sample, batch_size), [storage])
        with storage._lock:
            info = self._draw(batch_size)
            rows = defer(storage, functools.partial(self._fetch, info))
        return Ahead(lambda: self._finish(rows(), info), [storage])


def _owned(index: Any) -> Any:
    """Copy an index from a user's sampler into tensors, as it may be a view of their state."""
    if isinstance(index, tuple):
        return tuple(map(_owned, index))
    if isinstance(index, torch.Tensor):
        return index.clone()
    return torch.tensor(indexing.as_array(index))


def _same(carried: Any, drawn: torch.Tensor) -> bool:
    """Tell whether both are on the host and equal. Elsewhere, asking would wait for the device."""
    on_host = isinstance(carried, torch.Tensor) and carried.is_cpu and drawn.is_cpu
    return on_host and torch.equal(carried, drawn)
