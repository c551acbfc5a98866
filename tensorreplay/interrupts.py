"""Put Ctrl-C off while state is half changed, and deliver it at the next safe point.

Every lock of ours does so for as long as it is held. Work that may take long under one calls
`poll` where an error would be harmless, or runs in `interruptible`. Both do nothing within
`atomic`, which joins several steps into one. Python runs handlers on the main thread only, so
other threads pay nothing. No handler stays installed, as asyncio looks for the default one.
"""

from __future__ import annotations

import os
import threading
from _signal import (  # type: ignore[import-not-found]  # 7x as fast as `signal`.
    SIGINT,
    default_int_handler,
    getsignal,
    signal,
)
from collections.abc import Callable
from inspect import currentframe
from threading import get_ident
from types import FrameType

_NAP = 0.05
"""The longest that a wait ignores Ctrl-C, in seconds."""
_CLOSED = -1

_main = threading.main_thread().ident
_depth = _atomic_depth = 0
_open_at = _CLOSED
"""The depth at which `interruptible` lets a signal through."""
_installed = _pending = False
_previous: Callable[[int, FrameType | None], object]


def _handle(number: int, frame: FrameType | None) -> None:
    global _open_at, _pending
    if _depth and _open_at != _depth:
        _pending = True
    else:
        # Closed meanwhile, so that a second signal cannot cut into the clean-up after the first.
        opened, _open_at, _pending = _open_at, _CLOSED, False
        _previous(number, frame)
        _open_at = opened


class Guard:
    """A step for a `with`, which Ctrl-C must not cut. Steps nest.

    A Ctrl-C that came during it is delivered at its end, unless an outer step goes on. With
    `threads` it holds that lock too, and the wait for it can be interrupted.
    """

    __slots__ = ("threads",)

    def __init__(self, threads: threading.RLock | None = None) -> None:
        self.threads = threads

    def __enter__(self) -> None:
        global _depth, _installed, _previous
        if get_ident() == _main:
            if _depth:
                _depth += 1
            else:
                previous = getsignal(SIGINT)
                _installed = (
                    callable(previous) and previous is not _handle
                )  # Or it is not Python's.
                _depth = 1
                if _installed:
                    _previous = previous
                    try:
                        signal(SIGINT, _handle)
                    except BaseException:  # A signal that was already on its way.
                        _depth = 0
                        raise
        threads = self.threads
        if threads is not None and not threads.acquire(False):
            try:
                while not threads.acquire(timeout=_NAP):
                    poll()
            except BaseException:
                deferred.__exit__(None)
                raise

    def __exit__(self, kind: object = None, error: object = None, trace: object = None) -> None:
        global _depth, _pending
        try:
            if self.threads is not None:
                self.threads.release()
        finally:
            if _depth and get_ident() == _main:
                try:
                    if _depth == 1 and _installed:
                        found = signal(SIGINT, _previous)
                        if found is not _handle:  # The user's code has installed its own meanwhile.
                            signal(SIGINT, found)
                finally:
                    _depth -= 1
                    due, _pending = _pending, False
                if due:
                    _handle(SIGINT, currentframe())


def raises_at_once() -> bool:
    """Tell whether all that a Ctrl-C could do here is raise: it runs no handler of the user's."""
    handler = getsignal(SIGINT)
    return handler is default_int_handler or not callable(handler)


def poll() -> None:
    """Deliver a Ctrl-C that was put off. Call it where an error leaves everything whole."""
    if _pending:
        with interruptible():
            pass


def wait(attempt: Callable[[float], object]) -> None:
    """Call `attempt(seconds)`, which blocks for so long at most, until it succeeds."""
    with deferred:
        while not attempt(_NAP):
            poll()


class _Atomic:
    """A step in which `poll` and `interruptible` let nothing through."""

    def __enter__(self) -> None:
        global _atomic_depth, _depth
        if get_ident() == _main:
            if _depth:
                _depth += 1
            else:
                deferred.__enter__()
            _atomic_depth += 1

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        global _atomic_depth
        if _atomic_depth and get_ident() == _main:
            _atomic_depth -= 1
        deferred.__exit__()


deferred, atomic = Guard(), _Atomic()


class interruptible:
    """A stretch within a step, such as the user's own code, that Ctrl-C may cut anywhere."""

    __slots__ = ("_outer",)

    def __enter__(self) -> None:
        global _open_at
        self._outer = None
        if _depth and not _atomic_depth and get_ident() == _main:
            self._outer, _open_at = _open_at, _depth
            if _pending:
                _handle(SIGINT, currentframe())

    def __exit__(self, *outcome: object) -> None:
        global _open_at
        if self._outer is not None:
            _open_at = self._outer


def _start_afresh() -> None:
    """In a forked child, whose only thread is now the main one."""
    global _main, _depth, _atomic_depth, _open_at, _pending
    _main = get_ident()
    if _depth and _installed:
        signal(SIGINT, _previous)
    _depth, _atomic_depth, _open_at, _pending = 0, 0, _CLOSED, False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
