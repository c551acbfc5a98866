"""Counts the stand-in's work, and finds the uses of memory that a real device would not order.

The stand-in does everything at once, so a race spoils no value on it. It is found from vector
clocks instead: each stream, each event and the host know how far every stream must have come.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import torch

from tests.devices.counts import Counts, place

Clock = Counter[int]
"""For each stream, how many of its operations are known to come before. `|` joins two."""


class Timeline:
    """The order of the work on all streams, kept while anyone counts."""

    def __init__(self) -> None:
        self.listeners: list[Counts] = []
        self._lock = threading.RLock()
        self._host = Clock()
        self._streams: defaultdict[int, Clock] = defaultdict(Clock)
        self._events: dict[int, Clock] = {}
        self._written: WeakKeyDictionary[torch.UntypedStorage, Clock] = WeakKeyDictionary()
        self._used: WeakKeyDictionary[torch.UntypedStorage, Clock] = WeakKeyDictionary()
        self._copies: list[tuple[int, int, Callable[[], object]]] = []
        """Those in flight: the stream, the place in it, and what happens when they end."""

    def note(self, kind: str, operation: str) -> None:
        """Add an operation to the list `kind` of all who count."""
        for counts in self.listeners:
            getattr(counts, kind).append(place(operation))

    def enqueue(
        self, kind: str, name: str, reads: Iterable[torch.Tensor], writes: Iterable[torch.Tensor]
    ) -> None:
        """Put a launch or a copy on the current stream."""
        if not self.listeners:
            return
        stream = _current()
        with self._lock:
            self.note(kind, name)
            for counts in self.listeners:
                counts.streams[stream] += 1
            now = self._streams[stream]
            now |= self._host
            now[stream] += 1
            read, written = ([t.untyped_storage() for t in group] for group in (reads, writes))
            before = [*map(self._written.get, read), *map(self._used.get, written)]
            if any(tick > now[other] for clock in before if clock for other, tick in clock.items()):
                self.note("races", name)
            for memory in read + written:
                self._used.setdefault(memory, Clock())[stream] = now[stream]
            for memory in written:
                self._written[memory] = Clock({stream: now[stream]})

    def upload(self, source: torch.Tensor) -> None:
        """Watch pinned memory, which must not change until its copy is known to have ended."""
        if not self.listeners:
            return
        sent, name = _bytes(source), place("copy, whose source changed under it")

        def check() -> None:
            for counts in () if torch.equal(_bytes(source), sent) else self.listeners:
                counts.races.append(name)

        self._at_the_end(check)

    def download(self, target: torch.Tensor) -> None:
        """Keep wrong values in pinned memory until its copy is known to have ended."""
        if self.listeners:
            values = target.detach().clone()
            target.data.copy_(~values if values.dtype is torch.bool else _inverted(values))
            self._at_the_end(torch.inference_mode()(lambda: target.data.copy_(values)))

    def _at_the_end(self, call: Callable[[], object]) -> None:
        with self._lock:
            self._copies.append((_current(), self._streams[_current()][_current()], call))

    def wait(self, operation: str) -> None:
        """Make the host wait for the current stream."""
        if self.listeners:
            self.note("waited", operation)
            self.observe(b"query", _current(), -1)

    def observe(self, action: bytes, stream: int, event: int) -> None:
        """Follow a call on a stream, an event or, with -1 for both, the device."""
        with self._lock:
            if action == b"record":
                self._events[event] = self._streams[stream].copy()
            elif action == b"follow":
                self._streams[stream] |= self._events[event]
            else:
                if action == b"wait":
                    self.note("waited", "synchronize")
                if event >= 0:
                    self._reach([self._events[event]])
                else:
                    self._reach([self._streams[stream]] if stream >= 0 else self._streams.values())

    def _reach(self, clocks: Iterable[Clock]) -> None:
        for clock in clocks:
            self._host |= clock
        copies, self._copies = self._copies, []
        for stream, tick, end in copies:
            if tick > self._host[stream]:
                self._copies.append((stream, tick, end))
            else:
                end()


def _current() -> int:
    return torch.accelerator.current_stream().stream_id


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def _inverted(tensor: torch.Tensor) -> torch.Tensor:
    return (~_bytes(tensor)).view(tensor.dtype).view(tensor.shape)


TIMELINE = Timeline()
