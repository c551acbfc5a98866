"""TensorDict-native replay buffers for PyTorch, with TorchRL's interface."""

import gc
import importlib
from typing import TYPE_CHECKING

# Defining this many classes would set off a full collection, which spends longer on torch's own
# objects than the whole import takes, and frees none of them.
_collecting = gc.isenabled()
gc.disable()
try:
    from tensorreplay import registry as _registry
    from tensorreplay.buffers import (
        PrioritizedReplayBuffer,
        ReplayBuffer,
        TensorDictPrioritizedReplayBuffer,
        TensorDictReplayBuffer,
    )
    from tensorreplay.buffers.conditional import ConditionalUpdateResult
    from tensorreplay.buffers.dataset import ReplayBufferDataset
    from tensorreplay.buffers.presets import HERReplayBuffer, RateLimitedReplayBuffer
    from tensorreplay.buffers.transforms import ToDevice
    from tensorreplay.checkpoint import CheckpointError, load
    from tensorreplay.checkpoint.checkpointers import (
        CompressedListStorageCheckpointer,
        ListStorageCheckpointer,
        StorageCheckpointerBase,
        StorageEnsembleCheckpointer,
        TensorStorageCheckpointer,
    )
    from tensorreplay.compat import released as _released
    from tensorreplay.compat.checkpointers import (
        Flat2TED,
        FlatStorageCheckpointer,
        H5Combine,
        H5Split,
        H5StorageCheckpointer,
        Nested2TED,
        NestedStorageCheckpointer,
        TED2Flat,
        TED2Nested,
    )
    from tensorreplay.compat.conversion import convert as _convert
    from tensorreplay.compat.foreign import adopt as _adopt
    from tensorreplay.compat.registration import register_with_torchrl as _register_with_torchrl
    from tensorreplay.compat.utilities import explain_missing as _explain_missing
    from tensorreplay.compat.utilities import find_start_stop_traj
    from tensorreplay.datasets.errors import DatasetError, DatasetWarning
    from tensorreplay.datasets.importing import import_dataset
    from tensorreplay.datasets.importing import open_named as _open_named
    from tensorreplay.datasets.minari_export import export_minari
    from tensorreplay.datasets.torchrl_import import load_foreign as _load_foreign
    from tensorreplay.ensemble import (
        ReplayBufferEnsemble,
        SamplerEnsemble,
        StorageEnsemble,
        WriterEnsemble,
    )
    from tensorreplay.ensemble.adapters import Adapter
    from tensorreplay.ensemble.contract import dense_batch
    from tensorreplay.ensemble.offline_to_online import (
        OfflineToOnlineReplayBuffer,
        prefill_replay_buffer,
    )
    from tensorreplay.episodes.listing import Episodes
    from tensorreplay.episodes.predicates import TrajectoryPredicate, filter_trajectories, traj
    from tensorreplay.episodes.trajectory import DEFAULT_DONE_KEYS, Trajectory, iter_trajectories
    from tensorreplay.errors import CapacityError, LimitError, PriorityError, SchemaError
    from tensorreplay.multi_agent import MultiAgentReplayBuffer, PolicyReplayBuffer
    from tensorreplay.rate_limiter import RateLimiter
    from tensorreplay.remote import RayReplayBuffer, ShardedReplayBuffer, ShardError
    from tensorreplay.remote import serve as _serve
    from tensorreplay.rollouts.buffer import RolloutStateBuffer
    from tensorreplay.samplers import (
        PrioritizedSampler,
        RandomSampler,
        Sampler,
        SamplerWithoutReplacement,
    )
    from tensorreplay.samplers.budget import TokenBudgetSampler
    from tensorreplay.samplers.prioritized_slices import PrioritizedSliceSampler
    from tensorreplay.samplers.prompt_groups import PromptGroupSampler
    from tensorreplay.samplers.slices import SliceSampler, SliceSamplerWithoutReplacement
    from tensorreplay.samplers.softmax import SoftmaxSampler
    from tensorreplay.samplers.staleness import StalenessAwareSampler
    from tensorreplay.samplers.streaming import StreamingSliceSampler
    from tensorreplay.samplers.unseen import (
        ConsumingSampler,
        FIFOSampler,
        MixInSampler,
        PrioritizedMixInSampler,
    )
    from tensorreplay.schedulers import (
        LambdaScheduler,
        LinearScheduler,
        ParameterScheduler,
        SchedulerList,
        StepScheduler,
    )
    from tensorreplay.schema.padding import packed, padded
    from tensorreplay.schema.spaces import schema_from_spaces
    from tensorreplay.storages import (
        LazyMemmapStorage,
        LazyStackStorage,
        LazyTensorStorage,
        ListStorage,
        Storage,
        TensorStorage,
    )
    from tensorreplay.storages.compressed import CompressedListStorage
    from tensorreplay.storages.dataset import StorageDataset, tensordict_collate
    from tensorreplay.storages.packing.group import OverlapError
    from tensorreplay.views import View
    from tensorreplay.views.hindsight import Hindsight, HindsightStrategy
    from tensorreplay.views.n_step import NStep
    from tensorreplay.views.normalize import Normalize
    from tensorreplay.views.statistics import Statistics
    from tensorreplay.views.units import SampleUnit, Sequence, SubgoalTriplet, Transition
    from tensorreplay.views.windows import Windows
    from tensorreplay.writers import (
        ImmutableDatasetWriter,
        RoundRobinWriter,
        TensorDictMaxValueWriter,
        TensorDictRoundRobinWriter,
        Writer,
    )
    from tensorreplay.writers.diversity import DiversityWriter
    from tensorreplay.writers.reservoir import ReservoirWriter
