"""The import path `torchrl.data.replay_buffers`, mirrored. Each module has every public name."""

import importlib
import sys

import tensorreplay
from tensorreplay import *  # noqa: F403

_MODULES = {
    **dict.fromkeys(("checkpointers", "dataloader", "her", "offline_to_online", "query"), ""),
    **dict.fromkeys(("ray_buffer", "sample_units", "scheduler", "utils"), ""),
    "replay_buffers": "base deprecated ensemble prioritized prioritized_tensordict rate_limited "
    "remote tensordict",
    "samplers": "base ensemble llm prioritized prioritized_slice random slice "
    "slice_without_replacement staleness streaming_slice",
    "storages": "base ensemble list store tensor utils",
    "writers": "base ensemble max_value round_robin",
}
"""Each module, and those inside it where TorchRL has a package. They all stand for it."""

_SHARED = {name: vars(tensorreplay)[name] for name in ("__all__", "__getattr__")}
globals().update(_SHARED)
for _name, _inner_names in _MODULES.items():
    _module = importlib.import_module(f"{__name__}.{_name}")
    vars(_module).update(_SHARED)
    for _inner in _inner_names.split():
        sys.modules[f"{_module.__name__}.{_inner}"] = _module
        setattr(_module, _inner, _module)
