"""A buffer in one Ray actor."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from tensordict import TensorDictBase

from tensorreplay.buffers import ReplayBuffer, write_back
from tensorreplay.buffers.conditional import ConditionalUpdateResult
from tensorreplay.buffers.metadata import MASKS
from tensorreplay.remote.client import Client, Location, absolute, attempts, check_save
from tensorreplay.remote.host import SWAPS, Description, Host
from tensorreplay.remote.link import Link, Owner, ShardError, check_arguments
from tensorreplay.schema.padding import PRESENT
from tensorreplay.storages.labels import GENERATION, INDEX

_NOT_FORWARDED = frozenset({"client", "clients", "close", "shutdown", "start", "is_alive"})


class RayClient(Client):
    """Forwards each public method and attribute to the buffer in the actor."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __reduce__(self) -> Any:
        return RayClient, (self._link,)

    def _request(self, *request: Any) -> Any:
        try:
            return self._link.call(*request)
        except ShardError as error:
            raise ShardError(f"the buffer is out of reach, as {error}") from error.__cause__

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._request("call", name, args, kwargs)
        finally:
            if name in SWAPS:
                vars(self).pop("_description", None)

    def _call_when_admitted(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call, and repeat it for as long as a rate limiter lets its caller wait."""
        for _ in attempts(self._description.patience):
            try:
                return self._call(name, *args, **kwargs)
            except TimeoutError:
                if self._description.patience == 0:
                    raise
        raise TimeoutError(
            f"the rate limiter did not admit {name}() within {self._description.patience} seconds"
        )

    @functools.cached_property
    def _description(self) -> Description:
        return self._request("describe")

    def _get(self, name: str) -> Any:
        is_method, value = self._request("get", name)
        return functools.partial(self._call, name) if is_method else value

    def _set(self, name: str, value: Any) -> None:
        self._request("set", name, value)

    def __getattr__(self, name: str) -> Any:
        """Reach what a subclass adds to `ReplayBuffer`."""
        if name in ("_storage", "_sampler", "_writer"):
            raise AttributeError(f"a buffer on Ray has no {name} here: its parts are in its actor")
        if name.startswith("_") or name in _NOT_FORWARDED:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name in self._description.methods:
            return functools.partial(self._call, name)
        return self._get(name)

    @property
    def dim_extend(self) -> int:
        """The dimension of written data that counts rows."""
        return self._get("dim_extend")

    @dim_extend.setter
    def dim_extend(self, value: int) -> None:
        self._set("dim_extend", value)

    def add(self, data: Any) -> Any:
        """Write one row, and return its index."""
        return self._call_when_admitted("add", data)

    def extend(self, data: Any, **options: Any) -> Any:
        """Write a batch of rows, and return their indices."""
        return self._call_when_admitted("extend", data, **options)

    def _sample(self, batch_size: int | None, return_info: bool, options: Any) -> Any:
        return self._call_when_admitted("sample", batch_size, return_info, **options)

    def _sample_if_ready(self, batch_size: int | None, return_info: bool, options: Any) -> Any:
        try:  # In one call, so that no other client takes the rows in between.
            return self._call("sample", batch_size, return_info, wait=True, timeout=0, **options)
        except TimeoutError:
            return None

    def can_sample(self, batch_size: int | None = None) -> bool:
        return self._call("can_sample", batch_size)

    def next(self) -> Any:
        return self._call_when_admitted("next")

    def update_priority(self, index: Any, priority: Any = None) -> None:
        """Set priorities, by index or from a sample."""
        self._call("update_priority", self._for_write_back(index), priority)

    def update_tensordict_priority(self, data: Any) -> None:
        """Set the priorities of a sample's rows from its priority key."""
        self._call("update_tensordict_priority", self._for_write_back(data))

    def update(self, sample: Any, values: write_back.Values) -> ConditionalUpdateResult:
        """Write `values` to a sample's rows. Of the sample, only its metadata is sent."""
        if isinstance(sample, TensorDictBase):
            sample = sample.select(INDEX, GENERATION, PRESENT, *MASKS, strict=False).cpu()
        if isinstance(values, TensorDictBase):
            values = values.detach().cpu()
        else:
            values = {path: value.cpu() for path, value in write_back.tensors_in(values)}
        return self._call("update", sample, values)

    def submit_update_if_present(self, **update: Any) -> Future[Any]:
        """Like `update_if_present`, with the result or the error in a future that is done."""
        future: Future[Any] = Future()
        try:
            future.set_result(self._call("update_if_present", **update))
        except Exception as error:
            future.set_exception(error)
        return future

    def append_transform(self, transform: Any, *, invert: bool = False) -> Self:
        """Add a last transform, which runs in the actor."""
        self._call("append_transform", transform, invert=invert)
        return self

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> Self:
        """Add a transform before position `index`, which runs in the actor."""
        self._call("insert_transform", index, transform, invert=invert)
        return self

    def dumps(self, path: Location, **options: Any) -> Any:
        """Save the buffer to a folder on the actor's machine."""
        check_save(options)
        return self._call("dumps", absolute(path), **options)

    def loads(self, path: Location, **options: Any) -> Any:
        """Load the buffer from a folder on the actor's machine."""
        return self._call("loads", absolute(path), **options)

    dump = save = dumps
    load = loads

    def __len__(self) -> int:
        return self._call("__len__")

    def __getitem__(self, index: Any) -> Any:
        return self._call("__getitem__", index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._call("__setitem__", index, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(actor={self._link.name!r})"


def _forwarded(name: str, member: Callable[..., Any] | property) -> Any:
    if isinstance(member, property):
        return property(lambda self: self._get(name), doc=member.__doc__)

    def method(self: RayClient, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(name, *args, **kwargs)

    # Not the docstring, whose examples are those of a local buffer.
    return functools.wraps(member, assigned=("__name__",))(method)


for _name, _member in inspect.getmembers_static(ReplayBuffer):
    _own = _name.startswith("_") or _name in _NOT_FORWARDED or hasattr(RayClient, _name)
    if not _own and (inspect.isfunction(_member) or isinstance(_member, property)):
        setattr(RayClient, _name, _forwarded(_name, _member))


class RayReplayBuffer(Owner, RayClient):
    """A buffer in a Ray actor, with the methods of the buffer. Reads are copies, never views.

    Args:
        replay_buffer_cls: The buffer's class, to which all other arguments go.
        ray_init_config: Arguments for `ray.init`, if this process is not connected to Ray yet.
            A Ray that is started for the buffer serves this machine only.
        remote_config: The actor's options. By default it reserves no resources.
        transport: "auto" or "ray", which are the same and have no `transport_options`.

    >>> with RayReplayBuffer(storage=LazyTensorStorage(8)) as rb:  # doctest: +SKIP
    ...     _ = rb.client().extend(torch.full((3,), 7))
    ...     len(rb), rb.sample(2)
    (3, tensor([7, 7]))
    """

    def __init__(
        self,
        *args: Any,
        replay_buffer_cls: type[ReplayBuffer] = ReplayBuffer,
        ray_init_config: dict[str, Any] | None = None,
        remote_config: dict[str, Any] | None = None,
        transport: str = "auto",
        transport_options: dict[str, Any] | None = None,
        delayed_init: bool = False,
        **kwargs: Any,
    ) -> None:
        check_arguments(replay_buffer_cls, transport, transport_options, kwargs)
        recipe = (replay_buffer_cls, args, {**kwargs, "delayed_init": delayed_init})
        (self._link,) = self._launch(Host, [recipe], [remote_config or {}], ray_init_config)

    def client(self) -> RayClient:
        """Return a small, picklable handle that can do all but close the buffer."""
        self.start()
        return RayClient(self._link)
