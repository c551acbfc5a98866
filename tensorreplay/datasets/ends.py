"""Where the episodes in a table of steps end, and how."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorreplay.datasets.arrays import Lazy, spans
from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.roles import MARKS, Group, Roles


class Ends(NamedTuple):
    """The last row of each episode, in rising order, and its two flags."""

    rows: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def find_ends(
    roles: Roles, count: int, cuts: np.ndarray | None, limit: int | None, ends: str
) -> Ends:
    """Combine every sign of an end. `cuts` are those that the file's layout shows."""
    marked = {role: _marked(roles, role, count) for role in MARKS if role in roles.groups}
    none = np.zeros(0, np.int64)
    terminated, truncated = marked.get("terminated", none), marked.get("truncated", none)
    done = np.union1d(marked.get("done", none), marked.get("not_done", none))
    if "terminated" not in marked:
        terminated = np.setdiff1d(done, truncated)
    rows = np.unique(
        np.concatenate([none if cuts is None else cuts, *marked.values(), [count - 1]])
    )

    complete = cuts is not None or limit is not None or bool(marked.keys() - {"terminated"})
    if ends == "jumps" or (ends == "auto" and "next_observation" in roles.groups):
        rows = np.union1d(rows, _unflagged(roles, count, rows, ends, complete, limit))
    elif ends == "auto" and not complete:
        _report_unseen_limits(bool(len(terminated)))

    inferred = bool(len(terminated)) and not marked.keys() & {"terminated", "truncated"}
    if inferred and limit is None:
        name = roles.names.get("done") or roles.names["not_done"]
        choice = f"keys={{'terminated': {name!r}}} or keys={{'truncated': {name!r}}}"
        warn(
            f"{name!r} does not tell terminations from time limits, so each end is taken as a "
            f"termination. Settle it with max_episode_steps=N"
            + (f", {choice}." if "done" in roles.names else ".")
        )
    if limit is not None:
        rows = _limited(rows, limit)
        if inferred:
            terminated = np.setdiff1d(terminated, rows[np.diff(rows, prepend=-1) == limit])
    is_terminated = np.isin(rows, terminated)
    return Ends(rows, is_terminated, np.isin(rows, truncated) | ~is_terminated)


def _marked(roles: Roles, role: str, count: int) -> np.ndarray:
    """Return the rows that one array marks as an episode's last."""
    array, name, found = roles.groups[role][()], roles.names[role], []
    for start, stop in spans(0, count, array.row_bytes):
        if role == "episode":
            ids = array.read(start, min(stop + 1, count)).reshape(-1)
            found.append(start + np.flatnonzero(ids[1:] != ids[:-1]))
            continue
        values = array.read(start, stop).reshape(-1)
        odd = np.flatnonzero((values != 0) & (values != 1))
        if len(odd):
            raise DatasetError(
                f"{name!r} holds {values[odd[0]]} at row {start + odd[0]}, but a flag is 0 or 1. "
                f"Name another array with keys={{{role!r}: NAME}}, or None for no such flag."
            )
        found.append(start + np.flatnonzero(values == (role != "not_done")) - (role == "start"))
    rows = np.concatenate(found)
    return rows[rows >= 0]


def _unflagged(
    roles: Roles, count: int, known: np.ndarray, ends: str, complete: bool, limit: int | None
) -> np.ndarray:
    """Return the rows to end because their next observation is not the following row's."""
    if "next_observation" not in roles.groups:
        raise DatasetError("ends='jumps' needs next observations, and the dataset has none")
    if limit is not None and ends == "auto":
        return known
    now, then = roles.groups["observation"], roles.groups["next_observation"]
    jumps = np.setdiff1d(_jumps(now, then, count), known)
    if ends == "jumps" or not len(jumps):
        return jumps
    shuffled = 2 * len(jumps) > count - len(known)
    if complete or shuffled:
        warn(
            f"In {len(jumps)} rows that end no episode (the first is {jumps[0]}), the next "
            "observation is not the following row's observation"
            + (", so the rows seem not to be in episode order" if shuffled else "")
            + ". They are left unmarked: confirm that with ends='flags', or pass ends='jumps' "
            "to mark them as truncated."
        )
        return known
    return jumps


def _jumps(now: Group, then: Group, count: int) -> np.ndarray:
    found = [np.zeros(0, np.int64)]
    for key, array in now.items():
        for start, stop in spans(0, count - 1, 4 * array.row_bytes):
            found.append(start + np.flatnonzero(_differ(array, then[key], start, stop)))
    return np.concatenate(found)


def _differ(now: Lazy, then: Lazy, start: int, stop: int) -> np.ndarray:
    following, claimed = now.read(start + 1, stop + 1), then.read(start, stop)
    if now.dtype.kind == then.dtype.kind == "f":
        narrow = min(now.dtype, then.dtype, key=lambda dtype: dtype.itemsize)
        following, claimed = (rows.astype(narrow, copy=False) for rows in (following, claimed))
        unequal = (following != claimed) & ~(np.isnan(following) & np.isnan(claimed))
    else:
        unequal = following != claimed
    return unequal.any(axis=tuple(range(1, unequal.ndim)))  # type: ignore[no-any-return]


def _report_unseen_limits(any_terminal: bool) -> None:
    way_out = "Give the time limit with max_episode_steps=N, or ends='flags' if there is none."
    if not any_terminal:
        raise DatasetError(
            "nothing shows where episodes end: no flag is set, and there are no next "
            f"observations. {way_out} An array of flags is named with keys={{'truncated': NAME}}."
        )
    warn(
        "Without timeouts or next observations, episodes cut by a time limit cannot be seen, so "
        f"only the terminal flags end episodes. {way_out}"
    )


def _limited(rows: np.ndarray, limit: int) -> np.ndarray:
    """Add an end every `limit` steps within each longer run."""
    before = np.concatenate([[-1], rows[:-1]])
    long = rows - before > limit
    pairs = zip(before[long], rows[long], strict=True)
    return np.unique(np.concatenate([rows, *(np.arange(a + limit, b, limit) for a, b in pairs)]))
