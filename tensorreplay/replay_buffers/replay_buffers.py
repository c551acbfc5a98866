"""The import path `torchrl.data.replay_buffers.replay_buffers`, mirrored."""

from tensorreplay import *  # noqa: F403
from tensorreplay.compat.utilities import stack_tensors  # noqa: F401
