"""What the clients of one actor and of several have in common."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from tensordict import TensorDict, is_tensor_collection

from tensorreplay.remote.host import Description
from tensorreplay.samplers import Sampler
from tensorreplay.schema.private_api import entries, make_tensordict
from tensorreplay.storages.labels import GENERATION, INDEX

Location = str | os.PathLike[str]
_LONGEST_PAUSE = 0.05


class Client(ABC):
    """A handle on a buffer whose rows are in Ray actors."""

    service_backend = "ray"
    transport_kind = "ray"

    @property
    @abstractmethod
    def _description(self) -> Description: ...

    @abstractmethod
    def _get(self, name: str) -> Any:
        """Return an attribute of the buffer, by its dotted name."""

    @abstractmethod
    def _set(self, name: str, value: Any) -> None: ...

    @abstractmethod
    def _sample(self, batch_size: int | None, return_info: bool, options: Any) -> Any: ...

    @abstractmethod
    def can_sample(self, batch_size: int | None = None) -> bool:
        """Tell whether `sample` would succeed."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def next(self) -> Any:
        """Return the next batch of an iteration, or None when it ends."""

    @property
    def sampler(self) -> Any:
        """A stand-in through which the sampler's settings, such as `beta`, are read and set."""
        return _RemoteSampler(self)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
        **options: Any,
    ) -> Any:
        """Return a batch. With `wait`, wait up to `timeout` seconds until there is one."""
        if not wait:
            if timeout is not None or cancel_event is not None:
                raise ValueError("timeout and cancel_event need wait=True")
        elif not self.wait_until_sampleable(batch_size, timeout, cancel_event):
            if cancel_event is not None and cancel_event.is_set():
                raise RuntimeError("sampling was cancelled")
            raise TimeoutError(f"the buffer could not be sampled within {timeout} s")
        return self._sample(batch_size, return_info, options)

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Wait for `min_items` rows, by default a batch. False means timed out or cancelled."""
        size = self._description.batch_size or min_items or 1
        deadline, pause = None if timeout is None else time.monotonic() + timeout, 1e-3
        while len(self) < (min_items or size) or not self.can_sample(size):
            if deadline is not None and time.monotonic() >= deadline:
                return False
            if cancel_event is not None and cancel_event.is_set():
                return False
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return True

    def __iter__(self) -> Iterator[Any]:
        while (batch := self.next()) is not None:
            yield batch

    def as_dataset(self, **options: Any) -> Any:
        raise NotImplementedError("a buffer on Ray is not a dataset: give each worker a client()")

    def _for_write_back(self, sample: Any) -> Any:
        """Leave out of a sample what a priority update does not read."""
        description = self._description
        if type(sample) is not TensorDict or description.reads_samples:
            return sample
        key = description.priority_key
        wanted = (INDEX, GENERATION, key[0] if isinstance(key, tuple) else key)
        kept = {name: value for name, value in entries(sample).items() if name in wanted}
        return make_tensordict(kept, sample.batch_size, sample.device)


def is_sample(index: Any) -> bool:
    """Tell a sample, or the info that came with one, from a bare index."""
    return isinstance(index, Mapping) or is_tensor_collection(index)


@Sampler.register
class _RemoteSampler:
    """Reads and sets the attributes of a client's sampler, which makes schedulers work."""

    def __init__(self, client: Client) -> None:
        vars(self).update(_client=client)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_client":
            raise AttributeError(name)
        return self._client._get(f"sampler.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        self._client._set(f"sampler.{name}", value)

    def __repr__(self) -> str:
        return f"<the sampler of {self._client!r}>"


def absolute(path: Location) -> str:
    """Return a path that means the same in an actor, whose working directory is another."""
    return os.path.abspath(os.path.expanduser(path))
