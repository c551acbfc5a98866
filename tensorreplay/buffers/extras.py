"""A buffer's less common methods of TorchRL's interface."""

from tensorreplay.buffers.access import Access


class Extras(Access):
    """Part of `ReplayBuffer`."""
