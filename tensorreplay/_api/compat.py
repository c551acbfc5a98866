"""Public names of the rest of TorchRL's replay interface."""

import collections
import sys

from tensorreplay.buffers.conditional import ConditionalUpdateResult
from tensorreplay.buffers.predicates import TrajectoryPredicate, traj
from tensorreplay.buffers.query import filter_trajectories
from tensorreplay.buffers.trajectory import DEFAULT_DONE_KEYS, Trajectory, iter_trajectories
from tensorreplay.compat.foreign import adopt
from tensorreplay.compat.registration import register_with_torchrl
from tensorreplay.ensemble.members import ADAPTERS
from tensorreplay.samplers.consuming import ConsumingSampler
from tensorreplay.samplers.prompt_groups import PromptGroupSampler
from tensorreplay.samplers.staleness import StalenessAwareSampler
from tensorreplay.samplers.streaming import StreamingSliceSampler
from tensorreplay.storages.dataset import StorageDataset, tensordict_collate

__all__ = [
    "DEFAULT_DONE_KEYS",
    "ConditionalUpdateResult",
    "ConsumingSampler",
    "PromptGroupSampler",
    "StalenessAwareSampler",
    "StorageDataset",
    "StreamingSliceSampler",
    "Trajectory",
    "TrajectoryPredicate",
    "filter_trajectories",
    "iter_trajectories",
    "tensordict_collate",
    "traj",
]

ADAPTERS.append(adopt)
# This runs after every other area's names are in the package.
register_with_torchrl(collections.ChainMap(globals(), vars(sys.modules["tensorreplay"])))
