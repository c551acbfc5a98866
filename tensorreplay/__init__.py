"""TensorDict-native replay buffers for PyTorch, with TorchRL's interface."""

from typing import Any

from tensorreplay.buffers import (
    PrioritizedReplayBuffer,
    ReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from tensorreplay.buffers.dataset import ReplayBufferDataset
from tensorreplay.buffers.rate_limited import RateLimitedReplayBuffer
from tensorreplay.compat.missing import explain_missing
from tensorreplay.ensemble import (
    ReplayBufferEnsemble,
    SamplerEnsemble,
    StorageEnsemble,
    WriterEnsemble,
)
from tensorreplay.errors import CapacityError, LimitError, PriorityError, SchemaError
from tensorreplay.rate_limiter import RateLimiter
from tensorreplay.samplers import (
    PrioritizedSampler,
    RandomSampler,
    Sampler,
    SamplerWithoutReplacement,
)
from tensorreplay.schedulers import (
    LambdaScheduler,
    LinearScheduler,
    ParameterScheduler,
    SchedulerList,
    StepScheduler,
)
from tensorreplay.storages import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    Storage,
    TensorStorage,
)
from tensorreplay.views import View
from tensorreplay.writers import (
    ImmutableDatasetWriter,
    RoundRobinWriter,
    TensorDictMaxValueWriter,
    TensorDictRoundRobinWriter,
    Writer,
)

__version__ = "0.1.0"

__all__ = [
    "CapacityError",
    "ImmutableDatasetWriter",
    "LambdaScheduler",
    "LazyMemmapStorage",
    "LazyStackStorage",
    "LazyTensorStorage",
    "LimitError",
    "LinearScheduler",
    "ListStorage",
    "ParameterScheduler",
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "PriorityError",
    "RandomSampler",
    "RateLimitedReplayBuffer",
    "RateLimiter",
    "ReplayBuffer",
    "ReplayBufferDataset",
    "ReplayBufferEnsemble",
    "RoundRobinWriter",
    "Sampler",
    "SamplerEnsemble",
    "SamplerWithoutReplacement",
    "SchedulerList",
    "SchemaError",
    "StepScheduler",
    "Storage",
    "StorageEnsemble",
    "TensorDictMaxValueWriter",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorDictRoundRobinWriter",
    "TensorStorage",
    "View",
    "Writer",
    "WriterEnsemble",
]


def __getattr__(name: str) -> Any:
    raise explain_missing(__name__, name)


import importlib as _importlib  # noqa: E402

for _area in [
    "trajectories",
    "memory",
    "ensembles",
    "checkpoints",
    "datasets",
    "remote",
    "systems",
    "rollouts",
    "compat",
]:
    _module = _importlib.import_module("tensorreplay._api." + _area)
    globals().update({_name: getattr(_module, _name) for _name in _module.__all__})
    __all__ += _module.__all__
