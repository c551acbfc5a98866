"""The names that stored checkpoints and pickles go by, wherever a class has moved since."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.checkpoint import checkpointers as own_checkpointers
from tensorreplay.compat import checkpointers, foreign
from tensorreplay.ensemble import dense
from tensorreplay.ensemble.contract import dense_batch
from tensorreplay.ensemble.offline_to_online import OfflineShare
from tensorreplay.indexes.chosen import Chosen
from tensorreplay.indexes.draws import DrawCounts
from tensorreplay.indexes.splits import Side
from tensorreplay.schema import Branch, Kind, Leaf
from tensorreplay.storages.columns import Layout
from tensorreplay.storages.compressed import CompressedCollection, CompressedTensor

_PUBLIC = """
    ReplayBuffer TensorDictReplayBuffer PrioritizedReplayBuffer TensorDictPrioritizedReplayBuffer
    HERReplayBuffer RateLimitedReplayBuffer RateLimiter RolloutStateBuffer MultiAgentReplayBuffer
    PolicyReplayBuffer ReplayBufferEnsemble OfflineToOnlineReplayBuffer
    Storage TensorStorage LazyTensorStorage LazyMemmapStorage ListStorage LazyStackStorage
    CompressedListStorage StorageEnsemble
    Sampler RandomSampler SamplerWithoutReplacement PrioritizedSampler SliceSampler
    SliceSamplerWithoutReplacement PrioritizedSliceSampler StreamingSliceSampler ConsumingSampler
    FIFOSampler MixInSampler PrioritizedMixInSampler PromptGroupSampler SoftmaxSampler
    StalenessAwareSampler TokenBudgetSampler SamplerEnsemble
    Writer RoundRobinWriter TensorDictRoundRobinWriter TensorDictMaxValueWriter DiversityWriter
    ReservoirWriter ImmutableDatasetWriter WriterEnsemble
    View SampleUnit Transition Sequence NStep Hindsight HindsightStrategy SubgoalTriplet Windows
    ConditionalUpdateResult Trajectory Normalize Statistics Adapter
""".split()  # noqa: SIM905
_INNER: dict[str, type] = {
    "ArraySpec": ArraySpec,
    "Role": Role,
    "Layout": Layout,
    "Branch": Branch,
    "Leaf": Leaf,
    "Kind": Kind,
    "CompressedTensor": CompressedTensor,
    "CompressedCollection": CompressedCollection,
    "OfflineShare": OfflineShare,
    "Chosen": Chosen,
    "Side": Side,
    "DrawCounts": DrawCounts,
    "ForeignWriter": foreign.ForeignWriter,
}
_MOVED = {
    "arena.memory": "arena.blocks",
    "arena.random_stream": "arena.pins",
    "buffers.base": "compat.grafts compat.grafts.buffers",
    "buffers.presets": "buffers.hindsight buffers.prioritized buffers.rate_limited "
    "buffers.tensordict",
    "buffers.transforms": "buffers.transfer",
    "ensemble.offline_to_online": "datasets.offline_to_online",
    "ensemble.weights": "ensemble.sources",
    "episodes.listing": "buffers.episodes",
    "episodes.predicates": "buffers.predicates buffers.query",
    "episodes.trajectory": "buffers.trajectory",
    "indexes.priority": "indexes.slice_starts",
    "indexes.scores": "indexes.softmax",
    "journal": "storages.journal",
    "multi_agent.policy": "multi_agent.priorities",
    "rollouts.ledger": "rollouts.dice",
    "samplers.slices": "samplers.slice_marks samplers.slice_epochs",
    "samplers.uniform": "samplers.epoch",
    "samplers.unseen": "samplers.consuming",
    "storages.columns": "storages.layout",
    "storages.foreign": "compat.foreign_storage compat.hosted",
    "storages.lazy": "storages.memmap",
    "storages.packing.group": "storages.packing.succession",
    "storages.packing.packer": "storages.packing.columns",
    "views.units": "views.subgoals",
    "writers.base": "writers.selective",
    "writers.diversity": "writers.neighbours",
}
"""Under each module, the former ones whose classes it has taken over."""


def saved_classes(public: Mapping[str, type]) -> dict[str, type]:
    """Return the classes that a manifest may name."""
    return {name: public[name] for name in _PUBLIC} | _INNER


def keep_former_modules() -> None:
    """Let pickles, and imports, find a name under the module that it was released in."""
    for present, former in _MOVED.items():
        module = importlib.import_module(f"tensorreplay.{present}")
        sys.modules.update({f"tensorreplay.{name}": module for name in former.split()})
    vars(dense).setdefault("dense_batch", dense_batch)
    for kind in ("ListStorage", "CompressedListStorage", "StorageEnsemble"):
        setattr(checkpointers, name := f"{kind}Checkpointer", getattr(own_checkpointers, name))
