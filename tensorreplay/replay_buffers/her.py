"""The import path `torchrl.data.replay_buffers.her`, mirrored."""

from tensorreplay import *  # noqa: F403
