"""The rules of the machine. Importing a module here registers its operations."""

from tests.machine.operations import checkpoints, curation, edits, reads, refusals, updates, writes
from tests.machine.operations.registry import OPERATIONS

__all__ = [
    "OPERATIONS",
    "checkpoints",
    "curation",
    "edits",
    "reads",
    "refusals",
    "updates",
    "writes",
]
