"""What writers share that keep only some of the rows that they are given."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import INDEX
from tensorreplay.writers.base import Writer

REJECTED = -1


class SelectiveWriter(Writer):
    """A rejected row's index is -1, or None from `add`."""

    _in_time_order = False

    def register_storage(self, storage: Storage) -> None:
        if storage.ndim > 1:
            raise ValueError(
                f"{type(self).__name__} needs a one-dimensional storage. To keep whole "
                "trajectories, write each as one row."
            )
        super().register_storage(storage)

    def add(self, data: Any) -> int | None:
        with self._storage._lock:
            slot = int(self._offer(data, False)[0])
        return None if slot == REJECTED else slot

    def extend(self, data: Any) -> torch.Tensor:
        with self._storage._lock:
            return torch.from_numpy(self._offer(data, True))

    @abstractmethod
    def _offer(self, data: Any, batched: bool) -> np.ndarray:
        """Choose a slot for each row, `_store` them, and return the slots."""

    def _store(self, data: Any, batched: bool, slots: np.ndarray) -> None:
        """Write the rows that got a slot."""
        kept = (slots != REJECTED).nonzero()[0]
        if not len(kept):
            return
        if self._storage._labelled and (
            type(data) is TensorDict or isinstance(data, TensorDictBase)
        ):
            # A sample that lands on its own slot is a new row here, not an edit.
            data = data if get_entry(data, INDEX) is None else data.exclude(INDEX)
        if not batched:
            self._storage.set(int(slots[0]), data)
        else:
            self._storage._set_new(slots, data, None if len(kept) == len(slots) else kept)
