"""The episode table's loops. They are plain Python over NumPy, which Numba compiles as it is."""

from __future__ import annotations

import functools
from typing import Any

from tensorreplay.arena import CPU
from tensorreplay.kernels import backend_for, portable
from tensorreplay.kernels.episodes import table


@functools.cache
def episode_kernels() -> Any:
    """Return the functions named in `table.KERNELS`, compiled if Numba is in use."""
    if backend_for(CPU) is portable.BACKEND:
        return table
    from tensorreplay.kernels.cpu.episodes import COMPILED

    return COMPILED
