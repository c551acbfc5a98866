"""The loops of the episode table and of the drawable rows, compiled."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from tensorreplay.kernels import drawable
from tensorreplay.kernels.cpu.draws import random_bits
from tensorreplay.kernels.cpu.jit import kernel
from tensorreplay.kernels.episodes import PLAIN, EpisodeKernels, editing, reading, table

_MODULES = (table, editing, reading)
_INLINED = ("hop", "rows_before", "place_of", "_belong_together", "_enter", "_note")
"""These run for every row, and passing a `Table` to them would cost more than they do."""


@overload(reading.noise, jit_options={"_nrt": False})
def _noise(seed: Any, position: Any) -> Any:
    def noise(seed: Any, position: Any) -> Any:
        return np.int64(random_bits(seed, position) >> np.uint64(1))

    return noise


def _compiled(function: Callable[..., Any]) -> Any:
    """Compile an entry point. Left alone, Numba's cache would only watch that one's own file."""
    compiled = kernel(function)
    cache = getattr(compiled._cache, "_cache_file", None)
    if cache is not None:
        cache._source_stamp = [os.stat(inspect.getfile(module)).st_mtime for module in _MODULES]
    return compiled


for _module in _MODULES:
    for _, _helper in inspect.getmembers(_module, inspect.isfunction):
        if _helper.__module__ == _module.__name__ and _helper not in (*PLAIN, reading.noise):
            _inline = _helper.__name__ in _INLINED
            register_jitable(error_model="numpy", _nrt=False, forceinline=_inline)(_helper)

COMPILED = EpisodeKernels(*map(_compiled, PLAIN))
DRAWABLE = drawable.DrawableKernels(*map(kernel, drawable.PLAIN))
