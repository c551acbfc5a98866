"""The stored rows, grouped by their value under one key."""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from tensorreplay.indexes.consumption import ConsumptionIndex
from tensorreplay.indexes.drawable import Sifted
from tensorreplay.schema import Path, show_key
from tensorreplay.storages import Storage, TensorStorage

_CHUNK = 1 << 14
_NONE = np.zeros(0, np.int64)
_BARRED = object()
"""Stands for the value of a row that may not be drawn, which is in no group."""


class GroupIndex(Sifted):
    """Maps each value, a string for instance, to its slots in ascending order.

    The table is a cache that each process keeps for itself. It depends only on the stored rows,
    so a loaded buffer draws what the saved one would have. With a `size` it also lists the whole
    groups, and with the index of the rows' `versions` it can leave out old rows.
    """

    _caches = ("members", "values", "whole", "_value_of", "_summary")
    among: ConsumptionIndex | None = None
    """Leaves out retired rows. Whoever retires one has to journal that."""
    _size = 0
    _versions: GroupIndex | None = None
    _oldest = -math.inf

    def __init__(self, key: Path, size: int = 0, versions: GroupIndex | None = None) -> None:
        self._key, self._size, self._versions = key, size, versions
        self._bind()

    def _bind(self) -> None:
        self.seen, self._early = (np.array([value]).data for value in (-1, 0))
        self.members: dict[Hashable, np.ndarray] = {}
        self.values: list[Any] = []
        """The keys of `members`, in an order that does not depend on how they came."""
        self.whole: list[tuple[Any, int]] = []
        """Each value with 0, 1, ..., once for every `size` of its rows, in that same order."""
        self._value_of: list[Any] = []
        self._summary: tuple[np.ndarray, np.ndarray] | None = None

    def _restored(self) -> None:
        self._bind()

    def reread(self) -> None:
        """Read every row again at the next use, as live views may have changed some."""
        self._bind()

    def numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `values`, which must be numbers, and the size of each one's group."""
        self._catch_up_numbers()
        if self._summary is None:
            sizes = [len(self.members[value]) for value in self.values]
            self._summary = np.array(self.values, np.float64), np.array(sizes, np.int64)
        return self._summary

    def _catch_up_numbers(self) -> None:
        self.catch_up()
        if self.values and not isinstance(self.values[-1], (int, float)):  # Numbers sort first.
            raise TypeError(f"{show_key(self._key)} must hold one number for each row")

    def between(self, low: float, high: float) -> np.ndarray:
        """Return the slots whose value, which must be a number, is from `low` to below `high`."""
        self._catch_up_numbers()
        start, end = (bisect.bisect_left(self.values, bound) for bound in (low, high))
        return np.sort(np.concatenate([_NONE, *map(self.members.get, self.values[start:end])]))

    def values_at(self, slots: np.ndarray) -> list[Any]:
        """Return the values, which must be numbers, of some rows that may be drawn."""
        self._catch_up_numbers()
        return [self._value_of[slot] for slot in slots.tolist()]

    def keep_from(self, oldest: float) -> None:
        """Catch up, with the rows of versions below `oldest` left out. Only those between move."""
        self.catch_up()
        if self._versions is not None and oldest != self._oldest:
            moving = self._versions.between(*sorted((oldest, self._oldest)))
            self._oldest = oldest
            self._take_in(moving)

    def _admitted(self, slots: np.ndarray) -> np.ndarray:
        """Tell which of some stored rows belong in a group."""
        if self.among is not None:
            admitted = self.among.are_live(slots)
        else:
            allowed = self.allowed()
            admitted = np.ones(len(slots), np.bool_) if allowed is None else allowed[slots]
        if self._versions is not None:
            versions = self._versions.values_at(slots[admitted])
            admitted[admitted.nonzero()] = [version >= self._oldest for version in versions]
        return admitted

    def apply(self, entries: np.ndarray) -> bool:
        slots = np.unique(np.maximum(entries, ~entries))
        self._take_in(slots[slots < len(self.storage)])
        return True

    def rebuild(self) -> None:
        self._bind()
        self._take_in(np.arange(len(self.storage)))

    def _take_in(self, slots: np.ndarray) -> None:
        admitted, read = self._admitted(slots), []
        wanted = slots[admitted]
        for start in range(0, len(wanted), _CHUNK):
            read += row_values(self.storage, self._key, wanted[start : start + _CHUNK])
        values = iter(read)
        found = [next(values) if ok else _BARRED for ok in admitted.tolist()]
        known = len(self._value_of)
        self._value_of += [None] * (len(self.storage) - known)
        leaving, joining = collections.defaultdict(list), collections.defaultdict(list)
        for slot, value in zip(slots.tolist(), found, strict=True):
            if slot < known:
                leaving[self._value_of[slot]].append(slot)
            joining[value].append(slot)
            self._value_of[slot] = value
        for value in (leaving.keys() | joining.keys()) - {_BARRED}:
            self._regroup(value, leaving.get(value, []), joining.get(value, []))
        self._summary = None

    def _regroup(self, value: Hashable, leaving: list[int], joining: list[int]) -> None:
        if leaving == joining:
            return
        group = self.members.get(value, _NONE)
        if not (before := len(group)):
            bisect.insort(self.values, value, key=_rank)
        if leaving:
            group = (
                np.delete(group, group.searchsorted(leaving)) if len(leaving) < before else _NONE
            )
        if joining and len(group):
            group = np.insert(group, group.searchsorted(joining), joining)
        elif joining:
            group = np.array(joining, np.int64)
        self.members[value] = group
        if self._size and (had := before // self._size) != (has := len(group) // self._size):
            start = bisect.bisect_left(self.whole, _rank(value), key=lambda pair: _rank(pair[0]))
            start = self.whole.index((value, 0), start) if had else start
            self.whole[start : start + had] = [(value, number) for number in range(has)]
        if not len(group):
            del self.members[value]
            place = bisect.bisect_left(self.values, _rank(value), key=_rank)
            del self.values[self.values.index(value, place)]

    def check(self) -> None:
        self.catch_up()
        expected = collections.defaultdict(list)
        admitted = self._admitted(np.arange(len(self._value_of)))
        for slot, value in enumerate(self._value_of):
            assert (value is _BARRED) == (not admitted[slot])
            if value is not _BARRED:
                assert [value] == row_values(self.storage, self._key, np.array([slot]))
                expected[value].append(slot)
        assert {value: slots.tolist() for value, slots in self.members.items()} == expected
        assert self.values == sorted(expected, key=_rank)
        size = self._size or len(admitted) + 1
        assert self.whole == [(v, n) for v in self.values for n in range(len(expected[v]) // size)]


def row_values(storage: Storage, key: Path, slots: np.ndarray) -> list[Any]:
    """Return each row's value under `key`: a number, a string, or a tuple of several."""
    index = torch.from_numpy(slots)
    if isinstance(storage, TensorStorage):
        try:
            column = storage.read_column(key, index)
        except KeyError:
            entry = storage.get(storage.grid.index_of(index)).get(key, None)
            if entry is None:
                raise
            return [_hashable(value) for value in entry.tolist()]
        if column.is_nested:
            return [_hashable(row) for row in column.unbind()]
        column = column.reshape(len(slots), -1)
        if column.shape[1] == 1 and not column.is_floating_point():
            return column[:, 0].tolist()
        return [_hashable(value) for value in column.tolist()]
    found = []
    for row in storage.get(index):
        for name in key:
            if not (is_tensor_collection(row) or isinstance(row, dict)):
                raise TypeError(f"cannot read {show_key(key)} from a {type(row).__name__}")
            row = row[name]
        found.append(_hashable(row))
    return found


def _hashable(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return _hashable(value[0]) if len(value) == 1 else tuple(map(_hashable, value))
    return None if value != value else value  # NaN would equal no key, not even itself.


def _rank(value: Any) -> tuple[int, Any]:
    if isinstance(value, tuple):
        return 3, tuple(map(_rank, value))
    if isinstance(value, (int, float)):
        return 0, value
    return (1, value) if isinstance(value, str) else (2, repr(value))
