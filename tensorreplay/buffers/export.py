"""The stored rows as the dataset that an exporter converts."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import Dataset, Subset

from tensorreplay.schema import as_path, show_key
from tensorreplay.storages import Storage
from tensorreplay.storages.dataset import StorageDataset


def exported_rows(storage: Storage, trajectory_key: Any, step_key: Any) -> Dataset[Any]:
    """Return the rows by slot, or with the two keys by episode and then step. Hold the lock."""
    if (trajectory_key is None) != (step_key is None):
        raise ValueError("Supply trajectory_key and step_key together.")
    if hasattr(storage, "_storages"):
        raise NotImplementedError("Export each member of an ensemble separately.")
    if not len(storage):
        return Subset((), [])  # type: ignore[arg-type]
    dataset = StorageDataset(storage.flatten(), share_memory=False)
    if trajectory_key is None:
        return dataset
    ids, steps = _integers(storage, trajectory_key), _integers(storage, step_key)
    order = steps.argsort(stable=True)
    order = order[ids[order].argsort(stable=True)]
    if ((ids[order].diff() == 0) & (steps[order].diff() == 0)).any():
        raise RuntimeError("Found duplicate records: two rows share a trajectory and a step")
    return Subset(dataset, order.tolist())


def _integers(storage: Storage, key: Any) -> torch.Tensor:
    path = as_path(key)
    values = storage._column(path, torch.arange(len(storage))).cpu()
    if values.numel() != len(values):
        raise RuntimeError(f"{show_key(path)}: expected scalars, got {list(values.shape[1:])}")
    if values.is_floating_point() or values.is_complex() or values.dtype is torch.bool:
        raise TypeError(f"{show_key(path)}: expected integers, got {values.dtype}")
    return values.reshape(-1)
