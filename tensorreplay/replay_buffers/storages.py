"""The import path `torchrl.data.replay_buffers.storages`, mirrored."""

from tensorreplay import *  # noqa: F403
