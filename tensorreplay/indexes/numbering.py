"""Number episodes as their rows pass by in time order, remembering only those under way."""

from __future__ import annotations

import numpy as np

from tensorreplay.kernels.scores import is_wide


class EpisodeNumbers:
    """Counts episodes in the order in which they begin. Rows come from `lanes` lanes in turn."""

    def __init__(self, lanes: int) -> None:
        self.count, self._lanes = 0, lanes
        self.under_way: dict[int, int] = {}

    def __call__(
        self, ids: np.ndarray | None, done: np.ndarray, begins: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the episode of each of the next rows, which are whole time steps."""
        owners = np.arange(len(done)) % self._lanes
        if ids is not None:
            wide = self._lanes > 1 and is_wide(ids)
            owners = owners + ids.astype(object if wide else np.int64) * self._lanes
        order = np.argsort(owners, kind="stable")
        owners, done = owners[order], done[order]
        begins = np.zeros(len(done), np.bool_) if begins is None else begins[order]
        lasts = np.flatnonzero(done | np.append((owners[1:] != owners[:-1]) | begins[1:], True))
        firsts = np.append(0, lasts[:-1] + 1)
        by_start, numbers = np.argsort(order[firsts]), np.empty(len(lasts), np.int64)
        pieces = (
            by_start,
            owners[lasts[by_start]],
            done[lasts[by_start]],
            begins[firsts[by_start]],
        )
        for piece, owner, ended, anew in zip(*(each.tolist() for each in pieces), strict=True):
            number = self.under_way.pop(owner, self.count)
            numbers[piece] = number = self.count if anew else number
            self.count += number == self.count
            if not ended:
                self.under_way[owner] = number
        episode = np.empty(len(order), np.int64)
        episode[order] = np.repeat(numbers, lasts - firsts + 1)
        return episode

    def end_lane(self, lane: int) -> None:
        """End the episodes that are under way in a lane."""
        self.under_way = {k: n for k, n in self.under_way.items() if k % self._lanes != lane}
