"""Files that store each episode apart, seen as one table."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tensorreplay.datasets.arrays import Key, Lazy, joined, show
from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.roles import MARKS, Roles
from tensorreplay.datasets.steps import Reading


def join_episodes(
    episodes: Iterable[tuple[str, dict[Key, Lazy]]], reading: Reading
) -> tuple[dict[Key, Lazy], np.ndarray]:
    """Return the arrays end to end, and each episode's last row.

    An array is kept if it has the same form in every episode. One that steps need must have.
    """
    parts: dict[Key, list[Lazy]] = {}
    forms: dict[Key, object] = {}
    uneven: set[Key] = set()
    lengths: list[int] = []
    for name, every in episodes:
        arrays = {key: array for key, array in every.items() if not reading.excludes(key)}
        try:
            roles = Roles(arrays, reading.keys)
        except DatasetError as error:
            raise DatasetError(f"{name}: {error}") from None
        role = next(r for r in ("reward", *MARKS, "action", "observation") if r in roles.groups)
        steps = next(iter(roles.groups[role].values())).rows
        if not steps:
            continue
        found = {key: _form(array, steps) for key, array in arrays.items()}
        if not lengths:
            forms, others = found, set(roles.others)
        for key in found.keys() | forms.keys():
            if found.get(key) is None or found[key] != forms.get(key):
                if key not in others and key not in roles.others:
                    raise DatasetError(
                        f"{name}: {show(key)!r} is missing, differs from the first episode's, "
                        f"or does not fit the episode's {steps} steps"
                    )
                uneven.add(key)
            else:
                parts.setdefault(key, []).append(arrays[key])
        lengths.append(steps)
    if not lengths:
        raise DatasetError("the dataset is empty: it has no episode with a step")
    if uneven:
        warn(
            f"Left out {sorted(map(show, uneven))}, as not every episode has them for each step "
            "in one form. Name them in exclude= to confirm."
        )
    table = {key: joined(each, show(key)) for key, each in parts.items() if key not in uneven}
    return table, np.cumsum(lengths) - 1


def _form(array: Lazy, steps: int) -> object:
    if array.storable and array.rows - steps in (0, 1):
        return array.rows - steps, array.shape[1:], array.is_text
    return None
