"""The import path `torchrl.data.replay_buffers.samplers`, mirrored."""

from tensorreplay import *  # noqa: F403
