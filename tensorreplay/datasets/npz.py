"""The arrays of an .npz file, read in pieces. NumPy itself would load each one whole."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tensorreplay.datasets.errors import DatasetError, blaming
from tensorreplay.datasets.tables.arrays import Lazy, Table, faulty, with_fields
from tensorreplay.errors import MAX_LEAVES

_MAX_HEADER = 1 << 16


def open_npz(path: Path, stack: contextlib.ExitStack) -> Table:
    """Return every array in the file. A name such as `infos/qpos` is a nested key."""
    with blaming(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
    names = [name for name in archive.namelist() if _is_array(name)]
    if not names:
        raise DatasetError(f"{path} is a zip file without NumPy arrays")
    if len(names) > MAX_LEAVES:
        raise DatasetError(f"{path} has more arrays than the limit of {MAX_LEAVES}")
    arrays: Table = {}
    for name in names:
        try:
            member = _Member(archive, archive.getinfo(name), stack, f"{name} in {path}")
            array = Lazy(member.shape, member.dtype, member.read, member.read_within)
        except DatasetError as error:
            array = faulty(str(error))
        arrays |= with_fields(tuple(name.removesuffix(".npy").split("/")), array)
    return arrays


def _is_array(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether the order is Fortran's, and the dtype."""
    version = npy.read_magic(file)
    if version == (1, 0):
        return npy.read_array_header_1_0(file)
    if version not in ((2, 0), (3, 0)):
        raise ValueError(f"its format has the unknown version {version}")
    # NumPy has no public reader for 3.0, which is 2.0 in UTF-8. Escapes spell that in Latin-1.
    text = file.read(min(int.from_bytes(file.read(4), "little"), _MAX_HEADER))
    if version == (3, 0):
        text = text.decode().encode("latin-1", "backslashreplace")
    header = io.BytesIO(len(text).to_bytes(4, "little") + text)
    return npy.read_array_header_2_0(header, max_header_size=_MAX_HEADER - 1)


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
        with blaming(name):
            self._file: IO[bytes] = stack.enter_context(archive.open(entry))
            self.shape, self._fortran, self.dtype = _header(self._file)
        self._offset = self._file.tell()
        self._kept = (0, b"")
        needed = math.prod(self.shape) * self.dtype.itemsize
        sound = self.dtype.hasobject or entry.file_size - self._offset == needed
        if not sound or min(self.shape, default=0) < 0:
            raise DatasetError(f"{name} is damaged: its size does not fit {list(self.shape)}")

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._fortran:
            return np.array(self._unpacked[start:stop], order="C")
        return self._items(start, stop, self.shape[1:])

    def read_within(self, row: int, start: int, stop: int) -> np.ndarray:
        if self._fortran:
            return np.array(self._unpacked[row, start:stop], order="C")
        before = row * self.shape[1]
        return self._items(before + start, before + stop, self.shape[2:])

    def _items(self, start: int, stop: int, shape: tuple[int, ...]) -> np.ndarray:
        """Read the stream as items of one `shape`."""
        size, (first, kept) = math.prod(shape) * self.dtype.itemsize, self._kept
        begin, end = start * size, stop * size
        data = kept[begin - first : end - first] if begin >= first else b""
        with blaming(self._name):
            if begin + len(data) < end:
                self._file.seek(self._offset + begin + len(data))
                data += self._file.read(end - begin - len(data))
                self._kept = (begin, data)
            return np.ndarray((stop - start, *shape), self.dtype, data)

    @functools.cached_property
    def _unpacked(self) -> np.ndarray:
        """A column-major array has no runs of rows, so it is mapped from a temporary file."""
        file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with blaming(self._name):
            shutil.copyfileobj(self._file, file)
            file.flush()
            return np.memmap(file, self.dtype, "r", shape=self.shape, order="F")
