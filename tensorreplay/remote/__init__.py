"""Buffers in Ray actors. Ray itself is imported at first use."""

from __future__ import annotations

from typing import Any

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.remote.buffer import RayReplayBuffer
from tensorreplay.remote.link import ShardError
from tensorreplay.remote.sharded import ShardedReplayBuffer

__all__ = ["RayReplayBuffer", "ShardError", "ShardedReplayBuffer", "serve"]


def serve(cls: type[ReplayBuffer], *args: Any, **kwargs: Any) -> RayReplayBuffer:
    """Return what `cls(..., service_backend="ray", service_backend_options=...)` stands for."""
    kwargs.pop("service_backend", None)
    options = dict(kwargs.pop("service_backend_options", None) or {})
    unknown = sorted(options.keys() - {"ray_init_config", "remote_config"})
    if unknown:
        raise TypeError(
            f"service_backend_options takes ray_init_config and remote_config, got {unknown}"
        )
    return RayReplayBuffer(*args, replay_buffer_cls=cls, **options, **kwargs)
