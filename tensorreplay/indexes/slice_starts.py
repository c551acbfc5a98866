"""Priorities, with a second tree over the rows at which a slice can start."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import CPU, ArraySpec, RandomStream, Role
from tensorreplay.indexes.episodes import EpisodeIndex
from tensorreplay.indexes.priority import PriorityIndex
from tensorreplay.journal import LENGTH
from tensorreplay.kernels import episode_kernels
from tensorreplay.kernels.contract import BETA

_VALID, _TICK, _LEAST, _HEADS = range(4)
_CHUNK = 1 << 16


class SliceStarts(PriorityIndex):
    """The second tree holds each start's mass and 0 elsewhere, so no draw is ever rejected.

    It lives on the host, with the episode table.
    """

    _caches = (
        "_starts_tree",
        "_synced",
        "_allowed",
        "_start_masses",
        "_start_nodes",
        "_masses",
        "_nodes",
    )

    def __init__(self, alpha: float, beta: float, eps: float, within_buffer: bool) -> None:
        super().__init__(alpha, beta, eps, within_buffer, CPU)

    def _bind(self) -> None:
        super()._bind()
        arena = self._arena
        self._synced = arena.counters("synced", 4)
        self._starts_tree: Any = None
        if "allowed" in arena:
            self._allowed, self._start_masses, self._masses, self._nodes = map(
                arena.array, ("allowed", "start_masses", "masses", "nodes")
            )
            self._start_nodes = arena.array("start_nodes")
            masses, highest = arena.tensor("start_masses"), torch.from_numpy(np.ones(1))
            as_they_are = np.array([1.0, 0.0, 0.0]).data  # alpha, beta, eps
            self._starts_tree = kernels.backend_for(CPU).PriorityTree(
                masses, masses, arena.tensor("start_nodes"), highest, as_they_are
            )

    def _restored(self) -> None:
        self._synced[_VALID] = 0
        super()._restored()

    def update(
        self, slots: torch.Tensor, values: torch.Tensor, generations: torch.Tensor | None = None
    ) -> None:
        if self.storage.grid.device != CPU:
            slots, values = _on_host(slots), _on_host(values)
            generations = None if generations is None else _on_host(generations)
        valid, self._synced[_VALID] = self._synced[_VALID], 0
        super().update(slots, values, generations)
        if valid:
            self._copy_masses(np.ascontiguousarray(slots.numpy(force=True), np.int64))
            self._synced[_VALID] = 1

    def _copy_masses(self, slots: np.ndarray) -> None:
        masses, size = np.empty(len(slots)), len(self._allowed)
        episode_kernels().weigh_starts(self._masses, self._allowed, slots, masses)
        self._starts_tree.update(torch.from_numpy(slots), torch.from_numpy(masses), size, 2**62)

    def total(self, episodes: EpisodeIndex, least: int, heads: bool) -> float:
        """Catch up, and return the mass of all starts. The storage must have rows.

        A start has `least` rows left in its episode or, with `heads`, is its episode's first row.
        """
        self.catch_up()
        synced, rows = self._synced, self.storage.journal.header[LENGTH]
        slots, tick = episodes.changes_since(synced[_TICK])
        alike = synced[_VALID] and (synced[_LEAST], synced[_HEADS]) == (least, heads)
        synced[_VALID] = 0
        alike = alike and len(self._allowed) == len(self._masses)
        if slots is None or not alike or len(slots) * least > 8 * rows + 1024:
            self._mark_all(episodes, least, heads)
        elif len(slots):
            changed = np.empty(min(rows, len(slots) * least) + len(slots), np.int64)
            changed[: len(slots)] = slots
            count = episode_kernels().mark_starts(
                episodes.table, slots, least - 1, least, heads, self._allowed, changed[len(slots) :]
            )
            self._copy_masses(changed[: len(slots) + count])
        synced[_TICK], synced[_LEAST], synced[_HEADS], synced[_VALID] = tick, least, heads, 1
        return float(self._start_nodes.item(0, self._starts_tree.levels[-2]))

    def _mark_all(self, episodes: EpisodeIndex, least: int, heads: bool) -> None:
        specs, rows = self._arena.specs, self.storage.journal.header[LENGTH]
        if specs.get("start_masses") != specs["masses"]:
            nodes = specs["nodes"]._replace(shape=(2, specs["nodes"].shape[1]))
            allowed = ArraySpec(specs["masses"].shape, torch.bool, Role.DERIVED)
            self._arena.allocate(
                {"allowed": allowed, "start_masses": specs["masses"], "start_nodes": nodes}
            )
            self._bind()
        for start in range(0, rows, _CHUNK):
            slots = np.arange(start, min(start + _CHUNK, rows))
            episode_kernels().mark_starts(
                episodes.table, slots, 0, least, heads, self._allowed, np.empty_like(slots)
            )
        np.multiply(self._masses[:rows], self._allowed[:rows], self._start_masses[:rows])
        self._starts_tree.rebuild(rows)

    def draw_starts(
        self, stream: RandomStream, count: int, dtype: torch.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return starts, as `total` last defined them, and their importance weights."""
        tree = self._starts_tree
        # Weights are relative to the lightest stored row, whether or not a slice can start there.
        self._start_nodes[1, tree.levels[-2]] = self._nodes[1, tree.levels[-2]]
        tree.settings[BETA] = self.settings[BETA]
        slots, weights = tree.draw(stream, count, dtype)
        return slots.numpy(), weights.numpy()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copy through NumPy: a lazy device can hand out CPU tensors that have no address."""
    return torch.from_numpy(tensor.clone().numpy(force=True))
