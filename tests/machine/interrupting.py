"""Press Ctrl-C during a call: at a chosen point, or when a real timer runs out.

CPython runs signal handlers only at certain points, such as a function's start, a loop's turn and
the end of a C call. To find just those, a spare signal is kept pending, so that its handler runs
at every one. At the chosen point that handler raises SIGINT.
"""

import _thread
import contextlib
import dis
import gc
import os
import signal
import sys
import sysconfig
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import tensorreplay
from tests.devices import standin

HANG_GUARD = float(os.environ.get("TENSORREPLAY_HANG_GUARD", 60))
"""Seconds after which a wait counts as endless. Long enough for kernels to compile."""
_PACKAGE = os.path.dirname(tensorreplay.__file__) + os.sep
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_STANDIN = os.path.dirname(standin.__file__) + os.sep
_SPARE = signal.SIGUSR1
_RESUME = dis.opmap["RESUME"]
_LOOKS_TWICE = sys.version_info < (3, 12)
"""Python 3.11 also looks for signals before it tells a profiler of a call, until none is left."""


@dataclass
class Outcome:
    """How a call ended."""

    points: int = 0
    """The delivery points that it passed."""
    where: str | None = None
    """Where Ctrl-C was pressed, or None if the call was over by then."""
    interrupted: bool = False
    result: Any = None


def at_point(call, point):
    """Run `call`, with Ctrl-C at its delivery point of this number, counted from 0.

    A stay inside another library, such as tensordict, counts as one point: wherever in it the
    interrupt comes, the caller sees the same. With `point=None` the points are only counted.
    """
    counter = _Counter(point)
    with _handling(_SPARE, counter.on_point):
        return _run(call, counter.outcome, counter.start, counter.stop)


def count_points(call):
    """Run `call` undisturbed, and return the outcome."""
    return at_point(call, None)


def after_seconds(call, seconds):
    """Run `call`, with Ctrl-C when the system's timer has run for so long."""
    outcome = Outcome()

    def on_alarm(number, frame):
        if (
            any(each.f_code is _run.__code__ for each in _stack(frame))
            and frame.f_code.co_filename != __file__
        ):
            _press(outcome, frame)

    def set_timer(delay):
        signal.setitimer(signal.ITIMER_REAL, delay)

    with _handling(signal.SIGALRM, on_alarm):
        return _run(call, outcome, lambda: set_timer(seconds), lambda: set_timer(0))


def on_another_thread(call):
    """Return what `call` gives on a new thread, where any lock that was left held stops it."""
    future = Future()

    def work():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(HANG_GUARD)
    assert future.done(), "another thread waits for ever: a lock is held, or a result never comes"
    return future.result()


@contextlib.contextmanager
def hang_guard():
    """Fail a block that waits for ever on the main thread, even if it puts off Ctrl-C."""

    def on_signal(number, frame):
        raise AssertionError("the caller waits for ever")

    target = threading.main_thread().ident, signal.SIGUSR2
    timer = threading.Timer(2 * HANG_GUARD, signal.pthread_kill, target)
    with _handling(signal.SIGUSR2, on_signal):
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


class _Pending:
    """`_Pending()[number]` makes a signal pending. After a call it would be delivered at once."""

    __getitem__ = staticmethod(_thread.interrupt_main)


_PENDING = _Pending()


class _Counter:
    """Counts under a profiler, where no instruction is specialized, so that runs count alike."""

    def __init__(self, point):
        self.point, self.outcome, self.profiler = point, Outcome(), sys.getprofile()
        self.counting, self.in_library, self.entering = False, False, None
        self.kernel = None
        """The stand-in accelerator's running call. Like a real kernel, it has no points."""

    def start(self):
        self.counting = True
        sys.setprofile(self.on_event)
        _PENDING[_SPARE]

    def stop(self):
        self.counting = False
        sys.setprofile(self.profiler)

    def on_event(self, frame, event, argument):
        if frame is self.entering or (frame is self.kernel and event == "return"):
            _PENDING[_SPARE]

    def on_point(self, number, frame):
        code = frame.f_code
        if not self.counting or code is _Counter.stop.__code__:
            return
        if code.co_filename.startswith(_STANDIN):
            self.kernel = frame
            return
        if code.co_filename != __file__:
            if _LOOKS_TWICE and code.co_code[frame.f_lasti] == _RESUME:
                self.entering = frame if self.entering is None else None
                if self.entering is frame:
                    return
            was_in_library, self.in_library = self.in_library, _in_library(frame)
            self.outcome.points += not (was_in_library and self.in_library)
            if self.outcome.points - 1 == self.point:
                self.stop()
                return _press(self.outcome, frame)
        _PENDING[_SPARE]


def _run(call, outcome, start, stop):
    """Make the call, and check that Ctrl-C reached its caller and that the handler is back."""
    with _handling(signal.SIGINT, signal.default_int_handler), _finalizers_watched() as swallowed:
        try:
            try:
                start()
                outcome.result = call()
            finally:
                stop()
        except KeyboardInterrupt:
            outcome.interrupted = True
        except Exception as error:
            if outcome.where is None or swallowed:
                raise
            raise AssertionError(f"Ctrl-C at {outcome.where} became {error!r}") from error
        handler = signal.getsignal(signal.SIGINT)
    assert handler is signal.default_int_handler, f"Ctrl-C at {outcome.where} left {handler}"
    if outcome.where is None and outcome.interrupted:
        raise KeyboardInterrupt  # A person pressed it.
    assert outcome.interrupted or swallowed or not outcome.where, (
        f"Ctrl-C at {outcome.where} was lost"
    )
    return outcome


def _press(outcome, frame):
    own = next((f for f in _stack(frame) if f.f_code.co_filename.startswith(_PACKAGE)), frame)
    places = (f"{os.path.relpath(f.f_code.co_filename)}:{f.f_lineno}" for f in (own, frame))
    outcome.where = " in ".join(dict.fromkeys(places))
    signal.raise_signal(signal.SIGINT)


def _stack(frame):
    while frame is not None:
        yield frame
        frame = frame.f_back


def _in_library(frame):
    """Tell whether another library runs, by itself or through the standard library."""
    while frame is not None and (name := frame.f_code.co_filename) != __file__:
        if name.startswith((_PACKAGE, *_LIBRARIES)):
            return not name.startswith(_PACKAGE)
        frame = frame.f_back
    return False


@contextlib.contextmanager
def _handling(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


@contextlib.contextmanager
def _finalizers_watched():
    """Yield a list of the interrupts that CPython drops because they fell in a finalizer.

    The collector is off meanwhile, or the points would depend on other tests' garbage.
    """
    swallowed, earlier, collecting = [], sys.unraisablehook, gc.isenabled()

    def hook(event):
        if event.exc_type is KeyboardInterrupt:
            swallowed.append(event.exc_type)
        else:
            earlier(event)

    sys.unraisablehook = hook
    gc.disable()
    try:
        yield swallowed
    finally:
        sys.unraisablehook = earlier
        if collecting:
            gc.enable()
