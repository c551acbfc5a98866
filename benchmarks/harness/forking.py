"""Run a row in a forked process: it starts at once, and its crash, hang or leak harms no other."""

import contextlib
import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from typing import Any

import pytest

from benchmarks.harness.results import Unmeasured

Steps = Callable[[], Generator[Any, Any, None]]
TIDYING_SECONDS = 30


class Forked:
    """A process that advances a generator on request."""

    def __init__(self, steps: Steps, timeout: float) -> None:
        self.timeout = timeout
        self._busy = False
        self._pipe, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self._process = fork.Process(target=self._serve, args=(steps, theirs))
        self._process.start()
        theirs.close()

    def step(self, request: object = None) -> Any:
        """Send to the generator. Return what it yields, or an `Unmeasured` that says why not."""
        self._busy = True
        try:
            self._pipe.send(request)
            if not self._pipe.poll(self.timeout):
                return Unmeasured(f"took more than {self.timeout:g} s")
            value = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(TIDYING_SECONDS)
            return Unmeasured(f"its process ended with status {self._process.exitcode}")
        self._busy = False
        return value

    def close(self) -> None:
        """Let an idle row tidy up, then end it and whatever it started."""
        self._pipe.close()
        if not self._busy:
            self._process.join(TIDYING_SECONDS)
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def _serve(self, steps: Steps, pipe: Connection) -> None:
        os.setpgid(0, 0)
        self._pipe.close()
        with contextlib.closing(steps()) as generator, contextlib.suppress(EOFError, OSError):
            while True:
                pipe.send(_advance(generator, pipe.recv()))
        gc.collect()  # Rows release their files and clusters in finalizers.


def _advance(generator: Generator[Any, Any, None], request: object) -> Any:
    try:
        return generator.send(request)
    except pytest.skip.Exception as skip:
        return Unmeasured(str(skip), failed=False)
    except Exception as error:
        traceback.print_exc()
        return Unmeasured(f"{type(error).__name__}: {error}".splitlines()[0])
