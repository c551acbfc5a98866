"""The keyword arguments that an ensemble hands on, for editors and type checkers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypedDict

import numpy as np
import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.options import Int, LimiterOption, SamplerOption, SetupOptions
from tensorreplay.buffers.parts import Collate
from tensorreplay.buffers.transforms import Transform
from tensorreplay.ensemble.adapters import Adapter

if TYPE_CHECKING:
    # A member has what every buffer has, and whatever its own class adds.
    class AnyBuffer(ReplayBuffer, Any): ...
else:
    AnyBuffer = ReplayBuffer

Shares: TypeAlias = Sequence[Any] | Mapping[Any, Any] | np.ndarray | torch.Tensor | str
"""A weight for each member, in order or by name; or "size", or "sampleable"."""
Schedule: TypeAlias = Iterable[Sequence[Any]] | Mapping[int, Any]
"""(step, weights) pairs."""


class Sampled(Protocol):
    """A buffer of ours, or a buffer or dataset of TorchRL's."""

    @property
    def sample(self) -> Callable[..., Any]: ...


class MixOptions(TypedDict, total=False):
    """The arguments of `SamplerEnsemble`."""

    p: Shares | None
    sample_from_all: bool
    num_buffer_sampled: Int | None
    mix: str
    temperature: float
    schedule: Schedule | None
    on_short: str
    min_rows: Int
    comparable_weights: bool | str | None
    names: Sequence[str | None] | None


class EnsembleOptions(MixOptions, SetupOptions, LimiterOption):
    """Those, and the arguments of `ReplayBuffer` other than its three parts."""


class SubsetOptions(EnsembleOptions, SamplerOption, total=False):
    """What a subset of an ensemble may have otherwise than the whole."""

    transforms: Sequence[Transform | None] | None
    collate_fns: Sequence[Collate | None] | None
    lazy: bool
    dense: bool | str
    fill: Mapping[Any, Any] | None
    adapters: Sequence[Adapter | None] | None
    pad_to: Mapping[Any, int] | None
    routing_key: Any
    routing_dim: int | None
    priority_key: Any
    offline_fraction: float
