"""Public names."""

from tensorreplay.storages.compressed import CompressedListStorage
from tensorreplay.storages.packing.group import OverlapError

__all__ = ["CompressedListStorage", "OverlapError"]
