"""Public names."""

from tensorreplay.storages.packing.group import OverlapError

__all__ = ["OverlapError"]
