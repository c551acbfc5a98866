"""The import path `torchrl.data.replay_buffers.ray_buffer`, mirrored."""

from tensorreplay import *  # noqa: F403
