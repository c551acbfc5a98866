"""Public names."""

from tensorreplay.samplers.prioritized_slices import PrioritizedSliceSampler
from tensorreplay.samplers.slice_epochs import SliceSamplerWithoutReplacement
from tensorreplay.samplers.slices import SliceSampler

__all__ = ["PrioritizedSliceSampler", "SliceSampler", "SliceSamplerWithoutReplacement"]
