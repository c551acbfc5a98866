"""Writers: the policies that choose which slots to write."""

from tensorreplay.writers.base import ImmutableDatasetWriter, Writer
from tensorreplay.writers.max_value import TensorDictMaxValueWriter
from tensorreplay.writers.round_robin import RoundRobinWriter, TensorDictRoundRobinWriter

__all__ = [
    "ImmutableDatasetWriter",
    "RoundRobinWriter",
    "TensorDictMaxValueWriter",
    "TensorDictRoundRobinWriter",
    "Writer",
]
