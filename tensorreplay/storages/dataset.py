"""A storage as a map-style dataset for `torch.utils.data`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection
from torch.utils.data import Dataset, default_collate, get_worker_info

from tensorreplay.arena.signatures import Checked

_LIVE: weakref.WeakValueDictionary[int, ForWorkers] = weakref.WeakValueDictionary()


class Rows(Protocol):
    """What a dataset needs of a storage."""

    ndim: int

    def __len__(self) -> int: ...
    def __getitem__(self, index: Any) -> Any: ...
    def get(self, index: Any) -> Any: ...
    def share_if_possible(self) -> None: ...


class ForWorkers(Checked):
    """A dataset that shares nothing until a process starts, as a loader may have no workers."""

    if not TYPE_CHECKING:

        def __new__(cls, *args: Any, **kwargs: Any) -> Self:
            self = super().__new__(cls, **kwargs)
            _LIVE[id(self)] = self
            return self

    def expect_workers(self) -> None:
        """Share what workers need. This runs before each fork."""


def _before_fork() -> None:
    for dataset in list(_LIVE.values()) if get_worker_info() is None else ():
        if vars(dataset):  # Else its constructor refused.
            dataset.expect_workers()


if hasattr(os, "register_at_fork"):  # This runs before the parts' own, which was registered first.
    os.register_at_fork(before=_before_fork)


class StorageDataset(ForWorkers, Dataset[Any]):
    """The rows of a flat storage, for a `DataLoader` with `collate_fn=tensordict_collate`.

    A batch is read in one call. With `share_memory`, the loader's workers see later writes to a
    storage that can be shared; otherwise each has the rows as of its start.

    >>> dataset = TensorStorage(torch.arange(5)).as_dataset()
    >>> list(torch.utils.data.DataLoader(dataset, batch_size=3, collate_fn=tensordict_collate))
    [tensor([0, 1, 2]), tensor([3, 4])]
    """

    _share_memory = False

    def __init__(self, storage: Rows, *, share_memory: bool = True) -> None:
        if storage.ndim > 1:
            raise RuntimeError(
                f"a storage with ndim={storage.ndim} is not a flat dataset: "
                "use storage.flatten().as_dataset()"
            )
        self.storage, self._share_memory = storage, share_memory

    def expect_workers(self) -> None:
        if self._share_memory:
            self.storage.share_if_possible()

    def __len__(self) -> int:
        return len(self.storage)

    def __getitem__(self, index: int | list[int]) -> Any:
        return self.storage[index]

    def __getitems__(self, indices: list[int]) -> Any:
        return self.storage.get(indices)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(storage={self.storage!r})"


def tensordict_collate(batch: Any) -> Any:
    """A `DataLoader`'s `collate_fn` that stacks a list of rows, and lets a whole batch through.

    >>> tensordict_collate([TensorDict(x=1), TensorDict(x=2)])["x"]
    tensor([1, 2])
    """
    if not (isinstance(batch, list) and batch):
        return batch
    row = batch[0]
    if is_tensor_collection(row):
        return LazyStackedTensorDict.maybe_dense_stack(batch)
    if isinstance(row, Mapping):
        return {key: tensordict_collate([each[key] for each in batch]) for key in row}
    if isinstance(row, tuple):
        return tuple(tensordict_collate(list(column)) for column in zip(*batch, strict=True))
    return torch.stack(batch) if isinstance(row, torch.Tensor) else default_collate(batch)
