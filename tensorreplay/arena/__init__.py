"""Named arrays that hold all mutable state, and the base class of the parts that own them."""

from tensorreplay.arena.arena import Arena
from tensorreplay.arena.memory import CPU, ArraySpec, Files, Memory, Ram, Role
from tensorreplay.arena.part import Part
from tensorreplay.arena.random_stream import RandomStream

__all__ = [
    "CPU",
    "Arena",
    "ArraySpec",
    "Files",
    "Memory",
    "Part",
    "Ram",
    "RandomStream",
    "Role",
]
