"""The way back from an ensemble's sample to the priorities in its members."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena.locks import Held
from tensorreplay.ensemble import routing
from tensorreplay.ensemble.membership import Membership
from tensorreplay.ensemble.priorities import Piece
from tensorreplay.errors import PriorityError
from tensorreplay.samplers import updates
from tensorreplay.storages.labels import INDEX

_USUAL_KEY = "td_error"


class WriteBack(Membership):
    """Part of `ReplayBufferEnsemble`."""

    _caches: ClassVar[tuple[str, ...]] = ("_orphans",)

    def _bind(self) -> None:
        super()._bind()
        self._orphans = self._arena.counters("orphans", 1)

    @property
    def dropped_updates(self) -> int:
        """How many priority updates came too late: the row was overwritten, or its member left."""
        return self._orphans[0] + sum(leaf.dropped_updates for leaf in self._leaves())

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priorities of a sample's rows from the priority key."""
        self.update_priority(data)

    def update_priority(self, index: Any, priority: Any = None) -> None:
        """Set priorities in the members that have any: all of them, or none.

        `index` is a sample, its info, its parts, its `index` entry, or a pair (buffer_ids, index).
        With the first three, updates for rows that have been overwritten since are dropped, and
        `priority` defaults to the priority key.
        """
        with self._storage._lock:
            shares, orphans = [], 0
            for sample, given in _pieces(index, priority):
                piece = Piece(sample, given)
                for member, rows in routing.route(self, piece.ids, piece.inner):
                    if member is None:
                        orphans += len(piece.ids[rows])
                    elif member.buffer._prioritized:
                        key = self.priority_key or member.buffer.priority_key or _USUAL_KEY
                        shares.append((piece, member, rows, key))
            with Held([member.buffer._storage for _, member, _, _ in shares]):
                checked = [
                    (member.buffer, piece.update_for(member, rows, key))
                    for piece, member, rows, key in shares
                ]
                for buffer, update in checked:
                    if buffer._custom_route:
                        buffer.update_priority(*buffer._as_arguments(update))
                    else:
                        buffer._apply(update)
            self._orphans[0] += orphans
            if self._sampler.mix == "priority":
                with self._all_held():
                    self._sampler._over(self._storage).pool_highest()


def _pieces(index: Any, priority: Any) -> Iterator[tuple[Any, torch.Tensor | None]]:
    if type(index) is TensorDict or not _is_parts(index):
        return routing.pieces(index, None if priority is None else updates.as_values(priority))
    keys = list(index) if isinstance(index, Mapping) else range(len(index))
    if priority is None:
        return (piece for key in keys for piece in _pieces(index[key], None))
    if type(priority) is not type(index) or len(priority) != len(keys):
        raise PriorityError("the priorities for several parts must come as the parts do")
    return (piece for key in keys for piece in _pieces(index[key], priority[key]))


def _is_parts(index: Any) -> bool:
    if type(index) not in (dict, list) or not index:
        return False
    parts = index.values() if type(index) is dict else index
    return all(
        isinstance(part, TensorDictBase) and routing.is_container(part.get(INDEX, None))
        for part in parts
    )
