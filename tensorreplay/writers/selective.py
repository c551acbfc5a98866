"""What writers share that keep only some of the rows that they are given."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
import torch

from tensorreplay.storages import Storage
from tensorreplay.transaction import Pending
from tensorreplay.writers.base import Writer

REJECTED = -1


class SelectiveWriter(Writer):
    """A rejected row's index is -1, or None from `add`."""

    keeps_order = False

    def register_storage(self, storage: Storage) -> None:
        if storage.ndim > 1:
            raise ValueError(
                f"{type(self).__name__} needs a one-dimensional storage. To keep whole "
                "trajectories, write each as one row."
            )
        super().register_storage(storage)

    def add(self, data: Any) -> int | None:
        with self._storage.mutex:
            return self.prepare_rows(data, False).commit()

    def extend(self, data: Any) -> torch.Tensor:
        with self._storage.mutex:
            return self.prepare_rows(data, True).commit()

    def prepare_rows(self, data: Any, batched: bool) -> Pending[Any]:
        return self._offer(data, batched).then(torch.from_numpy if batched else only_slot)

    @abstractmethod
    def _offer(self, data: Any, batched: bool) -> Pending[np.ndarray]:
        """Choose a slot for each row, and return what `_store` does."""

    def _store(
        self, data: Any, batched: bool, slots: np.ndarray, admitted: int
    ) -> Pending[np.ndarray]:
        """Prepare the rows that got a slot. The commit counts `admitted`, and gives `slots`."""
        storage, kept = self._storage, (slots != REJECTED).nonzero()[0]

        def count(_: None = None) -> np.ndarray:
            self._written[0] += admitted
            return slots

        if not len(kept):
            return Pending(count)
        data = self._as_new(data)
        if not batched:
            return storage.prepare_set(int(slots[0]), data).then(count)
        return storage.prepare_new(slots, data, None if len(kept) == len(slots) else kept).then(
            count
        )


def only_slot(slots: np.ndarray) -> int | None:
    """Return a single row's slot as `add` does."""
    return None if slots[0] == REJECTED else int(slots[0])
