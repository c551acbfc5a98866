"""The import path `torchrl.data.replay_buffers.sample_units`, mirrored."""

from tensorreplay import *  # noqa: F403
