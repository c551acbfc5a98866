"""Whether the arrays of a table fit each other."""

from __future__ import annotations

import math

from tensorreplay.datasets.errors import DatasetError
from tensorreplay.datasets.tables.arrays import show
from tensorreplay.datasets.tables.roles import MARKS, Roles
from tensorreplay.errors import MAX_ROWS


def checked_count(roles: Roles) -> int:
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
