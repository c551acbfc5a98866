"""The base class of samplers."""

from __future__ import annotations

from abc import ABCMeta, abstractmethod
from typing import Any, ClassVar, Self

import torch

from tensorreplay.arena import Part, RandomStream
from tensorreplay.checkpoint import Persistent
from tensorreplay.storages import Storage

Info = dict[Any, Any]
"""What a sampler says about each drawn row, by TensorDict key."""


class SamplerMeta(ABCMeta):
    """Makes `SomeSampler(replacement=False)` build that sampler's without-replacement twin."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.pop("replacement", True):
            twin = vars(cls).get("_without_replacement")
            if twin is None:
                raise TypeError(f"{cls.__name__} has no variant without replacement")
            return twin(*args, **kwargs)
        return super().__call__(*args, **kwargs)


class Sampler(Persistent, metaclass=SamplerMeta):
    """The base class of samplers. A subclass defines `sample`.

    >>> class Newest(Sampler):
    ...     def sample(self, storage, batch_size):
    ...         return torch.arange(len(storage) - batch_size, len(storage)), {}
    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), sampler=Newest())
    >>> _ = rb.extend(torch.arange(5) * 10)
    >>> rb.sample(2)
    tensor([30, 40])
    """

    requires_shared_state = True
    """Whether drawing changes more than the random stream, so that copies would drift apart."""
    _without_replacement: ClassVar[type[Sampler] | None] = None
    _needs_generations = False
    """Whether samples must carry `index_generation`."""
    _metadata_keys: tuple[Any, ...] = ()
    """Keys that this sampler adds to a sample, which is never refused for them on a write."""
    _exact_info = False
    """Whether all metadata is tensors on the rows' device, with one entry for each drawn row."""
    _batch_dims = 1
    """How many dimensions the drawn index has. Above 1 it is a tuple, and needs `_shaped`."""
    _stream: RandomStream

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls, *args, **kwargs)
        self._stream = RandomStream()
        return self

    def _parts(self) -> dict[str, Part]:
        return {"stream": self._stream}

    @property
    def _rng(self) -> torch.Generator | None:
        """The buffer's `generator`, for subclasses to draw with."""
        return self._stream.generator

    @_rng.setter
    def _rng(self, generator: torch.Generator | None) -> None:
        self._stream.generator = generator

    def _attach(self, storage: Storage) -> None:
        """Learn which storage a buffer will ask about. Refuse here one that cannot work."""

    @abstractmethod
    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        """Return the drawn index, a tuple if `storage.ndim` is above 1, and metadata about it."""

    def _shaped(self, batch: Any, shape: torch.Size) -> Any:
        """Give a batch that was read flat the shape of the drawn index."""
        raise NotImplementedError

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        """Tell whether `sample` would succeed."""
        return self._sampleable_count(storage, batch_size) > 0

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        return len(storage)

    def _length(self, storage: Storage) -> int:
        """Return the buffer's length."""
        return len(storage)

    def add(self, index: int) -> None:
        """Hear of this buffer's `add`."""

    def extend(self, index: torch.Tensor) -> None:
        """Hear of this buffer's `extend`."""

    def mark_update(self, index: int | torch.Tensor, *, storage: Storage | None = None) -> None:
        """Hear of any write to the storage."""

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> Any:
        """Set priorities. A sampler that has none ignores them."""

    @property
    def default_priority(self) -> float:
        """The priority that a new row gets."""
        return 1.0

    @property
    def ran_out(self) -> bool:
        """Whether the last batch ended an epoch."""
        return False

    def _empty(self) -> None:
        """Hear that the buffer was emptied."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def stored_rows(storage: Storage) -> int:
    """Return the storage's length, or refuse to sample from an empty one."""
    length = len(storage)
    if not length:
        raise RuntimeError("Cannot sample from an empty storage.")
    return length
