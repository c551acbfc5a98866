"""OGBench's files, in which `terminals` flags a row that is only a final observation."""

from __future__ import annotations

import dataclasses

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
    without = {"reward": None} if fits else {}
    expected = "reward" not in reading.keys

    def arrange(recording: Recording) -> None:
        ends = recording.last_rows("terminated")
        is_flagged = recording.count - 1 in recording.marked.get("terminated", NO_ROWS)
        if reading.layout is None and not (is_flagged and np.ptp(np.diff([-1, *ends])) == 0):
            if not expected:  # The user knew that rewards are missing, so this is a plain table.
                return
            warn(
                "The arrays have OGBench's names, but not its episodes of one length. Each row "
                "that 'terminals' flags is read as only a final observation. Confirm that with "
                "layout='ogbench', or pass layout='plain' and keys={'reward': None}."
            )
        recording.cut_at("terminated")
        recording.marked.pop("terminated", None)
        recording.reading = dataclasses.replace(
            recording.reading, final_step=reading.final_step or "drop"
        )

    return Layout(dataclasses.replace(reading, keys={**without, **reading.keys}), arrange)
