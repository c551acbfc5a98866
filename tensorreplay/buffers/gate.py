"""Make samples wait for rows, and writes for a rate limiter. Polling survives any peer's death."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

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

    def __init__(
        self, parts: BufferParts, can_serve: Callable[[int], bool], buffer: Callable[[], Any]
    ) -> None:
        self._storage, self._limiter, self._sampler = parts.storage, parts.limiter, parts.sampler
        self._can_serve, self._buffer, self._closed = can_serve, buffer, parts.closed

    @property
    def current_port(self) -> Any:
        """The buffer's port now, which is another once it has been shared or taken back."""
        return self._buffer()._own_port

    def refuse_if_closed(self, action: str = "be sampled") -> None:
        """Raise once the buffer has been shut down."""
        if self._closed[0]:
            raise RuntimeError(f"A shut down replay buffer cannot {action}.")

    def allows(self, size: int) -> bool:
        """Tell whether a sample would get through. The caller holds the lock."""
        limiter, storage = self._limiter, self._storage
        if self._closed[0] or limiter is None:
            return not self._closed[0] and self._can_serve(size)
        if limiter.min_size > storage.max_size:
            raise ValueError(
                f"min_size is {limiter.min_size}, which a storage of {storage.max_size} rows "
                "never reaches"
            )
        return limiter.may_sample(size, len(storage), self._can_serve)

    def _is_short(self, size: int) -> bool:
        """Tell whether the sampler lacks the rows for a batch, or for any if `size` is 0."""
        try:
            return not self._can_serve(size or self._sampler.draw_traits.unit)
        except (LookupError, ValueError, RuntimeError):  # Which is for samplers to hear.
            return True

    def needs_rows(self) -> bool:
        """Tell whether there can be no sample before another write."""
        limiter, storage = self._limiter, self._storage
        with storage.mutex:
            if limiter is None:
                return self._is_short(0)
            return limiter.needs_rows(len(storage), self._is_short)

    def wait(
        self,
        attempt: Callable[[], bool],
        timeout: float | None,
        cancel: Event | None,
        before: Callable[[], object] = lambda: None,
    ) -> bool:
        """Call `attempt` under the lock until it succeeds. False on a timeout or `cancel`.

        `before` runs ahead of each, without the lock.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        nap = _SHORTEST_NAP
        while True:
            self.current_port.gate.refuse_if_closed("become sampleable, or be waited for")
            if cancel is not None and cancel.is_set():
                return False
            before()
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
    def admitting(self, rows: int, others: Sequence[Gate] = ()) -> Iterator[None]:
        """Wait until the limiter has room for a write, which the block makes. Put Ctrl-C off.

        The write also goes to the buffers of `others`, so it may not be kept from one in need.
        """
        limiter, storage, needed = self._limiter, self._storage, False
        if limiter is None:
            yield
            return

        def ask_others() -> None:
            nonlocal needed
            needed = any(other.needs_rows() for other in others)

        def attempt() -> bool:
            admitted = limiter.may_insert(rows, len(storage), self._is_short) or needed
            limiter.count_written(rows * admitted)
            return admitted

        with storage.mutex:
            admitted = attempt()
        if not (admitted or self.wait(attempt, limiter.timeout, None, ask_others)):
            raise TimeoutError(
                f"samplers made no room for {rows} rows in {limiter.timeout} seconds"
            )
        try:
            yield
        except BaseException:
            with atomic, storage.mutex:
                limiter.count_written(-rows)
            raise
