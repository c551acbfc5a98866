"""The episode table's loops. They are plain Python over NumPy, which Numba compiles as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensorreplay.kernels.episodes import editing, reading


class EpisodeKernels(NamedTuple):
    """The entry points. A call to one costs less than the few NumPy calls that could replace it."""

    stored_slots: Callable[..., int]
    build: Callable[..., int]
    update: Callable[..., int]
    recount: Callable[..., None]
    locate: Callable[..., None]
    shift: Callable[..., None]
    select: Callable[..., None]
    draw: Callable[..., None]
    runs_from: Callable[..., None]
    lay_out: Callable[..., int]
    read_flag: Callable[..., None]
    mark_starts: Callable[..., int]
    weigh_starts: Callable[..., None]


PLAIN = EpisodeKernels(
    editing.stored_slots,
    editing.build,
    editing.update,
    editing.recount,
    reading.locate,
    reading.shift,
    reading.select,
    reading.draw,
    reading.runs_from,
    reading.lay_out,
    reading.read_flag,
    reading.mark_starts,
    reading.weigh_starts,
)
