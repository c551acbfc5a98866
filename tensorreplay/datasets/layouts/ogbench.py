"""OGBench's files, in which `terminals` flags a row that is only a final observation."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from tensorreplay.datasets.errors import warn
from tensorreplay.datasets.layouts.base import Layout, has
from tensorreplay.datasets.tables.arrays import NO_ROWS, Table, show
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.datasets.tables.roles import Reading

_ALWAYS = ("observations", "actions", "terminals")
_SOMETIMES = ("qpos", "qvel", "button_states")


def ogbench(arrays: Table, reading: Reading) -> Layout | None:
    """Read a table of just OGBench's names. It has no rewards, and no episode terminates."""
    fits = (
        has(arrays, *_ALWAYS)
        and {*map(show, arrays)} <= {*_ALWAYS, *_SOMETIMES}
        and arrays["observations",].rows == arrays["terminals",].rows
        and not reading.mentions("terminals")
    )
    if reading.layout != "ogbench" and not (fits and reading.layout is None):
        return None
    if not has(arrays, "rewards"):
        guess = functools.partial(_guess, "reward" in reading.keys)
        reading = dataclasses.replace(reading, keys={"reward": None, **reading.keys})
        return Layout(reading, None if reading.layout else guess)
    return None


def _guess(knows_no_rewards: bool, recording: Recording) -> None:
    """Its episodes are all whole, and of one length."""
    is_whole = recording.count - 1 in recording.marked.get("terminated", NO_ROWS)
    if not is_whole or np.ptp(np.diff(recording.last_rows("terminated"), prepend=-1)):
        if knows_no_rewards:
            return
        warn(
            "The arrays have OGBench's names, but not its episodes of one length. Each row that "
            "'terminals' flags is read as only a final observation. Confirm that with "
            "layout='ogbench', or pass layout='plain' and keys={'reward': None}."
        )
    end_before_flags(recording)


def end_before_flags(recording: Recording) -> None:
    """Truncate each episode at the step that leads to its flagged row."""
    recording.cut_at("terminated")
    recording.marked.pop("terminated", None)
    final_step = recording.reading.final_step or "drop"
    recording.reading = dataclasses.replace(recording.reading, final_step=final_step)
