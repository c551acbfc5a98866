"""Storages: the only parts that change rows."""

from tensorreplay.storages.base import Storage
from tensorreplay.storages.lazy import LazyMemmapStorage, LazyTensorStorage
from tensorreplay.storages.list import LazyStackStorage, ListStorage
from tensorreplay.storages.tensor import TensorStorage

__all__ = [
    "LazyMemmapStorage",
    "LazyStackStorage",
    "LazyTensorStorage",
    "ListStorage",
    "Storage",
    "TensorStorage",
]
