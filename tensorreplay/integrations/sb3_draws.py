"""Uniform batches of plain rows, drawn just as SB3 draws them, and without a TensorDict.

Between two updates of a small network the processor's caches are cold, so time goes by how much
code runs. This runs little, and leaves the newest steps unwritten until one of them is drawn.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.buffers import TensorDictReplayBuffer
from tensorreplay.integrations.sb3_steps import OBSERVATION, Steps
from tensorreplay.journal import CURSOR, LENGTH
from tensorreplay.samplers import RandomSampler
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.labels import NEXT

_FIELDS = (OBSERVATION,), ("action",), (NEXT, OBSERVATION), (NEXT, "terminated"), (NEXT, "reward")
_MOST_UNWRITTEN = 256


class PlainDraws:
    """Reads a buffer that has no views. `keys` are those of dict observations."""

    def __init__(self, buffer: TensorDictReplayBuffer, keys: list[str] | None) -> None:
        self._buffer, self._keys = buffer, keys
        self._columns: Columns | None = None
        self._arrays: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return PlainDraws, (self._buffer, self._keys)

    def sample(self, size: int, steps: Steps) -> list[Any] | None:
        """Return a sample's five fields, or None if the buffer has to draw them itself."""
        buffer = self._buffer
        storage = buffer.storage
        if not len(storage) and steps.count:
            buffer.extend(steps.take())
        columns, journal = storage.current_columns(), storage.journal
        plain = type(columns) is Columns and type(buffer.sampler) is RandomSampler
        if not plain or journal.removed is not None or buffer.transform.reads or storage.is_shared:
            return None
        if columns is not self._columns:
            self._columns, self._arrays = columns, [self._live(columns, path) for path in _FIELDS]
        width, capacity, first = steps.n_envs, storage.max_size, journal.header[CURSOR]
        waiting = steps.count * width
        if not (rows := min(journal.header[LENGTH] + waiting, capacity)):
            return None
        if width == 1 or rows % width:
            slots = np.random.randint(0, rows, size)
        else:
            slots = np.random.randint(0, rows // width, size) * width
            slots += np.random.randint(0, width, size)
        if waiting and (
            waiting > min(_MOST_UNWRITTEN, capacity - first)
            or not set(range(first, first + waiting)).isdisjoint(slots.tolist())
        ):
            buffer.extend(steps.take())
        return [
            {key: torch.from_numpy(leaf.take(slots, 0)) for key, leaf in field.items()}
            if type(field) is dict
            else torch.from_numpy(field.take(slots, 0))
            for field in self._arrays
        ]

    def _live(self, columns: Any, path: tuple[str, ...]) -> np.ndarray | dict[str, np.ndarray]:
        if self._keys is None or path[-1] != OBSERVATION:
            return columns.column(path).numpy()
        return {key: columns.column((*path, key)).numpy() for key in self._keys}
