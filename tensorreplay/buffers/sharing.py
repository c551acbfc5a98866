"""A buffer's use from several processes."""

from tensorreplay.buffers.access import Access


class Sharing(Access):
    """Part of `ReplayBuffer`."""
