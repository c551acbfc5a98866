"""A process's connection to one actor, and the ownership of actors."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import time
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import torch

from tensorreplay.arena.signatures import refuse_unknown
from tensorreplay.buffers import ReplayBuffer
from tensorreplay.checks import positive_int
from tensorreplay.rate_limiter import check_timeout
from tensorreplay.remote import runtime
from tensorreplay.remote.wire import pack, unpack

Handle = TypeVar("Handle")
_CLOSING_SECONDS = 10.0
_OPEN: dict[Owner[Any], list[Any]] = {}
"""Ray frees an actor or an object with its last reference, and counts no handle found by name."""


class ShardError(RuntimeError):
    """An actor that holds a remote buffer's rows is dead, restarting, or does not answer.

    >>> issubclass(ShardError, RuntimeError)
    True
    """


class SilenceError(ShardError):
    """An actor has not answered yet. It may still serve the request."""


class _RemoteTraceback(Exception):
    """Shows where in the actor an error was raised."""


class Link:
    """Finds its actor by name at first use, so it pickles as three strings."""

    def __init__(self, address: str, namespace: str, name: str, actor: Any = None) -> None:
        self.address, self.namespace, self.name = address, namespace, name
        self.actor = actor
        self.closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.address, self.namespace, self.name)

    def send(self, name: str, *args: Any) -> Any:
        """Start a request, and return the reference to give to `receive`."""
        if self.closed:
            raise RuntimeError("this buffer is closed")
        runtime.refuse_forked()
        if self.actor is None:
            ray = runtime.join(self.address)
            try:
                self.actor = ray.get_actor(self.name, self.namespace)
            except ValueError:
                raise ShardError("its actor is gone: the owner closed it, or exited") from None
        return self.actor.run.remote(pack((name, args), to_host=True))

    def receive(self, reference: Any, timeout: float | None = None) -> Any:
        """Wait for a reply. What the buffer raised or warned of is raised or warned of here."""
        ray = runtime.import_ray()
        try:
            block = ray.get(reference, timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise SilenceError("its actor did not answer in time") from None
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise ShardError(f"its actor is dead or restarting ({type(error).__name__})") from error
        failed, result, heard = unpack(block)
        for message, category in heard:
            warnings.warn(message, category, stacklevel=4)
        if failed:
            raise result[0] from _RemoteTraceback("\n" + result[1])
        return result

    def call(self, name: str, *args: Any) -> Any:
        """Make a request and wait for its reply."""
        return self.receive(self.send(name, *args))


@functools.cache
def _actor_class(host: type) -> Any:
    return runtime.import_ray().remote(host)


class Owner(Generic[Handle]):
    """The life cycle of a remote buffer's actors, which clients have no say in."""

    _owned: Sequence[Link] = ()

    def _launch(
        self,
        host: type,
        recipes: Sequence[tuple[Any, ...]],
        options: Sequence[dict[str, Any]],
        ray_init_config: dict[str, Any] | None,
        subfolders: Sequence[str] = ("",),
    ) -> list[Link]:
        """Start an actor for each (class, args, kwargs, further arguments of the host)."""
        ray = runtime.import_ray()
        if any(given.get("max_task_retries") for given in options):
            raise ValueError(
                "with max_task_retries, Ray could store a write twice, and calls would wait for "
                "a dead actor"
            )
        blocks = [
            pack((cls, args, kwargs, int(torch.randint(2**62, ())), *more))
            for cls, args, kwargs, *more in recipes
        ]
        runtime.acquire(ray_init_config)
        links: list[Link] = []
        kept = []
        try:
            context = ray.get_runtime_context()
            for block, given, subfolder in zip(blocks, options, subfolders, strict=True):
                name = given.get("name") or f"tensorreplay-{uuid.uuid4().hex}"
                namespace = given.get("namespace") or context.namespace
                settings = {"num_cpus": 0, **given, "name": name, "namespace": namespace}
                # A restart runs the constructor again, but Ray does not keep a large argument.
                recipe = block if isinstance(block, bytes) else [ray.put(block)]
                kept += [recipe] if settings.get("max_restarts") else []
                actor = _actor_class(host).options(**settings).remote(recipe, subfolder)
                links.append(Link(context.gcs_address, namespace, name, actor))
            for link in links:
                link.call("ready")
        except BaseException:
            _kill(links, _CLOSING_SECONDS)
            raise
        self._owned, _OPEN[self] = links, kept
        if all(given.get("lifetime") != "detached" for given in options):
            atexit.register(self._close_at_exit, os.getpid())  # It runs before Ray's own.
        return links

    def _close_at_exit(self, owner: int) -> None:
        if os.getpid() == owner:
            self.close()

    @property
    def is_alive(self) -> bool:
        """Whether `close` has not been called."""
        return bool(self._owned)

    def start(self) -> Self:
        """Return the buffer, which runs from its construction on."""
        if not self.is_alive:
            raise RuntimeError(f"A closed {type(self).__name__} cannot be restarted.")
        return self

    def client(self) -> Handle:
        """Return a small, picklable handle that can do all but close the buffer."""
        raise NotImplementedError

    def clients(self, num_clients: int) -> list[Handle]:
        """Return one client for each of `num_clients` workers."""
        return [self.client() for _ in range(positive_int("num_clients", num_clients))]

    def close(self) -> None:
        """End the actors, and stop Ray if it was started for them and no other buffer uses it."""
        self.shutdown()

    def shutdown(self, timeout: float | None = None) -> None:
        """Like `close`. The actors get `timeout` seconds, or 10, to delete their working files."""
        timeout = check_timeout(timeout)
        links, self._owned = self._owned, ()
        if links:
            atexit.unregister(self._close_at_exit)
            del _OPEN[self]
            _kill(links, _CLOSING_SECONDS if timeout is None else timeout, self._forget)

    def _forget(self) -> None:
        """Delete what the buffer keeps in Ray beside its actors."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        return self.client().__reduce__()


def _kill(links: Sequence[Link], patience: float, then: Callable[[], None] = lambda: None) -> None:
    ray, deadline = runtime.import_ray(), time.monotonic() + patience
    try:
        if ray.is_initialized():
            # Whatever state an actor is in, or the Ray that it was made on, the rest must end.
            closing = []
            for link in links:
                with contextlib.suppress(Exception):
                    closing.append(link.send("close"))
            for reference in closing:
                with contextlib.suppress(Exception):
                    ray.get(reference, timeout=max(deadline - time.monotonic(), 0))
    finally:
        try:
            for link in links:
                link.closed = True
                if ray.is_initialized():
                    with contextlib.suppress(ValueError):
                        ray.kill(link.actor, no_restart=True)
            if ray.is_initialized():
                then()
        finally:
            runtime.release()


def check_arguments(
    owner: Owner[Any], cls: Any, transport: str, options: Any, kwargs: Mapping[str, Any]
) -> None:
    """Refuse what cannot run in an actor, before Ray is started for it."""
    if not (isinstance(cls, type) and issubclass(cls, ReplayBuffer)):
        raise TypeError(f"replay_buffer_cls must be a tensorreplay buffer class, got {cls!r}")
    known = inspect.signature(cls).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
        own = inspect.signature(type(owner)).parameters
        refuse_unknown(type(owner).__name__, kwargs, {*known, *own})
    if transport not in ("auto", "ray"):
        raise ValueError(
            f"transport must be 'auto' or 'ray', got {transport!r}: batches travel through Ray, "
            "as tensorreplay opens no port of its own"
        )
    if options:
        raise ValueError("transport_options are not used by the Ray transport")
    if kwargs.get("pin_memory"):
        raise ValueError("pin_memory is lost on the way from an actor: pin the batch that arrives")
    if kwargs.get("service_backend", "direct") != "direct":
        raise ValueError("this buffer is on Ray already: leave service_backend out")
