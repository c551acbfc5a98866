"""Public names."""

from tensorreplay.buffers.episodes import Episodes
from tensorreplay.buffers.hindsight import HERReplayBuffer
from tensorreplay.samplers.prioritized_slices import PrioritizedSliceSampler
from tensorreplay.samplers.slice_epochs import SliceSamplerWithoutReplacement
from tensorreplay.samplers.slices import SliceSampler
from tensorreplay.views.hindsight import Hindsight, HindsightStrategy
from tensorreplay.views.n_step import NStep
from tensorreplay.views.units import SampleUnit, Sequence, Transition

__all__ = [
    "Episodes",
    "HERReplayBuffer",
    "Hindsight",
    "HindsightStrategy",
    "NStep",
    "PrioritizedSliceSampler",
    "SampleUnit",
    "Sequence",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "Transition",
]
