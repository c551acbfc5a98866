"""Put Ctrl-C off while state is half changed, and deliver it at the next safe point.

Every lock of ours does so for as long as it is held. Work that may take long under one calls
`poll` where an error would be harmless, or runs in `interruptible`. Both do nothing within
`atomic`, which joins several steps into one. Python runs handlers on the main thread only, so
other threads pay nothing. No handler stays installed, as asyncio looks for the default one.
"""

from __future__ import annotations

import os
import threading
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]  # 7x as fast.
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


def put_off() -> None:
    """Begin a step that Ctrl-C must not cut. `resume` ends it. Steps nest."""
    global _depth, _installed, _previous
    if get_ident() != _main:
        return
    if _depth:
        _depth += 1
        return
    previous = getsignal(SIGINT)
    _installed = callable(previous) and previous is not _handle  # Else it is ignored, or kills.
    _depth = 1
    if _installed:
        _previous = previous
        try:
            signal(SIGINT, _handle)
        except BaseException:  # A signal that was already on its way.
            _depth = 0
            raise


def resume() -> None:
    """End a step, and deliver a Ctrl-C that came during it unless an outer step goes on."""
    global _depth, _pending
    if get_ident() != _main or not _depth:
        return
    try:
        if _depth == 1 and _installed and (found := signal(SIGINT, _previous)) is not _handle:
            signal(SIGINT, found)  # The user's code has installed its own meanwhile.
    finally:
        _depth -= 1
        due, _pending = _pending, False
    if due:
        _handle(SIGINT, currentframe())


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


class _Deferred:
    def __enter__(self) -> None:
        put_off()

    def __exit__(self, *outcome: object) -> None:
        resume()


class _Atomic:
    def __enter__(self) -> None:
        global _atomic_depth
        put_off()
        if get_ident() == _main:
            _atomic_depth += 1

    def __exit__(self, *outcome: object) -> None:
        global _atomic_depth
        if get_ident() == _main and _atomic_depth:
            _atomic_depth -= 1
        resume()


deferred, atomic = _Deferred(), _Atomic()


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
