"""The buffer: writes go in through the writer, and batches come out through the sampler."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from torch.compiler import is_dynamo_compiling

from tensorreplay.buffers import metadata
from tensorreplay.buffers.access import pinned, transposed
from tensorreplay.buffers.extras import Extras
from tensorreplay.buffers.persistence import Persistence
from tensorreplay.buffers.prefetch import Ahead, defer
from tensorreplay.buffers.sharing import Sharing
from tensorreplay.buffers.wiring import SAMPLE_CALLS, SAMPLED_ROWS
from tensorreplay.checks import is_overridden, positive_int
from tensorreplay.samplers.base import Info
from tensorreplay.schema.batches import copy_row
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.schema.private_api import get_entry, set_flat_entries
from tensorreplay.storages import ListStorage, TensorStorage, indexing
from tensorreplay.storages.journal import LENGTH
from tensorreplay.storages.labels import GENERATION, INDEX

_WORTH_A_THREAD = 1 << 18
"""Bytes in a plain batch below which handing it to a thread costs more than copying it."""


@torch.compiler.disable
def eagerly(method: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `method` outside any compiled graph: kernels cannot be traced."""
    return method(*args, **kwargs)


class ReplayBuffer(Extras, Persistence, Sharing):
    """A replay buffer for tensors, TensorDicts, tensorclasses, pytrees or any objects.

    Args:
        storage: Holds the rows; `ListStorage(1000)` by default. Like `sampler` and `writer`,
            it may be given as a function that returns it.
        sampler: Chooses rows to read; uniformly by default.
        writer: Chooses slots to write; round robin by default.
        sample_unit: A view that runs first, such as `Sequence`.
        views: Read-time views, in order.
        collate_fn: Turns the rows that the storage returns into a batch.
        pin_memory: Returns batches in page-locked memory.
        prefetch: How many batches to prepare ahead on threads. Needs `batch_size`.
        transform: A callable for reads. Its `inv` method, if it has one, runs on writes.
        transform_factory: Returns the transform; implies `delayed_init`.
        batch_size: The batch size of iteration, and of `sample` without one.
        dim_extend: The dimension of `extend`'s data that counts rows.
        generator: The source of randomness; torch's global generator by default.
        shared: Lets other processes use this same buffer. See `share`.
        rate_limiter: Keeps sampling in step with writing.
        delayed_init: Makes the parts at first use.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
    >>> rb.extend({"x": torch.zeros(10, 3), "y": (torch.arange(10),)})
    tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 9])
    >>> len(rb), rb.sample()["x"].shape
    (10, torch.Size([4, 3]))
    """

    _warned_of_batch_size = False

    @property
    def write_count(self) -> int:
        """How many rows have been written through this buffer."""
        return self._writer._write_count

    def add(self, data: Any) -> Any:
        """Write one row, and return its index."""
        if is_dynamo_compiling():
            return eagerly(ReplayBuffer.add, self, data)
        if self._transform.writes:
            data = self._inverse_of_one(data)
        if data is None:
            return self._nothing()
        if self._gated:
            return self._gated_write(data, False, True)
        if not (self._prioritized or self._hears):
            return self._writer.add(data)
        return self._write(data, False, True)

    def _inverse_of_one(self, data: Any) -> Any:
        if self._is_tensordict or not is_tensor_collection(data):
            return self._transform.inv(data)
        data = self._transform.inv(data.unsqueeze(-1))  # Transforms expect a time dimension.
        return None if data is None else data.squeeze(-1)

    def extend(self, data: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        """Write a batch of rows, and return their indices. A refused write changes nothing.

        A list is a list of rows. A tuple or dict is a pytree of batched leaves.
        """
        if is_dynamo_compiling():
            return eagerly(ReplayBuffer.extend, self, data, update_priority=update_priority)
        if update_priority is not None and not self._is_tensordict:
            raise NotImplementedError(
                "update_priority needs the priority_key of a TensorDict buffer"
            )
        if self._transform.writes:
            data = self._transform.inv(data)
        if data is None:
            return self._nothing()
        if self._dim_extend:
            data = transposed(data, self._dim_extend)
        if self._gated:
            return self._gated_write(data, True, update_priority is not False)
        if not (self._prioritized or self._hears):
            return self._writer.extend(data)
        return self._write(data, True, update_priority is not False)

    def _write(self, data: Any, batched: bool, with_priorities: bool) -> Any:
        storage, priorities = self._storage, None
        with storage._lock:
            if with_priorities and self._prioritized and self._brings_priorities(data):
                rows = math.prod(leading_shape(data, storage.ndim - 1 + batched))
                priorities = self._given_priorities(data, rows)
            index: Any = self._writer.extend(data) if batched else self._writer.add(data)
            if self._hears:
                (self._sampler.extend if batched else self._sampler.add)(index)
            if priorities is not None:
                self._prioritize(index, priorities)
        return index

    def _brings_priorities(self, data: Any) -> bool:
        key = self.priority_key
        if type(data) is TensorDict or isinstance(data, TensorDictBase):
            return key is not None and get_entry(data, key) is not None
        return False

    def _nothing(self) -> torch.Tensor:
        return torch.zeros(0, self._storage.ndim, dtype=torch.int64)

    def empty(self, empty_write_count: bool = True) -> None:
        """Forget every row, and keep the allocation."""
        storage = self._storage
        with storage._lock:
            self._writer._empty(empty_write_count=empty_write_count)
            self._sampler._empty()
            storage._empty()
            if self._limiter is not None:
                self._limiter._empty()
            if storage._header[LENGTH]:  # A user's `_empty` that does not call ours.
                storage._journal.clear()

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Tell whether `sample` would succeed."""
        with self._storage._lock:
            return self.is_alive and self._may_sample(self._size_of(batch_size))

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """Return a batch that is the caller's own, and with `return_info` its metadata.

        With `wait`, first wait until there is one: TimeoutError after `timeout` seconds, and
        RuntimeError once `cancel_event` is set or the buffer is shut down.
        """
        if is_dynamo_compiling():
            waiting = {"wait": wait, "timeout": timeout, "cancel_event": cancel_event}
            return eagerly(ReplayBuffer.sample, self, batch_size, return_info, **waiting)
        size = self._batch_size
        if size is None or (batch_size is not None and batch_size != size):
            size = self._size_of(batch_size)
            self._warn_of_batch_size(size)
        if wait or self._gated or self._closed[0]:
            drawn = self._gated_sample(size, wait, timeout, cancel_event)
        else:
            drawn = self._sample(size) if self._prefetcher is None else self._next_batch(size)
            self._count(drawn[1])
        return drawn if return_info else drawn[0]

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

    def __iter__(self) -> Iterator[Any]:
        """Yield batches until the sampler's epoch ends, or for ever if it has none."""
        if self._batch_size is None:
            raise RuntimeError("iteration needs a batch_size, given to the buffer's constructor")
        if self._sampler.ran_out and not self._prefetcher:
            self._sampler.ran_out = False  # type: ignore[misc]
        while not self._sampler.ran_out or self._prefetcher:
            yield self.sample()

    def _size_of(self, batch_size: int | None) -> int:
        if batch_size is not None:
            return (
                batch_size
                if type(batch_size) is int and batch_size > 0
                else positive_int("batch_size", batch_size)
            )
        if self._batch_size is None:
            raise RuntimeError("batch_size not specified: give one here, or to the constructor")
        return self._batch_size

    def _warn_of_batch_size(self, size: int) -> None:
        if self._batch_size is not None and not self._warned_of_batch_size:
            self._warned_of_batch_size = True
            warnings.warn(
                f"Got conflicting batch_sizes: {self._batch_size} in the constructor and {size} in "
                "sample(). The one given to sample() is used.",
                stacklevel=3,
            )

    def _rows_in(self, info: Any) -> int:
        index = info[INDEX]
        return (index[0] if type(index) is tuple else index).numel()

    # A sample takes three steps. The first two run under the lock.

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
    return isinstance(carried, torch.Tensor) and torch.equal(carried.to(drawn.device), drawn)
