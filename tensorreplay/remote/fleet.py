"""One process's requests to all shards, and its knowledge of which of them are alive."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from tensorreplay.remote import runtime
from tensorreplay.remote.client import attempts
from tensorreplay.remote.link import Link, ShardError, SilenceError
from tensorreplay.remote.shard import Status

Requests = dict[int, tuple[Any, ...]]
"""For each shard that is asked: the request's name, then its arguments."""
TRIES = 3
"""How often a request is sent or waited for, before its call gives up."""
_PROBE_SECONDS = 0.25


class Fleet:
    """Sends requests side by side. A shard that fails is left out until it answers a probe."""

    def __init__(self, links: Sequence[Link], timeout: float | None) -> None:
        self.links, self.timeout = list(links), timeout
        self.statuses: dict[int, Status] = {}
        self.dead: dict[int, str] = {}
        """Why each shard is left out."""
        self._silent: set[int] = set()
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
        alive = self.alive() or list(self.ask(self.each(range(len(self.links)), "catch_up")))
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
        for _ in range(TRIES):
            if results := self.ask(self.each(self.usable(), *request), changes):
                return results
        raise self.given_up()

    def ask_one(self, *request: Any) -> Any:
        """Put a request to any shard."""
        for _ in range(len(self.links) + TRIES):
            for result in self.ask(self.each(self.usable()[:1], *request)).values():
                return result
        raise self.given_up()

    def deliver(self, requests: Requests) -> dict[int, Any]:
        """Make changes that must happen once. The shards that give no result are dead.

        Ray cannot take a request back, so a silent shard is waited for again. One that is out
        of reach may have lost only its reply: it is asked again, and knows a repeat.
        """
        results: dict[int, Any] = {}
        sent = self.send(requests, True)
        for tries_left in reversed(range(TRIES)):
            results |= self.receive(sent)
            if len(results) == len(requests):
                return results
            missing = {shard: each for shard, each in requests.items() if shard not in results}
            sent = {shard: sent[shard] for shard in self._silent & missing.keys() & sent.keys()}
            if tries_left:
                sent |= self.send({s: each for s, each in missing.items() if s not in sent}, True)
        if sent:
            raise self.given_up(f". Shards {sorted(sent)} may yet store their rows, once")
        return results

    def ask_patiently(self, requests: Requests, changes: bool = False) -> dict[int, Any]:
        """Like `ask`, for requests that may take any time."""
        timeout, self.timeout = self.timeout, None
        try:
            return self.ask(requests, changes)
        finally:
            self.timeout = timeout

    def demand(self, requests: Requests, changes: bool = False) -> dict[int, Any]:
        """Like `ask_patiently`, for requests that all must answer."""
        self.check(requests)
        results = self.ask_patiently(requests, changes)
        if len(results) < len(requests):
            raise ShardError(f"the call did not reach every shard: {self._reasons()}")
        return results

    def insist(self, requests: Requests) -> None:
        """Like `demand`, but a shard that dies meanwhile is asked again when it is back."""
        self.check(requests)
        for _ in range(TRIES):
            done = self.ask_patiently(requests)
            requests = {shard: each for shard, each in requests.items() if shard not in done}
            if not requests:
                return
            any(requests.keys() <= set(self.alive()) for _ in attempts(self.timeout))
        raise self.given_up(f". All shards but {sorted(requests)} have changed: repeat the call")

    def remind(self) -> None:
        """Have the shards that are left out read the edits, as soon as they serve again."""
        self.send(self.each(self.dead, "catch_up"))

    def given_up(self, outcome: str = "") -> ShardError:
        """Return the error for a call that has used up its tries."""
        return ShardError(f"gave up after {TRIES} tries: {self._reasons()}{outcome}")

    def check(self, shards: Iterable[int]) -> None:
        """Raise unless all of `shards` answer."""
        asked = {shard: ("catch_up" if shard in self.dead else "ready",) for shard in shards}
        if len(self.ask(asked)) < len(asked):
            raise ShardError(f"this call needs shards that are not alive: {self._reasons()}")

    def _reasons(self) -> str:
        return "; ".join(f"shard {shard}: {reason}" for shard, reason in sorted(self.dead.items()))

    def _lose(self, shard: int, error: ShardError) -> None:
        self._silent = self._silent - {shard} | ({shard} if type(error) is SilenceError else set())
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
            reference = self.send({shard: ("catch_up",)}).get(shard)
            self._probes[shard] = (reference, time.monotonic() + _PROBE_SECONDS)
