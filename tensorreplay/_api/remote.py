"""Public names."""

from tensorreplay.remote import RayReplayBuffer, ShardError

__all__ = ["RayReplayBuffer", "ShardError"]
