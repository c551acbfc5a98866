"""The way back from an ensemble's sample to the priorities in its members."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena.locks import Held
from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.write_back import Update
from tensorreplay.ensemble import routing
from tensorreplay.ensemble.members import Member
from tensorreplay.ensemble.membership import Membership
from tensorreplay.ensemble.routing import Address
from tensorreplay.errors import PriorityError
from tensorreplay.kernels import contract
from tensorreplay.samplers import PrioritizedSampler, updates
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages.labels import GENERATION, INDEX

_USUAL_KEY = "td_error"


class WriteBack(Membership):
    """Part of `ReplayBufferEnsemble`."""

    _caches = ("_orphans",)

    def _bind(self) -> None:
        super()._bind()
        self._orphans = self._arena.counters("orphans", 1)

    def _leaves(self) -> list[ReplayBuffer]:
        """Return each buffer that holds rows once, however deeply it is nested."""
        found = {}
        for buffer in self._rbs:
            for leaf in buffer._leaves() if isinstance(buffer, WriteBack) else (buffer,):
                found[id(leaf)] = leaf
        return list(found.values())

    @property
    def dropped_updates(self) -> int:
        """How many priority updates came too late: the row was overwritten, or its member left."""
        return int(self._orphans[0]) + sum(leaf.dropped_updates for leaf in self._leaves())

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
            self._follow(None if self._sampler.mix == "priority" else ())
            found = list(_pieces(index, priority))
            shares = [share for piece in found for share in self._shares(*piece)]
            targets = [share for share in shares if share[0] is not None]
            pooled = self._sampler.mix == "priority" and targets
            storages = [member.buffer._storage for member, _, _ in targets]
            with Held(self._storage._storages if pooled else storages):
                checked = [(member, _checked(member, *rest)) for member, *rest in targets]
                for member, update in checked:
                    _apply(member.buffer, update)
                if pooled:
                    self._pool_highest()
            self._orphans[0] += sum(count for member, count, _ in shares if member is None)

    def _shares(self, piece: Any, given: torch.Tensor | None) -> Iterator[tuple[Any, Any, Any]]:
        """Yield (member, its rows of the piece, their priorities), or (None, count, None)."""
        address = routing.address_of(piece)
        shape, dims = address.ids.shape, address.ids.ndim
        ids, index, inner = routing.flat(address, dims)
        routes = list(routing.route(self, ids, inner))
        members = [member for member, _ in routes if member is not None]
        if not (self._needed().weights or any(member.buffer._prioritized for member in members)):
            yield from ((None, len(ids[rows]), None) for member, rows in routes if member is None)
            return
        if dims > 1 and any(_may_have_dimensions(member.buffer) for member in members):
            dims = _row_dims(address)
            ids, index, inner = routing.flat(address, dims)
            routes = list(routing.route(self, ids, inner))
        is_sample = routing.is_container(piece) and routing.is_container(get_entry(piece, INDEX))
        generations = get_entry(piece, GENERATION) if routing.is_container(piece) else None
        if generations is not None:
            if generations.numel() != address.ids.size:
                raise PriorityError(f"{GENERATION!r} and {INDEX!r} differ in size")
            generations = generations.numpy(force=True).reshape(len(ids), *shape[dims:])
        if given is None and not is_sample:
            raise TypeError("update_priority needs priorities, unless it is given a sample")
        by_key: dict[Any, np.ndarray | None] = {}
        for member, rows in routes:
            if member is None:
                yield None, len(ids[rows]), None
                continue
            buffer = member.buffer
            key = (
                None
                if given is not None
                else self.priority_key or buffer.priority_key or _USUAL_KEY
            )
            if key not in by_key:
                found = given if key is None else get_entry(piece, key)
                by_key[key] = None if found is None else _per_row(found, shape, dims)
            if not buffer._prioritized:
                continue
            own = routing.own_index(member, index[rows], 1 + len(shape) - dims)
            cut: tuple[Any, ...] = (rows,)
            if dims < len(shape):  # Rows may have been padded to the longest member's.
                cut = (rows, *_extent(own, len(shape) - dims))
                own = own[(slice(None), *cut[1:])]
            sample: Any = {INDEX: torch.from_numpy(np.ascontiguousarray(own))}
            if generations is not None:
                sample[GENERATION] = torch.from_numpy(np.ascontiguousarray(generations[cut]))
            if buffer._views and is_sample and isinstance(piece, TensorDictBase):
                whole = piece.reshape(len(ids), *shape[dims:])[cut]
                sample = whole.exclude(INDEX).update(sample)
            values = by_key[key]
            if values is not None:
                values = values[cut if values.shape[1 : len(cut)] == shape[dims:] else rows]
            yield member, sample, values

    def _pool_highest(self) -> None:
        """Have a new row in any member start at the highest priority that one of them has seen."""
        trees = [leaf._sampler._index.current() for leaf in self._leaves()]  # type: ignore[attr-defined]
        marks = [(float(tree.highest), tree) for tree in trees if tree is not None]
        top = max((mark for mark, _ in marks), default=0.0)
        for mark, tree in marks:
            if mark < top and (top + tree.settings[contract.EPS]) <= _largest(tree.settings):
                tree.highest.fill_(top)


def _largest(settings: Any) -> float:
    alpha = settings[contract.ALPHA]
    return math.inf if alpha < 0.95 else contract.MAX_MASS ** (1 / alpha)


def _pieces(index: Any, priority: Any) -> Iterator[tuple[Any, torch.Tensor | None]]:
    if type(index) is not TensorDict and _is_parts(index):
        keys = list(index) if isinstance(index, Mapping) else range(len(index))
        if priority is not None and (
            type(priority) is not type(index) or len(priority) != len(keys)
        ):
            raise PriorityError("the priorities for several parts must come as the parts do")
        for key in keys:
            yield from _pieces(index[key], None if priority is None else priority[key])
        return
    try:
        yield from routing.pieces(index, None if priority is None else updates.as_values(priority))
    except ValueError as error:
        raise PriorityError(str(error)) from None


def _is_parts(index: Any) -> bool:
    if type(index) not in (dict, list) or not index:
        return False
    parts = index.values() if type(index) is dict else index
    return all(
        isinstance(part, TensorDictBase) and routing.is_container(part.get(INDEX, None))
        for part in parts
    )


def _per_row(priority: Any, shape: tuple[int, ...], dims: int) -> np.ndarray:
    """Return checked priorities with one line for each row, which the first `dims` of `shape` count."""
    values, rows = updates.as_values(priority).numpy(force=True), math.prod(shape[:dims])
    if values.size and not (values.min() >= 0 and values.max() < math.inf):
        raise contract.priority_error(float(values[~(np.isfinite(values) & (values >= 0))].flat[0]))
    if values.size == rows:
        return values.reshape(rows)
    if values.size == 1:
        return values.reshape(1).repeat(rows)
    if values.size and values.shape[:dims] == shape[:dims]:
        return values.reshape(rows, *values.shape[dims:])
    if values.size and values.shape[0] == math.prod(shape):
        return values.reshape(rows, *shape[dims:], *values.shape[1:])
    raise PriorityError(
        f"expected one priority for each row of {list(shape)}, got shape {list(values.shape)}"
    )


def _may_have_dimensions(buffer: ReplayBuffer) -> bool:
    """Tell whether a row, such as a whole trajectory, may fill several elements of a sample."""
    columns = getattr(buffer._storage, "_columns", None)
    return columns is None or bool(columns.layout.root.shape)


def _row_dims(address: Address) -> int:
    """Return how many dimensions are left once those that only repeat a row are taken off."""
    ids, index, _ = address
    dims = ids.ndim
    index = np.concatenate([ids[..., None], index.reshape(*ids.shape, -1)], -1)
    while dims > 1 and ids.size and ((index == index[..., :1, :]) | (index[..., :1] < 0)).all():
        index, dims = index[..., 0, :], dims - 1
    return dims


def _extent(index: np.ndarray, dims: int) -> list[slice]:
    stored = np.nonzero(index[0] >= 0)[:dims]
    return [slice(int(axis.max(initial=0)) + 1) for axis in stored]


def _checked(member: Member, sample: Any, values: np.ndarray | None) -> Update:
    """Return a member's update, having raised whatever applying it would."""
    buffer = member.buffer
    sampler, capacity = buffer._sampler, buffer._storage.max_size
    try:
        priority = sampler.default_priority if values is None else torch.from_numpy(values)
        if type(sample) is dict and buffer._views:  # A bare index says nothing to redirect by.
            reduction = getattr(sampler, "reduction", "max")
            given = updates.as_values(priority)
            update = buffer._as_update(sample[INDEX], given, sample.get(GENERATION), reduction)
        else:
            update = buffer._read_update(sample, priority)
        if update.slots.numel():
            highest = int(update.slots.numpy(force=True).max())
            if highest >= capacity:
                raise contract.slot_error(highest, capacity)
            if isinstance(sampler, PrioritizedSampler):
                top = float(update.values.numpy(force=True).max())
                if not sampler._index._fits(top, sampler.alpha):
                    raise contract.priority_error(top)
    except Exception as error:
        member.blame(error)
        raise
    return update


def _apply(buffer: ReplayBuffer, update: Update) -> None:
    if buffer._custom_route:
        buffer.update_priority(*buffer._as_arguments(update))
    else:
        buffer._apply(update)
