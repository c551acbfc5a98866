"""Saving and loading, written once over arenas."""

from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checkpoint.inspection import Contents, contents, verify
from tensorreplay.checkpoint.loading import FOREIGN_LOADERS, load
from tensorreplay.checkpoint.persistent import Persistent, PersistentStorage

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
