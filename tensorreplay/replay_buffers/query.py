"""The import path `torchrl.data.replay_buffers.query`, mirrored."""

from tensorreplay import *  # noqa: F403
