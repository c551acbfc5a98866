"""Keep a thread's work on an accelerator in order with that of the thread that asked for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tensorreplay.arena.devices import started_accelerator
from tensorreplay.schema.batches import map_plain
from tensorreplay.schema.transfers import has_pinned_memory

T = TypeVar("T")
Streams = tuple[torch.Stream, ...]


def current_streams() -> Streams:
    """Return this thread's stream on each device, its current device last. Often there is none."""
    kind = started_accelerator()
    if kind is None or not has_pinned_memory(torch.device(kind)):
        return ()
    last = torch.accelerator.current_device_index()
    others = (index for index in range(torch.accelerator.device_count()) if index != last)
    return tuple(map(torch.accelerator.current_stream, (*others, last)))


def run_on(streams: Streams, work: Callable[[], T]) -> T:
    """Queue `work` on another thread's streams, and so behind all that is on them."""
    with contextlib.ExitStack() as stack:
        for stream in streams:
            if stream.stream_id or stream is streams[-1]:  # Choosing a device takes memory on it.
                # A stream that is entered keeps what to go back to, so each thread needs its own.
                stack.enter_context(
                    torch.Stream(stream.stream_id, stream.device_index, stream.device_type)
                )
        return work()


def hand_over(streams: Streams, data: T) -> T:
    """Make what was queued on `streams` safe to use, and to free, on this thread's own."""
    for theirs in streams:
        ours = torch.accelerator.current_stream(theirs.device_index)
        if ours != theirs:
            ours.wait_stream(theirs)
            _keep_for(ours, data)
    return data


def _keep_for(stream: torch.Stream, data: Any) -> None:
    def record(leaf: torch.Tensor) -> torch.Tensor:
        if leaf.device == stream.device and leaf.layout is torch.strided:
            leaf.record_stream(stream)
        return leaf

    map_plain(record, data)
