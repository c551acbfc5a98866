"""The import path `torchrl.data.replay_buffers.dataloader`, mirrored."""

from tensorreplay import *  # noqa: F403
