"""The episode table's loops. They are plain Python over NumPy, which Numba compiles as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tensorreplay.arena import CPU
from tensorreplay.kernels import backend_for, portable
from tensorreplay.kernels.episodes import editing, reading


class EpisodeKernels(NamedTuple):
    """The entry points, each of which takes a `Table` first."""

    update: Callable[..., int]
    recount: Callable[..., None]
    locate: Callable[..., None]
    shift: Callable[..., None]
    select: Callable[..., None]
    draw: Callable[..., None]
    runs_from: Callable[..., None]
    lay_out: Callable[..., int]
    mark_starts: Callable[..., int]


PLAIN = EpisodeKernels(
    editing.update,
    editing.recount,
    reading.locate,
    reading.shift,
    reading.select,
    reading.draw,
    reading.runs_from,
    reading.lay_out,
    reading.mark_starts,
)


@functools.cache
def episode_kernels() -> EpisodeKernels:
    """Return the loops, compiled if Numba is in use."""
    if backend_for(CPU) is portable.BACKEND:
        return PLAIN
    from tensorreplay.kernels.cpu.episodes import COMPILED

    return COMPILED
