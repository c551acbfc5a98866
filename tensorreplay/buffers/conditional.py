"""Patch stored rows, but only those that still are the rows that were sampled."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.episodes.trajectory import Record
from tensorreplay.schema import Path, as_path, show_key
from tensorreplay.schema.batches import take_rows
from tensorreplay.schema.leaves import as_ragged
from tensorreplay.schema.tree import ANY_RAGGED
from tensorreplay.storages import Storage, indexing
from tensorreplay.storages.labels import RESERVED
from tensorreplay.transaction import Pending


class ConditionalUpdateResult(Record):
    """What `update` or `update_if_present` did with each record, as masks shaped like them.

    `version_rejected` is None unless versions were compared.

    >>> result = ConditionalUpdateResult(updated=torch.tensor([True, False]), batch_size=[2])
    >>> result.updated_count, result.stale_count
    (1, 1)
    """

    updated: torch.Tensor
    version_rejected: torch.Tensor | None = None

    @property
    def updated_count(self) -> int:
        """How many records were patched."""
        return int(self.updated.count_nonzero())

    @property
    def version_rejected_count(self) -> int:
        """How many records found their row, but lost the comparison of versions."""
        return 0 if self.version_rejected is None else int(self.version_rejected.count_nonzero())

    @property
    def stale_count(self) -> int:
        """How many records' rows had been overwritten or emptied, or were padding."""
        return self.updated.numel() - self.updated_count - self.version_rejected_count


class Patch(NamedTuple):
    """A conditional update that is well formed."""

    storage: Storage
    slots: np.ndarray
    generations: np.ndarray
    values: dict[Path, torch.Tensor]
    version_key: Path | None
    require_newer: bool

    def prepare(self) -> Pending[ConditionalUpdateResult]:
        """Prepare to write the records that qualify. The caller holds the storage's lock."""
        storage, slots = self.storage, self.slots
        live = (slots >= 0) & (slots < len(storage))
        live[live] = storage.journal.writes[slots[live]] - 1 == self.generations[live]
        kept = np.flatnonzero(live)
        if self.version_key is not None and len(kept):
            kept = self._newest(kept, self.version_key)
        updated = np.zeros_like(live)
        updated[kept] = True
        rejected = None if self.version_key is None else torch.from_numpy(live & ~updated)
        result = ConditionalUpdateResult(
            updated=torch.from_numpy(updated), version_rejected=rejected, batch_size=[len(live)]
        )
        if not (len(kept) and self.values):
            return Pending(lambda: result)
        values = {path: take_rows(value, kept) for path, value in self.values.items()}
        index = storage.grid.index_of(torch.from_numpy(slots[kept]))
        return storage.prepare_addition(values, index).then(lambda _: result)

    def _newest(self, records: np.ndarray, key: Path) -> np.ndarray:
        """Return, for each slot, its last record of the highest version, if that is new enough."""
        column = self.storage.read_column(key, torch.from_numpy(self.slots[records]))
        offered, stored = (  # Python compares any two numbers exactly.
            np.array(each.reshape(-1).tolist(), object)
            for each in (self.values[key][records], column)
        )
        passed = offered > stored if self.require_newer else offered >= stored
        ranked = records[passed][offered[passed].argsort(kind="stable")]
        last = indexing.last_of_each(self.slots[ranked])
        return ranked if last is None else ranked[last]


