"""The import path `torchrl.data.replay_buffers.writers`, mirrored."""

from tensorreplay import *  # noqa: F403