finally:
    if _collecting:
        gc.enable()

__version__ = "0.2.0"

__all__ = [
    "DEFAULT_DONE_KEYS",
    "Adapter",
    "CapacityError",
    "CheckpointError",
    "CompressedListStorage",
    "CompressedListStorageCheckpointer",
    "ConditionalUpdateResult",
    "ConsumingSampler",
    "DatasetError",
    "DatasetWarning",
    "DiversityWriter",
    "Episodes",
    "FIFOSampler",
    "Flat2TED",
    "FlatStorageCheckpointer",
    "H5Combine",
    "H5Split",
    "H5StorageCheckpointer",
    "HERReplayBuffer",
    "Hindsight",
    "HindsightStrategy",
    "ImmutableDatasetWriter",
    "LambdaScheduler",
    "LazyMemmapStorage",
    "LazyStackStorage",
    "LazyTensorStorage",
    "LimitError",
    "LinearScheduler",
    "ListStorage",
    "ListStorageCheckpointer",
    "MixInSampler",
    "MultiAgentReplayBuffer",
    "NStep",
    "Nested2TED",
    "NestedStorageCheckpointer",
    "Normalize",
    "OfflineToOnlineReplayBuffer",
    "OverlapError",
    "ParameterScheduler",
    "PolicyReplayBuffer",
    "PrioritizedMixInSampler",
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "PriorityError",
    "PromptGroupSampler",
    "RandomSampler",
    "RateLimitedReplayBuffer",
    "RateLimiter",
    "RayReplayBuffer",
    "ReplayBuffer",
    "ReplayBufferDataset",
    "ReplayBufferEnsemble",
    "ReservoirWriter",
    "RolloutStateBuffer",
    "RoundRobinWriter",
    "SampleUnit",
    "Sampler",
    "SamplerEnsemble",
    "SamplerWithoutReplacement",
    "SchedulerList",
    "SchemaError",
    "Sequence",
    "ShardError",
    "ShardedReplayBuffer",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "SoftmaxSampler",
    "StalenessAwareSampler",
    "Statistics",
    "StepScheduler",
    "Storage",
    "StorageCheckpointerBase",
    "StorageDataset",
    "StorageEnsemble",
    "StorageEnsembleCheckpointer",
    "StreamingSliceSampler",
    "SubgoalTriplet",
    "TED2Flat",
    "TED2Nested",
    "TensorDictMaxValueWriter",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorDictRoundRobinWriter",
    "TensorStorage",
    "TensorStorageCheckpointer",
    "ToDevice",
    "TokenBudgetSampler",
    "Trajectory",
    "TrajectoryPredicate",
    "Transition",
    "View",
    "Windows",
    "Writer",
    "WriterEnsemble",
    "dense_batch",
    "export_minari",
    "filter_trajectories",
    "find_start_stop_traj",
    "import_dataset",
    "iter_trajectories",
    "load",
    "packed",
    "padded",
    "prefill_replay_buffer",
    "schema_from_spaces",
    "tensordict_collate",
    "traj",
]

_registry.adopt_buffer, _registry.convert_part = _adopt, _convert
_registry.open_dataset, _registry.serve_on_ray = _open_named, _serve
_registry.FOREIGN_LOADERS.append(_load_foreign)
_registry.SAVED_CLASSES.update(_released.saved_classes(globals()))
_released.keep_former_modules()
_register_with_torchrl(globals())

if TYPE_CHECKING:  # A checker that saw `__getattr__` would take any typo for a name.
    from tensorreplay import integrations as integrations
    from tensorreplay import replay_buffers as replay_buffers
else:

    def __getattr__(name: str) -> object:
        if name in ("integrations", "replay_buffers"):  # The second imports every name above.
            return importlib.import_module(f"{__name__}.{name}")
        raise _explain_missing(__name__, name)
