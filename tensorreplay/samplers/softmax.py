"""The sampler that prefers rows with a high score."""

from __future__ import annotations

from typing import Any

import torch

from tensorreplay.arena import Part
from tensorreplay.indexes.scores import SoftmaxIndex
from tensorreplay.samplers.base import DrawTraits, Info, Sampler
from tensorreplay.schema import NestedKey, show_key
from tensorreplay.schema.transfers import send
from tensorreplay.storages import Storage


class SoftmaxSampler(Sampler):
    """Draws a row in proportion to exp(score / temperature), with replacement.

    A row's score is the `reduction` of its values under `rank_key`, over the steps where
    `mask_key` is true if that is given. Scores may be of any size. A row that scores -inf or NaN
    is never drawn, and rows that score +inf share all the draws.

    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4), sampler=SoftmaxSampler("score"))
    >>> _ = rb.extend(TensorDict(score=torch.tensor([1.0, 2.0, 7.0, 0.0]).log(), batch_size=[4]))
    >>> rb.sampler.probabilities
    tensor([0.1000, 0.2000, 0.7000, 0.0000], dtype=torch.float64)
    """

    requires_shared_state = False
    draw_traits = DrawTraits(trusted=True)

    def __init__(
        self,
        rank_key: NestedKey,
        temperature: float = 1.0,
        *,
        reduction: str = "sum",
        mask_key: NestedKey | None = None,
    ) -> None:
        self._scores = SoftmaxIndex(rank_key, reduction, mask_key, temperature)
        self._given_settings = {"temperature": self.temperature}

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "scores": self._scores}

    @property
    def temperature(self) -> float:
        """What scores are divided by. Setting it reweights the stored rows."""
        return self._scores.temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        with self._locked():
            self._scores.temperature = value

    @property
    def probabilities(self) -> torch.Tensor:
        """Every stored row's chance to be drawn, by slot."""
        if self._source is None:
            return torch.zeros(0, dtype=torch.float64)
        with self._locked():
            return torch.from_numpy(self._scores.probabilities())

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        with (storage := self._meet(storage)).mutex:
            self._require_rows(storage)
            if not self._sampleable_count(storage, batch_size):
                raise RuntimeError(
                    f"cannot sample: every stored row has -inf under {show_key(self._scores.key)}"
                )
            slots = self._scores.draw(self.random_stream.seed(), batch_size)
        return storage.grid.index_of(send(slots, storage.grid.device)), {}

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        self._meet(storage)
        return self.drawable_count(storage) if self._scores.has_mass() else 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rank_key={self._scores.key}, temperature={self.temperature})"
