"""Saving and loading, written once over arenas."""

from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checkpoint.inspection import Contents, contents
from tensorreplay.checkpoint.loading import FOREIGN_LOADERS, load
from tensorreplay.checkpoint.persistent import Persistent, PersistentStorage
from tensorreplay.checkpoint.reading import verify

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
