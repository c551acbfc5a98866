"""Samplers that give every stored row the same chance."""

from __future__ import annotations

import sys
from typing import Any

from tensorreplay import kernels
from tensorreplay.arena import Part
from tensorreplay.samplers.base import WITHOUT_REPLACEMENT, DrawTraits, Info, Sampler, stored_rows
from tensorreplay.samplers.epoch import Epoch
from tensorreplay.storages import Storage
from tensorreplay.storages.foreign import as_storage

_FLAT = DrawTraits(trusted=True, exact_info=True, flat_info=True)
_UNIFORM = _FLAT._replace(independent=True, uniform=True, shuffles=True)


class SamplerWithoutReplacement(Sampler):
    """Serves every row once per epoch. A change of length begins a new epoch.

    >>> rb = ReplayBuffer(sampler=SamplerWithoutReplacement(shuffle=False), batch_size=2)
    >>> _ = rb.extend(torch.arange(5))
    >>> list(rb)
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    _last_batch_size = 0

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self._epoch = Epoch()

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "epoch": self._epoch}

    @property
    def draw_traits(self) -> DrawTraits:
        return _FLAT._replace(epochs=True, shuffles=self.shuffle and not self.drop_last)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        storage, self._last_batch_size = as_storage(self, storage), batch_size
        slots = self._epoch.take(
            self.random_stream,
            stored_rows(storage),
            batch_size,
            storage.grid.device,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
        )
        return storage.grid.index_of(slots), {}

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

    @property
    def len_storage(self) -> int:
        """How many rows, or episodes, the current epoch goes over."""
        return self._epoch.size

    @property
    def _remaining_batches(self) -> int:  # type: ignore[override]
        """The batches left in this epoch, past which TorchRL's buffer must not prefetch."""
        if not self._last_batch_size:
            return sys.maxsize
        whole, rest = divmod(self._epoch.left, self.split_batch(self._last_batch_size)[1])
        return 0 if self.ran_out else whole + bool(rest and not self.drop_last)


class RandomSampler(Sampler):
    """Draws uniformly, with replacement. This is the default sampler.

    >>> rb = ReplayBuffer(sampler=RandomSampler())
    >>> _ = rb.add(torch.tensor(7))
    >>> rb.sample(3)
    tensor([7, 7, 7])
    """

    requires_shared_state = False

    @property
    def draw_traits(self) -> DrawTraits:
        return _UNIFORM

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        grid = as_storage(self, storage).grid
        uniform = kernels.backend_for(grid.device).uniform
        slots = uniform(self.random_stream, batch_size, stored_rows(storage), grid.device)
        return grid.index_of(slots), {}


WITHOUT_REPLACEMENT.update(
    dict.fromkeys((RandomSampler, SamplerWithoutReplacement), SamplerWithoutReplacement)
)
