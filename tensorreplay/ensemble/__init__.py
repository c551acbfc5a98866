"""The ensemble: one sample from several buffers."""

from tensorreplay.ensemble.buffer import ReplayBufferEnsemble
from tensorreplay.ensemble.parts import StorageEnsemble, WriterEnsemble
from tensorreplay.ensemble.sampler import SamplerEnsemble

__all__ = ["ReplayBufferEnsemble", "SamplerEnsemble", "StorageEnsemble", "WriterEnsemble"]
