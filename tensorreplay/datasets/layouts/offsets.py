"""Files that give the borders of episodes as row numbers: imitation's and diffusion policy's."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.layouts.base import Layout, has, keeping_frames, needing_nothing
from tensorreplay.datasets.layouts.parts import clear_tails
from tensorreplay.datasets.tables.arrays import Lazy, Table, flags_at, show, skipping
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.datasets.tables.roles import Reading, Roles

_STARTS = ("episode_starts",)
_USUAL = ("meta/episode_ends", "episode_ends")


def imitation(arrays: Table, reading: Reading) -> Layout | None:
    """Read `indices` as the rows at which to split, and `terminal` as one flag for each episode."""
    if not has(arrays, "obs", "acts", "indices", "terminal"):
        return None
    if arrays["terminal",].rows != arrays["indices",].rows + 1:
        return None
    keys = {role: name for role, name in reading.keys.items() if role != "offsets"}
    # Its infos are pickled dicts, and mostly empty ones.
    pickled = has(arrays, "infos") and not arrays["infos",].storable
    reading = dataclasses.replace(
        reading,
        keys=keys if has(arrays, "rews") else {"reward": None, **keys},
        exclude=(*reading.exclude, *["infos"] * pickled),
        ends="flags" if reading.ends == "auto" else reading.ends,
    )
    return Layout(reading, _arrange, _unpack_imitation)


def _unpack_imitation(arrays: Table) -> Table:
    table = dict(arrays)
    steps, seen = _required(arrays, "acts").rows, _required(arrays, "obs")
    ends = np.append(_offsets(arrays, "indices", steps), steps)
    terminal = _required(arrays, "terminal")
    if terminal.shape != ends.shape or seen.rows != steps + len(ends) or 0 in np.diff([0, *ends]):
        raise DatasetError(
            f"'indices' gives {len(ends)} episodes for {steps} actions. Each needs a step, a flag "
            f"and a final observation; 'terminal' has {terminal.rows} rows and 'obs' {seen.rows}"
        )
    finals = ends + np.arange(len(ends))
    table["obs",] = skipping(seen, finals)
    table["next_obs",] = skipping(seen, np.concatenate([[0], finals[:-1] + 1]))
    table["terminal",] = flags_at(ends[terminal.read(0, len(ends)) != 0] - 1, steps)
    del table["indices",]
    return table | {_STARTS: flags_at(ends, steps)}


def offsets(arrays: Table, reading: Reading) -> Layout | None:
    """Read the array that has, for each episode, the number of rows up to its end."""
    usual = (name for name in _USUAL if _counts_rows(arrays, name) and not reading.mentions(name))
    name = reading.keys.get("offsets", next(usual, None))
    if not isinstance(name, str):
        return None
    is_diffusion = name.startswith("meta/") and any(key[0] == "data" for key in arrays)
    keys = {role: given for role, given in reading.keys.items() if role != "offsets"}
    reading = dataclasses.replace(reading, keys=keys)
    if is_diffusion:
        reading = reading.below("data")
        reading = keeping_frames(needing_nothing(reading, _data(arrays)))
    return Layout(reading, _arrange, functools.partial(_unpack, name, is_diffusion, reading))


def _counts_rows(arrays: Table, name: str) -> bool:
    """Tell offsets from flags of the same name, which have a row for each step."""
    array = arrays.get(tuple(name.split("/")))
    if array is None or name.startswith("meta/"):
        return array is not None
    if len(array.shape) != 1 or array.dtype.kind not in "iuf" or array.rows < 1:
        return False
    return array.rows == 1 or bool(array.read(array.rows - 1, array.rows)[0] > 1)


def _data(arrays: Table) -> Table:
    return {key[1:]: array for key, array in arrays.items() if key[0] == "data" and key[1:]}


def _unpack(name: str, is_diffusion: bool, reading: Reading, arrays: Table) -> Table:
    table = _data(arrays) if is_diffusion else {k: a for k, a in arrays.items() if show(k) != name}
    steps = Roles(reading.kept(table), reading.keys).measure()[1].rows
    ends = _offsets(arrays, name, steps)
    last = int(ends[-1]) if len(ends) else 0
    longest = max(array.rows for array in reading.kept(table).values())
    if is_diffusion and last < longest:
        # It appends an episode's rows key by key, and then records the end.
        warn(f"Left out the {longest - last} rows after the last of {name!r}, as half-written.")
        table = {key: _first_rows(array, last) for key, array in table.items()}
        steps = last
    elif last == steps - 1 and ends[0] > 0:
        raise DatasetError(
            f"{name!r} ends at {last} for {steps} steps, so it seems to hold each episode's last "
            "row. Offsets are the rows after those: add 1 to it."
        )
    return table | {_STARTS: flags_at(ends, steps)}


def _first_rows(array: Lazy, rows: int) -> Lazy:
    return array._replace(shape=(rows, *array.shape[1:])) if array.rows > rows else array


def _required(arrays: Table, name: str) -> Lazy:
    array = arrays.get(tuple(name.split("/")))
    if array is None:
        listed = ", ".join(sorted(map(show, arrays))[:40])
        raise DatasetError(f"there is no array {name!r} (there is {listed})")
    if array.fault:
        raise DatasetError(array.fault)
    return array


def _offsets(arrays: Table, name: str, steps: int) -> np.ndarray:
    array = _required(arrays, name)
    if len(array.shape) == 1 and array.dtype.kind in "iuf" and array.rows <= steps + 1:
        values = array.read(0, array.rows)
        rising = (values[1:] >= values[:-1]).all()
        if rising and ((values >= 0) & (values <= steps) & (values % 1 == 0)).all():
            return values.astype(np.int64)
    raise DatasetError(
        f"{name!r} does not hold the offsets of episodes: whole numbers in rising order, up to the "
        f"{steps} steps. If it is something else, pass keys={{'offsets': None}}."
    )


def _arrange(recording: Recording) -> None:
    recording.cut_at("start")
    if recording.reading.layout is None:
        clear_tails(recording)
