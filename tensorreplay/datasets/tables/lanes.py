"""Arrays with two leading dimensions, seen as one run of steps for each environment in turn."""

from __future__ import annotations

import contextlib
import functools
import math
import tempfile
from typing import IO

import numpy as np

from tensorreplay.datasets import streaming
from tensorreplay.datasets.tables.arrays import Lazy


def merged(array: Lazy, time_dim: int, stack: contextlib.ExitStack) -> Lazy:
    """Merge the first two dimensions. Temporary files last until `stack` closes."""
    read = functools.partial(_lane_by_lane, array) if time_dim else _Transposed(array, stack).read
    return Lazy((array.shape[0] * array.shape[1], *array.shape[2:]), array.dtype, read)


def _lane_by_lane(array: Lazy, start: int, stop: int) -> np.ndarray:
    steps = array.shape[1]
    first, end = start // steps, -(-stop // steps)
    if array.read_within is not None and array.row_bytes > streaming.CHUNK_BYTES:
        pieces = [
            array.read_within(lane, max(start - lane * steps, 0), min(stop - lane * steps, steps))
            for lane in range(first, end)
        ]
        return np.concatenate(pieces)
    flat = array.read(first, end).reshape((end - first) * steps, *array.shape[2:])
    return flat[start - first * steps : stop - first * steps]


class _Transposed:
    """An array of [time, envs]. Each environment is spread over all of it, so it is sorted once."""

    def __init__(self, array: Lazy, stack: contextlib.ExitStack) -> None:
        self._array, self._stack, self._inner = array, stack, array.shape[2:]
        self._step_bytes = math.prod(self._inner) * array.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._array.is_text:
            return self._texts[start:stop]
        self._file.seek(start * self._step_bytes)
        data = self._file.read((stop - start) * self._step_bytes)
        return np.frombuffer(data, self._array.dtype).reshape(stop - start, *self._inner)

    @functools.cached_property
    def _texts(self) -> np.ndarray:
        return self._array.read(0, self._array.rows).swapaxes(0, 1).reshape(-1, *self._inner)

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        array = self._array
        file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        for start, stop in streaming.spans(0, array.rows, array.row_bytes):
            for lane, steps in enumerate(array.read(start, stop).swapaxes(0, 1)):
                file.seek((lane * array.rows + start) * self._step_bytes)
                file.write(steps.tobytes())
        return file
