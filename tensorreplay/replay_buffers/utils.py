"""The import path `torchrl.data.replay_buffers.utils`, mirrored."""

from tensorreplay import *  # noqa: F403
from tensorreplay.compat.utilities import INT_CLASSES, tree_iter, unravel_index  # noqa: F401
