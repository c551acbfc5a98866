"""An ensemble's `[]`: its members and their rows, and a sample's rows by member."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from tensorreplay.ensemble import dense, labels
from tensorreplay.ensemble.members import Member, Roster
from tensorreplay.ensemble.parts import select
from tensorreplay.ensemble.reading import EnsemblePort
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.schema.batches import copy_row, take_rows
from tensorreplay.storages import indexing


def read(port: EnsemblePort, index: Any, of_places: Callable[[list[int]], Any]) -> Any:
    """Do an ensemble's `[]`. `of_places` makes the ensemble of several members."""
    if isinstance(index, TensorDictBase):
        return read_again(port, labels.address_of(index))
    index, *rest = index if isinstance(index, tuple) else (index,)
    if rest and rank(index) > 1:
        ids, slots = indexing.as_array(index), indexing.as_array(rest[0])
        if len(rest) > 1 or slots.shape[: ids.ndim] != ids.shape:
            raise IndexError(f"member ids of shape {ids.shape} do not pair with {slots.shape}")
        return read_again(port, labels.Address(ids, slots, None))
    members, chosen = port.roster.members, chosen_members(port.roster, index)
    if isinstance(chosen, int):
        return members[chosen].buffer[tuple(rest)] if rest else members[chosen].buffer
    if not rest:
        return port.buffer if chosen is None else of_places(chosen)
    rows, places = rest[0] if len(rest) == 1 else tuple(rest), chosen or range(len(members))
    return port.assembly.joined([stored_rows(members[at], rows) for at in places], True)


def split(roster: Roster, sample: TensorDictBase, stacked: bool) -> dict[str | int, Any]:
    """Return each member's rows of a sample, which is `stacked` or flat."""
    grouped: dict[str | int, list[Any]] = {}
    for piece, _ in labels.pieces(sample, None):
        ids = labels.address_of(piece).ids
        dims = min(ids.ndim, 2 if stacked and piece is sample else 1)
        rows = piece.reshape(-1, *piece.batch_size[dims:])
        ids = ids.reshape(len(rows), -1)
        if not ((ids == ids[:, :1]) | (ids < 0)).all():
            rows, ids = rows.reshape(-1), ids.reshape(-1, 1)
        for number, positions in group_rows(ids[:, 0]):
            grouped.setdefault(roster.label_of(number), []).append(dense.unpadded(rows[positions]))
    lazy = isinstance(sample, LazyStackedTensorDict)
    return {label: dense.join(own, "union") if lazy else own[0] for label, own in grouped.items()}


def chosen_members(roster: Roster, index: Any) -> int | list[int] | None:
    """Return the place of one member, those of several, or None for all."""
    place_of, count = roster.place_of, len(roster.members)
    if isinstance(index, (str, *indexing.INTEGERS)) and not isinstance(index, bool):
        return place_of(index)
    if isinstance(index, list) and any(isinstance(each, str) for each in index):
        return list(map(place_of, index))
    ids = None if isinstance(index, slice) or index is ... else indexing.as_array(index)
    if ids is None or ids.dtype.kind == "b" or ids.ndim > 1 or not ids.size:
        return select(index, count)
    return list(map(place_of, ids.tolist())) if ids.ndim else place_of(int(ids))


def stored_rows(member: Member, index: Any) -> Any:
    """Return a copy of a member's rows, collated and not transformed."""
    parts = member.port.parts
    rows = copy_row(parts.storage[index])
    return (member.collate_fn or parts.collate)(rows) if rank(index) else rows


def read_again(port: EnsemblePort, address: labels.Address) -> Any:
    """Return the rows at a sample's address, as the sample showed them."""
    ids, index, inner = address
    while ids.ndim > 2 and (ids == ids[:, :, :1]).all() and (index == index[:, :, :1]).all():
        ids, index = ids[:, :, 0], index[:, :, 0]  # Rows with dimensions of their own.
        inner = None if inner is None else inner[:, :, 0]
    if ids.ndim < 2:
        return port.parts.transforms(_rows_at(port, labels.Address(ids, index, inner)))
    lines = zip(ids, index, [None] * len(ids) if inner is None else inner, strict=True)
    parts = [_rows_at(port, labels.Address(*line)) for line in lines]
    return port.parts.transforms(port.assembly.joined(parts, stacked=True))


def _rows_at(port: EnsemblePort, address: labels.Address) -> Any:
    """Return rows of any members, in the order and shape of the address."""
    (ids, index, inner), roster = labels.flat(address), port.roster
    parts, positions = [], []
    for number, rows in group_rows(ids):
        member = roster.members[roster.place_of(number)]
        with member.blamed():
            if not isinstance(member.port, EnsemblePort):
                own = labels.own_index(member, index[rows])
                part = member.buffer.transform(
                    stored_rows(member, tuple(own.T) if own.ndim > 1 else own)
                )
            elif inner is None:
                raise KeyError("its rows need 'inner_ids': index with sample['index']")
            else:
                below = inner[rows]
                part = read_again(
                    member.port, labels.Address(below[:, 0], index[rows], below[:, 1:])
                )
            part = member.transform(part)
            parts.append(member.fit.finish(part) if member.fit else part)
        positions.append(np.arange(len(ids))[rows])
    if not parts:
        raise IndexError("the index selects no rows")
    batch, shape = parts[0], address.ids.shape
    if len(parts) > 1:
        batch = take_rows(port.assembly.chained(parts), np.concatenate(positions).argsort())
    return batch if len(shape) == 1 else batch.reshape((*shape, *batch.shape[1:]))


def rank(index: Any) -> int:
    """Return an index's number of dimensions, where a slice or a tuple has one."""
    if isinstance(index, (slice, tuple)) or index is ...:
        return 1
    return index.ndim if isinstance(index, torch.Tensor) else int(np.ndim(index))
