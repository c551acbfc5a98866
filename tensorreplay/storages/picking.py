"""Some keys of a storage's rows, read without touching the others."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensor_collection, is_tensorclass
from tensordict.utils import is_non_tensor

from tensorreplay.journal import LENGTH
from tensorreplay.schema import Path, as_path
from tensorreplay.schema.private_api import make_tensordict
from tensorreplay.schema.tree import KEYED, Branch, Kind, Node
from tensorreplay.storages.base import Storage
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.indexing import Index
from tensorreplay.storages.lookup import on_device
from tensorreplay.storages.tensor import TensorStorage

Keys = frozenset[Path]
Choice: TypeAlias = "dict[Any, Choice | None]"
"""Paths as a tree. None stands for all that is under a key."""
_MOST_LISTED = 4096


def as_keys(keys: Any) -> Keys:
    """Return a user's `keys` as paths. A string is one key, and a tuple is several."""
    if isinstance(keys, bytes) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be a list of keys, got {keys!r}")
    paths = frozenset(map(as_path, [keys] if isinstance(keys, str) else keys))
    if () in paths:
        raise ValueError("an empty tuple is not a key")
    return paths


def choice_of(paths: Iterable[Path]) -> Choice:
    """Return paths as a tree, in which a branch takes in the paths below it."""
    rests: dict[Any, list[Path]] = {}
    for path in paths:
        rests.setdefault(path[0], []).append(path[1:])
    return {key: None if () in below else choice_of(below) for key, below in rests.items()}


def chosen(data: Any, choice: Choice) -> Any:
    """Return new containers over the chosen leaves of a row or a batch, which may lack some."""
    if not _has_keys(data):
        return data
    if isinstance(data, LazyStackedTensorDict):
        members = (chosen(member, choice) for member in data.tensordicts)
        return LazyStackedTensorDict(*members, stack_dim=data.stack_dim)
    if is_tensorclass(data):
        return type(data).from_tensordict(chosen(data.to_tensordict(retain_none=False), choice))
    kept = {}
    for key, value in data.items():
        below = choice.get(key, {})
        if below is None:
            kept[key] = value
        elif below and _has_keys(value) and any(paths_in(some := chosen(value, below))):
            kept[key] = some
    if not isinstance(data, TensorDictBase):
        return kept
    names = data.names if data.ndim and any(data.names) else None
    return make_tensordict(kept, data.batch_size, data.device, names)


def paths_in(data: Any, path: Path = ()) -> Iterator[Path]:
    """Yield the longest paths that `keys` can name in a row or a batch."""
    if not _has_keys(data):
        yield path
    elif isinstance(data, LazyStackedTensorDict):
        for member in data.tensordicts:
            yield from paths_in(member, path)
    else:
        for key, value in data.items():
            yield from paths_in(value, (*path, key))


def _has_keys(data: Any) -> bool:
    return (isinstance(data, Mapping) or is_tensor_collection(data)) and not is_non_tensor(data)


def stored_paths(storage: Storage) -> Iterator[Path]:
    """Yield those of the stored rows: from the schema, or without one row after row."""
    if (columns := storage.current_columns()) is not None:
        yield from _paths_under(columns.layout.root, ())
        return
    for slot in range(len(storage)):
        rows = storage.get(storage.grid.index_of(torch.tensor([slot], device="cpu")))
        yield from paths_in(rows[0] if isinstance(rows, list) else rows)


def listed_paths(storage: Storage) -> list[Path]:
    """Return each of those once. Without a schema, only the first rows are looked at."""
    most = None if storage.current_columns() else _MOST_LISTED
    return list(filter(None, dict.fromkeys(itertools.islice(stored_paths(storage), most))))


def _paths_under(node: Node, path: Path) -> Iterator[Path]:
    if isinstance(node, Branch) and node.keys and node.kind in (*KEYED, Kind.LAZY_STACK):
        for key, child in zip(node.keys, node.children, strict=True):
            yield from _paths_under(child, (*path, key) if node.kind in KEYED else path)
    else:
        yield path


def _pruned(node: Node, choice: Choice) -> Branch | None:
    """Return what `chosen` would leave of a row's description, or None if it has no keys."""
    if not isinstance(node, Branch) or node.kind not in (*KEYED, Kind.LAZY_STACK):
        return None
    kept: dict[Any, Node] = {}
    for key, child in zip(node.keys, node.children, strict=True):
        below = choice.get(key, {}) if node.kind in KEYED else choice
        if below is None:
            kept[key] = child
        elif (some := _pruned(child, below)) and (node.kind not in KEYED or _holds_any(some)):
            kept[key] = some
    return node._replace(keys=tuple(kept), children=tuple(kept.values()))


def _holds_any(node: Branch) -> bool:
    return any(_paths_under(node, ()))


def _spared(node: Node, choice: Choice) -> Node:
    """Return a row's description without the chosen keys of its TensorDicts."""
    if not isinstance(node, Branch) or node.kind is not Kind.TENSORDICT:
        return node
    pairs = zip(node.keys, node.children, strict=True)
    kept = {k: _spared(c, below) for k, c in pairs if (below := choice.get(k, {})) is not None}
    return node._replace(keys=tuple(kept), children=tuple(kept.values()))


class Picker:
    """Stands for a storage in a read plan, with only some keys. Rows may lack any of them.

    `paths` are wanted, or all if None. Those in `spared` are left out where that saves a copy.
    """

    def __init__(
        self, storage: Storage, paths: Iterable[Path] | None, spared: Iterable[Path] = ()
    ) -> None:
        self.paths = None if paths is None else frozenset(paths)
        self._choice = None if self.paths is None else choice_of(self.paths)
        self._storage, self._spared = storage, choice_of(spared)
        self._columns: weakref.WeakKeyDictionary[Columns, Columns] = weakref.WeakKeyDictionary()

    def current_columns(self) -> Columns | None:
        """Return the storage's columns of these keys."""
        whole = self._storage.current_columns()
        if whole is None:
            return None
        if (some := self._columns.get(whole)) is None:
            root = whole.layout.root
            root = root if self._choice is None else _pruned(root, self._choice) or root
            some = self._columns[whole] = whole.pruned(_spared(root, self._spared))
        return some

    def gather_rows(self, index: Index, label: bool = True) -> Any:
        """Do what the storage's method does."""
        storage, columns = self._storage, self.current_columns()
        if columns is None:
            return self.narrowed(storage.gather_rows(index, label))
        slots = storage.grid.drawn_slots(index)
        rows = columns.gather(slots, (slots.numel(),), storage.journal.header[LENGTH])
        return cast(TensorStorage, storage).with_index(rows, slots.clone()) if label else rows

    def gather_shaped(self, slots: np.ndarray) -> Any:
        """Return a copy of the rows in `slots`, as one batch of that shape."""
        storage, columns = self._storage, self.current_columns()
        flat = on_device(slots.reshape(-1), storage.grid.device)
        if columns is not None:
            return columns.gather(flat, slots.shape, storage.journal.header[LENGTH])
        rows = self.gather_rows(storage.grid.index_of(flat), False)
        rows = rows if storage.default_collate is None else storage.default_collate(rows)
        return rows.contiguous().unflatten(0, slots.shape)

    def narrowed(self, rows: Any) -> Any:
        """Return a batch, or a list of rows, without the other keys."""
        if self._choice is None:
            return rows
        if isinstance(rows, list):
            return [chosen(row, self._choice) for row in rows]
        return chosen(rows, self._choice)
