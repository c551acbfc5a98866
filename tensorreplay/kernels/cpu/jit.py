"""Run kernels as Python until they have earned compiling. Both forms give the same bits."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.extending import intrinsic, is_jitted

from tensorreplay.interrupts import atomic
from tensorreplay.kernels.cpu import cache

Function = Callable[..., Any]
LONG_COPY = 1 << 18
"""Bytes from which a copy lets other threads run. Getting the GIL back can take milliseconds."""
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
"""Kernels cannot allocate: counting references to arrays would double their time."""
KERNELS: list[Any] = []
"""Every kernel that has been defined."""
PATIENCE = float(os.environ.get("TENSORREPLAY_PATIENCE") or 0.25)
"""Seconds that a kernel may spend as Python."""
_SECONDS_A_ROW = 1e-5
"""About what Python takes, by which a large call is compiled beforehand."""
_SECONDS_A_CALL = 5e-4
"""What Numba may take to find that no compiled form fits."""
_IN_PYTHON: dict[int, Function] = {}
"""The plain forms of primitives and kernels, by their ids."""


def kernel(
    function: Function | None = None, *, rows: str | Function | None = None, nogil: bool = False
) -> Any:
    """Decorate a kernel. With `nogil` other threads run meanwhile, which only pays for long ones.

    `rows` tells how long a call is: it names a count or an array among the arguments, or takes
    them all. A kernel without it is compiled at its first call.
    """
    if function is None:
        return functools.partial(kernel, rows=rows, nogil=nogil)
    dispatcher = numba.njit(function, nogil=nogil, **OPTIONS)
    cache.enable(dispatcher)
    dispatcher.compile = _Compiler(dispatcher, rows)
    KERNELS.append(dispatcher)
    return dispatcher


def helper(function: Function | None = None, *, inline: bool = False) -> Any:
    """Decorate a function that is compiled into kernels. Python can call it only `interpreted`."""
    if function is None:
        return functools.partial(helper, inline=inline)
    return numba.njit(function, no_cpython_wrapper=True, forceinline=inline, **OPTIONS)


def primitive(in_python: Function) -> Function:
    """Decorate a Numba intrinsic, which does the same as `in_python`."""

    def define(function: Function) -> Any:
        made = intrinsic(function)
        _IN_PYTHON[id(made)] = in_python
        return made

    return define


def interpreted(value: Any) -> Any:
    """Return the plain form of a kernel, helper or primitive, and anything else as it is."""
    if is_jitted(value) and id(value) not in _IN_PYTHON:
        code, scope = value.py_func.__code__, value.py_func.__globals__
        plain = {name: interpreted(scope[name]) for name in code.co_names if name in scope}
        _IN_PYTHON[id(value)] = FunctionType(code, scope | plain)
    return _IN_PYTHON.get(id(value), value)


class _Compiler:
    """A kernel's `compile`, which Numba asks for a function when no compiled form fits a call."""

    def __init__(self, dispatcher: Any, rows: str | Function | None) -> None:
        self._dispatcher, self._compile, self._rows = dispatcher, dispatcher.compile, rows
        self._spent = 0.0

    def __call__(self, signature: Any) -> Any:
        ready = not self._spent and cache.files(self._dispatcher)
        if ready or self._rows is None or global_compiler_lock.is_locked():
            return self._obtain(signature)
        return functools.partial(self._try_out, signature)

    def _try_out(self, signature: Any, *args: Any) -> Any:
        if self._spent + self._length(args) * _SECONDS_A_ROW >= PATIENCE:
            return self._obtain(signature)(*args)
        start = time.thread_time()
        with atomic, np.errstate(all="ignore"):
            result = interpreted(self._dispatcher)(*args)
        self._spent += time.thread_time() - start + _SECONDS_A_CALL
        return result.item() if isinstance(result, np.generic) else result

    def _length(self, args: tuple[Any, ...]) -> int:
        if callable(self._rows):
            return int(self._rows(*args))
        value = args[inspect.getargs(self._dispatcher.__code__).args.index(str(self._rows))]
        return int(value.size if isinstance(value, np.ndarray) else value)

    def _obtain(self, signature: Any) -> Any:
        """Load or compile one form, whatever state the cache is in."""
        for _ in range(2):
            try:
                return self._compile(signature)
            except NumbaError:
                raise
            except Exception:  # After a failed save, as on a full disk, the form is in memory.
                for file in cache.files(self._dispatcher):
                    with contextlib.suppress(OSError):
                        file.unlink()
        return self._compile(signature)


class _Notice(event.Listener):
    """Explains the first pause to someone at a terminal."""

    is_due = True

    def on_start(self, compiling: Any) -> None:
        if self.is_due and compiling.data["dispatcher"] in KERNELS:
            self.is_due = False
            with contextlib.suppress(AttributeError, OSError, ValueError):
                if sys.stderr.isatty():
                    print(
                        "tensorreplay: compiling kernels as they are needed, for a few seconds. "
                        "Later runs reuse them; `tensorreplay warmup` compiles all ahead of time.",
                        file=sys.stderr,
                    )

    def on_end(self, compiling: Any) -> None:
        pass


NOTICE = _Notice()
event.register("numba:compile", NOTICE)
