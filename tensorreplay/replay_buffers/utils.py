"""The import path `torchrl.data.replay_buffers.utils`, mirrored."""

from tensorreplay import *  # noqa: F403
from tensorreplay import __all__, __getattr__  # noqa: F401
