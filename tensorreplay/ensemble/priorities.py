"""The way back from an ensemble's sample to the priorities in its members."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena.locks import Held
from tensorreplay.buffers.write_back import row_shape
from tensorreplay.ensemble import labels
from tensorreplay.ensemble.labels import Address
from tensorreplay.ensemble.members import Member, Roster
from tensorreplay.errors import PriorityError, warn
from tensorreplay.indexes import updates
from tensorreplay.kernels import contract
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import GENERATION, INDEX
from tensorreplay.transaction import Pending, Step, carry_out

_USUAL_KEY = "td_error"
_BARE = (torch.Tensor, np.ndarray, np.integer, int)


def update_priorities(roster: Roster, index: Any, priority: Any, key: Any) -> None:
    """Do an ensemble's `update_priority`, under its lock. `key` is its own priority key, if any."""
    if not roster.needs.weights and isinstance(index, _BARE):
        warn("update_priority() has no effect, as no member of the ensemble has priorities.")
        return
    steps, storages, orphans = [], [], 0
    pieces = _pieces(index, priority)
    if labels.is_on_device(index if priority is None else priority):
        pieces = _on_host(list(pieces), roster, key)
    for sample, given in pieces:
        piece = Piece(sample, given)
        for member, rows in labels.route(roster, piece.ids, piece.inner):
            if member is None:
                orphans += len(piece.ids[rows])
            elif (port := member.port).priorities.active:
                own_key = key or port.parts.priority_key or _USUAL_KEY
                steps.append(Step(functools.partial(piece.prepare, member, rows, own_key)))
                storages.append(port.parts.storage)
    with Held(storages):
        carry_out(steps)
    roster.orphans[0] += orphans


def _on_host(
    pieces: list[tuple[Any, Any]], roster: Roster, key: Any
) -> Iterator[tuple[Any, torch.Tensor | None]]:
    """Fetch all that an update will read of its pieces, with one wait."""
    samples, given = [sample for sample, _ in pieces], [values for _, values in pieces]
    if not all(map(labels.has_address, samples)):
        return iter(pieces)
    keys = [*labels.ADDRESS, GENERATION]
    for leaf in roster.leaves():
        parts = leaf.port.parts
        keys += [name for view in parts.views + leaf.views for name in view.added_keys]
        if given and given[0] is None:
            keys.append(key or parts.priority_key or _USUAL_KEY)
    return zip(*updates.entries_on_host(samples, keys, *given), strict=True)


def _pieces(index: Any, priority: Any) -> Iterator[tuple[Any, torch.Tensor | None]]:
    if type(index) is TensorDict or not is_parts(index):
        return labels.pieces(index, None if priority is None else updates.as_values(priority))
    keys = list(index) if isinstance(index, Mapping) else range(len(index))
    if priority is None:
        return (piece for key in keys for piece in _pieces(index[key], None))
    if type(priority) is not type(index) or len(priority) != len(keys):
        raise PriorityError("the priorities for several parts must come as the parts do")
    return (piece for key in keys for piece in _pieces(index[key], priority[key]))


def is_parts(index: Any) -> bool:
    """Tell whether this is a list or dict of samples, as `sample_parts` gives."""
    if type(index) not in (dict, list) or not index:
        return False
    parts = index.values() if type(index) is dict else index
    return all(
        isinstance(part, TensorDictBase) and labels.is_container(part.get(INDEX, None))
        for part in parts
    )


class Values(NamedTuple):
    """Finite priorities, none negative, with a line for each element of a sample."""

    lines: np.ndarray
    highest: float
    repeated: bool
    """Whether one value was given for all the elements of a row."""


