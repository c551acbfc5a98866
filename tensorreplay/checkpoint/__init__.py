"""Saving and loading, written once over arenas."""

from tensorreplay.checkpoint.persistent import Persistent

__all__ = ["Persistent"]
