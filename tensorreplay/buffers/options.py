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
from tensorreplay.schema import NestedKey
from tensorreplay.storages import Storage
from tensorreplay.views import View
from tensorreplay.writers import Writer

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Batch = TypeVar("Batch", covariant=True, default=Any)
    """What a buffer's `sample` returns."""

    # A buffer's own parts have the members of their base class, and any others.
    class AnyStorage(Storage, Any): ...

    class AnySampler(Sampler, Any): ...

    class AnyWriter(Writer, Any): ...

    class RowIndex(int, Any):
        """What `add` returns: an int, unless the storage has lanes or the writer refuses."""
else:
    from typing import TypeVar

    Batch = TypeVar("Batch", covariant=True)
    AnyStorage, AnySampler, AnyWriter, RowIndex = Storage, Sampler, Writer, int


# TorchRL's parts, each known by one member, as TorchRL may not be installed.
class TheirStorage(Protocol):
    @property
    def max_size(self) -> object: ...


class TheirSampler(Protocol):
    @property
    def ran_out(self) -> object: ...


class TheirWriter(Protocol):
    @property
    def register_storage(self) -> object: ...


class ForeignUnit(Protocol):
    @property
    def expand(self) -> object: ...


Int: TypeAlias = int | np.integer
StorageLike: TypeAlias = Storage | TheirStorage | Callable[[], Storage | TheirStorage]
SamplerLike: TypeAlias = Sampler | TheirSampler | Callable[[], Sampler | TheirSampler]
WriterLike: TypeAlias = Writer | TheirWriter | Callable[[], Writer | TheirWriter]


class ReadOptions(TypedDict, total=False):
    """The arguments of `ReplayBuffer` that say how drawn rows become a batch."""

    batch_size: Int | None
    sample_unit: View | ForeignUnit | None
    views: Sequence[View]
    collate_fn: Collate | None
    transform: Transform | None
    pin_memory: bool
    prefetch: Int | None
    dim_extend: int | None
    generator: torch.Generator | None
    count_draws: bool


class SetupOptions(ReadOptions, total=False):
    """The arguments of `ReplayBuffer` other than its parts."""

    transform_factory: Callable[[], Transform] | None
    checkpointer: Any
    consume_after_n_samples: int | None
    shared: bool
    compilable: bool | None
    delayed_init: bool | None
    service_backend: str
    service_backend_options: dict[str, Any] | None
    transport: str
    transport_options: dict[str, Any] | None


class CommonOptions(SetupOptions, total=False):
    """The arguments of `ReplayBuffer`, less the two that a preset may choose."""

    storage: StorageLike | None
    writer: WriterLike | None


class SamplerOption(TypedDict, total=False):
    sampler: SamplerLike | None


class LimiterOption(TypedDict, total=False):
    rate_limiter: RateLimiter | None


class BufferOptions(CommonOptions, SamplerOption, LimiterOption):
    """All arguments of `ReplayBuffer`."""


class SubsetOptions(ReadOptions, SamplerOption, total=False):
    """The arguments of a buffer in which a subset may differ from it."""

    priority_key: NestedKey
    consume_after_n_samples: int | None
    compilable: bool | None
