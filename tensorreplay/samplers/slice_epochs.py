"""Slices from every episode in turn."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorreplay.arena import CPU
from tensorreplay.samplers.base import WITHOUT_REPLACEMENT, DrawTraits, Info
from tensorreplay.samplers.slices import SliceSampler
from tensorreplay.samplers.uniform import SamplerWithoutReplacement
from tensorreplay.storages import Storage


class SliceSamplerWithoutReplacement(SliceSampler, SamplerWithoutReplacement):
    """Serves one slice of every episode per epoch. A change in their number begins a new epoch.

    It takes the options of `SliceSampler`. With `shuffle=False` episodes come in storage order.

    >>> sampler = SliceSamplerWithoutReplacement(slice_len=2, shuffle=False)
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler, batch_size=2)
    >>> _ = rb.extend(TensorDict(episode=torch.tensor([7, 7, 8, 8]), batch_size=[4]))
    >>> [batch["episode"].tolist() for batch in rb]
    [[7, 7], [8, 8]]
    """

    requires_shared_state = True

    def __init__(self, *, drop_last: bool = False, shuffle: bool = True, **options: Any) -> None:
        SliceSampler.__init__(self, **options)
        SamplerWithoutReplacement.__init__(self, drop_last=drop_last, shuffle=shuffle)

    @property
    def draw_traits(self) -> DrawTraits:
        return super().draw_traits._replace(independent=False, epochs=True)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        self._last_batch_size = batch_size
        return super().sample(storage, batch_size)

    def _next_episodes(self, available: int, count: int) -> np.ndarray:
        return self._epoch.take(
            self.random_stream,
            available,
            count,
            CPU,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
        ).numpy()

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        with (storage := self._meet(storage)).mutex:
            if not self._sampleable_count(storage, batch_size):
                return False
            length, count = self.split_batch(batch_size)
            least = length if self.strict_length else 1
            return not self.drop_last or self.episode_index.count(least) >= count


WITHOUT_REPLACEMENT.update(
    dict.fromkeys((SliceSampler, SliceSamplerWithoutReplacement), SliceSamplerWithoutReplacement)
)
