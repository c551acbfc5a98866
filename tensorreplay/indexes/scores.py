"""Each stored row's score, under a tree that finds the lowest ones."""

from __future__ import annotations

import itertools

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.indexes.base import Index
from tensorreplay.reductions import reduce_rows
from tensorreplay.schema import Path
from tensorreplay.storages import ListStorage

_FAN_OUT = 32
_CHUNK = 1 << 16


class ScoreIndex(Index):
    """A row's score is the `reduction` of its values under `key`."""

    _caches = ("_levels",)

    def __init__(self, key: Path, reduction: str) -> None:
        self._key, self._reduction = key, reduction
        super().__init__()

    def _bind(self) -> None:
        super()._bind()
        self._levels: list[np.ndarray] = []
        """Scores, then each level's minima. NaN marks an empty place."""
        if "tree" in self._arena:
            tree, starts = self._arena.array("tree"), _starts(self._arena.notes["slots"])
            self._levels = [tree[start:end] for start, end in itertools.pairwise(starts)]

    def _restored(self) -> None:
        self._seen[0] = -1

    def scores(self) -> np.ndarray:
        """Return the live scores of the stored rows."""
        self.catch_up()
        return self._levels[0][: len(self.storage)] if self._levels else np.zeros(0)

    def lowest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return up to `count` of the lowest scores and their slots, by score and then slot."""
        self.catch_up()
        places = np.zeros(1, np.int64)
        if not self._levels:
            return np.zeros(0), places[:0]
        for level in reversed(self._levels):
            children = (np.sort(places)[:, None] * _FAN_OUT + np.arange(_FAN_OUT)).reshape(-1)
            places = children[level[children].argsort(kind="stable")[:count]]
            places = places[~np.isnan(level[places])]
        return self._levels[0][places], places

    def apply(self, entries: np.ndarray) -> bool:
        if not self._levels or len(self._levels[0]) < self.storage._journal.size:
            return False
        slots = np.where(entries < 0, ~entries, entries)
        self._read(slots[slots < len(self.storage)])
        return True

    def rebuild(self) -> None:
        size, length = self.storage._journal.size, len(self.storage)
        if not size:
            return
        if self._arena.notes.get("slots") != size:
            spec = ArraySpec((_starts(size)[-1],), torch.float64, Role.DERIVED)
            self._arena.allocate({"tree": spec})
            self._arena.note("slots", size)
            self._bind()
        self._arena.array("tree").fill(np.nan)
        for start in range(0, length, _CHUNK):
            self._read(np.arange(start, min(length, start + _CHUNK)))

    def _read(self, slots: np.ndarray) -> None:
        if not len(slots):
            return
        self._levels[0][slots] = self._stored_scores(slots)
        for below, above in itertools.pairwise(self._levels):
            slots = np.unique(slots // _FAN_OUT) if len(slots) > _FAN_OUT else slots // _FAN_OUT
            above[slots] = np.fmin.reduce(below.reshape(-1, _FAN_OUT)[slots], axis=1)

    def _stored_scores(self, slots: np.ndarray) -> np.ndarray:
        ragged = isinstance(self.storage, ListStorage)
        groups = torch.from_numpy(slots).split(1 if ragged else len(slots))
        scores = [
            reduce_rows(self.storage._column(self._key, group), len(group), self._reduction)
            for group in groups
        ]
        values = torch.cat(scores).double().numpy(force=True)
        return np.where(np.isnan(values), -np.inf, values)

    def check(self) -> None:
        scores = self.scores()
        if len(scores):
            assert (scores == self._stored_scores(np.arange(len(scores)))).all()
            assert self.lowest(len(scores))[1].tolist() == scores.argsort(kind="stable").tolist()


def _starts(slots: int) -> list[int]:
    """Return where each level starts, then where the last, a single node's children, ends."""
    starts = [0]
    while len(starts) == 1 or slots > 1:
        slots = -(-slots // _FAN_OUT)
        starts.append(starts[-1] + slots * _FAN_OUT)
    return starts
