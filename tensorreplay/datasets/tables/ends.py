"""Where the episodes in a table of steps end, and how."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.tables.arrays import NO_ROWS, among, differ, progress_bar, rows_at, spans
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.datasets.tables.roles import Reading, Roles

_ENOUGH_TO_TELL = 1 << 16
_GIVE_LIMIT = "Give the time limit with max_episode_steps=N, or ends='flags' if there is none."


def continued(roles: Roles, rising: np.ndarray) -> np.ndarray:
    """Tell for some sorted rows whether the next observation is the following row's."""
    now, then = roles.groups["observation"], roles.groups["next_observation"]
    same = np.ones(len(rising), bool)
    for key, array in now.items():
        for start, stop in spans(0, len(rising), 4 * array.row_bytes):
            rows = rising[start:stop]
            same[start:stop] &= ~differ(rows_at(array, rows + 1), rows_at(then[key], rows))
    return same


def jumping_rows(
    roles: Roles, count: int, progress: bool | None, known: np.ndarray | None
) -> np.ndarray | None:
    """Return the rows whose next observation is not the following row's observation.

    Given the `known` ends, return None if most other rows are such, as in a shuffled table.
    """
    now, then = roles.groups["observation"], roles.groups["next_observation"]
    found, unexplained, inside = [NO_ROWS], 0, 0
    with progress_bar(count - 1, "finding ends", progress) as bar:
        for start, stop in spans(0, count - 1, 4 * sum(a.row_bytes for a in now.values())):
            jumps = np.zeros(stop - start, bool)
            for key, array in now.items():
                jumps |= differ(array.read(start + 1, stop + 1), then[key].read(start, stop))
            found.append(start + np.flatnonzero(jumps))
            bar.update(stop - start)
            if known is not None:
                free = ~among(np.arange(start, stop), known)
                unexplained, inside = unexplained + (jumps & free).sum(), inside + free.sum()
                if 2 * unexplained > inside > _ENOUGH_TO_TELL:
                    break
    return None if 2 * unexplained > inside else np.concatenate(found)


class Ends(NamedTuple):
    """The last row of each episode, in rising order, and its two flags."""

    rows: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def find_ends(recording: Recording) -> Ends:
    """Combine every sign of an end."""
    roles, count, reading = recording.roles, recording.count, recording.reading
    marked, apart = recording.marked, recording.apart
    truncated = marked.get("truncated", NO_ROWS)
    done = np.union1d(marked.get("done", NO_ROWS), marked.get("not_done", NO_ROWS))
    terminated = marked.get("terminated", np.setdiff1d(done, truncated))
    flagged = np.concatenate([NO_ROWS, *marked.values()])
    rows = np.union1d(recording.last_rows(*marked), recording.fillers)
    limit, jumps = reading.max_episode_steps, NO_ROWS

    if reading.ends == "jumps":
        jumps = _every_jump(roles, count, reading)
    elif reading.ends == "auto":
        declared = apart or limit is not None or bool(marked.keys() - {"terminated"})
        recorded = apart or not among(flagged, terminated).all()
        if "next_observation" in roles.groups:
            only_ending = len(rows) == 1 and len(terminated) == 1
            jumps = _trusted_jumps(roles, rows, reading, recorded, declared or only_ending)
        elif not declared:
            _report_unseen_limits(len(rows) > 1 or len(terminated) > 0)
    rows = np.union1d(rows, jumps)

    # A `done` that missed the ends which jumps show is set for terminations only.
    guessed = len(terminated) and not (marked.keys() & {"terminated", "truncated"} or len(jumps))
    if limit is not None:
        rows = _limited(rows, limit)
        if guessed:
            terminated = np.setdiff1d(terminated, rows[np.diff(rows, prepend=-1) == limit])
    elif guessed:
        _report_guess(roles, int(np.diff(rows, prepend=-1).max()), reading)
    if "terminated" in marked and "terminated" not in reading.keys and not apart:
        _report_overlap(roles, terminated, truncated)
    is_terminated = among(rows, terminated)
    return Ends(rows, is_terminated, among(rows, truncated) | ~is_terminated)


def _every_jump(roles: Roles, count: int, reading: Reading) -> np.ndarray:
    if "next_observation" not in roles.groups:
        raise DatasetError("ends='jumps' needs next observations, and the dataset has none")
    jumps = jumping_rows(roles, count, reading.progress, None)
    assert jumps is not None
    return jumps


def _trusted_jumps(
    roles: Roles, known: np.ndarray, reading: Reading, recorded: bool, settled: bool
) -> np.ndarray:
    """Return the jumps that stand in for time limits, unless the file has `recorded` those."""
    way_out = "confirm that with ends='flags', or pass ends='jumps' to mark them as truncated."
    jumps = jumping_rows(roles, int(known[-1]) + 1, reading.progress, known)
    if jumps is None:
        warn(
            "In most rows, the next observation is not the following row's observation, so the "
            f"rows seem not to be in episode order. They are left unmarked: {way_out}"
        )
        return NO_ROWS
    if not len(jumps) and not settled:
        warn(
            "There are no timeouts, and each next observation is the following row's, so "
            f"episodes cut by a time limit cannot be seen. {_GIVE_LIMIT}"
        )
    jumps = np.setdiff1d(jumps, known)
    if len(jumps) and recorded:
        warn(
            f"In {len(jumps)} rows that end no episode (the first is {jumps[0]}), the next "
            f"observation is not the following row's. They are left unmarked: {way_out}"
        )
        return NO_ROWS
    return jumps


def _report_unseen_limits(any_end: bool) -> None:
    if not any_end:
        raise DatasetError(
            "nothing shows where episodes end: no flag is set, and there are no next observations. "
            f"{_GIVE_LIMIT} An array of flags is named with keys={{'truncated': NAME}}."
        )
    warn(
        "Without timeouts or next observations, episodes cut by a time limit cannot be seen, so "
        f"only the terminal flags end episodes. {_GIVE_LIMIT}"
    )


def _report_guess(roles: Roles, longest: int, reading: Reading) -> None:
    name = roles.names.get("done") or roles.names["not_done"]
    roles_for_it = f"keys={{'terminated': {name!r}}} or keys={{'truncated': {name!r}}}"
    if "done" in roles.names or reading.ends != "flags":
        warn(
            f"{name!r} does not tell terminations from time limits, so each end is taken as a "
            f"termination. The longest episode has {longest} steps. Settle it with "
            f"max_episode_steps=N, or with "
            + (f"{roles_for_it}." if "done" in roles.names else "ends='flags' if there is none.")
        )


def _report_overlap(roles: Roles, terminated: np.ndarray, truncated: np.ndarray) -> None:
    name = roles.names["terminated"]
    if len(truncated) > 1 and among(truncated, terminated).all():
        warn(
            f"{name!r} is also set at each of the {len(truncated)} time limits, so nothing is "
            f"bootstrapped from them. If it marks every end, pass keys={{'done': {name!r}}}. If "
            f"those are true terminations, confirm it with keys={{'terminated': {name!r}}}."
        )


def _limited(rows: np.ndarray, limit: int) -> np.ndarray:
    """Add an end every `limit` steps within each longer run."""
    before = np.concatenate([[-1], rows[:-1]])
    long = rows - before > limit
    pairs = zip(before[long], rows[long], strict=True)
    return np.unique(np.concatenate([rows, *(np.arange(a + limit, b, limit) for a, b in pairs)]))
