"""Indexes: state derived from a storage, which catches up from its journal when next read."""

from tensorreplay.indexes.base import Index
from tensorreplay.indexes.priority import PriorityIndex
from tensorreplay.indexes.scores import ScoreIndex

__all__ = ["Index", "PriorityIndex", "ScoreIndex"]
