"""Buffers that come with a `PrioritizedSampler`."""

from __future__ import annotations

from typing import Any

import torch

from tensorreplay.buffers.base import ReplayBuffer
from tensorreplay.buffers.tensordict import TensorDictReplayBuffer
from tensorreplay.errors import MAX_ROWS
from tensorreplay.samplers import PrioritizedSampler, Sampler


class _WithPriorities(ReplayBuffer):
    """Builds the sampler along with the storage. Priorities are always in sync with writes."""

    _sampler_options: dict[str, Any]

    def _assemble(self, storage: Any, sampler: Any, *args: Any, **rest: Any) -> None:
        def default() -> Sampler:
            return PrioritizedSampler(
                min(self._storage.max_size, MAX_ROWS), **self._sampler_options
            )

        super()._assemble(storage, default if sampler is None else sampler, *args, **rest)

    @property
    def prioritized_sampler(self) -> Sampler:
        """The same as `sampler`."""
        return self._sampler


class PrioritizedReplayBuffer(_WithPriorities):
    """A `ReplayBuffer` with a `PrioritizedSampler`, to which its own arguments go.

    `sync=False`, TorchRL's way round several processes, changes nothing here.

    >>> rb = PrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=LazyTensorStorage(8))
    >>> _ = rb.extend(torch.zeros(8, 3))
    >>> batch, info = rb.sample(2, return_info=True)
    >>> info["priority_weight"]
    tensor([1., 1.])
    >>> rb.update_priority(info, [0.5, 2.0])
    """

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float,
        sampler_device: torch.device | str | None = None,
        sync: bool = True,
        **kwargs: Any,
    ) -> None:
        if sampler_device is not None and kwargs.get("sampler") is not None:
            raise TypeError("sampler_device cannot be given along with a sampler")
        self._sampler_options = {
            "alpha": alpha,
            "beta": beta,
            "eps": eps,
            "dtype": dtype,
            "device": sampler_device,
        }
        super().__init__(**kwargs)


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer, _WithPriorities):
    """A `TensorDictReplayBuffer` with a `PrioritizedSampler`, to which its own arguments go.

    `sync=False`, TorchRL's way round several processes, changes nothing here.

    >>> rb = TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=LazyTensorStorage(8))
    >>> _ = rb.add(TensorDict(x=torch.zeros(3)))
    >>> sample = rb.sample(1)
    >>> rb.update_tensordict_priority(sample.set("td_error", torch.tensor([2.5])))
    >>> rb.sampler.priorities.tolist()
    [2.5]
    """

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        priority_key: Any = "td_error",
        eps: float = 1e-8,
        sampler_device: torch.device | str | None = None,
        sync: bool = True,
        reduction: str = "max",
        **kwargs: Any,
    ) -> None:
        if "sampler" in kwargs:
            raise TypeError(
                "this buffer makes its own sampler; give yours to TensorDictReplayBuffer"
            )
        self._sampler_options = {
            "alpha": alpha,
            "beta": beta,
            "eps": eps,
            "reduction": reduction,
            "device": sampler_device,
        }
        super().__init__(priority_key=priority_key, **kwargs)
