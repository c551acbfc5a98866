"""The signs of an episode's end in a table: flags, ids, and jumps between observations."""

from __future__ import annotations

import numpy as np

from tensorreplay.datasets.errors import DatasetError
from tensorreplay.datasets.streaming import progress_bar, spans
from tensorreplay.datasets.tables.arrays import Lazy, differ
from tensorreplay.datasets.tables.roles import Roles

NO_ROWS = np.zeros(0, np.int64)
_ENOUGH_TO_TELL = 1 << 16


def marked_rows(roles: Roles, role: str) -> np.ndarray:
    """Return the rows that the array of one role marks as an episode's last."""
    array, name, found = roles.groups[role][()], roles.names[role], []
    if role == "episode":
        return _id_changes(array, name)
    for start, stop in spans(0, array.rows, array.row_bytes):
        values = array.read(start, stop).reshape(-1)
        odd = np.flatnonzero((values != 0) & (values != 1))
        if len(odd):
            raise DatasetError(
                f"{name!r} holds {values[odd[0]]} at row {start + odd[0]}, but a flag is 0 or 1. "
                f"Name another array with keys={{{role!r}: NAME}}, "
                f"or do without: keys={{{role!r}: None}}."
            )
        found.append(start + np.flatnonzero(values == (role != "not_done")) - (role == "start"))
    rows = np.concatenate(found)
    return rows[rows >= 0]


def _id_changes(array: Lazy, name: str) -> np.ndarray:
    found = []
    for start, stop in spans(0, array.rows, array.row_bytes):
        ids = array.read(start, min(stop + 1, array.rows)).reshape(-1)
        changes = np.flatnonzero(ids[1:] != ids[:-1])
        if 2 * len(changes) > len(ids) and len(np.unique(ids)) <= len(changes):
            raise DatasetError(
                f"by {name!r}, the rows of different episodes are mixed. If they are "
                "environments in turn, reshape the arrays to [time, envs] and pass time_dim=0. "
                "To import them as they lie, pass keys={'episode': None}."
            )
        found.append(start + changes)
    return np.concatenate(found)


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


def among(rows: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """Tell for each row whether it is one of some sorted ones."""
    return np.searchsorted(rising, rows, "right") > np.searchsorted(rising, rows)
