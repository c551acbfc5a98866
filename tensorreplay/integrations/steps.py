"""Write the steps of environments that advance on their own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from tensordict import TensorDictBase

from tensorreplay.schema.batches import take_keyed
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.storages.labels import ENV_IDS

Steps: TypeAlias = dict[Any, Any] | TensorDictBase


class Writable(Protocol):
    """A buffer of any kind: local, composite or on Ray."""

    @property
    def storage(self) -> Any: ...
    def add(self, data: Any, /) -> Any: ...
    def extend(self, data: Any, /) -> Any: ...


def add_steps(
    rb: Writable, steps: Steps, *, mask: ArrayLike | None = None, ids: ArrayLike | None = None
) -> torch.Tensor:
    """Write one step for each of some environments, and return the rows' indices.

    In a flat storage, each row gets its environment's id under `("collector", "env_ids")`, which
    slices, views and deduplication follow. A storage with `ndim=2` takes only all of its lanes.

    Args:
        steps: A dict or a TensorDict, whose first dimension counts environments.
        mask: Which of them to write. By default, all.
        ids: A distinct integer for each of them. By default, its position.

    >>> from tensorreplay.integrations import add_steps
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
    >>> _ = add_steps(rb, {"state": torch.tensor([0, 10, 20])}, mask=[True, False, True])
    >>> _ = add_steps(rb, {"state": torch.tensor([21])}, ids=[2])
    >>> rb["state"].tolist(), rb["collector", "env_ids"].tolist()
    ([0, 20, 21], [0, 2, 2])
    """
    if not isinstance(steps, dict | TensorDictBase):
        raise TypeError(f"steps must be a dict or a TensorDict, got a {type(steps).__name__}")
    (count,) = leading_shape(steps, 1, keyed=True)
    chosen = None if mask is None else _one_each("mask", mask, count, "b", "bool")
    named = np.arange(count) if ids is None else _one_each("ids", ids, count, "iu", "integer")
    if ids is not None and len(set(named.tolist())) < count:
        raise ValueError(f"ids must be distinct, as each has one step, got {named.tolist()}")
    if rb.storage.ndim == 1:
        return extend_streams(rb, steps, named.astype(np.int64), chosen)
    if not ((chosen is None or chosen.all()) and (named == np.arange(count)).all()):
        raise ValueError(
            "a storage with ndim=2 takes a step of every environment at once, in order. "
            "For environments that advance on their own, give it ndim=1."
        )
    return rb.add(steps)


def extend_streams(
    rb: Writable, steps: Steps, ids: np.ndarray, mask: np.ndarray | None
) -> torch.Tensor:
    """Do `add_steps` for a flat storage and checked arguments."""
    if isinstance(steps, dict):
        group, name = ENV_IDS
        others = steps.get(group, {})
        if not isinstance(others, Mapping):
            raise TypeError(f"key {group!r} must be a dict, to hold {name!r}")
        steps = {**steps, group: {**others, name: ids}}
    else:
        steps = steps.copy().unlock_().set(ENV_IDS, torch.from_numpy(ids))
    if mask is None or mask.all():
        return rb.extend(steps)
    if not mask.any():
        return torch.zeros(0, dtype=torch.int64)
    return rb.extend(take_keyed(steps, np.flatnonzero(mask), len(mask)))


def _one_each(name: str, given: ArrayLike, count: int, kinds: str, kind: str) -> np.ndarray:
    array = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    if array.shape not in ((count,), (count, 1)) or (count and array.dtype.kind not in kinds):
        raise ValueError(
            f"{name} needs one {kind} for each of the {count} steps, "
            f"got {array.dtype}{list(array.shape)}"
        )
    return array.reshape(count)
