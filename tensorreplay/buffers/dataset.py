"""A buffer's batches as a torch dataset, for workers and ranks."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from tensorreplay.arena import RandomStream
from tensorreplay.buffers.loaders import Passes, keep_batches_whole, send_local_classes
from tensorreplay.checks import positive_int
from tensorreplay.indexes.drawable import Drawable
from tensorreplay.indexes.draws import DrawCounts
from tensorreplay.storages import Storage
from tensorreplay.storages.base import lend_all, reads_slowly, storages_of
from tensorreplay.storages.dataset import ForWorkers


class ReplayBufferDataset(ForWorkers, IterableDataset[Any]):
    """Yields a buffer's batches, at most `num_batches` per pass over all of a rank's workers.

    When workers start, the buffer is shared if it can be, so they see later writes. Every worker
    of every rank has its own random stream, which `seed` fixes for each pass. With a sampler that
    has epochs, a pass is one epoch, dealt out batch by batch; ranks must hold the same rows and
    use the same `seed`. With `drop_last` they also get equally many batches. `rank` and
    `world_size` default to torch.distributed's.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), batch_size=2)
    >>> _ = rb.extend(torch.zeros(8))
    >>> len(list(torch.utils.data.DataLoader(ReplayBufferDataset(rb, num_batches=3), None)))
    3
    """

    def __init__(
        self,
        replay_buffer: Any,
        *,
        num_batches: int | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if replay_buffer.service_backend != "direct":
            raise NotImplementedError("a buffer on Ray is not a dataset: give workers a client()")
        if not (replay_buffer.batch_size or replay_buffer.sampler.draw_traits.most_rows):
            raise RuntimeError("a dataset requires the batch_size, in the buffer's constructor")
        if num_batches is not None and operator.index(num_batches) < 0:
            raise ValueError(f"num_batches must not be negative, got {num_batches}")
        self._place: tuple[int, int] | None = None
        if rank is not None or world_size is not None:
            if rank is None or world_size is None:
                raise ValueError("give both rank and world_size, or neither")
            if not 0 <= operator.index(rank) < positive_int("world_size", world_size):
                raise ValueError(f"rank {rank} is not one of {world_size} ranks")
            self._place = rank, world_size
        self.replay_buffer, self.num_batches = replay_buffer, num_batches
        self._seed = None if seed is None else operator.index(seed)
        self._own_seed = replay_buffer.sampler.random_stream.seed() if self._has_epochs else 0
        self._passes = Passes()

    @property
    def _has_epochs(self) -> bool:
        return self.replay_buffer.sampler.draw_traits.epochs

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass the one numbered `epoch`, as when resuming."""
        self._passes.set_next(epoch)

    def expect_workers(self) -> None:
        lend_all(self.replay_buffer, self._needs_sharing)
        send_local_classes(storages_of(self.replay_buffer))
        self._passes.expect_workers()

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            self.expect_workers()
        # A spawned worker is in no process group.
        return {**vars(self), "_place": self._place or _place_in_group()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(counts := state["_passes"], torch.Tensor):  # As earlier releases kept them.
            self._passes = Passes()
            self.set_epoch(int(counts.max()))

    def __iter__(self) -> Iterator[Any]:
        buffer, worker = self.replay_buffer, get_worker_info()
        number, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        epoch = self._passes.join()
        keep_batches_whole()
        if worker is not None:
            self._refuse_private_state()
            _stop_prefetching(buffer)  # The loader prefetches.
        rank, ranks = self._place or _place_in_group() or (0, 1)
        count = None if self.num_batches is None else len(range(number, self.num_batches, workers))
        if self._has_epochs:
            seed = self._seed if self._seed is not None else self._own_seed * (ranks == 1)
            twin = _with_own_epoch(buffer, hash((seed, epoch)) % 2**63)
            return itertools.islice(_dealt(twin, rank, ranks, number, workers), count)
        batches = _until_drained(buffer)
        if self._seed is not None:
            seed = hash((self._seed, epoch, rank, number)) % 2**63
            batches = _drawn_from(torch.Generator().manual_seed(seed), _streams(buffer), batches)
        elif worker is not None or ranks > 1:
            for stream in _streams(buffer):
                stream.salt = hash((epoch, rank, 0 if worker is None else worker.seed)) % 2**63
        return itertools.islice(batches, count)

    @property
    def _needs_sharing(self) -> bool:
        buffer = self.replay_buffer
        samplers = [buffer.sampler]
        if reads_slowly(buffer):  # One lock would cost more than a mix's drift between workers.
            own = (each for each in storages_of(buffer) if not each.member_storages)
            on_them = {id(listener.buffer) for each in own for listener in each.listeners}
            samplers = [part.sampler for _, part in buffer._walk() if id(part) in on_them]
        stateful = any(each.requires_shared_state for each in samplers) and not self._has_epochs
        return bool(stateful or buffer.rate_limiter is not None)

    def _refuse_private_state(self) -> None:
        shared = all(storage.is_shared for storage in storages_of(self.replay_buffer))
        if not shared and self._needs_sharing:
            raise RuntimeError(
                "workers must share the state of this buffer's sampler or rate limiter, but its "
                "storage cannot be shared. Use a LazyTensorStorage of tensors, or num_workers=0."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.replay_buffer!r}, num_batches={self.num_batches})"


