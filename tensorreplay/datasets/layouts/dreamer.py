"""Episodes with a row for each observation, so that one action and one reward are padding."""

from __future__ import annotations

import functools

import numpy as np

from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.layouts.base import Layout, has, needing_nothing, with_keys
from tensorreplay.datasets.tables.arrays import Lazy, Table, among, rows_at, skipping, spans
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.datasets.tables.roles import MARKS, Reading

_PADDED_FIRST = {"dreamer": ("action", "reward"), "dreamer3": ("reward",), "rlds": ()}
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
    flagged = has(arrays, "is_first")
    if reading.layout not in _PADDED_FIRST:
        ends_itself = flagged or has(arrays, "action", "reward", "discount")
        if reading.layout is not None or not ends_itself:
            return None
    reading = needing_nothing(with_keys(reading, arrays, **_FLAGS), arrays, *_UNSEEN)
    return Layout(reading, functools.partial(_arrange, flagged, has(arrays, "stepid")))


def _arrange(flagged: bool, numbered: bool, recording: Recording) -> None:
    roles, layout = recording.roles, recording.reading.layout
    observed = {array.rows for array in roles.groups["observation"].values()}
    if "next_observation" in roles.groups or observed != {recording.count}:
        if layout is not None:
            raise DatasetError(
                f"layout={layout!r} needs as many observations as actions, and no next ones"
            )
        return
    if layout is None and not flagged and recording.marked:
        return
    stopped = _stopped(recording)
    borders = recording.marked.keys() & {"start", "done"}
    lasts = recording.last_rows(*(borders or MARKS))
    if not borders:
        lasts = np.union1d(lasts, stopped)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    layout = layout or ("dreamer3" if numbered else _guess(recording, firsts, lasts, flagged))
    if layout is None:
        return
    if len(lasts) == recording.count:
        raise DatasetError("the dataset is empty: no episode has a second observation")
    for role in roles.groups.keys() & {"action", "reward"}:
        padding = firsts if role in _PADDED_FIRST[layout] else lasts
        roles.groups[role] = {key: skipping(a, padding) for key, a in roles.groups[role].items()}
    if (discount := _discount(recording)) is not None:
        del roles.others[_DISCOUNT]
        roles.others["next", *_DISCOUNT] = skipping(discount, lasts if layout == "rlds" else firsts)

    def steps_to(rows: np.ndarray) -> np.ndarray:
        rows = rows[~among(rows, firsts)]
        return np.asarray(rows - np.searchsorted(firsts, rows))

    marked = {role: rows for role, rows in recording.marked.items() if role not in borders}
    # In RLDS, the discount of the last row means nothing.
    marked.setdefault("terminated", stopped[:0] if layout == "rlds" else stopped)
    recording.marked = {role: steps_to(rows) for role, rows in marked.items()}
    recording.cuts, recording.apart = steps_to(lasts), True
    recording.count -= len(lasts)


def _discount(recording: Recording) -> Lazy | None:
    array = recording.roles.others.get(_DISCOUNT)
    fits = array is not None and array.dtype.kind in "biuf" and array.rows == recording.count
    return array if fits else None


def _stopped(recording: Recording) -> np.ndarray:
    """Return the rows with a discount of 0, which is how dm_env tells a termination."""
    array, found = _discount(recording), [recording.cuts[:0]]
    if array is not None and "terminated" not in recording.marked:
        for start, stop in spans(0, array.rows, array.row_bytes):
            found.append(start + np.flatnonzero(_is_zero(array.read(start, stop))))
    return np.concatenate(found)


def _is_zero(values: np.ndarray) -> np.ndarray:
    return np.asarray((values == 0).all(axis=tuple(range(1, values.ndim))))


def _guess(
    recording: Recording, firsts: np.ndarray, lasts: np.ndarray, flagged: bool
) -> str | None:
    """Tell the layout by where the zeros that pad an episode lie."""

    def is_padding(role: str, rows: np.ndarray) -> bool:
        arrays = recording.roles.groups.get(role, {}).values()
        return all(_is_zero(rows_at(a, rows[:_ENOUGH_EPISODES])).all() for a in arrays)

    actions = recording.roles.groups.get("action", {}).values()
    on_arrival = is_padding("reward", firsts)
    leading, trailing = (bool(actions) and is_padding("action", rows) for rows in (firsts, lasts))
    if leading and on_arrival:
        # A discrete action may be 0 by chance.
        by_chance = not flagged and any(array.dtype.kind != "f" for array in actions)
        if trailing or (by_chance and len(firsts) < _ENOUGH_EPISODES):
            warn(
                "Episodes start with an action and a reward of 0, so they are read as "
                f"layout='dreamer', but that may be chance. Pass {_OPTIONS}."
            )
        return "dreamer"
    if flagged and trailing and on_arrival != is_padding("reward", lasts):
        return "dreamer3" if on_arrival else "rlds"
    if flagged:
        warn(
            "'is_first' is used by layouts that line their rows up differently, and no padding "
            f"shows which this is, so every row is read as a step. Pass {_OPTIONS}."
        )
    return None
