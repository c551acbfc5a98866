"""The way back from an ensemble's sample to its members' rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from tensordict import LazyStackedTensorDict

from tensorreplay.arena.locks import Held
from tensorreplay.buffers import write_back
from tensorreplay.buffers.conditional import ConditionalUpdateResult
from tensorreplay.buffers.metadata import MASKS
from tensorreplay.buffers.write_back import Returned, Values
from tensorreplay.ensemble import labels
from tensorreplay.ensemble.members import Member, Roster
from tensorreplay.indexes.updates import entries_on_host
from tensorreplay.schema import Path
from tensorreplay.schema.padding import PRESENT
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import GENERATION
from tensorreplay.transaction import Pending, Step, carry_out


def update(roster: Roster, sample: Any, values: Values) -> ConditionalUpdateResult:
    """Do an ensemble's method of this name, under its lock."""
    steps: list[Step[None]] = []
    outcome = _route(roster, sample, values, steps, {})
    leaves = [leaf.port.parts for leaf in roster.leaves()]
    with Held([parts.storage for parts in leaves]):
        carry_out(steps)
    if not roster.needs.generations:
        write_back.track_generations(leaves)
    return write_back.result_of(outcome())


def _route(
    roster: Roster,
    sample: Any,
    values: Values,
    steps: list[Step[None]],
    drawn: dict[int, list[np.ndarray]],
) -> Callable[[], torch.Tensor]:
    """Add each member's share to `steps`. Returns what tells afterwards which rows were found.

    `drawn` collects each buffer's indices over all the parts of a lazy sample.
    """
    if isinstance(sample, LazyStackedTensorDict):
        pairs = zip(sample.tensordicts, _unbound(sample, values), strict=True)
        outcomes = [_route(roster, part, own, steps, drawn) for part, own in pairs]
        return lambda: torch.stack([outcome() for outcome in outcomes], sample.stack_dim)
    if not labels.is_container(sample):
        raise TypeError(f"update() needs a sample, or its info, got {type(sample).__name__}")
    if labels.is_on_device(sample) and labels.has_address(sample):
        masks = [(PRESENT, *path) for path, _ in write_back.tensors_in(values)]
        (sample,), _ = entries_on_host([sample], (*labels.ADDRESS, GENERATION, *MASKS, *masks))
    address = labels.address_of(sample)
    whole = Returned.of(sample, address.slots, address.ids.shape, values)
    ids, _, inner = labels.flat(address)
    updated = torch.zeros(len(ids), dtype=torch.bool)
    present = {
        path: mask.reshape(len(ids), -1).any(1)
        for path in whole.values
        if len(ids) and isinstance(mask := get_entry(sample, (PRESENT, *path)), torch.Tensor)
    }

    def prepare(member: Member, rows: Any) -> Pending[None]:
        parts, own = member.port.parts, whole.at(rows)
        with member.blamed():
            given, names = dict(own.values), member.fit.stored if member.fit else {}
            own.values.clear()
            for path, value in given.items():
                stored = names.get(path, path)
                if path not in present:
                    own.values[stored] = value
                elif present[path][rows].any():
                    own.values[stored] = _unpadded(parts.storage, stored, value)
            own = own._replace(places=labels.own_index(member, own.places))
            keys = [key for view in member.views for key in view.added_keys]
            pending = write_back.prepare(parts, own, keys, drawn[id(member.buffer)])
        return pending.then(lambda found: updated.__setitem__(rows, found & bool(own.values)))

    for member, rows in labels.route(roster, ids, inner):
        if member is not None:
            index = labels.own_index(member, whole.places[rows])
            drawn.setdefault(id(member.buffer), []).append(index)
            steps.append(Step(functools.partial(prepare, member, rows), id(member.buffer.storage)))
    return lambda: updated.reshape(whole.shape)


def _unbound(sample: LazyStackedTensorDict, values: Values) -> list[Values]:
    """Return the values of each part of a lazy sample."""
    shape, dim = tuple(sample.batch_size), sample.stack_dim
    lazy = isinstance(values, LazyStackedTensorDict) and values.stack_dim == dim
    if lazy and (stack := cast(LazyStackedTensorDict, values)).batch_size[: len(shape)] == shape:
        return list(stack.tensordicts)
    parts = {
        path: write_back.in_lines(path, value, shape).unflatten(0, shape).unbind(dim)
        for path, value in write_back.tensors_in(values)
    }
    return [{path: own[at] for path, own in parts.items()} for at in range(shape[dim])]


def _unpadded(storage: Storage, path: Path, value: torch.Tensor) -> torch.Tensor:
    """Cut off what a dense batch has added to a member's shape of a key."""
    if not len(storage) or value.is_nested:
        return value
    column = storage.read_column(path, torch.zeros(1, dtype=torch.int64, device="cpu"))
    shape = value.shape[1:] if column.is_nested else column.shape[1:]
    shape = shape[len(write_back.row_shape(storage)) :]
    sizes = (*shape, *(1,) * value.ndim)[: value.ndim - 1]
    return value[(slice(None), *map(slice, sizes))]
