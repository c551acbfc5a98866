"""Public names."""

from tensorreplay.remote import RayReplayBuffer, ShardedReplayBuffer, ShardError

__all__ = ["RayReplayBuffer", "ShardError", "ShardedReplayBuffer"]
