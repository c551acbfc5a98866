"""Find the episodes that pass a test."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensor_collection

from tensorreplay.episodes.predicates import check_predicate
from tensorreplay.episodes.trajectory import Trajectory, boundaries_of, iter_trajectories, places_of
from tensorreplay.indexes.boundaries import holds
from tensorreplay.indexes.episodes import EpisodeIndex, as_index
from tensorreplay.interrupts import poll
from tensorreplay.schema import Path
from tensorreplay.schema.batches import copy_row
from tensorreplay.storages import Storage

Predicate = Callable[[Trajectory], bool]


def filter_trajectories(
    data: TensorDictBase, predicate: Predicate | None = None, *, trajectory_key: Any = None
) -> list[Trajectory]:
    """Return the episodes of a flat batch that pass `predicate`.

    >>> steps = TensorDict(episode=torch.tensor([4, 4, 9]), batch_size=[3])
    >>> [found.episode for found in filter_trajectories(steps, traj.length > 1)]
    [tensor([4, 4])]
    """
    if predicate is not None:
        check_predicate(predicate)
    episodes = iter_trajectories(data, trajectory_key)
    return [episode for episode in episodes if predicate is None or predicate(episode)]


def query(
    storage: Storage,
    transform: Callable[[Any], Any] | None,
    predicate: Predicate | None,
    trajectory_key: Any,
) -> list[Trajectory]:
    """Return copies of the stored episodes that pass, under the storage's lock."""
    if predicate is not None:
        check_predicate(predicate)
    if not len(storage):
        return []
    _read(storage, np.zeros(1, np.int64))  # Refuses rows that are not single TensorDict steps.
    paths = None if transform else _paths_read_by(predicate, storage)
    found = []
    for slots in _episodes(storage, trajectory_key):
        poll()
        if predicate is not None and paths is not None:
            columns = {path: storage.read_column(path, torch.from_numpy(slots)) for path in paths}
            if not predicate(Trajectory(TensorDict(columns, batch_size=[len(slots)]))):
                continue
        rows = _read(storage, slots)
        episode = Trajectory(transform(rows) if transform else rows)
        if predicate is None or paths is not None or predicate(episode):
            found.append(episode)
    return found


def _episodes(storage: Storage, trajectory_key: Any) -> list[np.ndarray]:
    """Return each episode's slots: lane by lane, and in a lane from the oldest on."""
    index = EpisodeIndex(boundaries_of(functools.partial(holds, storage), trajectory_key))
    index.follow(storage)
    runs = index.in_time_order()
    lanes = runs[0] % storage.grid.width
    runs = np.ascontiguousarray(runs[:, lanes.argsort(kind="stable")])
    return np.split(index.lay_out(runs)[0], runs[1].cumsum()[:-1])


def _paths_read_by(predicate: Any, storage: Storage) -> list[Path] | None:
    """Return the stored tensors that are enough to decide `predicate`, if that is known."""
    keys = predicate.required_keys() if hasattr(predicate, "required_keys") else None
    if keys is None:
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
        raise TypeError(f"query needs a tensordict-backed storage, but this one holds a {kind}")
    if rows.ndim != 1:
        raise TypeError("query needs a storage whose rows are single transitions")
    return rows
