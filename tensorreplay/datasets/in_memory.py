"""Arrays that the user has already opened: a dict of them, or one dict for each episode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

from tensorreplay.datasets.errors import DatasetError
from tensorreplay.datasets.tables.arrays import TEXT, Key, Lazy, Table, show, with_fields
from tensorreplay.errors import MAX_DEPTH


def is_table(value: Any) -> bool:
    """Tell whether a value holds arrays by name."""
    return isinstance(value, (Mapping, TensorDictBase)) and not is_non_tensor(value)


def arrays_of(arrays: Any, above: Key = ()) -> Table:
    """Return the arrays, tensors and lists in nested dicts."""
    if len(above) > MAX_DEPTH:
        raise DatasetError(f"the arrays are nested deeper than {MAX_DEPTH}")
    table: Table = {}
    for name, value in arrays.items():
        key = (*above, *(show(name) if isinstance(name, tuple) else str(name)).split("/"))
        table |= arrays_of(value, key) if is_table(value) else with_fields(key, _lazy(value))
    return table


class Listed:
    """Episodes that are each a dict of arrays."""

    def __init__(self, episodes: Sequence[Any]) -> None:
        self._tables = {f"episode {n}": arrays_of(episode) for n, episode in enumerate(episodes)}
        self.names = list(self._tables)

    def arrays(self, name: str) -> Table:
        return self._tables[name]

    def read(self, name: str, key: Key, start: int, stop: int) -> np.ndarray:
        return self._tables[name][key].read(start, stop)


def _lazy(value: Any) -> Lazy:
    """Wrap a value. Chunked arrays, such as h5py's, stay where they are."""
    on_disk = hasattr(value, "chunks") and isinstance(getattr(value, "dtype", None), np.dtype)
    held = value if on_disk else _as_array(value)
    objects = held.dtype == object and held.size and not on_disk
    is_text = objects and all(isinstance(item, str) for item in held.flat)
    return Lazy(
        held.shape,
        TEXT if is_text else held.dtype,
        lambda start, stop: np.asarray(held[start:stop]),
        lambda row, start, stop: np.asarray(held[row, start:stop]),
    )


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    listed = value.tolist() if is_non_tensor(value) else value
    try:
        return np.asarray(listed)
    except ValueError:  # Rows of different lengths.
        return np.empty(len(listed), object)
