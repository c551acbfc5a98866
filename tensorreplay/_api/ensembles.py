"""Public names of ensembles."""

from tensorreplay.ensemble.dense import dense_batch

__all__ = ["dense_batch"]
