"""The arrays of an .npz file, read in pieces. NumPy itself would load each one whole."""

from __future__ import annotations

import contextlib
import functools
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tensorreplay.datasets.arrays import Key, Lazy
from tensorreplay.datasets.errors import DatasetError

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)


def open_npz(path: Path, stack: contextlib.ExitStack) -> dict[Key, Lazy]:
    """Return every array in the file. A name such as `infos/qpos` is a nested key."""
    with _reading(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
    arrays = {}
    for entry in archive.infolist():
        if entry.filename.endswith(".npy"):
            member = _Member(archive, entry, stack, f"{entry.filename} in {path}")
            key = tuple(entry.filename.removesuffix(".npy").split("/"))
            arrays[key] = Lazy(member.shape, member.dtype, member.read)
    if not arrays:
        raise DatasetError(f"{path} is a zip file without NumPy arrays")
    return arrays


@contextlib.contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise DatasetError(f"{name} is damaged: {error}") from error


class _Member:
    """One .npy stream. Going back means inflating it afresh, so the last piece is kept."""

    def __init__(
        self,
        archive: zipfile.ZipFile,
        entry: zipfile.ZipInfo,
        stack: contextlib.ExitStack,
        name: str,
    ) -> None:
        self._name, self._stack = name, stack
        with _reading(name):
            self._file: IO[bytes] = stack.enter_context(archive.open(entry))
            old = npy.read_magic(self._file) == (1, 0)
            header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = header(self._file)
        self._offset = self._file.tell()
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._kept: tuple[int, np.ndarray] = (0, np.empty(0))
        needed = math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and entry.file_size - self._offset != needed:
            raise DatasetError(f"{name} is damaged: its size does not fit {list(self.shape)}")

    def read(self, start: int, stop: int) -> np.ndarray:
        with _reading(self._name):
            if self._fortran and self._row_bytes:
                return np.array(self._unpacked[start:stop], order="C")
            first, kept = self._kept
            reused = kept[start - first : stop - first] if start >= first else kept[:0]
            if len(reused) == stop - start:
                return reused
            start += len(reused)
            self._file.seek(self._offset + start * self._row_bytes)
            data = self._file.read((stop - start) * self._row_bytes)
            rows = np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])
        if len(reused):
            rows = np.concatenate([reused, rows])
        self._kept = (stop - len(rows), rows)
        return rows

    @functools.cached_property
    def _unpacked(self) -> np.ndarray:
        """A column-major array has no runs of rows, so it is mapped from a temporary file."""
        file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._file.seek(self._offset)
        shutil.copyfileobj(self._file, file)
        file.flush()
        return np.memmap(file, self.dtype, "r", shape=self.shape, order="F")