class Piece:
    """A dense sample or its like, made flat, and the priorities that were given for it."""

    def __init__(self, sample: Any, given: torch.Tensor | None) -> None:
        self._address = labels.address_of(sample)
        self.ids, self._index, self.inner = labels.flat(self._address)
        self._sample = sample if labels.is_container(sample) else {}
        if given is None and not labels.is_container(get_entry(self._sample, INDEX)):
            raise TypeError("update_priority needs priorities, unless it is given a sample")
        self._given = None if given is None else _per_element(given, self._address)
        self._highest_index = _highest(self._index)
        self._values: dict[Any, Values | None] = {}
        self._entries: dict[Any, np.ndarray | None] = {}

    def prepare(self, member: Member, rows: Any, key: Any) -> Pending[None]:
        """Check the update of a member's `rows`."""
        values, priorities = self._given or self._under(key), member.port.priorities
        with member.blamed():
            sample, priority = self._own_sample(member, rows, values)
            update = priorities.of_sample(sample, priority, member.views)
            # What holds for the whole piece need not be looked for again in an untouched part.
            slot = self._highest_index if update.slots is sample[INDEX] else math.inf
            value = values.highest if values is not None and update.values is priority else math.inf
            return priorities.prepare(update, (slot, value))

    def _own_sample(self, member: Member, rows: Any, values: Values | None) -> tuple[Any, Any]:
        """Return a member's `rows` as a sample of its own, and their priorities."""
        index, parts = labels.own_index(member, self._index[rows]), member.port.parts
        arrays = {INDEX: index}
        for name in (
            GENERATION,
            *(key for view in parts.views + member.views for key in view.added_keys),
        ):
            if (entry := self._entry(name)) is not None:
                arrays[name] = entry[rows]
        width = _elements_per_row(parts.storage, index)
        sample = {name: _tensor(array[::width]) for name, array in arrays.items()}
        if values is None:
            return sample, parts.sampler.default_priority
        lines = values.lines[rows]
        if width > 1:
            lines = lines[::width] if values.repeated else lines.reshape(len(index) // width, -1)
        return sample, _tensor(lines)

    def _under(self, key: Any) -> Values | None:
        if key not in self._values:
            found = get_entry(self._sample, key)
            self._values[key] = None if found is None else _per_element(found, self._address)
        return self._values[key]

    def _entry(self, key: Any) -> np.ndarray | None:
        if key not in self._entries:
            value, shape = get_entry(self._sample, key), self._address.ids.shape
            if value is not None:
                if value.shape[: len(shape)] != shape:
                    raise PriorityError(f"{key!r} and {INDEX!r} differ in shape")
                value = value.numpy(force=True).reshape(len(self.ids), *value.shape[len(shape) :])
            self._entries[key] = value
        return self._entries[key]


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))


def _highest(array: np.ndarray) -> Any:
    return array.item(array.argmax()) if array.size else 0  # Several times faster than `max`.


def _per_element(priority: Any, address: Address) -> Values:
    values, shape = updates.as_values(priority).numpy(force=True), address.ids.shape
    count, highest = address.ids.size, _highest(values)
    if not 0 <= highest < math.inf:  # A NaN counts as the highest.
        raise contract.priority_error(highest)
    if values.size and (lowest := values.item(values.argmin())) < 0:
        raise contract.priority_error(lowest)
    if values.size == count:
        return Values(values.reshape(count), highest, False)
    if values.size > count > 0 and (values.shape[: len(shape)] == shape or len(values) == count):
        return Values(values.reshape(count, -1), highest, False)
    if values.size == 1 or (count and values.size in _row_counts(address)):
        return Values(values.reshape(-1).repeat(count // values.size), highest, True)
    raise PriorityError(
        f"expected one priority for each row of {list(shape)}, got shape {list(values.shape)}"
    )


def _row_counts(address: Address) -> Iterator[int]:
    """Yield how many rows there are if the last dimensions only repeat a row, or pad it."""
    ids = address.ids
    index = np.concatenate([ids[..., None], address.slots.reshape(*ids.shape, -1)], -1)
    while index.ndim > 2 and ((index == index[..., :1, :]) | (index[..., :1] < 0)).all():
        index = index[..., 0, :]
        yield math.prod(index.shape[:-1])


def _elements_per_row(storage: Storage, index: np.ndarray) -> int:
    """Return how many neighbouring elements each stored row, such as a whole trajectory, fills."""
    shape = row_shape(storage)
    if not shape:
        return 1
    lines = index.reshape(len(index), -1)
    starts = np.flatnonzero((lines[1:] != lines[:-1]).any(1)) + 1
    width, whole = int(np.gcd.reduce(starts, initial=len(index))), math.prod(shape)
    return width if width % whole else whole
