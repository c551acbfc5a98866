"""What a writer subclass written for TorchRL calls after `_storage.set`."""

from __future__ import annotations

import math
from typing import Any

import torch

from tensorreplay.compat.grafts.base import graft
from tensorreplay.writers import Writer


@graft(Writer)
class _Writer:
    def _replicate_index(self: Any, index: Any) -> Any:
        """Return positions in time as the [n, ndim] index of every row written there."""
        storage = self._storage
        if storage.ndim == 1:
            return index
        width = math.prod(storage._grid[1:])
        slots = torch.as_tensor(index).cpu().reshape(-1, 1) * width + torch.arange(width)
        return torch.stack(storage._index_of(slots.reshape(-1)), -1)

    def _mark_update_entities(self, index: Any) -> None:
        """Do nothing: the storage has already told its buffers."""
