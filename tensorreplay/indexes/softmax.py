"""Each stored row's score, under a tree that draws from their softmax."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from tensorreplay.indexes.scores import ScoreIndex
from tensorreplay.kernels import score_kernels
from tensorreplay.kernels.scores import FAN_OUT, SHARE


class SoftmaxIndex(ScoreIndex):
    """Each node weighs its children against its own best score, so no scale is too large."""

    _caches = ("_heat",)
    _tree_rows = (3,)

    def __init__(self, key: Any, reduction: str, mask_key: Any, temperature: float) -> None:
        super().__init__(key, reduction, mask_key)
        self.temperature = temperature

    def _bind(self) -> None:
        super()._bind()
        self._heat = self._arena.counters("temperature", 1, torch.float64)

    @property
    def temperature(self) -> float:
        """What scores are divided by. A change rebuilds the tree at its next use."""
        return self._heat[0]

    @temperature.setter
    def temperature(self, value: float) -> None:
        if not 0 < float(value) < math.inf:
            raise ValueError(f"temperature must be finite and above 0, got {value!r}")
        if float(value) != self._heat[0]:
            self._heat[0], self.seen[0] = float(value), -1

    def has_mass(self) -> bool:
        """Tell whether any stored row scores above -inf."""
        self.catch_up()
        return bool(self._slots and self._tree[SHARE, -FAN_OUT:].max() > 0)

    def draw(self, seed: int, count: int) -> np.ndarray:
        """Return `count` slots, once `has_mass` has said that there are any."""
        return score_kernels().draw_softmax(self._tree, self._starts, seed, count)

    def _write(self, slots: np.ndarray, scores: np.ndarray) -> None:
        score_kernels().set_softmax(self._tree, self._starts, slots, scores, self._heat[0])

    def probabilities(self) -> np.ndarray:
        """Return each stored row's chance, by following its path through the tree."""
        places = np.arange(len(self.storage))
        chances = np.full(len(places), float(self.has_mass()))
        for start in self._starts[:-1] if chances.any() else ():
            shares = self._tree[SHARE, start:]
            totals = shares.reshape(-1, FAN_OUT).sum(1)[places // FAN_OUT]
            chances *= shares[places] / np.where(totals > 0, totals, 1.0)
            places //= FAN_OUT
        return chances

    def _check_tree(self, scores: np.ndarray) -> None:
        if np.isfinite(scores.max()):
            masses = np.exp((scores - scores.max()) / self.temperature)
            assert np.allclose(self.probabilities(), masses / masses.sum(), rtol=1e-9, atol=1e-300)
