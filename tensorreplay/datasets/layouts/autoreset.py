"""Logs of Gymnasium's vector environments, in which the step after an end only resets."""

from __future__ import annotations

import numpy as np

from tensorreplay.datasets.errors import warn
from tensorreplay.datasets.tables.arrays import NO_ROWS, among, any_in_rows, rows_at
from tensorreplay.datasets.tables.ends import continued
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.datasets.tables.roles import FLAG_ROLES

_ENOUGH_ENDS = 256
_CONVINCING = 8
"""So many first steps with a reward, each after a row without one, are no chance."""
_OPTIONS = (
    "Pass layout='autoreset' if the log is of a vector environment that resets on the next step, "
    "or layout='plain' if every row is a step."
)


def mark_fillers(recording: Recording) -> None:
    """Take the row after each flag as a filler."""
    recording.fillers = np.setdiff1d(_flagged(recording), recording.last_rows()) + 1


def guess_fillers(recording: Recording) -> None:
    """Mark fillers if the rows show them, as only those in lanes or with next observations can."""
    has_next = "next_observation" in recording.roles.groups
    if recording.apart or not (has_next or recording.reading.time_dim is not None):
        return
    ends = _flagged(recording)
    rows = (np.setdiff1d(ends, recording.last_rows()) + 1)[:_ENOUGH_ENDS]
    if len(rows) and not among(rows, ends).any() and _are_fillers(recording, rows):
        mark_fillers(recording)


def _flagged(recording: Recording) -> np.ndarray:
    return np.unique(np.concatenate([recording.marked.get(role, NO_ROWS) for role in FLAG_ROLES]))


def _are_fillers(recording: Recording, rows: np.ndarray) -> bool:
    """A filler starts from the final observation, and has no reward even where steps have."""
    roles, reward = recording.roles, recording.roles.single("reward")
    if reward is None or rows_at(reward, rows).any():
        return False
    firsts = np.setdiff1d(rows, recording.last_rows()) + 1
    rewarded = int(any_in_rows(rows_at(reward, firsts)).sum())
    is_dense, has_next = 2 * rewarded > len(firsts), "next_observation" in roles.groups
    if not is_dense and recording.reading.time_dim is None:
        return False
    if has_next and not continued(roles, rows - 1).all():
        return False
    if is_dense and rewarded < _CONVINCING:
        warn(f"The row after each end has no reward, so it is left out as a filler. {_OPTIONS}")
    if not is_dense and (has_next or recording.marked.keys() >= {"terminated", "truncated"}):
        warn(
            "The row after each end may be a filler that only resets, but rewards are too sparse "
            f"to tell, so it is kept. {_OPTIONS}"
        )
    return is_dense
