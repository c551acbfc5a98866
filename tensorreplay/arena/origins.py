"""Read-only arrays that any process can map for itself, so that sharing need not copy them."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable, Mapping

import numpy as np

_MAKERS: dict[int, Callable[[], np.ndarray]] = {}


def made_by(make: Callable[[], np.ndarray]) -> np.ndarray:
    """Return `make()`, and remember that. `make` can be pickled, and always gives the same."""
    array = make()
    _MAKERS[id(array)] = make
    weakref.finalize(array, _MAKERS.pop, id(array), None).atexit = False
    return array


def forget(array: object) -> None:
    """Say that an array may change, so that it has to be copied after all."""
    _MAKERS.pop(id(array), None)


def places(arrays: Mapping[str, object]) -> dict[str, tuple[bytes, int]]:
    """Return what `remake` needs for each of these arrays that came from `made_by`."""
    known = {name: _MAKERS[id(array)] for name, array in arrays.items() if id(array) in _MAKERS}
    return {name: (pickle.dumps(make), 0) for name, make in known.items()}


def remake(origin: bytes) -> np.ndarray:
    """Map an array that a process of the same shared space has described."""
    return made_by(pickle.loads(origin))
