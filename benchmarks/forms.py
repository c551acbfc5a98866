"""The forms in which programs hold the same steps. Each takes a tidy TensorDict."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict

Form = Callable[[TensorDict], Any]
Change = Callable[[torch.Tensor], Any]


def as_dict(data: TensorDict, change: Change, kind: type = dict) -> Any:
    items = data.items()
    return kind(
        (key, as_dict(value, change, kind) if isinstance(value, TensorDict) else change(value))
        for key, value in items
    )


def doubled(leaf: torch.Tensor) -> torch.Tensor:
    return leaf.double() if leaf.is_floating_point() else leaf


def strided(leaf: torch.Tensor) -> torch.Tensor:
    """As `rollout[:, 0]` is. One row is a column of a matrix."""
    return torch.stack([leaf, leaf], min(1, leaf.ndim)).select(min(1, leaf.ndim), 0)


def permuted(leaf: torch.Tensor) -> torch.Tensor:
    order = tuple(reversed(range(leaf.ndim)))
    return leaf.permute(order).contiguous().permute(order)


def array(leaf: torch.Tensor) -> np.ndarray:
    return leaf.numpy().copy()


def number(leaf: torch.Tensor) -> Any:
    """As a Gymnasium environment gives it."""
    return leaf.item() if leaf.numel() == 1 else array(leaf)


def aliased(data: TensorDict) -> TensorDict:
    return data.set(("next", "done"), data["next", "terminated"])


LEAVES: dict[str, Change] = {
    "tensors": lambda leaf: leaf,
    "arrays": array,
    "array_views": torch.Tensor.numpy,
    "float64_arrays": lambda leaf: array(doubled(leaf)),
    "strided_arrays": lambda leaf: strided(leaf).numpy(),
    "reversed_arrays": lambda leaf: np.flip(np.flip(array(leaf)).copy()),
    "integer_flags": lambda leaf: array(leaf.long() if leaf.dtype is torch.bool else leaf),
    "lists": torch.Tensor.tolist,
}
_EITHER: dict[str, Form] = {
    "tidy": lambda data: data,
    "aliased": aliased,
    "float64": lambda data: data.apply(doubled),
    "strided": lambda data: data.apply(strided),
    "permuted": lambda data: data.apply(permuted),
    "requires_grad": lambda data: data.apply(lambda x: x.requires_grad_(x.is_floating_point())),
    "integer_flag_tensors": lambda data: data.apply(
        lambda x: x.byte() if x.dtype is torch.bool else x
    ),
    "locked": TensorDict.lock_,
    "sampled": lambda data: data.set("index", torch.full(data.shape, -1)),
    "ordered_dict": lambda data: as_dict(data, array, collections.OrderedDict),
    "nested_keys": lambda data: {key: array(leaf) for key, leaf in data.items(True, True)},
    **{name: lambda data, change=change: as_dict(data, change) for name, change in LEAVES.items()},
}
ROW_FORMS: dict[str, Form] = {
    **_EITHER,
    "numbers": lambda row: as_dict(row, number),
    "numpy_scalars": lambda row: as_dict(row, lambda x: array(x.squeeze())[()]),
    "mixed": lambda row: as_dict(row, lambda x: x if x.is_floating_point() else number(x)),
}
BATCH_FORMS: dict[str, Form] = {
    **_EITHER,
    "lazy_stack": lambda data: LazyStackedTensorDict(*(row.clone() for row in data.unbind(0))),
    "flat_flags": lambda data: as_dict(data, lambda x: array(x.squeeze(1) if x.ndim == 2 else x)),
}
