"""The buffer whose samples carry their own metadata."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.buffers.base import ReplayBuffer
from tensorreplay.writers import TensorDictRoundRobinWriter


class TensorDictReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` of TensorDicts, whose samples carry `index` and the sampler's metadata.

    A written row's value under `priority_key` becomes its priority.

    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
    >>> _ = rb.extend(TensorDict(x=torch.arange(10), batch_size=[10]))
    >>> sample = rb.sample()
    >>> torch.equal(sample["x"], sample["index"])
    True
    """

    _is_tensordict = True
    _default_writer = TensorDictRoundRobinWriter

    def __init__(self, *, priority_key: Any = "td_error", **kwargs: Any) -> None:
        self.priority_key = priority_key
        super().__init__(**kwargs)

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        """Write a batch of rows. With `update_priority=False` their priority key is not used."""
        if type(tensordicts) is not TensorDict and not isinstance(tensordicts, TensorDictBase):
            raise ValueError(
                f"{type(self).__name__} only takes TensorDicts, got {type(tensordicts).__name__}. "
                "Use a ReplayBuffer for other data."
            )
        return super().extend(tensordicts, update_priority=update_priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priorities of a sample's rows from its priority key."""
        if self._prioritized:
            self._update_from(data, None)
