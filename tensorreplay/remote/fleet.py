"""One process's requests to all shards, and its knowledge of which of them are alive."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from tensorreplay.remote import runtime
from tensorreplay.remote.link import Link, ShardError
from tensorreplay.remote.shard import Status

Requests = dict[int, tuple[Any, ...]]
"""For each shard that is asked: the request's name, then its arguments."""
_PROBE_SECONDS = 0.25


class Fleet:
    """Sends requests side by side. A shard that fails is left out until it answers a probe."""

    def __init__(self, links: Sequence[Link], timeout: float | None) -> None:
        self.links, self.timeout = list(links), timeout
        self.statuses: dict[int, Status] = {}
        self.dead: dict[int, str] = {}
        """Why each shard is left out."""
        self._probes: dict[int, tuple[Any, float]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Fleet, (self.links, self.timeout)

    def alive(self) -> list[int]:
        """Return the shards in use, having taken back those that answered. There may be none."""
        for shard in list(self.dead):
            self._probe(shard)
        return [shard for shard in range(len(self.links)) if shard not in self.dead]

    def usable(self) -> list[int]:
        """Like `alive`, but if there is none, ask again at once, and then give up."""
        alive = self.alive() or list(self.ask(self.each(range(len(self.links)), "ready")))
        if not alive:
            raise ShardError(f"no shard is alive: {self._reasons()}")
        return alive

    @staticmethod
    def each(shards: Iterable[int], *request: Any) -> Requests:
        return dict.fromkeys(shards, request)

    def send(self, requests: Requests, changes: bool = False) -> dict[int, Any]:
        """Start requests. `changes` says that they leave something to checkpoint."""
        highest = max((status.highest for status in self.statuses.values()), default=0.0)
        sent = {}
        for shard, request in requests.items():
            try:
                sent[shard] = self.links[shard].send("tracked", highest, changes, *request)
            except ShardError as error:
                self._lose(shard, error)
        return sent

    def receive(self, sent: dict[int, Any]) -> dict[int, Any]:
        """Return the results of the shards that answer. Raise the first error of any."""
        deadline = None if self.timeout is None else time.monotonic() + self.timeout
        results, errors = {}, []
        for shard, reference in sent.items():
            left = None if deadline is None else max(deadline - time.monotonic(), 0.01)
            try:
                status, results[shard] = self.links[shard].receive(reference, left)
            except ShardError as error:
                self._lose(shard, error)
            except Exception as error:
                errors.append(error)
            else:
                self._hear(shard, Status(*status))
        if errors:
            raise errors[0]
        return results

    def ask(self, requests: Requests, changes: bool = False) -> dict[int, Any]:
        return self.receive(self.send(requests, changes))

    def ask_alive(self, *request: Any, changes: bool = False) -> dict[int, Any]:
        """Put one request to the shards that are alive, of which there must be one."""
        while True:
            results = self.ask(self.each(self.usable(), *request), changes)
            if results:
                return results
            self.usable()

    def ask_one(self, *request: Any) -> Any:
        """Put a request to any shard."""
        while True:
            for result in self.ask(self.each(self.usable()[:1], *request)).values():
                return result

    def demand(self, requests: Requests, changes: bool = False) -> dict[int, Any]:
        """Like `ask`, for requests that all must answer. They may take any time."""
        self.check(requests)
        timeout, self.timeout = self.timeout, None
        try:
            results = self.ask(requests, changes)
        finally:
            self.timeout = timeout
        if len(results) < len(requests):
            raise ShardError(f"the call did not reach every shard: {self._reasons()}")
        return results

    def check(self, shards: Iterable[int]) -> None:
        """Raise unless all of `shards` answer."""
        shards = list(shards)
        if len(self.ask(self.each(shards, "ready"))) < len(shards):
            raise ShardError(f"this call needs shards that are not alive: {self._reasons()}")

    def _reasons(self) -> str:
        return "; ".join(f"shard {shard}: {reason}" for shard, reason in sorted(self.dead.items()))

    def _lose(self, shard: int, error: ShardError) -> None:
        known, self.dead[shard] = self.dead.get(shard), str(error)
        if known is None:
            message = f"shard {shard} is left out until it is back, as {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _hear(self, shard: int, status: Status) -> None:
        known, self.statuses[shard] = self.statuses.get(shard), status
        if self.dead:
            self.dead.pop(shard, None)
            self._probes.pop(shard, None)
        if known is not None and known.life != status.life:
            message = f"shard {shard} was restarted, and lost what its checkpoint did not hold"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _probe(self, shard: int) -> None:
        """Look at the last probe, and send another in due time. Never waits for the shard."""
        reference, due = self._probes.get(shard, (None, 0.0))
        if reference is not None:
            if runtime.import_ray().wait([reference], timeout=0)[0]:
                self._probes[shard] = (None, due)
                self.receive({shard: reference})
        elif time.monotonic() >= due:
            reference = self.send({shard: ("ready",)}).get(shard)
            self._probes[shard] = (reference, time.monotonic() + _PROBE_SECONDS)
