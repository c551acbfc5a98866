"""Find the shards of the rows that an index or a sample names."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from tensorreplay.ensemble.labels import BUFFER_IDS
from tensorreplay.errors import PriorityError
from tensorreplay.indexes import updates
from tensorreplay.kernels.contract import priority_error
from tensorreplay.schema.batches import join_rows, take_rows
from tensorreplay.schema.private_api import get_entry, make_tensordict, pytree
from tensorreplay.storages import indexing
from tensorreplay.storages.labels import INDEX


class Places:
    """The shard and slot of each of some rows, in one dimension.

    Rows with batch dimensions of their own, such as trajectories, repeat their place along them.
    Those dimensions are not part of `shape`.
    """

    def __init__(self, where: Any, shards: int, ndim: int) -> None:
        ids, index = (torch.as_tensor(where[key]).cpu() for key in (BUFFER_IDS, INDEX))
        if index.shape[: ids.ndim] != ids.shape:
            raise IndexError(f"shards of shape {list(ids.shape)} do not fit {list(index.shape)}")
        if index.ndim > ids.ndim and index.shape[-1] == ndim == 1:
            index = index[..., 0]
        while ids.ndim > 1 and ids.numel():
            last = ids.ndim - 1
            if not all((part == part.narrow(last, 0, 1)).all() for part in (ids, index)):
                break
            ids, index = ids.select(last, 0), index.select(last, 0)
        self.shape = tuple(ids.shape)
        self.ids, self.index = ids.numpy().reshape(-1), self.flat(index)
        if len(self.ids) and self.ids.max() >= shards:
            raise IndexError(f"shard {self.ids.max()} is out of range for {shards} shards")

    @classmethod
    def of_positions(cls, index: Any, lengths: Mapping[int, int], shards: int) -> Places:
        """Count through the rows of the shards in `lengths`, one shard after another."""
        ends = np.cumsum(list(lengths.values()))
        total = int(ends[-1])
        positions = indexing.resolve(index, (total,), total)
        which = np.searchsorted(ends, positions.reshape(-1), "right")
        slots = positions.reshape(-1) - np.concatenate([[0], ends])[which]
        places = cls({BUFFER_IDS: np.array(list(lengths))[which], INDEX: slots}, shards, 1)
        places.shape = positions.shape
        return places

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each shard with the numbers of its rows. Negative shards are skipped."""
        for shard in np.unique(self.ids).tolist():
            if shard >= 0:
                yield shard, np.flatnonzero(self.ids == shard)

    def flat(self, data: Any) -> Any:
        """Merge the leading dimensions of `data`, which are `shape`, into one."""
        dims = len(self.shape)
        if dims == 1:
            return data

        def merge(leaf: Any) -> Any:
            leaf = leaf if is_tensor_collection(leaf) else torch.as_tensor(leaf)
            return leaf.reshape(math.prod(self.shape), *leaf.shape[dims:])

        return pytree.tree_map(merge, data, is_leaf=is_tensor_collection)

    def gathered(self, parts: list[Any]) -> Any:
        """Join what the shards gave for their rows, in the order and shape that was asked for."""
        order = np.argsort(np.argsort(self.ids, kind="stable"))
        rows = take_rows(join_rows(parts, fill=True), order)
        if len(self.shape) == 1:
            return rows
        if type(rows) is list and not self.shape:
            return rows[0]
        return pytree.tree_map(
            lambda leaf: leaf.reshape((*self.shape, *leaf.shape[1:])),
            rows,
            is_leaf=is_tensor_collection,
        )

    def priorities(self, priority: Any) -> torch.Tensor:
        """Return checked priorities with a first dimension that counts the rows."""
        values, count = checked(priority), len(self.ids)
        if values.numel() == 1:
            return values.reshape(1).expand(count)
        if count not in np.cumprod((1, *values.shape)):
            raise PriorityError(
                f"expected one priority for each of {count} rows, got shape {list(values.shape)}"
            )
        return values.reshape(count, -1) if values.numel() > count else values.reshape(count)


def checked(priority: Any) -> torch.Tensor:
    """Refuse bad priorities here, so that no shard takes its part of them."""
    values = updates.as_values(priority).cpu()
    array = values.numpy()
    good = np.isfinite(array) & (array >= 0)
    if not good.all():
        raise priority_error(float(array[~good].flat[0]))
    return values


def location(index: Any) -> Any:
    """Return the shards and slots in a sample, its info or its `index`, or None for positions."""
    if not (isinstance(index, Mapping) or is_tensor_collection(index)):
        return None
    where = index if get_entry(index, BUFFER_IDS) is not None else get_entry(index, INDEX)
    if not (isinstance(where, (Mapping, TensorDict)) or is_tensor_collection(where)):
        raise KeyError(f"the sample has no {(INDEX, BUFFER_IDS)} key, so its rows cannot be found")
    return where


def per_row(values: Sequence[Any], counts: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    """Return a tensor of `shape` that holds each part's value in all of that part's rows."""
    column = np.repeat(values, counts).reshape(-1, *(1,) * (len(shape) - 1))
    return torch.from_numpy(column if len(shape) == 1 else np.broadcast_to(column, shape).copy())


def located(ids: torch.Tensor, index: torch.Tensor, device: Any = None) -> TensorDictBase:
    """Return where rows are, laid out as in an ensemble's sample."""
    return make_tensordict({BUFFER_IDS: ids.to(index.device), INDEX: index}, ids.shape, device)
