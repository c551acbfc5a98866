"""Use a buffer from several processes, and wait on it."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, ClassVar, Self

from tensorreplay.arena import shared as shared_arena
from tensorreplay.buffers import pieces, unlocked
from tensorreplay.buffers.reading import Reading
from tensorreplay.checks import positive_int
from tensorreplay.rate_limiter import RateLimiter, check_timeout
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.storages import Storage

if TYPE_CHECKING:
    from tensorreplay.buffers.dataset import ReplayBufferDataset

_SHORTEST_NAP, _LONGEST_NAP = 5e-5, 5e-3


class Sharing(Reading):
    """Part of `ReplayBuffer`."""

    _caches: ClassVar[tuple[str, ...]] = ("_unlocked",)

    if TYPE_CHECKING:

        def can_sample(self, batch_size: int | None = None) -> bool: ...
        def _size_of(self, batch_size: int | None) -> int: ...

    def _bind(self) -> None:
        super()._bind()
        self._unlocked = self.initialized and unlocked.suits(self)

    def share(self, shared: bool = True) -> Self:
        """Move all state into shared memory, for the processes that this buffer is then given to.

        Other buffers on the same storage move with it. Sharing cannot be undone.
        """
        if not shared:
            if self.shared:
                raise ValueError("sharing cannot be undone; copy.deepcopy gives a private buffer")
            return self
        storages = [part for _, part in self._walk() if isinstance(part, Storage)]
        for storage in storages:
            storage._check_shareable()
        for storage in storages:
            storage._share()
        self._join()
        return self

    def _join(self) -> None:
        """Move the parts that are still private to where the storage is."""
        space = self._storage._lock
        with space:
            for _, part in self._walk():
                if not isinstance(part._arena.memory, shared_arena.Shared):
                    shared_arena.share(part, space)
            for transform in self._transform:
                if callable(getattr(transform, "share_memory_", None)):
                    transform.share_memory_()
            self.shared = self._gated = True

    @property
    def _shared_but_delayed(self) -> bool:
        """Whether a hand-over must end a `delayed_init`, lest each process build its own parts."""
        pending = vars(self).get("_pending")
        if pending is None:
            return False
        storage = pending["storage"]
        return self.shared or any(getattr(storage, name, None) for name in ("shared_init", "_undo"))

    def _forked(self, child: bool) -> None:
        if not child and self._shared_but_delayed:
            self._init()
            for _, part in self._walk():  # These were made too late to hear of the fork.
                part._forked(child)
        super()._forked(child)

    def __getstate__(self) -> dict[str, Any]:
        if self._shared_but_delayed:
            self._init()
        if get_spawning_popen() is not None and self.initialized and not self.shared:
            try:  # As with TorchRL, a new process sees the same rows where that is possible.
                self.share()
            except (TypeError, ValueError, NotImplementedError):
                return super().__getstate__()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.initialized:
            self.shared = isinstance(self._arena.memory, shared_arena.Shared)

    def as_dataset(self, *, num_batches: int | None = None) -> ReplayBufferDataset:
        """Return this buffer's batches as a dataset, for a `DataLoader` with `batch_size=None`."""
        from tensorreplay.buffers.dataset import ReplayBufferDataset

        return ReplayBufferDataset(self, num_batches=num_batches)

    @property
    def rate_limiter(self) -> RateLimiter | None:
        """What keeps sampling in step with writing, if anything does."""
        return self._limiter

    @property
    def is_alive(self) -> bool:
        """Whether `shutdown` has not been called."""
        return not self._closed[0]

    def start(self) -> Self:
        """Return the buffer, which needs no starting."""
        self._refuse_if_closed()
        return self

    def shutdown(self, timeout: float | None = None) -> None:
        """End all sampling and all waiting, in every process. This never waits itself."""
        check_timeout(timeout)
        self._closed[0] = 1

    def _refuse_if_closed(self) -> None:
        if self._closed[0]:
            raise RuntimeError("the replay buffer has been shut down")

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Wait until a batch of `min_items` can be drawn. False on a timeout or `cancel_event`."""
        size = self._size_of(None) if min_items is None else positive_int("min_items", min_items)
        return self._wait(lambda: self.can_sample(size), check_timeout(timeout), cancel_event)

    def _wait(self, attempt: Callable[[], bool], timeout: float | None, cancel_event: Any) -> bool:
        """Call `attempt` under the lock until it succeeds. Polling survives any peer's death."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        nap = _SHORTEST_NAP
        while True:
            self._refuse_if_closed()
            if cancel_event is not None and cancel_event.is_set():
                return False
            with self._storage._lock:
                if attempt():
                    return True
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            time.sleep(min(nap, left))
            nap = min(2 * nap, _LONGEST_NAP)

    def _may_sample(self, size: int) -> bool:
        limiter, storage = self._limiter, self._storage
        if limiter is not None:
            if limiter.min_size > storage.max_size:
                raise ValueError(
                    f"min_size is {limiter.min_size}, which a storage of {storage.max_size} rows "
                    "never reaches"
                )
            if not limiter._may_sample(size, len(storage)):
                return False
        return self._sampler.can_sample(storage, size)

    def _gated_sample(
        self, size: int, wait: bool, timeout: float | None, cancel_event: Any
    ) -> tuple[Any, Any]:
        self._refuse_if_closed()
        limiter, lock, rows = self._limiter, self._storage._lock, 0
        if limiter is not None or (wait and not self._prefetcher):
            finish = self._admit_sample(size, wait, check_timeout(timeout), cancel_event)
        elif self._unlocked and (drawn := unlocked.sample(self, size)):
            return drawn
        elif pieces.is_large(self, size):
            finish = functools.partial(pieces.sample, self, size)
        elif self._plain and self._prefetcher is None and not self._transform.reads:
            with lock:  # Nothing slow follows the copy, so one hold serves for the count too.
                drawn = self._sample(size)
                self._count(drawn[1])
            return drawn
        else:
            finish = functools.partial(self._next_batch, size)
        try:
            drawn = finish()
            with lock:
                rows = self._count(drawn[1])
        finally:
            if limiter is not None and rows < size:
                with lock:
                    limiter._sampled(rows - size)
        return drawn

    def _admit_sample(
        self, size: int, wait: bool, timeout: float | None, cancel_event: Any
    ) -> Callable[[], tuple[Any, Any]]:
        """Wait for a batch and claim it, before another reader can. Returns what finishes it."""
        limiter, attempts = self._limiter, 0
        if limiter is not None:
            wait = wait or limiter._always_waits
            timeout = limiter.timeout if timeout is None else timeout
        finish: Callable[[], tuple[Any, Any]] = functools.partial(self._next_batch, size)

        def attempt() -> bool:
            nonlocal attempts, finish
            attempts += 1
            if not self.can_sample(size):
                if limiter is not None and wait and attempts == 1:
                    limiter._waited()
                return False
            if pieces.is_large(self, size):
                finish = functools.partial(pieces.sample, self, size)
            elif self._prefetcher is None:
                finish = self._draw_ahead(size).finish
            if limiter is not None:
                limiter._sampled(size)
            return True

        if self._wait(attempt, timeout if wait else 0.0, cancel_event):
            return finish
        if cancel_event is not None and cancel_event.is_set():
            raise RuntimeError("sampling was cancelled")
        if not wait:
            raise RuntimeError(
                f"the rate limit does not allow {size} rows yet. Pass wait=True to wait."
            )
        raise TimeoutError(f"no batch of {size} rows could be sampled within {timeout} seconds")

    def _gated_write(self, data: Any, batched: bool, with_priorities: bool) -> Any:
        limiter, storage = self._limiter, self._storage
        if limiter is None:
            return pieces.write(self, data, batched, with_priorities)
        rows = math.prod(leading_shape(data, storage.ndim - 1 + batched))

        def attempt() -> bool:
            admitted = limiter._may_insert(rows, len(storage))
            limiter._inserted(rows * admitted)
            return admitted

        with storage._lock:
            admitted = attempt()
        if not (admitted or self._wait(attempt, limiter.timeout, None)):
            raise TimeoutError(
                f"samplers made no room for {rows} rows in {limiter.timeout} seconds"
            )
        try:
            return pieces.write(self, data, batched, with_priorities)
        except BaseException:
            with storage._lock:
                limiter._inserted(-rows)
            raise
