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
from tensorreplay.storages import ListStorage
from tensorreplay.storages.labels import GENERATION, INDEX

_USUAL_KEY = "td_error"


class WriteBack(Membership):
    """Part of `ReplayBufferEnsemble`."""

    _caches = ("_orphans",)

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
                piece = _Piece(sample, given)
                for member, rows in routing.route(self, piece.ids, piece.inner):
                    if member is None:
                        orphans += len(piece.ids[rows])
                    elif member.buffer._prioritized:
                        key = self.priority_key or member.buffer.priority_key or _USUAL_KEY
                        shares.append((member, *piece.share(member, rows, key)))
            with Held([member.buffer._storage for member, _, _ in shares]):
                checked = [(share[0].buffer, _checked(*share)) for share in shares]
                for buffer, update in checked:
                    if buffer._custom_route:
                        buffer.update_priority(*buffer._as_arguments(update))
                    else:
                        buffer._apply(update)
            self._orphans[0] += orphans
            if self._sampler.mix == "priority":
                with self._all_held():
                    self._sampler._over(self._storage).pool_highest()


class _Piece:
    """A dense sample or its like, made flat, and the priorities that were given for it."""

    def __init__(self, sample: Any, given: torch.Tensor | None) -> None:
        self._address = routing.address_of(sample)
        self.ids, self._index, self.inner = routing.flat(self._address)
        self._sample = sample if routing.is_container(sample) else {}
        if given is None and not routing.is_container(get_entry(self._sample, INDEX)):
            raise TypeError("update_priority needs priorities, unless it is given a sample")
        self._given = None if given is None else _per_element(given, self._address)
        self._priorities: dict[Any, tuple[np.ndarray | None, bool]] = {}
        self._entries: dict[Any, np.ndarray | None] = {}

    def share(self, member: Member, rows: Any, key: Any) -> tuple[dict[Any, Any], Any]:
        """Return a member's `rows` as a sample of its own, and their priorities if any."""
        index, buffer = routing.own_index(member, self._index[rows]), member.buffer
        values, repeated = self._given or self._under(key)
        values = None if values is None else values[rows]
        sample = {INDEX: index}
        for name in (GENERATION, *(name for view in buffer._views for name in view._metadata_keys)):
            if (value := self._entry(name)) is not None:
                sample[name] = value[rows]
        if (width := _elements_per_row(buffer, index)) > 1:
            sample = {name: value[::width] for name, value in sample.items()}
            if values is not None:
                values = values[::width] if repeated else values.reshape(len(index) // width, -1)
        tensors = {name: torch.from_numpy(np.ascontiguousarray(v)) for name, v in sample.items()}
        return tensors, None if values is None else torch.from_numpy(np.ascontiguousarray(values))

    def _under(self, key: Any) -> tuple[np.ndarray | None, bool]:
        if key not in self._priorities:
            value = get_entry(self._sample, key)
            found = (None, False) if value is None else _per_element(value, self._address)
            self._priorities[key] = found
        return self._priorities[key]

    def _entry(self, key: Any) -> np.ndarray | None:
        if key not in self._entries:
            value, shape = get_entry(self._sample, key), self._address.ids.shape
            if value is not None:
                if value.shape[: len(shape)] != shape:
                    raise PriorityError(f"{key!r} and {INDEX!r} differ in shape")
                value = value.numpy(force=True).reshape(len(self.ids), *value.shape[len(shape) :])
            self._entries[key] = value
        return self._entries[key]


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


def _per_element(priority: Any, address: Address) -> tuple[np.ndarray, bool]:
    """Return checked priorities with a line for each element, and whether any were repeated."""
    values, shape = updates.as_values(priority).numpy(force=True), address.ids.shape
    count = address.ids.size
    if values.size and not (values.min() >= 0 and values.max() < math.inf):
        raise contract.priority_error(float(values[~(np.isfinite(values) & (values >= 0))].flat[0]))
    if values.size == count:
        return values.reshape(count), False
    if values.size > count and (values.shape[: len(shape)] == shape or len(values) == count):
        return values.reshape(count, -1), False
    if values.size == 1 or values.size in _row_counts(address):
        return values.reshape(-1).repeat(count // values.size), True
    raise PriorityError(
        f"expected one priority for each row of {list(shape)}, got shape {list(values.shape)}"
    )


def _row_counts(address: Address) -> Iterator[int]:
    """Yield how many rows there are if the last dimensions only repeat a row, or pad it."""
    ids = address.ids
    index = np.concatenate([ids[..., None], address.index.reshape(*ids.shape, -1)], -1)
    while index.ndim > 2 and ((index == index[..., :1, :]) | (index[..., :1] < 0)).all():
        index = index[..., 0, :]
        yield math.prod(index.shape[:-1])


def _elements_per_row(buffer: ReplayBuffer, index: np.ndarray) -> int:
    """Return how many neighbouring elements each stored row, such as a whole trajectory, fills."""
    storage, shape = buffer._storage, ()
    if (columns := getattr(storage, "_columns", None)) is not None:
        shape = columns.layout.root.shape
    elif isinstance(storage, ListStorage) and len(storage):
        shape = getattr(storage.get(0), "batch_size", ())
    if not shape:
        return 1
    lines = index.reshape(len(index), -1)
    starts = np.flatnonzero((lines[1:] != lines[:-1]).any(1)) + 1
    width, whole = int(np.gcd.reduce(starts, initial=len(index))), math.prod(shape)
    return width if width % whole else whole


def _checked(member: Member, sample: dict[Any, Any], values: torch.Tensor | None) -> Update:
    """Return a member's update, having raised whatever applying it would."""
    buffer = member.buffer
    sampler, capacity = buffer._sampler, buffer._storage.max_size
    with member.blamed():
        update = buffer._read_update(sample, sampler.default_priority if values is None else values)
        if (highest := _highest(update.slots)) >= capacity:
            raise contract.slot_error(highest, capacity)
        if isinstance(sampler, PrioritizedSampler):
            highest = _highest(update.values)
            if not sampler._index._fits(highest, sampler.alpha):
                raise contract.priority_error(highest)
    return update


def _highest(values: torch.Tensor) -> Any:
    found = values.numpy(force=True)
    return found.item(found.argmax()) if found.size else 0  # Several times faster than `max`.
