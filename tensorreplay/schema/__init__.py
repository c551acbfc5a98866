"""The shape of a row: its tree of containers, and each leaf's dtype and shape."""

from tensorreplay.schema.schema import Schema
from tensorreplay.schema.tree import Branch, Kind, Leaf, NestedKey, Path, as_key, as_path, show_key

__all__ = ["Branch", "Kind", "Leaf", "NestedKey", "Path", "Schema", "as_key", "as_path", "show_key"]
