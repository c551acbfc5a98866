"""A table whose roles and flags are known, which a layout may still put right."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from tensorreplay.datasets.errors import DatasetError
from tensorreplay.datasets.tables import episodes
from tensorreplay.datasets.tables.arrays import NO_ROWS, Lazy, Table, check_room, show, spans
from tensorreplay.datasets.tables.roles import MARKS, Reading, Roles
from tensorreplay.errors import MAX_ROWS


class Recording:
    """Checked arrays of `count` rows. `episode_ends` are last rows, if they were stored apart."""

    def __init__(
        self,
        arrays: Table,
        episode_ends: np.ndarray | None,
        reading: Reading,
        stack: contextlib.ExitStack,
    ) -> None:
        roles = self.roles = Roles(arrays, reading.keys)
        self.reading = reading
        self.cuts = NO_ROWS if episode_ends is None else episode_ends
        """The ends that the file's layout shows."""
        self.apart = episode_ends is not None
        """Whether `cuts` are all the resets, so that each other row leads to the following one."""
        self.fillers = NO_ROWS
        """The rows that lead from a final observation to a reset one, and are no steps."""
        if reading.time_dim is not None:
            if self.apart:
                raise DatasetError(
                    "this dataset stores each episode apart, so it has no time_dim. Files that "
                    "have one are imported one by one."
                )
            self.cuts = self._merge_lanes(reading.time_dim, stack)
        self.count = _checked_count(roles)
        if reading.in_ram:
            check_room(
                (a for group in roles.groups.values() for a in group.values()), reading.dtype
            )
        self.marked = {role: _marked_rows(roles, role) for role in MARKS if role in roles.groups}
        """For each role that tells where episodes end, the last rows by it."""

    def last_rows(self, *roles: str) -> np.ndarray:
        """Return the rows that end an episode by the layout, or by the marks of these roles."""
        marked = (self.marked.get(role, NO_ROWS) for role in roles)
        return np.unique(np.concatenate([self.cuts, [self.count - 1], *marked]))

    def cut_at(self, *roles: str) -> None:
        """Take the marks of these roles as showing every reset."""
        self.cuts, self.apart = self.last_rows(*roles), True

    def _merge_lanes(self, time_dim: int, stack: contextlib.ExitStack) -> np.ndarray:
        roles = self.roles
        name, measure = roles.measure()
        if len(measure.shape) < 2:
            raise DatasetError(f"time_dim={time_dim} needs two dimensions, but {name!r} has one")
        width, steps = measure.shape[1 - time_dim], measure.shape[time_dim]
        for group in (*roles.groups.values(), roles.others):
            for key, array in group.items():
                if len(array.shape) > 1 and array.shape[1 - time_dim] == width:
                    group[key] = episodes.merged(array, time_dim, stack)
        return np.arange(1, width + 1) * steps - 1


def _checked_count(roles: Roles) -> int:
    """Return the number of steps, having checked the shape of each array with a role."""
    measure, first = roles.measure()
    marks = [role for role in MARKS if role in roles.groups]
    for role in marks or roles.groups.keys() & {"reward"}:
        shape = roles.groups[role][()].shape
        if math.prod(shape[1:]) != 1:
            raise DatasetError(
                f"{roles.names[role]!r} has shape {list(shape)}, not one value per step. Pass "
                "time_dim=0 if arrays are [time, envs], or time_dim=1 if [episodes, time]."
            )
    if not first.rows:
        raise DatasetError(f"the dataset is empty: {measure!r} has no rows")
    if first.rows > MAX_ROWS:
        raise DatasetError(f"{measure!r} has {first.rows} rows, past the limit of 2^40")
    has_next = "next_observation" in roles.groups
    for role, group in roles.groups.items():
        for key, array in group.items():
            if array.rows != first.rows and (has_next or role != "observation"):
                raise DatasetError(
                    f"{show((roles.names[role], *key))!r} has {array.rows} rows, "
                    f"but {measure!r} has {first.rows}"
                )
    if has_next:
        _check_next(roles)
    reward = roles.single("reward")
    if reward is not None and reward.dtype.kind not in "biuf":
        raise DatasetError(f"{roles.names['reward']!r} has dtype {reward.dtype}, not numbers")
    return first.rows


def _check_next(roles: Roles) -> None:
    now, then = (
        {
            show(key): f"{'text' * array.is_text}{list(array.shape)}"
            for key, array in roles.groups[role].items()
        }
        for role in ("observation", "next_observation")
    )
    if now != then:
        raise DatasetError(
            f"observations are {now.get('', now)} but next ones {then.get('', then)}; "
            "keys={'next_observation': None} takes them from the following rows"
        )


def _marked_rows(roles: Roles, role: str) -> np.ndarray:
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
