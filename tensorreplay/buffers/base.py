"""The buffer: writes go in through the writer, and batches come out through the sampler."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from tensorreplay.buffers.access import transposed
from tensorreplay.buffers.extras import Extras
from tensorreplay.buffers.outputs import Outputs, check_out, copy_into
from tensorreplay.buffers.persistence import Persistence
from tensorreplay.buffers.sharing import Sharing
from tensorreplay.checks import positive_int
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages.journal import LENGTH


class ReplayBuffer(Extras, Persistence, Sharing, Outputs):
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
            storage._settle()  # First, as a read-only storage refuses here.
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
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
        out: Any = None,
    ) -> Any:
        """Return a batch that is the caller's own, and with `return_info` its metadata.

        With `wait`, first wait until there is one: TimeoutError after `timeout` seconds, and
        RuntimeError once `cancel_event` is set or the buffer is shut down.

        `out` is an earlier sample to overwrite and return, which saves allocating one. Keys that
        were added to it are left as they are.
        With `include_info=False`, a TensorDict carries no metadata apart from its `index`.
        """
        size = self._batch_size
        if size is None or (batch_size is not None and batch_size != size):
            size = self._size_of(batch_size)
            self._warn_of_batch_size(size)
        if out is not None:
            check_out(out)
        if wait or self._gated or self._closed[0]:
            drawn = self._gated_sample(size, wait, timeout, cancel_event)
        else:
            if self._prefetcher is not None:
                drawn = self._next_batch(size)
            else:
                drawn = self._sample(size) if out is None else self._sample_into(out, size)
            self._count(drawn[1])
        if out is not None and drawn[0] is not out:
            drawn = copy_into(out, drawn[0]), drawn[1]
        if include_info is False:
            drawn = self._without_info(*drawn)
        return drawn if return_info else drawn[0]

    def sample_many(self, count: int, batch_size: int | None = None) -> list[Any]:
        """Return `count` batches, as that many calls of `sample` in a row would.

        Uniform and prioritized batches without transforms are drawn and copied in one go, so
        they are parts of the same arrays.
        """
        count, size = positive_int("count", count), self._size_of(batch_size)
        waits = self._gated or self._closed[0] or type(self).sample is not ReplayBuffer.sample
        batches = None if waits else self._sample_together(count, size)
        return batches or [self.sample(batch_size) for _ in range(count)]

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
