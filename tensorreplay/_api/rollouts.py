"""Public names."""

from tensorreplay.rollouts.buffer import RolloutStateBuffer

__all__ = ["RolloutStateBuffer"]
