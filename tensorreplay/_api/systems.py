"""Public names of top-k, diversity and multi-agent replay."""

from tensorreplay.samplers.softmax import SoftmaxSampler
from tensorreplay.writers.diversity import DiversityWriter

__all__ = ["DiversityWriter", "SoftmaxSampler"]
