"""Make samples wait for rows, and writes for a rate limiter. Polling survives any peer's death."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from tensorreplay.buffers.parts import BufferParts
from tensorreplay.buffers.prefetch import Claim
from tensorreplay.buffers.reads import Reads, Sample
from tensorreplay.interrupts import atomic, interruptible

_SHORTEST_NAP, _LONGEST_NAP = 5e-5, 5e-3


class Event(Protocol):
    """An event of `threading` or `multiprocessing`."""

    def is_set(self) -> bool: ...


class Gate:
    """Only calls that wait, and those of a buffer with a limiter, come through here."""

    def __init__(self, parts: BufferParts) -> None:
        self._storage, self._limiter, self._closed = parts.storage, parts.limiter, parts.closed

    def refuse_if_closed(self) -> None:
        """Raise once the buffer has been shut down."""
        if self._closed[0]:
            raise RuntimeError("the replay buffer has been shut down")

    def allows(self, size: int) -> bool:
        """Tell whether a sample would get through. The caller holds the lock."""
        limiter, storage = self._limiter, self._storage
        if self._closed[0] or limiter is None:
            return not self._closed[0]
        if limiter.min_size > storage.max_size:
            raise ValueError(
                f"min_size is {limiter.min_size}, which a storage of {storage.max_size} rows "
                "never reaches"
            )
        return limiter.may_sample(size, len(storage))

    def wait(
        self, attempt: Callable[[], bool], timeout: float | None, cancel: Event | None
    ) -> bool:
        """Call `attempt` under the lock until it succeeds. False on a timeout or `cancel`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        nap = _SHORTEST_NAP
        while True:
            self.refuse_if_closed()
            if cancel is not None and cancel.is_set():
                return False
            with self._storage.mutex:
                if attempt():
                    return True
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            with interruptible():
                time.sleep(min(nap, left))
            nap = min(2 * nap, _LONGEST_NAP)

    def sample(
        self,
        reads: Reads,
        size: int,
        can_sample: Callable[[int], bool],
        wait: bool,
        timeout: float | None,
        cancel: Event | None,
    ) -> Sample:
        """Wait for a batch, and claim it before another reader can."""
        limiter, attempts, claims = self._limiter, 0, list[Claim]()
        if limiter is not None:
            wait = wait or limiter.always_waits
            timeout = limiter.timeout if timeout is None else timeout

        def attempt() -> bool:
            nonlocal attempts
            attempts += 1
            if can_sample(size):
                with atomic:  # Even a user's view must not come between the draw and its count.
                    claims.append(reads.claim(size, False))
                    self._count(reads, claims[0].rows, size, 1)
            elif limiter is not None and wait and attempts == 1:
                limiter.count_wait()
            return bool(claims)

        if not self.wait(attempt, timeout if wait else 0.0, cancel):
            if cancel is not None and cancel.is_set():
                raise RuntimeError("sampling was cancelled")
            if not wait:
                raise RuntimeError(
                    f"the rate limit does not allow {size} rows yet. Pass wait=True to wait."
                )
            raise TimeoutError(f"no batch of {size} rows could be sampled within {timeout} seconds")
        try:
            return claims[0].finish()
        except Exception:
            with self._storage.mutex:
                self._count(reads, claims[0].rows, size, -1)
            raise

    def _count(self, reads: Reads, rows: int, size: int, sign: int) -> None:
        reads.count(sign * rows, sign)
        if self._limiter is not None:  # The rows that a view adds to each drawn one are free.
            self._limiter.count_sampled(sign * min(rows, size))

    @contextlib.contextmanager
    def admitting(self, rows: int) -> Iterator[None]:
        """Wait until the limiter has room for a write, which the block makes. Put Ctrl-C off."""
        limiter, storage = self._limiter, self._storage
        assert limiter is not None

        def attempt() -> bool:
            admitted = limiter.may_insert(rows, len(storage))
            limiter.count_written(rows * admitted)
            return admitted

        with storage.mutex:
            admitted = attempt()
        if not (admitted or self.wait(attempt, limiter.timeout, None)):
            raise TimeoutError(
                f"samplers made no room for {rows} rows in {limiter.timeout} seconds"
            )
        try:
            yield
        except BaseException:
            with atomic, storage.mutex:
                limiter.count_written(-rows)
            raise
