"""The import path `torchrl.data.replay_buffers.scheduler`, mirrored."""

from tensorreplay import *  # noqa: F403
