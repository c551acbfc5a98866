"""A buffer that comes with a `RateLimiter`."""

from __future__ import annotations

from typing import Any

from tensorreplay.buffers.base import ReplayBuffer
from tensorreplay.rate_limiter import RateLimiter


class RateLimitedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` with a `RateLimiter`, to which its own arguments go.

    As in TorchRL, `sample` only waits with `wait=True`, and otherwise raises a RuntimeError.

    >>> rb = RateLimitedReplayBuffer(samples_per_insert=2, batch_size=4)
    >>> _ = rb.extend(torch.zeros(2))
    >>> rb.sample().shape, rb.can_sample()
    (torch.Size([4]), False)
    """

    _limiter: RateLimiter

    def __init__(
        self,
        *,
        samples_per_insert: float,
        min_size: int = 1,
        tolerance: float | None = None,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> None:
        if samples_per_insert is None:
            raise TypeError("samples_per_insert must be a number, got None")
        limiter = RateLimiter(min_size, samples_per_insert, tolerance, timeout)
        limiter._always_waits = False
        super().__init__(rate_limiter=limiter, **kwargs)

    @property
    def samples_per_insert(self) -> float | None:
        """How many rows may be sampled per row written."""
        return self._limiter.samples_per_insert

    def stats(self) -> dict[str, Any]:
        """Return the buffer's counts, with the limiter's."""
        with self._storage._lock:
            return {**super().stats(), **self._limiter._stats()}
