"""Public names."""

from tensorreplay.buffers.conditional import ConditionalUpdateResult

__all__ = ["ConditionalUpdateResult"]
