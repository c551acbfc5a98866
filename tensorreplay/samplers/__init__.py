"""Samplers: the policies that choose which slots to read."""

from tensorreplay.samplers.base import Sampler
from tensorreplay.samplers.prioritized import PrioritizedSampler
from tensorreplay.samplers.uniform import RandomSampler, SamplerWithoutReplacement

__all__ = ["PrioritizedSampler", "RandomSampler", "Sampler", "SamplerWithoutReplacement"]
