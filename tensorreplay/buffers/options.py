"""What the buffers' arguments and results are, for editors and type checkers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypedDict

import numpy as np
import torch

from tensorreplay.buffers.parts import Collate
from tensorreplay.buffers.transforms import Transform
from tensorreplay.rate_limiter import RateLimiter
from tensorreplay.samplers import Sampler
from tensorreplay.storages import Storage
from tensorreplay.views import View
from tensorreplay.writers import Writer

if TYPE_CHECKING:
    # A buffer's own parts have the members of their base class, and any others.
    class AnyStorage(Storage, Any): ...

    class AnySampler(Sampler, Any): ...

    class AnyWriter(Writer, Any): ...
else:
    AnyStorage, AnySampler, AnyWriter = Storage, Sampler, Writer


class ForeignPart(Protocol):
    """A storage, sampler or writer of TorchRL's."""

    @property
    def _empty(self) -> Callable[..., object]: ...


class ForeignUnit(Protocol):
    """A sample unit of TorchRL's."""

    @property
    def expand(self) -> Callable[..., object]: ...


Int: TypeAlias = int | np.integer
StorageLike: TypeAlias = Storage | ForeignPart | Callable[[], Storage | ForeignPart]
SamplerLike: TypeAlias = Sampler | ForeignPart | Callable[[], Sampler | ForeignPart]
WriterLike: TypeAlias = Writer | ForeignPart | Callable[[], Writer | ForeignPart]


class ReadOptions(TypedDict, total=False):
    """The arguments of `ReplayBuffer` that say how drawn rows become a batch."""

    batch_size: Int | None
    sample_unit: View | ForeignUnit | None
    views: Sequence[View]
    collate_fn: Collate | None
    transform: Transform | None
    transform_factory: Callable[[], Transform] | None
    pin_memory: bool
    prefetch: Int | None
    dim_extend: int | None
    generator: torch.Generator | None
    count_draws: bool


class CommonOptions(ReadOptions, total=False):
    """The arguments of `ReplayBuffer`, less the two that a preset may choose."""

    storage: StorageLike | None
    writer: WriterLike | None
    checkpointer: Any
    consume_after_n_samples: int | None
    shared: bool
    compilable: bool | None
    delayed_init: bool | None
    service_backend: str
    service_backend_options: dict[str, Any] | None
    transport: str
    transport_options: dict[str, Any] | None


class SamplerOption(TypedDict, total=False):
    sampler: SamplerLike | None


class LimiterOption(TypedDict, total=False):
    rate_limiter: RateLimiter | None


class BufferOptions(CommonOptions, SamplerOption, LimiterOption):
    """All arguments of `ReplayBuffer`."""
