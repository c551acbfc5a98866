"""The import path `torchrl.data.replay_buffers.samplers`, mirrored."""

from tensorreplay import (
    PrioritizedSampler,
    RandomSampler,
    Sampler,
    SamplerEnsemble,
    SamplerWithoutReplacement,
)

__all__ = [
    "PrioritizedSampler",
    "RandomSampler",
    "Sampler",
    "SamplerEnsemble",
    "SamplerWithoutReplacement",
]
