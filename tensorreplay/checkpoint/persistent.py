"""The methods that save and load any part."""

from tensorreplay.arena import Part


class Persistent(Part):
    """A part that users can save and load."""
