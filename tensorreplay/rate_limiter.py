"""Keep sampling in step with writing."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

from tensorreplay.arena import Part, Role
from tensorreplay.checks import non_negative, positive_int

_INSERTED, _SAMPLED, _WAITS, _BATCH = range(4)


class RateLimiter(Part):
    """Makes `sample` wait for rows, and with a `tolerance` makes writes wait for samples.

    Nothing is sampled until `min_size` rows are stored. With `samples_per_insert` alone, rows
    sampled never exceed that many per row written. With a `tolerance` too, they stay within it
    of `samples_per_insert` times the rows written after the first `min_size`, except that a write
    never waits while the sampler has no batch to serve. A wait ends in a TimeoutError after
    `timeout` seconds, or in a RuntimeError when the buffer is shut down.

    >>> rb = ReplayBuffer(rate_limiter=RateLimiter(min_size=2, samples_per_insert=1, timeout=0))
    >>> _ = rb.extend(torch.zeros(3))
    >>> rb.sample(2).shape, rb.can_sample(2)
    (torch.Size([2]), False)
    """

    _caches = ("_counts", "_starved")
    _renamed: ClassVar[dict[str, str]] = {"_always_waits": "always_waits"}
    always_waits = True
    """Whether `sample` waits without being asked to."""

    def __init__(
        self,
        min_size: int = 1,
        samples_per_insert: float | None = None,
        tolerance: float | None = None,
        timeout: float | None = None,
    ) -> None:
        self.min_size = positive_int("min_size", min_size)
        if samples_per_insert is not None:
            if isinstance(samples_per_insert, bool) or not isinstance(
                samples_per_insert, numbers.Real
            ):
                raise TypeError(f"samples_per_insert must be a number, got {samples_per_insert!r}")
            if not 0 < samples_per_insert < math.inf:
                raise ValueError(
                    f"samples_per_insert must be finite and positive, got {samples_per_insert}"
                )
        elif tolerance is not None:
            raise ValueError("a tolerance needs samples_per_insert")
        self.samples_per_insert = None if samples_per_insert is None else float(samples_per_insert)
        self.tolerance = None if tolerance is None else non_negative("tolerance", tolerance)
        self.timeout = check_timeout(timeout)
        self._bind()

    def _bind(self) -> None:
        self._counts = self._arena.counters("counts", 4)
        self._starved = self._arena.counters("starved", 1, role=Role.DERIVED)
        """Whether a reader, whose sampler writers may lack, found no batch since the last write."""

    @property
    def sample_budget(self) -> float:
        """How many more rows may be sampled before another write."""
        if self.samples_per_insert is None:
            return math.inf
        inserted, slack = self._counts[_INSERTED], 0.0
        if self.tolerance is not None:
            inserted, slack = inserted - self.min_size, self.tolerance
        return math.floor(inserted * self.samples_per_insert + slack) - self._counts[_SAMPLED]

    # The buffer calls what follows under its lock.

    def may_sample(self, rows: int, stored: int, can_serve: Callable[[int], bool]) -> bool:
        self._check_room(0, rows)
        self._counts[_BATCH] = rows
        if stored < self.min_size or self.sample_budget < rows:
            return False
        if not (served := can_serve(rows)):
            self._starved[0] = 1
        return served

    def may_insert(self, rows: int, stored: int, is_short: Callable[[int], bool]) -> bool:
        if self.tolerance is None or self.samples_per_insert is None or stored < self.min_size:
            return True
        if self.sample_budget + rows * self.samples_per_insert <= 2 * self.tolerance:
            return True
        self._check_room(rows, self._counts[_BATCH])
        return self.needs_rows(stored, is_short)

    def needs_rows(self, stored: int, is_short: Callable[[int], bool]) -> bool:
        """Tell whether the batch that was last asked for cannot be had before another write."""
        batch = self._counts[_BATCH]
        early = stored < self.min_size or self.sample_budget < max(1, batch)
        return early or bool(self._starved[0]) or is_short(batch)

    def _check_room(self, written: int, sampled: int) -> None:
        """Refuse sizes with which writers and samplers could wait for each other for ever."""
        if self.tolerance is not None and self.samples_per_insert is not None:
            needed = (written * self.samples_per_insert + max(sampled, 1) - 1) / 2
            if needed > self.tolerance:
                raise ValueError(
                    f"writes of {written} rows and samples of {sampled} need a tolerance of at "
                    f"least {needed}, but it is {self.tolerance}"
                )

    def count_written(self, rows: int) -> None:
        self._counts[_INSERTED] += rows
        if rows > 0:
            self._starved[0] = 0

    def count_sampled(self, rows: int) -> None:
        self._counts[_SAMPLED] += rows

    def count_wait(self) -> None:
        self._counts[_WAITS] += 1

    def _empty(self) -> None:
        self._counts[_INSERTED] = self._counts[_SAMPLED] = 0

    def stats(self) -> dict[str, Any]:
        inserted, sampled, waits = self._counts[:3]
        return {
            "target_samples_per_insert": self.samples_per_insert,
            "samples_per_insert": sampled / inserted if inserted else 0.0,
            "sample_budget": self.sample_budget,
            "reserved_samples": 0,
            "sample_wait_count": waits,
        }

    def __repr__(self) -> str:
        ratio = f"samples_per_insert={self.samples_per_insert}, tolerance={self.tolerance}"
        return f"{type(self).__name__}(min_size={self.min_size}, {ratio})"


def check_timeout(timeout: Any) -> float | None:
    """Return `timeout` as seconds, or None for no limit."""
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, got {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must not be negative, got {timeout}")
    return float(timeout)
