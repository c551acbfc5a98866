"""Episodes with a row for each observation, so that one action and one reward are padding."""

from __future__ import annotations

import dataclasses

import numpy as np

from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.layouts.base import Layout, has, needing_nothing, with_keys
from tensorreplay.datasets.tables.arrays import (
    NO_ROWS,
    Lazy,
    Table,
    among,
    any_in_rows,
    rows_at,
    skipping,
    spans,
)
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.datasets.tables.roles import FLAG_ROLES, MARKS, Reading, Roles

PADDED_FIRST = {"dreamer": ("action", "reward"), "dreamer3": ("reward",), "rlds": ()}
"""For each layout, the roles whose row tells what led to the observation, and not what followed."""
_FLAGS = {"start": "is_first", "done": "is_last", "terminated": "is_terminal"}
_UNSEEN = ("discount", "log", "reset", "stepid", "consec", "dyn/")
_DISCOUNT = ("discount",)
_ENOUGH_EPISODES = 64
_OPTIONS = (
    "layout='dreamer' if a row holds the action and reward that led to its observation, "
    "'dreamer3' if only the reward, 'rlds' if neither and the last row is only an observation, "
    "or 'plain' if every row is a step"
)


def dreamer(arrays: Table, reading: Reading) -> Layout | None:
    """Read what DrQ-v2, ExORL, Dreamer and RLDS write."""
    flagged, is_named = has(arrays, "is_first"), reading.layout in PADDED_FIRST
    may_be = flagged or has(arrays, "action", "reward", "discount")
    if not (is_named or (may_be and reading.layout is None)):
        return None
    roles = Roles(reading.kept(arrays), reading.keys, needed=())
    lengths = {array.rows for group in roles.groups.values() for array in group.values()}
    if "next_observation" in roles.groups or len(lengths) > 1:
        return None
    flags = {role: name for role, name in _FLAGS.items() if role not in roles.groups}
    reading = needing_nothing(with_keys(reading, arrays, **flags), arrays, *_UNSEEN)

    def arrange(recording: Recording) -> None:
        if layout := "dreamer3" if has(arrays, "stepid") else _guess(recording, flagged):
            recording.reading = dataclasses.replace(recording.reading, layout=layout)
            shift(recording)

    return Layout(reading, None if is_named else arrange)


def shift(recording: Recording) -> None:
    """Take out the padding, which leaves one more observation than steps in each episode."""
    roles, layout = recording.roles, str(recording.reading.layout)
    observed = {array.rows for array in roles.groups["observation"].values()}
    if "next_observation" in roles.groups or observed != {recording.count}:
        raise DatasetError(
            f"layout={layout!r} needs as many observations as actions, and no next ones"
        )
    # In RLDS, the discount of the last row means nothing.
    stopped = NO_ROWS if layout == "rlds" else _stopped(recording)
    firsts, lasts = _borders(recording, stopped)
    if len(lasts) == recording.count:
        raise DatasetError("the dataset is empty: no episode has a second observation")
    for role in roles.groups.keys() & {"action", "reward"}:
        padding = firsts if role in PADDED_FIRST[layout] else lasts
        roles.groups[role] = {key: skipping(a, padding) for key, a in roles.groups[role].items()}
    if (discount := _discount(recording)) is not None:
        del roles.others[_DISCOUNT]
        roles.others["next", *_DISCOUNT] = skipping(discount, lasts if layout == "rlds" else firsts)

    def steps_to(rows: np.ndarray) -> np.ndarray:
        rows = rows[~among(rows, firsts)]
        return np.asarray(rows - np.searchsorted(firsts, rows))

    marked = {"terminated": stopped, **recording.marked}
    if roles.names.get("done", "is_last") != "is_last" and "terminated" not in recording.marked:
        del marked["terminated"]
    recording.marked = {role: steps_to(rows) for role, rows in marked.items()}
    recording.cuts, recording.apart = steps_to(lasts), True
    recording.count -= len(lasts)


def _borders(recording: Recording, stopped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each episode's first and last row. A lost life may be terminal, yet reset nothing."""
    if resets := recording.marked.keys() & {"start", "done"}:
        lasts = recording.last_rows(*resets, "episode")
    else:
        lasts = np.union1d(recording.last_rows(*MARKS), stopped)
    return np.concatenate([[0], lasts[:-1] + 1]), lasts


def _discount(recording: Recording) -> Lazy | None:
    array = recording.roles.others.get(_DISCOUNT)
    fits = array is not None and array.dtype.kind in "biuf" and array.rows == recording.count
    return array if fits else None


def _stopped(recording: Recording) -> np.ndarray:
    """Return the rows with a discount of 0, which is how dm_env tells a termination."""
    array, found = _discount(recording), [NO_ROWS]
    if array is not None and "terminated" not in recording.marked:
        for start, stop in spans(0, array.rows, array.row_bytes):
            found.append(start + np.flatnonzero(~any_in_rows(array.read(start, stop))))
    return np.concatenate(found)


def _guess(recording: Recording, flagged: bool) -> str | None:
    """Tell the layout by where the zeros that pad an episode lie."""
    firsts, lasts = _borders(recording, _stopped(recording))

    def is_padding(role: str, rows: np.ndarray) -> bool:
        arrays = recording.roles.groups.get(role, {}).values()
        return not any(rows_at(a, rows[:_ENOUGH_EPISODES]).any() for a in arrays)

    actions = recording.roles.groups.get("action", {}).values()
    on_arrival = is_padding("reward", firsts)
    leading, trailing = (bool(actions) and is_padding("action", rows) for rows in (firsts, lasts))
    if leading and on_arrival:
        # A discrete action may be 0 by chance.
        by_chance = len(firsts) < _ENOUGH_EPISODES and any(a.dtype.kind != "f" for a in actions)
        limit = recording.reading.max_episode_steps or recording.count
        is_unlike = recording.marked.keys() & FLAG_ROLES or (lasts - firsts).max() > limit
        if trailing or (not flagged and (by_chance or is_unlike)):
            layout = "plain" if is_unlike and not flagged else "dreamer"
            warn(
                "Episodes start with an action and a reward of 0, which may be padding or chance. "
                f"They are read as layout={layout!r}. Pass {_OPTIONS}."
            )
            return None if layout == "plain" else layout
        return "dreamer"
    if flagged and trailing and on_arrival != is_padding("reward", lasts):
        return "dreamer3" if on_arrival else "rlds"
    if flagged:
        warn(
            "'is_first' is used by layouts that line their rows up differently, and no padding "
            f"shows which this is, so every row is read as a step. Pass {_OPTIONS}."
        )
    return None
