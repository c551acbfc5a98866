"""An ensemble's `[]`: its members, and their rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.ensemble import routing, stacking
from tensorreplay.ensemble.parts import UNROUTED
from tensorreplay.ensemble.reading import Reading
from tensorreplay.ensemble.selection import select
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.schema.batches import copy_row
from tensorreplay.storages import indexing


class Access(Reading):
    """Part of `ReplayBufferEnsemble`."""

    def _subset(self, places: list[int]) -> Any:
        raise NotImplementedError

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(UNROUTED)

    def __getitem__(self, index: Any) -> Any:
        """Return a member by id or name, an ensemble of several, or with two indices their rows.

        One-dimensional `rb[ids, index]` reads `index` from each of `ids`, as stored. A sample's
        `index` entry, or its [parts, rows] metadata, reads the rows as the sample showed them.
        """
        if isinstance(index, TensorDictBase):
            return self._read_again(routing.address_of(index))
        index, *rest = index if isinstance(index, tuple) else (index,)
        if rest and _rank(index) > 1:
            ids, slots = indexing.as_array(index), indexing.as_array(rest[0])
            if len(rest) > 1 or slots.shape[: ids.ndim] != ids.shape:
                raise IndexError(f"member ids of shape {ids.shape} do not pair with {slots.shape}")
            return self._read_again(routing.Address(ids, slots, None))
        chosen = self._chosen(index)
        if isinstance(chosen, int):
            buffer = self._members[chosen].buffer
            return buffer[tuple(rest)] if rest else buffer
        if not rest:
            return self if chosen is None else self._subset(chosen)
        rows = rest[0] if len(rest) == 1 else tuple(rest)
        parts = []
        for member in self._members if chosen is None else map(self._members.__getitem__, chosen):
            part = copy_row(member.buffer._storage[rows])
            parts.append(
                (member.collate_fn or member.buffer._collate)(part) if _rank(rows) else part
            )
        return self._joined(parts, stacked=True)

    def _chosen(self, index: Any) -> int | list[int] | None:
        """Return the place of one member, those of several, or None for all."""
        if isinstance(index, (str, *indexing.INTEGERS)) and not isinstance(index, bool):
            return self._place_of(index)
        if isinstance(index, list) and any(isinstance(each, str) for each in index):
            return list(map(self._place_of, index))
        if isinstance(index, slice) or index is ... or indexing.as_array(index).dtype.kind == "b":
            return select(index, len(self._members))
        ids = indexing.as_array(index)
        if ids.ndim > 1 or not ids.size:
            return select(index, len(self._members))
        return list(map(self._place_of, ids.tolist())) if ids.ndim else self._place_of(int(ids))

    def _read_again(self, address: routing.Address) -> Any:
        ids, index, inner = address
        while ids.ndim > 2 and (ids == ids[:, :, :1]).all() and (index == index[:, :, :1]).all():
            ids, index = ids[:, :, 0], index[:, :, 0]  # Rows with dimensions of their own.
            inner = None if inner is None else inner[:, :, 0]
        if ids.ndim > 1:
            lines = zip(ids, index, [None] * len(ids) if inner is None else inner, strict=True)
            parts = [self._rows_at(routing.Address(*line)) for line in lines]
            return self._transform(self._joined(parts, stacked=True))
        return self._transform(self._rows_at(routing.Address(ids, index, inner)))

    def _rows_at(self, address: routing.Address) -> Any:
        """Return rows of any members, in the order and shape of the address."""
        ids, index, inner = routing.flat(address)
        parts, positions = [], []
        for number, rows in group_rows(ids):
            member = self._members[self._place_of(number)]
            buffer = member.buffer
            with member.blamed():
                if isinstance(buffer, Access):
                    if inner is None:
                        raise KeyError("its rows need 'inner_ids': index with sample['index']")
                    below = inner[rows]
                    part = buffer._read_again(
                        routing.Address(below[:, 0], index[rows], below[:, 1:])
                    )
                else:
                    own = routing.own_index(member, index[rows])
                    part = copy_row(buffer._storage[tuple(own.T) if own.ndim > 1 else own])
                    part = buffer._transform((member.collate_fn or buffer._collate)(part))
                parts.append(member.transform(part))
            positions.append(np.arange(len(ids))[rows])
        if not parts:
            raise IndexError("the index selects no rows")
        batch = parts[0] if len(parts) == 1 else _in_order(self._chained(parts), positions)
        shape = address.ids.shape
        return batch if len(shape) == 1 else batch.reshape((*shape, *batch.shape[1:]))


def _in_order(batch: Any, positions: Sequence[np.ndarray]) -> Any:
    order = np.concatenate(positions).argsort()
    return stacking.take(batch, torch.from_numpy(order))


def _rank(index: Any) -> int:
    """Return an index's number of dimensions, where a slice or a tuple has one."""
    if isinstance(index, (slice, tuple)) or index is ...:
        return 1
    return index.ndim if isinstance(index, torch.Tensor) else int(np.ndim(index))
