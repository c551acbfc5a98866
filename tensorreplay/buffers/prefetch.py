"""Prepare batches ahead on threads, repeatably.

Slots are always drawn on the caller's thread, so the random stream does not depend on timing.
Only copying, collating, transforms and pinning run in the background, on the caller's streams.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from tensorreplay import interrupts
from tensorreplay.arena import CPU
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.arena.locks import Mutex
from tensorreplay.journal import CLEARED, CLOCK, REMOVED
from tensorreplay.schema.streams import Streams, current_streams, hand_over, run_on
from tensorreplay.storages import Storage

Ticks = dict[int, int]
"""The clocks of some storages, by their ids."""


class Claim(NamedTuple):
    """A batch whose rows are fixed."""

    finish: Callable[[], tuple[Any, Any]]
    """Returns the batch and its info. It needs no lock."""
    rows: int
    storages: Sequence[Storage]
    still_holds: Callable[[], bool] = bool
    """Tells, after a removal, whether none of its rows was removed. By default it cannot."""
    ticks: Ticks | None = None
    """When it was drawn, if that was not just now."""


class _Queued(NamedTuple):
    batch: Future[tuple[Any, Any]]
    rows: int
    still_holds: Callable[[], bool]
    marks: list[tuple[Storage, int, int]]
    """When each storage had last been emptied at the draw, and how many rows were removed."""
    ticks: Ticks
    streams: Streams

    def result(self) -> tuple[Any, Any]:
        with interrupts.deferred:  # A future's own lock is not safe from Ctrl-C.
            _wait_for(self.batch)
            return hand_over(self.streams, self.batch.result())


def defer(storage: Storage, read: Callable[[], Any]) -> Callable[[], Any]:
    """Return a call that gives the result of `read` as of now. The caller holds the lock.

    The read happens at that call, or just before the storage's next write if that comes first.
    On a device it is queued at once, so that a write on any stream can be ordered after it.
    """
    outcome: list[Any] = [None, RuntimeError("the read of a prefetched batch was cut short")]

    def run() -> None:
        try:
            with interrupts.atomic, for_keeps():
                outcome[:] = read(), None
        except Exception as error:
            outcome[1] = error

    def result() -> Any:
        with storage.mutex:
            storage.run_early(run)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    if storage.grid.device == CPU:
        storage.before_next_write(run)
    else:
        run()
    return result


class Prefetcher:
    """A queue of up to `depth` batches. Its lock comes before any storage's."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._queue: collections.deque[_Queued] = collections.deque()
        self._mutex = Mutex(delays_forks=False)
        self._pool = ThreadPoolExecutor(depth, thread_name_prefix="tensorreplay-prefetch")

    def __len__(self) -> int:
        with self._mutex:
            self._drop_outdated()
            return len(self._queue)

    def take(
        self, draw: Callable[[], Claim], more: Callable[[], bool], count: Callable[[int], None]
    ) -> tuple[Any, Any]:
        """Return the oldest batch, having `count`ed its rows. Top up while `more` says to."""
        with self._mutex:
            self._drop_outdated()
            own = None if self._queue else draw()
            with interrupts.atomic, for_keeps():
                first = own or self._queue.popleft()
                count(first.rows)
                while len(self._queue) < self.depth and more():
                    try:
                        claim = draw()
                    except Exception:  # The caller meets it once the queue is empty.
                        break
                    streams = current_streams()
                    work = (
                        functools.partial(run_on, streams, claim.finish)
                        if streams
                        else claim.finish
                    )
                    self._push(self._pool.submit(work), claim, streams)
        return first.finish() if isinstance(first, Claim) else first.result()

    def ready(self) -> list[tuple[Any, Any]]:
        """Wait for the queued batches and return them. They stay queued."""
        with self._mutex:
            self._drop_outdated()
            return [queued.result() for queued in self._queue]

    def ticks(self, storages: Sequence[Storage]) -> list[list[int]]:
        """Return the clock of each storage at each queued draw, for a copy to drop the same."""
        with self._mutex:
            now = {id(storage): storage.journal.header[CLOCK] for storage in storages}
            return [[each.ticks.get(id(s), now[id(s)]) for s in storages] for each in self._queue]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let the threads finish, as they need the locks that a save holds, and start no others."""
        with self._mutex:
            for queued in self._queue:
                _wait_for(queued.batch)
            yield

    def refill(self, claims: Sequence[Claim] = ()) -> None:
        """Replace the queue with batches that are finished already."""
        with self._mutex:
            self._queue.clear()
            for claim in claims:
                future: Future[tuple[Any, Any]] = Future()
                future.set_result(claim.finish())
                self._push(future, claim, current_streams())

    def stop(self) -> None:
        """Drop the queue, and prepare no more."""
        self.depth = 0
        self.refill()

    def _push(self, batch: Future[tuple[Any, Any]], claim: Claim, streams: Streams) -> None:
        marks = [(s, s.journal.header[CLEARED], s.journal.tally(REMOVED)) for s in claim.storages]
        ticks = claim.ticks or {id(s): s.journal.header[CLOCK] for s in claim.storages}
        self._queue.append(_Queued(batch, claim.rows, claim.still_holds, marks, ticks, streams))

    def _drop_outdated(self) -> None:
        """Drop all batches after an `empty`, and after a removal those that it may concern."""
        for place in reversed(range(len(self._queue))):
            queued = self._queue[place]
            for storage, cleared, removed in queued.marks:
                if storage.journal.header[CLEARED] != cleared:
                    return self._queue.clear()
                if storage.journal.tally(REMOVED) != removed and not queued.still_holds():
                    del self._queue[place]
                    break


def _wait_for(future: Future[Any]) -> None:
    interrupts.wait(
        lambda seconds: future.done() or concurrent.futures.wait([future], seconds).done
    )
