"""A buffer in one Ray actor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Concatenate, Self, Unpack, overload

from tensordict import TensorDictBase

from tensorreplay.buffers import ReplayBuffer, write_back
from tensorreplay.buffers.conditional import ConditionalUpdateResult
from tensorreplay.buffers.metadata import MASKS
from tensorreplay.buffers.options import Int
from tensorreplay.buffers.transforms import Transform, Transforms
from tensorreplay.rate_limiter import RateLimiter
from tensorreplay.remote.client import Client, Location, absolute, attempts, check_save
from tensorreplay.remote.host import SWAPS, Description, Host
from tensorreplay.remote.link import Link, Owner, ShardError, check_arguments
from tensorreplay.remote.signatures import (
    EvaluationOptions,
    P,
    R,
    RayOptions,
    like,
    shown_as,
    with_buffer_options,
)
from tensorreplay.samplers import PrioritizedSampler
from tensorreplay.schema.padding import PRESENT
from tensorreplay.storages.labels import GENERATION, INDEX

_NOT_FORWARDED = frozenset({"client", "clients", "close", "shutdown", "start", "is_alive"})


def _method(member: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    """Return the method that calls a buffer's `member` in the actor."""
    name, chains = member.__name__, member.__annotations__.get("return") == "Self"

    def method(self: RayClient, /, *args: Any, **kwargs: Any) -> Any:
        result = self._call(name, *args, **kwargs)
        return self if chains else result

    # Not the rest of the docstring, whose examples are those of a local buffer.
    method.__name__, method.__doc__ = name, (member.__doc__ or "").partition("\n\n")[0]
    return like(member)(method)


def _attribute(name: str) -> Any:
    """Return the property that reads and sets an attribute of the buffer in the actor."""

    def read(self: RayClient) -> Any:
        return self._get(name)

    doc = f"The `{name}` of the buffer in the actor."
    return property(read, lambda self, value: self._set(name, value), doc=doc)


