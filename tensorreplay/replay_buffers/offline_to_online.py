"""The import path `torchrl.data.replay_buffers.offline_to_online`, mirrored."""

from tensorreplay import *  # noqa: F403
