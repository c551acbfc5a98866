"""What lower layers need of the outermost ones. The package's `__init__` fills it in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

convert_part: Callable[[Any], Any]
"""Turns another library's storage, sampler, writer or view into ours, and returns all else."""
adopt_buffer: Callable[[Any], Any]
"""Puts another library's buffer behind one of ours, and returns None for anything else."""
serve_on_ray: Callable[..., Any]
"""Takes a buffer's class and arguments, and returns a handle to one in a Ray actor."""
open_dataset: Callable[..., Any]
"""Returns the buffer of the dataset that a string names."""
SAVED_CLASSES: dict[str, type] = {}
"""The parts and records that a manifest may name."""
FOREIGN_LOADERS: list[Callable[..., Any]] = []
"""Readers of other libraries' folders, asked in turn about a folder that has no manifest.

Each takes the folder, and the part to load it into, or None and the options given to `load`. It
returns what it loaded, or None if the folder is not of its kind.
"""
