"""The rules of the machine. Importing a module here registers its operations."""

from tests.machine.operations import checkpoints, edits, reads, refusals, updates, writes
from tests.machine.operations.registry import OPERATIONS

__all__ = ["OPERATIONS", "checkpoints", "edits", "reads", "refusals", "updates", "writes"]