def check_patch(
    storage: Storage,
    index: Any,
    generation: Any,
    patch: Mapping[Any, Any] | TensorDictBase,
    version_key: Any = None,
    version: Any = None,
    require_newer: bool = False,
    add_keys: bool = False,
) -> Patch:
    """Check the arguments of `update_if_present`. The caller holds the storage's lock."""
    if not storage.supports_conditional_update:
        raise RuntimeError(
            f"Conditional updates are not supported by {type(storage).__name__}: "
            "use a LazyTensorStorage or a LazyMemmapStorage"
        )
    if (columns := storage.current_columns()) is None:
        raise RuntimeError("Conditional updates need an initialized storage: write to it first")
    slots, generations = slots_at(storage, index), indexing.as_array(generation).reshape(-1)
    if len(slots) != len(generations):
        raise ValueError(
            "index and generation must address the same number of records, "
            f"got {len(slots)} and {len(generations)}"
        )
    if (version_key is None) != (version is None):
        raise ValueError("version_key and version must be provided together")
    entries = patch.items(True, True) if isinstance(patch, TensorDictBase) else patch.items()
    given = {as_path(key): _as_tensor(storage, as_path(key), value) for key, value in entries}
    if version_key is not None:
        if isinstance(version_key, str) and "." in version_key:
            raise ValueError(f"Dotted-string keys are ambiguous: give {version_key!r} as a tuple")
        version_key = as_path(version_key)
        if version_key in given:
            raise ValueError(f"the version_key, {show_key(version_key)}, may not appear in patch")
        given[version_key] = _versions(storage, version_key, version, len(slots))
    values = {}
    for path, value in given.items():
        if add_keys and path not in columns.schema.paths and path[0] not in RESERVED:
            values[path] = _by_record(path, value, indexing.as_array(generation).shape)
        else:
            values[path] = _fitted(storage, path, value, len(slots))
    return Patch(storage, slots, generations, values, version_key, require_newer)


def slots_at(storage: Storage, index: Any) -> np.ndarray:
    """Return one slot per record: -1 where the index is outside the storage."""
    if isinstance(index, tuple):
        index = np.stack([indexing.as_array(part) for part in index], -1)
    array, grid = indexing.as_array(index), storage.grid.shape
    if array.dtype.kind == "b":
        raise TypeError("index must hold the rows' positions, not a mask")
    if len(grid) > 1 and array.shape[-1:] != (len(grid),):
        raise ValueError(f"expected an index of shape [n, {len(grid)}], got {list(array.shape)}")
    places = array.astype(np.int64).reshape(-1, len(grid))
    inside = ((places >= 0) & (places < grid)).all(1)
    return np.where(inside, np.ravel_multi_index(tuple(places.T), grid, mode="clip"), -1)


def _as_tensor(storage: Storage, path: Path, value: Any) -> torch.Tensor:
    if path in storage.ragged and isinstance(value, list) and value:
        return as_ragged(value, path, 1, ANY_RAGGED).as_tensor(path)
    return torch.as_tensor(value)


def _no_rows(storage: Storage, path: Path) -> torch.Tensor:
    return storage.read_column(path, torch.zeros(0, dtype=torch.int64))


def _versions(storage: Storage, path: Path, version: Any, count: int) -> torch.Tensor:
    column = _no_rows(storage, path)
    if column.shape[1:].numel() != 1:
        raise ValueError(
            f"version_key must name a per-record scalar, but {show_key(path)} has shape "
            f"{list(column.shape[1:])}"
        )
    huge = type(version) is int and version >= 2**63
    versions = torch.as_tensor(version, dtype=torch.uint64 if huge else None)
    if type(version) is int and versions.to(column.dtype).item() == version:
        versions = versions.to(column.dtype)
    if versions.ndim and versions.numel() != count:
        raise ValueError(
            f"version must be a scalar or hold one entry per record, got shape "
            f"{list(versions.shape)} for {count} records"
        )
    return versions.reshape(-1).expand(count)


def _by_record(path: Path, value: torch.Tensor, records: tuple[int, ...]) -> torch.Tensor:
    """Return a value that no column gives a shape, with one leading dimension for the records."""
    count = math.prod(records)
    if not value.is_nested and len(records) != 1 and value.shape[: len(records)] == records:
        value = value.reshape(count, *value.shape[len(records) :])
    if value.shape[:1] != (count,):
        raise ValueError(
            f"shape mismatch for {show_key(path)}: expected {count} rows, got {list(value.shape)}"
        )
    return value.detach()


def _fitted(storage: Storage, path: Path, value: torch.Tensor, count: int) -> torch.Tensor:
    column = _no_rows(storage, path)
    if value.dtype != column.dtype:
        raise ValueError(
            f"dtype mismatch for {show_key(path)}: expected {column.dtype}, got {value.dtype}"
        )
    if column.is_nested or value.is_nested:  # The storage checks the rest.
        return _by_record(path, value, (count,))
    shape = torch.Size([count, *column.shape[1:]])
    if value.numel() != shape.numel():
        raise ValueError(
            f"shape mismatch for {show_key(path)}: expected {list(shape)}, got {list(value.shape)}"
        )
    return value.detach().reshape(shape)
