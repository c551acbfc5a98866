"""What views that read along episodes share."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from tensordict import is_tensor_collection

from tensorreplay.indexes.boundaries import DONE, Boundaries, as_key
from tensorreplay.indexes.episodes import EpisodeIndex, as_index, shared_table
from tensorreplay.storages import Storage
from tensorreplay.views.base import View


class EpisodeView(View):
    """A view with an episode table for each storage that it serves.

    The tables are caches, as they hold nothing that the storage does not.
    """

    _caches: ClassVar[tuple[str, ...]] = ("_tables",)
    _tables: dict[int, EpisodeIndex]
    _boundaries = Boundaries()
    _defers = False
    """Whether a slice sampler's episodes count in place of `_boundaries`, which are defaults."""

    def _find_episodes_by(self, traj_key: Any, done_key: Any, fragmented: bool | None) -> None:
        self._boundaries = Boundaries.of_views(as_key(traj_key), as_key(done_key), fragmented)
        self._defers = self._boundaries == Boundaries.of_views(None, DONE, None)

    def _attach(self, buffer: Any) -> None:
        if not getattr(buffer._writer, "_in_time_order", True):
            raise ValueError(
                f"{type(self).__name__} reads consecutive steps, which a "
                f"{type(buffer._writer).__name__} does not keep. Use a RoundRobinWriter."
            )
        self._tables = {}

    def _restored(self) -> None:
        for table in vars(self).get("_tables", {}).values():
            table._restored()

    def _buffer_on(self, storage: Storage) -> Any:
        """Return the buffer that uses this view on `storage`, if any."""
        users = storage._attached_entities
        return next((rb for rb in users if any(v is self for v in getattr(rb, "_views", ()))), None)

    def _table(self, storage: Storage) -> EpisodeIndex:
        tables = vars(self).setdefault("_tables", {})
        table: EpisodeIndex | None = tables.get(id(storage))
        if table is None or table.storage is not storage:
            buffer = self._buffer_on(storage) if self._defers else None
            table = None if buffer is None else getattr(buffer._sampler, "_episodes", None)
            if table is None or table.storage is not storage:
                table = shared_table(storage, self._boundaries)
            tables[id(storage)] = table
        return table

    def _check_batch(self, batch: Any) -> None:
        if not is_tensor_collection(batch):
            raise TypeError(
                f"{type(self).__name__} needs batches that are TensorDicts, "
                f"got {type(batch).__name__}"
            )


def read_rows(storage: Storage, slots: np.ndarray) -> Any:
    """Return a copy of the rows in `slots`, as one batch."""
    rows = storage._gather(as_index(storage, slots), False)
    return rows if storage._collate is None else storage._collate(rows)
