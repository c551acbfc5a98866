"""RAM in which the small leaves of a row lie next to each other."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorreplay.arena.dtypes import carrier
from tensorreplay.arena.memory import CPU, Ram

_SMALL = 256
"""The most bytes per row that gain from sharing cache lines."""


class InterleavedRam(Ram):
    """Makes the small arrays whose names begin with `prefix` strided fields of one block.

    Reading a row then misses the cache and the address translation once, not once per leaf.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def side_by_side(self, specs: dict[str, Any]) -> dict[str, np.ndarray]:
        small = {
            name: spec
            for name, spec in specs.items()
            if name.startswith(self._prefix) and spec.dtype is not None and spec.device == CPU
            if 0 < spec.nbytes <= _SMALL * spec.shape[0]
        }
        if len(small) < 2 or len({spec.shape[0] for spec in small.values()}) > 1:
            return {}
        # Widest elements first, so that every field is aligned without padding.
        names = sorted(small, key=lambda name: -small[name].dtype.itemsize)
        rows, alignment = small[names[0]].shape[0], small[names[0]].dtype.itemsize
        width = math.ceil(sum(spec.nbytes for spec in small.values()) / rows / alignment)
        block, made, start = self.zeros(names[0], (rows, width * alignment), np.dtype("u1")), {}, 0
        for name in names:
            spec = small[name]
            end = start + spec.nbytes // rows
            made[name] = block[:, start:end].view(carrier(spec.dtype)[0]).reshape(spec.shape)
            start = end
        return made
