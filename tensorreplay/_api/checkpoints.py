"""Public names."""

from tensorreplay.checkpoint import CheckpointError, load

__all__ = ["CheckpointError", "load"]
