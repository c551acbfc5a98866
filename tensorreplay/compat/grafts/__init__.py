"""Members of TorchRL's classes that its programs use and we do not, added to our classes."""

from tensorreplay.compat.grafts import buffers, samplers, storages, writers  # noqa: F401