class RayClient(Client):
    """Forwards each public method and attribute to the buffer in the actor."""

    batch_size: int | None = _attribute("batch_size")
    count_draws: bool = _attribute("count_draws")
    dim_extend: int = _attribute("dim_extend")
    dropped_updates: int = _attribute("dropped_updates")
    initialized: bool = _attribute("initialized")
    priority_key: Any = _attribute("priority_key")
    rate_limiter: RateLimiter | None = _attribute("rate_limiter")
    transform: Transforms = _attribute("transform")
    write_count: int = _attribute("write_count")

    diagnostics = _method(ReplayBuffer.diagnostics)
    draw_counts = _method(ReplayBuffer.draw_counts)
    drawable_index = _method(ReplayBuffer.drawable_index)
    empty = _method(ReplayBuffer.empty)
    end_episodes = _method(ReplayBuffer.end_episodes)
    export = _method(ReplayBuffer.export)
    latest = _method(ReplayBuffer.latest)
    load_state_dict = _method(ReplayBuffer.load_state_dict)
    mark_update = _method(ReplayBuffer.mark_update)
    query = _method(ReplayBuffer.query)
    read_all_in_order = _method(ReplayBuffer.read_all_in_order)
    register_load_hook = _method(ReplayBuffer.register_load_hook)
    register_save_hook = _method(ReplayBuffer.register_save_hook)
    remove = _method(ReplayBuffer.remove)
    resize = _method(ReplayBuffer.resize)
    sample_many = _method(ReplayBuffer.sample_many)
    set_ = _method(ReplayBuffer.set_)
    set_at_ = _method(ReplayBuffer.set_at_)
    set_rng = _method(ReplayBuffer.set_rng)
    set_sampler = _method(ReplayBuffer.set_sampler)
    set_storage = _method(ReplayBuffer.set_storage)
    set_writer = _method(ReplayBuffer.set_writer)
    state_dict = _method(ReplayBuffer.state_dict)
    stats = _method(ReplayBuffer.stats)
    synchronize = _method(ReplayBuffer.synchronize)
    update_ = _method(ReplayBuffer.update_)
    update_if_present = _method(ReplayBuffer.update_if_present)
    write_all = _method(ReplayBuffer.write_all)
    if TYPE_CHECKING:  # Of some classes only, so `__getattr__` finds them.
        samples_per_insert: float
        prioritized_sampler: PrioritizedSampler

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
        if "." not in name:
            vars(self).pop("_description", None)

    def _of_subclass(self, name: str) -> Any:
        """Reach what a subclass adds to `ReplayBuffer`."""
        if name in ("_storage", "_sampler", "_writer"):
            raise AttributeError(f"a buffer on Ray has no {name} here: its parts are in its actor")
        if name.startswith("_") or name in _NOT_FORWARDED:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name in self._description.methods:
            return functools.partial(self._call, name)
        return self._get(name)

    if not TYPE_CHECKING:  # It would hide every mistyped name.
        __getattr__ = _of_subclass

    def add(self, data: Any) -> Any:
        """Write one row, and return its index."""
        return self._call_when_admitted("add", data)

    @like(ReplayBuffer.extend)
    def extend(self, data: Any, **options: Any) -> Any:
        """Write a batch of rows, and return their indices."""
        return self._call_when_admitted("extend", data, **options)

    def _sample(self, batch_size: Int | None, return_info: bool, options: Any) -> Any:
        return self._call_when_admitted("sample", batch_size, return_info, **options)

    def _sample_if_ready(self, batch_size: Int | None, return_info: bool, options: Any) -> Any:
        try:  # In one call, so that no other client takes the rows in between.
            return self._call("sample", batch_size, return_info, wait=True, timeout=0, **options)
        except TimeoutError:
            return None

    def can_sample(self, batch_size: Int | None = None) -> bool:
        return self._call("can_sample", batch_size)

    @shown_as(ReplayBuffer.evaluation_sample)
    def evaluation_sample(
        self,
        batch_size: Int | None = None,
        return_info: bool = False,
        **options: Unpack[EvaluationOptions],
    ) -> Any:
        """Return a batch, and leave what training draws next as it is."""
        return self._call("evaluation_sample", batch_size, return_info, **options)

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

    @like(ReplayBuffer.submit_update_if_present)
    def submit_update_if_present(self, **update: Any) -> Future[Any]:
        """Like `update_if_present`, with the result or the error in a future that is done."""
        future: Future[Any] = Future()
        try:
            future.set_result(self._call("update_if_present", **update))
        except Exception as error:
            future.set_exception(error)
        return future

    def append_transform(self, transform: Transform, *, invert: bool = False) -> Self:
        """Add a last transform, which runs in the actor."""
        self._call("append_transform", transform, invert=invert)
        return self

    def insert_transform(self, index: int, transform: Transform, *, invert: bool = False) -> Self:
        """Add a transform before position `index`, which runs in the actor."""
        self._call("insert_transform", index, transform, invert=invert)
        return self

    @like(ReplayBuffer.dumps)
    def dumps(self, path: Location, **options: Any) -> Any:
        """Save the buffer to a folder on the actor's machine."""
        check_save(options)
        return self._call("dumps", absolute(path), **options)

    @like(ReplayBuffer.loads)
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


class RayReplayBuffer(Owner[RayClient], RayClient):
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

    @overload
    def __init__(self, **options: Unpack[RayOptions]) -> None: ...

    @overload
    def __init__(
        self, *args: Any, replay_buffer_cls: type[ReplayBuffer], **kwargs: Any
    ) -> None: ...

    @with_buffer_options
    def __init__(
        self,
        *args: Any,
        replay_buffer_cls: type[ReplayBuffer] = ReplayBuffer,
        ray_init_config: dict[str, Any] | None = None,
        remote_config: dict[str, Any] | None = None,
        transport: str = "auto",
        transport_options: dict[str, Any] | None = None,
        delayed_init: bool | None = False,
        **kwargs: Any,
    ) -> None:
        check_arguments(self, replay_buffer_cls, transport, transport_options, kwargs)
        recipe = (replay_buffer_cls, args, {**kwargs, "delayed_init": delayed_init})
        (self._link,) = self._launch(Host, [recipe], [remote_config or {}], ray_init_config)

    def client(self) -> RayClient:
        """Return a small, picklable handle that can do all but close the buffer."""
        self.start()
        return RayClient(self._link)
