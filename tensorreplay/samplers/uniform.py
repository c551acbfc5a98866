"""Samplers that give every stored row the same chance."""

from __future__ import annotations

from typing import Any

from tensorreplay import kernels
from tensorreplay.arena import Part
from tensorreplay.samplers.base import Info, Sampler, stored_rows
from tensorreplay.samplers.epoch import Epoch
from tensorreplay.storages import Storage


class SamplerWithoutReplacement(Sampler):
    """Serves every row once per epoch. A change of length begins a new epoch.

    >>> rb = ReplayBuffer(sampler=SamplerWithoutReplacement(shuffle=False), batch_size=2)
    >>> _ = rb.extend(torch.arange(5))
    >>> list(rb)
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self._epoch = Epoch()

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "epoch": self._epoch}

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        slots = self._epoch.take(
            self._stream,
            stored_rows(storage),
            batch_size,
            storage._slot_device,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
        )
        return storage._index_of(slots), {}

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        return len(storage) >= (batch_size if self.drop_last else 1)

    @property
    def ran_out(self) -> bool:
        return self._epoch.ran_out

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self._epoch.ran_out = value

    def _empty(self) -> None:
        self._epoch.restart()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._epoch.progress:.1%} sampled)"


SamplerWithoutReplacement._without_replacement = SamplerWithoutReplacement


class RandomSampler(Sampler):
    """Draws uniformly, with replacement. This is the default sampler.

    >>> rb = ReplayBuffer(sampler=RandomSampler())
    >>> _ = rb.add(torch.tensor(7))
    >>> rb.sample(3)
    tensor([7, 7, 7])
    """

    requires_shared_state = False
    _without_replacement = SamplerWithoutReplacement

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        device = storage._slot_device
        uniform = kernels.backend_for(device).uniform
        slots = uniform(self._stream, batch_size, stored_rows(storage), device)
        return storage._index_of(slots), {}