def _place_in_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _stop_prefetching(buffer: Any) -> None:
    if (prefetcher := buffer._own_port.prefetcher) is not None:
        prefetcher.stop()


def _streams(buffer: Any) -> list[RandomStream]:
    return [part for _, part in buffer._walk() if isinstance(part, RandomStream)]


def _until_drained(buffer: Any) -> Iterator[Any]:
    try:
        yield from buffer
    except RuntimeError:
        if not buffer.sampler.ran_out:  # Else another worker took the last rows.
            raise


def _drawn_from(
    generator: torch.Generator, streams: list[RandomStream], batches: Iterator[Any]
) -> Iterator[Any]:
    """Yield batches that `generator` decides, and between them leave the streams as they were."""
    while True:
        before = [(stream.generator, stream.salt) for stream in streams]
        try:
            for stream in streams:
                stream.generator, stream.salt = generator, 0
            batch = next(batches)
        except StopIteration:
            return
        finally:
            for stream, own in zip(streams, before, strict=True):
                stream.generator, stream.salt = own
        yield batch


def _with_own_epoch(buffer: Any, seed: int) -> Any:
    """Return a buffer over the same rows, whose sampler starts the epoch that `seed` stands for."""
    parts = [part for _, part in buffer._walk()]
    kept: list[object] = [
        part for part in parts if isinstance(part, Storage) and not part.member_storages
    ]
    kept += [part for part in parts if isinstance(part, Drawable | DrawCounts)]
    kept += [buffer._arena, buffer.rate_limiter, buffer.transform]
    twin = copy.deepcopy(buffer, {id(each): each for each in kept})
    _stop_prefetching(twin)
    twin.sampler._empty()
    generator = torch.Generator().manual_seed(seed)
    for stream in _streams(twin):
        stream.generator, stream.salt = generator, 0
    return twin


def _dealt(twin: Any, rank: int, ranks: int, worker: int, workers: int) -> Iterator[Any]:
    """Everyone draws the whole epoch, a batch for each rank in turn, and reads their own share."""
    sampler, storage = twin.sampler, twin.storage
    for turn in itertools.count():
        own: list[Any] = []
        for other in range(ranks):
            if sampler.ran_out:
                yield from () if getattr(sampler, "drop_last", False) else own
                return
            if other == rank and turn % workers == worker:
                own.append(twin.sample())
            else:
                with storage.mutex:
                    sampler.sample(storage, twin.batch_size or sampler.draw_traits.most_rows)
        yield from own
