"""The import path `torchrl.data.replay_buffers`, mirrored. Each module has every public name."""

from tensorreplay import *  # noqa: F403
from tensorreplay import __all__, __getattr__  # noqa: F401
from tensorreplay.replay_buffers import samplers, scheduler, storages, writers  # noqa: F401
