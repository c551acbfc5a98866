"""The episode table's loops, compiled."""

from __future__ import annotations

import inspect
from types import SimpleNamespace

from numba.extending import register_jitable

from tensorreplay.kernels.cpu.jit import kernel
from tensorreplay.kernels.episodes import table

for _name, _helper in inspect.getmembers(table, inspect.isfunction):
    if _name.startswith("_"):
        register_jitable(error_model="numpy", _nrt=False)(_helper)

COMPILED = SimpleNamespace(**{name: kernel(getattr(table, name)) for name in table.KERNELS})
