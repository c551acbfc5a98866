"""Public names of top-k, diversity and multi-agent replay."""

from tensorreplay.multi_agent import MultiAgentReplayBuffer, PolicyReplayBuffer
from tensorreplay.samplers.softmax import SoftmaxSampler
from tensorreplay.samplers.unseen import FIFOSampler, MixInSampler, PrioritizedMixInSampler
from tensorreplay.writers.diversity import DiversityWriter
from tensorreplay.writers.reservoir import ReservoirWriter

__all__ = [
    "DiversityWriter",
    "FIFOSampler",
    "MixInSampler",
    "MultiAgentReplayBuffer",
    "PolicyReplayBuffer",
    "PrioritizedMixInSampler",
    "ReservoirWriter",
    "SoftmaxSampler",
]
