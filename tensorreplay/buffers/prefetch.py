"""Prepare batches ahead on threads, repeatably.

Slots are always drawn on the caller's thread, so the random stream does not depend on timing.
Only copying, collating, transforms and pinning run in the background.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from tensorreplay.storages import Storage
from tensorreplay.storages.journal import CLEARED


class Ahead(NamedTuple):
    """A batch whose slots are drawn."""

    finish: Callable[[], tuple[Any, Any]]
    """Returns the batch and its info."""
    storages: Sequence[Storage]


def defer(storage: Storage, read: Callable[[], Any]) -> Callable[[], Any]:
    """Return a call that gives the result of `read` as of now. The caller holds the lock.

    The read happens at that call, or just before the storage's next write if that comes first.
    """
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(read())
        except Exception as error:
            outcome.set_exception(error)

    def result() -> Any:
        with storage._lock:
            if run in storage._deferred:
                storage._deferred.remove(run)
                run()
        return outcome.result()

    if storage._undo is None:
        storage._deferred.append(run)
    else:  # Other processes write without telling us.
        run()
    return result


class Prefetcher:
    """A queue of up to `depth` batches."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._queue: collections.deque[tuple[Future[Any], list[tuple[Storage, int]]]]
        self._queue = collections.deque()
        self._lock = threading.RLock()
        self._pool = ThreadPoolExecutor(depth, thread_name_prefix="tensorreplay-prefetch")

    def __len__(self) -> int:
        with self._lock:
            self._drop_emptied()
            return len(self._queue)

    def take(self, draw: Callable[[], Ahead], more: Callable[[], bool]) -> tuple[Any, Any]:
        """Return the oldest batch, and top the queue up while `more` says to."""
        with self._lock:
            self._drop_emptied()
            finish = self._queue.popleft()[0].result if self._queue else draw().finish
            while len(self._queue) < self.depth and more():
                try:
                    ahead = draw()
                except Exception:  # The caller meets it once the queue is empty.
                    break
                self._push(self._pool.submit(ahead.finish), ahead.storages)
        return finish()

    def ready(self) -> list[tuple[Any, Any]]:
        """Wait for the queued batches and return them. They stay queued."""
        with self._lock:
            self._drop_emptied()
            return [future.result() for future, _ in self._queue]

    def refill(self, batches: Sequence[tuple[Any, Any]], storages: Sequence[Storage]) -> None:
        """Replace the queue with finished `batches` of rows from `storages`."""
        with self._lock:
            self._queue.clear()
            for batch in batches:
                future: Future[Any] = Future()
                future.set_result(batch)
                self._push(future, storages)

    def _push(self, future: Future[Any], storages: Sequence[Storage]) -> None:
        self._queue.append((future, [(storage, storage._header[CLEARED]) for storage in storages]))

    def _drop_emptied(self) -> None:
        for _, ticks in self._queue:
            if any(storage._header[CLEARED] != tick for storage, tick in ticks):
                self._queue.clear()
                return
