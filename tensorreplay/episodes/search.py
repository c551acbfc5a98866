"""The search of a storage for the episodes that pass a predicate."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection

from tensorreplay.episodes.predicates import Predicate, check_predicate
from tensorreplay.episodes.trajectory import Trajectory, boundaries_of, places_of
from tensorreplay.indexes.boundaries import holds, holds_one
from tensorreplay.indexes.drawable import Drawable
from tensorreplay.indexes.episodes import EpisodeIndex, as_index
from tensorreplay.interrupts import poll
from tensorreplay.schema import Path, as_path
from tensorreplay.schema.batches import copy_row
from tensorreplay.storages import Storage
from tensorreplay.views.names import overlaps


def query(
    storage: Storage,
    subset: Drawable | None,
    transform: Callable[[Any], Any],
    steps: Sequence[Any],
    predicate: Predicate | None,
    trajectory_key: Any,
) -> list[Trajectory]:
    """Return copies of the episodes that pass, after `transform`, which calls `steps`.

    As in TorchRL, a predicate that may read what they write sees all rows transformed together.
    Otherwise only the episodes that pass are transformed. The caller holds the storage's lock.
    """
    if predicate is not None:
        check_predicate(predicate)
    if not len(storage):
        return []
    _read(storage, np.zeros(1, np.int64))  # Refuses rows that are not single TensorDict steps.
    episodes = _episodes(storage, subset, trajectory_key)
    paths = _paths_read_by(predicate, storage, steps)
    if predicate is not None and paths is None and steps and episodes:
        ends = np.cumsum([0, *map(len, episodes)]).tolist()
        whole = transform(_read(storage, np.concatenate(episodes)))
        if getattr(whole, "batch_size", ())[:1] == (ends[-1],):  # Else the rows cannot be told.
            parts = (Trajectory(whole[start:end]) for start, end in itertools.pairwise(ends))
            return [Trajectory(each.data.clone()) for each in parts if predicate(each)]
    found = []
    for slots in episodes:
        poll()
        if predicate is not None and paths is not None:
            columns = {path: storage.read_column(path, torch.from_numpy(slots)) for path in paths}
            if not predicate(Trajectory(TensorDict(columns, batch_size=[len(slots)]))):
                continue
        episode = Trajectory(transform(_read(storage, slots)))
        if predicate is None or paths is not None or predicate(episode):
            found.append(episode)
    return found


def _episodes(storage: Storage, subset: Drawable | None, trajectory_key: Any) -> list[np.ndarray]:
    """Return each episode's slots: lane by lane, and in a lane from the oldest on."""
    index = EpisodeIndex(boundaries_of(functools.partial(holds_one, storage), trajectory_key))
    index.follow(storage)
    index.narrow(subset)
    runs = index.in_time_order()
    lanes = runs[0] % storage.grid.width
    runs = np.ascontiguousarray(runs[:, lanes.argsort(kind="stable")])
    return np.split(index.lay_out(runs)[0], runs[1].cumsum())[:-1]


def _paths_read_by(predicate: Any, storage: Storage, steps: Sequence[Any]) -> list[Path] | None:
    """Return the stored tensors that are enough to decide `predicate`, if that is known."""
    keys = predicate.required_keys() if hasattr(predicate, "required_keys") else None
    if keys is None:
        return None
    made = (key for step in steps for key in getattr(step, "out_keys", None) or [()])
    for path in (as_path(key) if key else () for key in made):  # No path stands for any.
        if any(overlaps(at, path) for key in keys for at in places_of(key)):
            return None
    held = [[path for path in places_of(key) if holds(storage, path)] for key in keys]
    return [paths[0] for paths in held] if all(held) else None


def _read(storage: Storage, slots: np.ndarray) -> Any:
    rows = storage.get(as_index(storage, slots))
    if isinstance(rows, list) and all(map(is_tensor_collection, rows)):
        rows = LazyStackedTensorDict.maybe_dense_stack([copy_row(row) for row in rows])
    elif isinstance(rows, LazyStackedTensorDict):
        rows = rows.clone()
    if not is_tensor_collection(rows):
        kind = type(rows[0] if isinstance(rows, list) else rows).__name__
        raise TypeError(f"query requires a tensordict-backed storage, but this one holds a {kind}")
    if rows.ndim != 1:
        raise TypeError("query expects single-transition rows, which have no batch size")
    return rows
