"""What the clients of one actor and of several have in common."""

from __future__ import annotations

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, Unpack

from tensordict import TensorDict

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.options import Int
from tensorreplay.rate_limiter import check_timeout
from tensorreplay.remote.host import Description
from tensorreplay.remote.signatures import SampleOptions, shown_as
from tensorreplay.samplers import Sampler
from tensorreplay.schema.private_api import entries, make_tensordict
from tensorreplay.storages.labels import GENERATION, INDEX
from tensorreplay.storages.picking import as_keys
from tensorreplay.views import View

Location = str | os.PathLike[str]
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-3, 0.05


class Client(ABC):
    """A handle on a buffer whose rows are in Ray actors."""

    service_backend = "ray"
    transport_kind = "ray"
    shared = True

    @property
    @abstractmethod
    def _description(self) -> Description: ...

    @abstractmethod
    def _get(self, name: str) -> Any:
        """Return an attribute of the buffer, by its dotted name."""

    @abstractmethod
    def _set(self, name: str, value: Any) -> None: ...

    @abstractmethod
    def _sample(self, batch_size: Int | None, return_info: bool, options: Any) -> Any: ...

    @abstractmethod
    def can_sample(self, batch_size: Int | None = None) -> bool:
        """Tell whether `sample` would succeed."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def next(self) -> Any:
        """Return the next batch of an iteration, or None when it ends."""

    @property
    def sampler(self) -> Any:
        """A stand-in through which the sampler's settings, such as `beta`, are read and set."""
        return _RemoteSampler("sampler", self._get, self._set)

    @property
    def storage(self) -> Any:
        """A stand-in for the storage's settings, such as `max_size`. Rows are read with `[]`."""
        return _RemotePart("storage", self._get, self._set)

    @property
    def views(self) -> tuple[View, ...]:
        """Copies of the read-time views."""
        return tuple(self._get("views"))

    @property
    def writer(self) -> Any:
        """A stand-in for the writer's settings."""
        return _RemotePart("writer", self._get, self._set)

    def share(self, shared: bool = True) -> Self:
        """Return the buffer, which any process can use already."""
        if not shared:
            raise ValueError("a buffer on Ray is always shared")
        return self

    @shown_as(ReplayBuffer.sample)
    def sample(
        self,
        batch_size: Int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
        **given: Unpack[SampleOptions],
    ) -> Any:
        """Return a batch. With `wait`, wait up to `timeout` seconds until there is one."""
        options: dict[str, Any] = dict(given)
        if include_info is not None:
            options["include_info"] = include_info
        if options.pop("out", None) is not None:
            raise ValueError("a batch from an actor arrives in new memory, so it takes no out=")
        if (keys := options.pop("keys", None)) is not None:
            options["keys"] = as_keys(keys)
        if not wait:
            if timeout is not None or cancel_event is not None:
                raise ValueError("timeout and cancel_event need wait=True")
            return self._sample(batch_size, return_info, options)
        for _ in attempts(timeout, cancel_event):
            drawn = self._sample_if_ready(batch_size, return_info, options)
            if drawn is not None:
                return drawn
        if cancel_event is not None and cancel_event.is_set():
            raise RuntimeError("sampling was cancelled")
        raise TimeoutError(f"the buffer could not be sampled within {timeout} seconds")

    def _sample_if_ready(self, batch_size: Int | None, return_info: bool, options: Any) -> Any:
        ready = self.can_sample(batch_size)
        return self._sample(batch_size, return_info, options) if ready else None

    def wait_until_sampleable(
        self, min_items: Int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Wait until a batch of `min_items` can be drawn. False on a timeout or `cancel_event`."""
        return any(self.can_sample(min_items) for _ in attempts(timeout, cancel_event))

    def __iter__(self) -> Iterator[Any]:
        while (batch := self.next()) is not None:
            yield batch

    def as_dataset(self, *, num_batches: int | None = None) -> NoReturn:
        """Refuse: each worker samples through a client."""
        raise NotImplementedError("a buffer on Ray is not a dataset: give each worker a client()")

    @shown_as(ReplayBuffer.subset)
    def subset(self, *args: Any, **options: Any) -> NoReturn:
        """Refuse, as the rows are in an actor."""
        raise NotImplementedError(
            "a buffer on Ray has no subsets, as its rows are in an actor: use one buffer for each"
        )

    split_episodes = subset

    def _for_write_back(self, sample: Any) -> Any:
        """Leave out of a sample what a priority update does not read."""
        description = self._description
        if type(sample) is not TensorDict or description.reads_samples:
            return sample
        key = description.priority_key
        wanted = (INDEX, GENERATION, key[0] if isinstance(key, tuple) else key)
        kept = {name: value for name, value in entries(sample).items() if name in wanted}
        return make_tensordict(kept, sample.batch_size, sample.device)


def attempts(timeout: float | None, cancel_event: Any = None) -> Iterator[None]:
    """Yield at once, then after ever longer pauses, until `timeout` seconds or `cancel_event`."""
    timeout, pause = check_timeout(timeout), _SHORTEST_PAUSE
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while cancel_event is None or not cancel_event.is_set():
        yield
        left = deadline - time.monotonic()
        if left <= 0:
            return
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)


class _RemotePart:
    """Reads and sets the attributes of one of a remote buffer's parts."""

    def __init__(
        self, part: str, get: Callable[[str], Any], put: Callable[[str, Any], None]
    ) -> None:
        vars(self).update(_part=part, _read=get, _write=put)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_part", "_read", "_write"):
            raise AttributeError(name)
        return self._read(f"{self._part}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        self._write(f"{self._part}.{name}", value)

    def __repr__(self) -> str:
        return f"<the {self._part} of {self._read.__self__!r}>"


@Sampler.register
class _RemoteSampler(_RemotePart):
    """Counts as a sampler, which makes schedulers work."""


def check_save(options: dict[str, Any]) -> None:
    """Refuse the options of `dumps` that cannot work in an actor."""
    if options.get("background"):
        raise ValueError("a save in an actor cannot be followed from here: leave background out")


def absolute(path: Location) -> str:
    """Return a path that means the same in an actor, whose working directory is another."""
    return os.path.abspath(os.path.expanduser(path))
