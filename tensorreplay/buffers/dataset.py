"""A buffer's batches as a dataset for `DataLoader` workers and torch.distributed ranks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from tensorreplay.arena import RandomStream
from tensorreplay.errors import LimitError

_MAX_WORKERS = 128


class ReplayBufferDataset(IterableDataset[Any]):
    """Yields a buffer's batches, at most `num_batches` per pass over all of a rank's workers.

    The buffer is shared if it can be, so workers see later writes. Every worker of every rank
    has its own random stream. With a sampler that has epochs, a pass is one epoch, dealt out
    batch by batch; ranks must hold equally many rows and use the same `seed`. With `drop_last`
    they also get equally many batches. Each pass is shuffled anew.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), batch_size=2)
    >>> _ = rb.extend(torch.zeros(8))
    >>> len(list(torch.utils.data.DataLoader(ReplayBufferDataset(rb, num_batches=3), None)))
    3
    """

    def __init__(
        self, replay_buffer: Any, *, num_batches: int | None = None, seed: int | None = None
    ) -> None:
        if replay_buffer.batch_size is None:
            raise RuntimeError("a dataset needs a batch_size, given to the buffer's constructor")
        if num_batches is not None and num_batches < 0:
            raise ValueError(f"num_batches must not be negative, got {num_batches}")
        self.replay_buffer, self.num_batches = replay_buffer, num_batches
        self._rank, self._ranks = _rank()
        if seed is None:
            seed = 0 if self._ranks > 1 else replay_buffer.sampler._stream.seed()
        self._seed = seed
        # Workers are copies, so each counts its passes where its successor will find them.
        self._passes = torch.zeros(_MAX_WORKERS + 1, _MAX_WORKERS, dtype=torch.int64, device="cpu")
        self._passes.share_memory_()
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            replay_buffer.share()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass the one numbered `epoch`, as when resuming."""
        self._passes.fill_(epoch)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        number, workers = (0, 0) if worker is None else (worker.id, worker.num_workers)
        if workers > _MAX_WORKERS:
            raise LimitError(f"{workers} workers are past the limit of {_MAX_WORKERS}")
        if self._ranks == 1:
            self._rank, self._ranks = _rank()
        epoch = int(self._passes[workers, number])
        self._passes[workers, number] += 1
        workers = max(1, workers)
        count = None if self.num_batches is None else len(range(number, self.num_batches, workers))
        if hasattr(self.replay_buffer.sampler, "drop_last"):
            return itertools.islice(self._epoch(epoch, number, workers), count)
        for _, part in self.replay_buffer._walk():
            if isinstance(part, RandomStream) and (worker is not None or self._ranks > 1):
                part._salt = hash((self._rank, 0 if worker is None else worker.seed)) % 2**63
        return itertools.islice(self.replay_buffer, count)

    def _epoch(self, epoch: int, number: int, workers: int) -> Iterator[Any]:
        """Every worker draws the same epoch with a sampler of its own, and reads its share."""
        buffer = self.replay_buffer
        storage, (args, kwargs) = buffer.storage, buffer.sampler._arguments
        sampler = type(buffer.sampler)(*args, **kwargs)
        sampler._rng = torch.Generator().manual_seed(hash((self._seed, epoch)) % 2**63)
        with storage._lock:
            sampler._attach(storage)
        for turn in itertools.count():
            with storage._lock:
                drawn = []
                while len(drawn) < self._ranks and not sampler.ran_out:
                    drawn.append(sampler.sample(storage, buffer.batch_size))
                if len(drawn) <= (self._ranks - 1 if sampler.drop_last else self._rank):
                    return
                if turn % workers != number:
                    continue
                info = buffer._expand(*drawn[self._rank])
                rows = buffer._fetch(info)
            yield buffer._finish(rows, info)[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.replay_buffer!r}, num_batches={self.num_batches})"


def _rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
