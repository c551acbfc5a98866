"""The Ray actor that holds one buffer."""

from __future__ import annotations

import inspect
import operator
import threading
import traceback
import warnings
from typing import Any, NamedTuple

import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.checks import is_overridden
from tensorreplay.remote.wire import Block, pack, unpack

SWAPS = ("set_storage", "set_sampler", "set_writer")


class Description(NamedTuple):
    """What a client needs to know about the buffer."""

    methods: frozenset[str]
    is_tensordict: bool
    priority_key: Any
    prioritized: bool
    reads_samples: bool
    """Whether a write-back needs more of a sample than its metadata and its priorities."""
    batch_size: int | None
    capacity: int
    ndim: int
    dim_extend: int
    patience: float | None
    """How long a call may wait for the rate limiter. 0 if there is none."""


class Host:
    """Answers each request with (whether it failed, the result or error, the warnings)."""

    buffer: ReplayBuffer

    def __init__(self, recipe: Block) -> None:
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        self._warnings: list[tuple[str, type[Warning]]] = []
        warnings.showwarning = lambda message, category, *rest, **more: self._warnings.append(
            (str(message), category)
        )
        try:
            self._build(*unpack(recipe))
        except Exception as error:  # Ray would wrap it, or restart us for ever.
            self._failure = error

    def _build(self, cls: type, args: Any, kwargs: Any, seed: int, *options: Any) -> None:
        torch.manual_seed(seed)
        self.buffer = cls(*args, **kwargs)
        self._patience: float | None = 0.0
        if (limiter := self.buffer.rate_limiter) is not None:
            # Clients do the waiting. A call that waited here would hold up the one it waits for.
            self._patience, limiter.timeout = limiter.timeout, 0.0

    def run(self, request: Block) -> Block:
        """Call one of the `do_` methods."""
        with self._lock:
            heard = self._warnings
            try:
                if self._failure is not None:
                    raise self._failure.with_traceback(None)
                name, args = unpack(request)
                return pack((False, getattr(self, "do_" + name)(*args), heard))
            except Exception as error:
                return pack((True, _portable(error), heard))
            finally:
                self._warnings = []

    def do_ready(self) -> None:
        """Fail if the buffer could not be built."""

    def do_describe(self) -> Description:
        buffer, port = self.buffer, self.buffer._own_port
        members = inspect.getmembers(type(buffer), inspect.isroutine)
        custom = any(
            is_overridden(buffer, name)
            for name in ("update_priority", "update_tensordict_priority")
        )
        return Description(
            frozenset(name for name, _ in members if not name.startswith("_")),
            port.parts.labelled,
            buffer.priority_key,
            port.priorities.active,
            custom or bool(port.parts.views),
            buffer.batch_size,
            buffer.storage.max_size,
            buffer.storage.ndim,
            buffer.dim_extend,
            self._patience,
        )

    def do_call(self, name: str, args: Any, kwargs: Any) -> Any:
        result = operator.attrgetter(name)(self.buffer)(*args, **kwargs)
        # Swapped-out parts and the buffer itself stay here: they may hold every row.
        return None if result is self.buffer or name in SWAPS else result

    def do_get(self, name: str) -> tuple[bool, Any]:
        """Return whether an attribute is a method, and if not its value."""
        value = operator.attrgetter(name)(self.buffer)
        return (True, None) if inspect.ismethod(value) else (False, value)

    def do_set(self, name: str, value: Any) -> None:
        path, _, last = name.rpartition(".")
        owner = operator.attrgetter(path)(self.buffer) if path else self.buffer
        getattr(owner, last)
        setattr(owner, last, value)


def _portable(error: Exception) -> tuple[Exception, str]:
    """Return an error that survives pickling, and its traceback."""
    trace = "".join(traceback.format_exception(error))
    try:
        unpack(pack(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}"), trace
    return error, trace
