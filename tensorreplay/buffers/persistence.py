"""A buffer's saving and loading."""

from tensorreplay.buffers.access import Access


class Persistence(Access):
    """Part of `ReplayBuffer`."""
