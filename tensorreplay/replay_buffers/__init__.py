"""The import path `torchrl.data.replay_buffers`, mirrored. Each module has every public name."""

import sys

from tensorreplay import *  # noqa: F403
from tensorreplay import __all__, __getattr__  # noqa: F401
from tensorreplay.replay_buffers import (  # noqa: F401
    checkpointers,
    dataloader,
    her,
    offline_to_online,
    query,
    ray_buffer,
    replay_buffers,
    sample_units,
    samplers,
    scheduler,
    storages,
    utils,
    writers,
)

_DEEPER = {
    replay_buffers: "base deprecated ensemble prioritized prioritized_tensordict rate_limited "
    "remote tensordict",
    samplers: "base ensemble llm prioritized prioritized_slice random slice "
    "slice_without_replacement staleness streaming_slice",
    storages: "base ensemble list store tensor utils",
    writers: "base ensemble max_value round_robin",
}
"""The modules inside those that are packages in TorchRL. Each stands for its package."""

for _package, _names in _DEEPER.items():
    for _name in _names.split():
        sys.modules[f"{_package.__name__}.{_name}"] = _package
        setattr(_package, _name, _package)
