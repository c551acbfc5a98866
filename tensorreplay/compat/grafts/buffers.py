"""What TorchRL's own code, and programs written for it, ask of a buffer and its transforms."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection

from tensorreplay.buffers import ReplayBuffer, metadata
from tensorreplay.buffers.transforms import Inverted, Transform, Transforms
from tensorreplay.checkpoint.names import is_ours
from tensorreplay.compat.grafts.base import alias, graft
from tensorreplay.compat.registration import THEIRS
from tensorreplay.schema.flatten import leading_shape

_SETTERS: dict[str, Callable[[ReplayBuffer, Any], Any]] = {
    "_storage": lambda buffer, storage: buffer.set_storage(storage, buffer._collate_fn),
    "_sampler": lambda buffer, sampler: buffer.set_sampler(sampler),
    "_writer": lambda buffer, writer: buffer.set_writer(writer),
}


def _as_torchrl_calls_it(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's `_sample`, which may call `_collate_fn` and leave the metadata to `sample`."""

    @functools.wraps(method)
    def _sample(self: ReplayBuffer, batch_size: int) -> tuple[Any, Any]:
        if self._collate_fn is None:
            self._collate_fn = self._storage._collate or _unchanged
        batch, info = method(self, batch_size)
        if self._is_tensordict and isinstance(batch, TensorDictBase):
            lacking = {key: value for key, value in info.items() if batch.get(key, None) is None}
            metadata.attach(batch, lacking)
        return batch, info

    return _sample


def _unchanged(rows: Any) -> Any:
    return rows


@graft(ReplayBuffer)
class _ReplayBuffer:
    _caches = ("_iterator",)
    _iterator: Iterator[Any] | None = None
    _prefetch_cap, _initialized = alias("_prefetch"), alias("initialized")

    def __init_subclass__(cls: Any, **kwargs: Any) -> None:
        host: Any = ReplayBuffer  # This method ends up there, which a bare `super()` cannot know.
        super(host, cls).__init_subclass__(**kwargs)
        if "_sample" in vars(cls) and not is_ours(cls):
            cls._sample = _as_torchrl_calls_it(cls._sample)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        """Take an assignment over a private part as a swap, which the other parts must hear of."""
        replaces = name in vars(self)
        if replaces and name in _SETTERS:
            _SETTERS[name](self, value)
        elif name == "_transform" and not isinstance(value, Transforms):
            object.__setattr__(self, name, Transforms(value))
        else:
            object.__setattr__(self, name, value)
            if replaces and name == "_collate_fn":
                self._bind()

    @property
    def _replay_lock(self: Any) -> Any:
        return self._storage._lock

    @property
    def _service_cls(self) -> type | None:
        """TorchRL's class of the same name. Its `isinstance` checks then accept this buffer."""
        theirs = sys.modules.get(THEIRS)
        twins = (getattr(theirs, kind.__name__, None) for kind in type(self).__mro__)
        return next(filter(None, twins), None)

    @classmethod
    def as_remote(cls, remote_config: dict[str, Any] | None = None) -> Any:
        """Return this class as a Ray actor class. `RayReplayBuffer` is the easier way."""
        import ray

        return ray.remote(**remote_config)(cls) if remote_config else ray.remote(cls)

    def next(self: Any) -> Any:
        """Return the next batch of an iteration that the buffer keeps, or None when it ends."""
        iterator, self._iterator = self._iterator or iter(self), None
        batch: Any = next(iterator, None)
        if batch is not None:
            self._iterator = iterator
        return batch.clear_device_() if is_tensor_collection(batch) else batch

    def read_all_in_order(self: Any, end: int | None = None) -> Any:
        """Return `rb[:end]`: the rows in the order of their slots."""
        return self[:end]

    def write_all(self: Any, data: Any, end: int | None = None) -> None:
        """Overwrite `rb[:end]`, by default as many rows as `data` has."""
        if end is None:
            end = len(data) if isinstance(data, list) else leading_shape(data, 1)[0]
        self[:end] = data


@graft(Transforms)
class _Transforms:
    """The methods of TorchRL's `Compose` that edit it or switch its mode."""

    def train(self: Any, mode: bool = True) -> Transforms:
        """Put the transforms that are modules in training mode, or take them out of it."""
        for transform in self:
            inner = transform.transform if isinstance(transform, Inverted) else transform
            if isinstance(inner, torch.nn.Module):
                inner.train(mode)
        return self

    def eval(self: Any) -> Transforms:
        """The same as `train(False)`."""
        return self.train(False)

    def pop(self: Any, index: int = -1) -> Transform:
        """Remove a transform, and return it."""
        removed = self.transforms.pop(index)
        kept = self.transforms
        vars(self).update(transforms=[], reads=[], writes=[])
        for transform in kept:
            self.append(transform)
        return removed

    def __delitem__(self: Any, index: int) -> None:
        self.pop(index)

    def __setitem__(self: Any, index: int, transform: Transform) -> None:
        place = range(len(self))[index]
        self.insert(place + 1, transform)
        self.pop(place)
