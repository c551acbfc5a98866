"""Files that store each episode or each environment apart, seen as one table."""

from __future__ import annotations

import contextlib
import functools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple, Protocol

import numpy as np

from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.tables import arrays
from tensorreplay.datasets.tables.arrays import TEXT, Key, Lazy, Table, progress_bar, show
from tensorreplay.datasets.tables.roles import Reading, Roles


class Episodes(Protocol):
    """Episodes by name. Their arrays are not kept open, as there may be millions."""

    @property
    def names(self) -> Sequence[str]: ...

    def arrays(self, name: str) -> Table: ...

    def read(self, name: str, key: Key, start: int, stop: int) -> np.ndarray: ...


class Listed:
    """Episodes whose tables are at hand."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._tables, self.names = tables, list(tables)

    def arrays(self, name: str) -> Table:
        return self._tables[name]

    def read(self, name: str, key: Key, start: int, stop: int) -> np.ndarray:
        return self._tables[name][key].read(start, stop)


@contextlib.contextmanager
def naming(episode: str) -> Iterator[None]:
    """Say in which episode or file an error lies."""
    try:
        yield
    except DatasetError as error:
        if episode in error.args[0]:
            raise
        raise DatasetError(f"{episode}: {error}") from None


class _Form(NamedTuple):
    """What an array must have in common with its like in other episodes."""

    extra_rows: int
    shape: tuple[int, ...]
    is_text: bool


def join_episodes(episodes: Episodes, reading: Reading) -> tuple[Table, np.ndarray]:
    """Return the arrays end to end, and each episode's last row.

    An array is kept if it has the same form in every episode. One that steps need must have.
    """
    forms: dict[Key, _Form | None] = {}
    dtypes: dict[Key, set[np.dtype]] = {}
    seen: set[Key] = set()
    needed: set[Key] = set()
    lengths: dict[str, int] = {}
    with progress_bar(len(episodes.names), "opening", reading.progress, "episode") as bar:
        for name in episodes.names:
            every = episodes.arrays(name)
            seen.update(every)
            arrays = reading.kept(every)
            steps, with_role = _sorted(name, arrays, reading)
            bar.update()
            if not steps:
                continue
            needed |= with_role
            for key in dict.fromkeys([*forms, *arrays]):
                form = _form(arrays.get(key), steps)
                if form is None or (lengths and form != forms.get(key)):
                    form = None
                else:
                    dtypes.setdefault(key, set()).add(arrays[key].dtype)
                if form is None and key in needed:
                    raise DatasetError(
                        f"{name}: {show(key)!r} is missing, differs from the first episode's, "
                        f"or does not fit the episode's {steps} steps"
                    )
                forms[key] = form
            lengths[name] = steps
    if not lengths:
        raise DatasetError("the dataset is empty: it has no episode with a step")
    reading.check_excluded(seen)
    uneven = sorted(show(key) for key, form in forms.items() if form is None)
    if uneven:
        warn(
            f"Left out {uneven}, as not every episode has them for each step in one form. "
            "Confirm that with exclude=[NAME]."
        )
    names, sizes = list(lengths), np.array(list(lengths.values()))
    table = {}
    for key, form in forms.items():
        if form is not None:
            dtype = TEXT if form.is_text else np.result_type(*dtypes[key])
            table[key] = joined(episodes, names, key, sizes + form.extra_rows, form.shape, dtype)
    return table, np.cumsum(sizes) - 1


def _sorted(name: str, arrays: Table, reading: Reading) -> tuple[int, set[Key]]:
    """Return an episode's number of steps, and the arrays that have a role."""
    if not any(array.rows > 0 for array in arrays.values()):
        return 0, set()
    with naming(name):
        roles = Roles(arrays, reading.keys)
    return roles.measure()[1].rows, arrays.keys() - roles.others.keys()


def _form(array: Lazy | None, steps: int) -> _Form | None:
    if array is not None and array.storable and array.rows - steps in (0, 1):
        return _Form(array.rows - steps, array.shape[1:], array.is_text)
    return None


def joined(
    episodes: Episodes,
    names: Sequence[str],
    key: Key,
    sizes: np.ndarray,
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> Lazy:
    """Return one array of some episodes end to end. In each it has `sizes` rows of `shape`."""
    offsets = np.concatenate([[0], np.cumsum(sizes)])

    def read(start: int, stop: int) -> np.ndarray:
        rows = np.empty((stop - start, *shape), object if dtype == TEXT else dtype)
        for number in range(offsets.searchsorted(start, "right") - 1, offsets.searchsorted(stop)):
            base = int(offsets[number])
            first, end = max(start, base), min(stop, int(offsets[number + 1]))
            piece = episodes.read(names[number], key, first - base, end - base)
            rows[first - start : end - start] = piece
        return rows

    return Lazy((int(offsets[-1]), *shape), dtype, read)


def merged(array: Lazy, time_dim: int, stack: contextlib.ExitStack) -> Lazy:
    """Merge the first two dimensions. Temporary files last until `stack` closes."""
    read = functools.partial(_lane_by_lane, array) if time_dim else _Transposed(array, stack).read
    return Lazy((array.shape[0] * array.shape[1], *array.shape[2:]), array.dtype, read)


def _lane_by_lane(array: Lazy, start: int, stop: int) -> np.ndarray:
    steps = array.shape[1]
    first, end = start // steps, -(-stop // steps)
    if array.read_within is not None and array.row_bytes > arrays.CHUNK_BYTES:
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
        for start, stop in arrays.spans(0, array.rows, array.row_bytes):
            for lane, steps in enumerate(array.read(start, stop).swapaxes(0, 1)):
                file.seek((lane * array.rows + start) * self._step_bytes)
                file.write(steps.tobytes())
        return file
