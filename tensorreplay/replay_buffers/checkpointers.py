"""The import path `torchrl.data.replay_buffers.checkpointers`, mirrored."""

from tensorreplay import *  # noqa: F403
