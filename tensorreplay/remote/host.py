"""The Ray actor that holds one buffer."""

from __future__ import annotations

import gc
import inspect
import operator
import threading
import traceback
import warnings
from typing import Any, NamedTuple

import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.checks import is_overridden
from tensorreplay.remote import runtime, scratch
from tensorreplay.remote.link import ShardError
from tensorreplay.remote.wire import Block, pack, unpack
from tensorreplay.schema import Path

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
    ragged: dict[Path, int]


class Host:
    """Answers each request with (whether it failed, the result or error, the warnings)."""

    buffer: ReplayBuffer

    def __init__(self, recipe: Block | list[Any], subfolder: str) -> None:
        """Build the buffer from a recipe, or from a list with the reference to one."""
        self._lock, self._restarted = threading.Lock(), False
        self._failure: Exception | None = None
        self._warnings: list[tuple[str, type[Warning]]] = []
        warnings.showwarning = lambda message, category, *rest, **more: self._warnings.append(
            (str(message), category)
        )
        try:
            ray, self._restarted = runtime.import_ray(), runtime.was_restarted()
            scratch.settle_in(ray.get_runtime_context().get_actor_id(), subfolder, self._restarted)
            self._build(*unpack(ray.get(recipe[0]) if isinstance(recipe, list) else recipe))
        except Exception as error:  # Ray would wrap it, or restart us for ever.
            self._failure = error
            if self._restarted:
                self._failure = ShardError(f"it could not be restored: {error!r}")

    def _build(self, cls: type, args: Any, kwargs: Any, seed: int, *options: Any) -> None:
        torch.manual_seed(seed)
        self.buffer = cls(*args, **kwargs)
        if self._restarted and type(self) is Host:
            message = "the buffer's actor was restarted, and lost its rows and settings"
            self._warnings.append((message, RuntimeWarning))
        self._patience: float | None = 0.0
        if (limiter := self.buffer.rate_limiter) is not None:
            # Clients do the waiting. A call that waited here would hold up the one it waits for.
            self._patience, limiter.timeout = limiter.timeout, 0.0

    def run(self, request: Block) -> Block:
        """Call one of the `do_` methods."""
        with self._lock:
            heard = self._warnings
            try:
                name, args = unpack(request)
                if self._failure is not None and name != "close":
                    raise self._failure.with_traceback(None)
                return pack((False, getattr(self, "do_" + name)(*args), heard))
            except Exception as error:
                return pack((True, _portable(error), heard))
            finally:
                self._warnings = []

    def do_ready(self) -> None:
        """Fail if the buffer could not be built."""

    def do_close(self) -> None:
        """Let go of the buffer, whose storage then deletes what it would in any process."""
        self._failure = ShardError("its actor is gone: the owner closed it, or exited")
        vars(self).pop("buffer", None)
        gc.collect()
        scratch.leave()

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
            buffer.storage.ragged,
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
