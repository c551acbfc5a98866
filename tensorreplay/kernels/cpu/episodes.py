"""The loops of the episode table and of the drawable rows, as kernels."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from tensorreplay.kernels import drawable
from tensorreplay.kernels.cpu import tables  # noqa: F401
from tensorreplay.kernels.cpu.draws import random_bits
from tensorreplay.kernels.cpu.jit import OPTIONS, kernel
from tensorreplay.kernels.episodes import PLAIN, EpisodeKernels, editing, reading, table

_INLINED = ("hop", "rows_before", "place_of", "_belong_together", "_continued", "_enter", "_note")
"""These run for every row, and a call would cost more than they do."""
_ROWS: dict[Any, Any] = {
    editing.stored_slots: "entries",
    editing.build: lambda t, *_: t.head[table.ROWS],
    editing.recount: lambda t, tier, least: t.head[table.USED],
    reading.shift: "out",
    reading.select: "runs",
    reading.draw: "runs",
    drawable.draw: "out",
}
"""What tells the length of a call, unless its `slots` do."""


@overload(reading.noise, jit_options=OPTIONS)
def _noise(seed: Any, position: Any) -> Any:
    def noise(seed: Any, position: Any) -> Any:
        return np.int64(random_bits(seed, position) >> np.uint64(1))

    return noise


for _module in (table, editing, reading):
    for _, _helper in inspect.getmembers(_module, inspect.isfunction):
        _is_own = _helper.__module__ == _module.__name__
        if _is_own and _helper not in (*PLAIN, reading.noise):
            register_jitable(forceinline=_helper.__name__ in _INLINED, **OPTIONS)(_helper)

COMPILED = EpisodeKernels(*(kernel(each, rows=_ROWS.get(each, "slots")) for each in PLAIN))
DRAWABLE = drawable.DrawableKernels(
    *(kernel(each, rows=_ROWS.get(each, "slots")) for each in drawable.PLAIN)
)
