"""Saving and loading, written once over arenas."""

from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checkpoint.loading import Contents, contents, load, verify
from tensorreplay.checkpoint.persistent import Persistent, PersistentStorage
from tensorreplay.registry import FOREIGN_LOADERS

__all__ = [
    "FOREIGN_LOADERS",
    "CheckpointError",
    "Contents",
    "Persistent",
    "PersistentStorage",
    "contents",
    "load",
    "verify",
]
