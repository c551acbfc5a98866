"""RAM that makes several arrays out of one block."""

from __future__ import annotations

import math

import numpy as np

from tensorreplay.arena.dtypes import carrier
from tensorreplay.arena.memory import CPU, ArraySpec, Ram

_SMALL = 256
"""The most bytes per row that gain from sharing cache lines."""
_LINE = 64
_BYTE = np.dtype(np.uint8)


class _BlockRam(Ram):
    """Joins the arrays whose names begin with `prefix`, if they are allocated together."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def _chosen(self, specs: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
        return {
            name: spec
            for name, spec in specs.items()
            if name.startswith(self._prefix) and spec.dtype is not None
            if spec.device == CPU and spec.nbytes
        }


class ConsolidatedRam(_BlockRam):
    """Lays whole arrays end to end."""

    def make_special(self, specs: dict[str, ArraySpec]) -> dict[str, np.ndarray]:
        chosen = self._chosen(specs)
        sizes = [math.ceil(spec.nbytes / _LINE) * _LINE for spec in chosen.values()]
        block, made, start = self.zeros(self._prefix, (sum(sizes),), _BYTE), {}, 0
        for (name, spec), size in zip(chosen.items(), sizes, strict=True):
            made[name] = _typed(block[start : start + spec.nbytes], spec)
            start += size
        return made


class InterleavedRam(_BlockRam):
    """Makes the arrays with small rows strided fields of one record per row.

    Reading a row then misses the cache and the address translation once, not once per leaf.
    """

    def make_special(self, specs: dict[str, ArraySpec]) -> dict[str, np.ndarray]:
        chosen = self._chosen(specs).items()
        small = {name: spec for name, spec in chosen if spec.nbytes <= _SMALL * spec.shape[0]}
        if len(small) < 2 or len({spec.shape[0] for spec in small.values()}) > 1:
            return {}
        # Widest elements first, so that every field is aligned without padding.
        sizes = {name: carrier(spec.dtype)[0].itemsize for name, spec in small.items()}
        names = sorted(small, key=lambda name: -sizes[name])
        rows, alignment = small[names[0]].shape[0], sizes[names[0]]
        width = math.ceil(sum(spec.nbytes for spec in small.values()) / rows / alignment)
        block, made, start = self.zeros(self._prefix, (rows, width * alignment), _BYTE), {}, 0
        for name in names:
            end = start + small[name].nbytes // rows
            made[name], start = _typed(block[:, start:end], small[name]), end
        return made


def _typed(raw: np.ndarray, spec: ArraySpec) -> np.ndarray:
    return raw.view(carrier(spec.dtype)[0]).reshape(spec.shape)
