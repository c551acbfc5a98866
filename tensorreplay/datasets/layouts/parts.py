"""Datasets in parts: demonstrations that outlast their flags, shards, and RLlib's batches."""

from __future__ import annotations

import re

import numpy as np

from tensorreplay.datasets.layouts.base import Layout, keeping_frames, needing_nothing
from tensorreplay.datasets.tables.arrays import Table, among
from tensorreplay.datasets.tables.ends import continued
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.datasets.tables.roles import FLAG_ROLES, MARKS, Reading

_DEMO = re.compile(r"(?:^|: )demo_\d+$")


def robomimic(name: str, arrays: Table, reading: Reading) -> Layout | None:
    """Read groups `demo_N`, whose `dones` may mark each step at which the task is solved."""
    if not _DEMO.search(name):
        return None
    solved = ("dones",) in arrays and reading.layout is None
    return Layout(
        keeping_frames(needing_nothing(reading, arrays)), flag_ends_only if solved else None
    )


def flag_ends_only(recording: Recording) -> None:
    """Clear the flags that are not on an episode's last row."""
    for role in recording.marked.keys() & FLAG_ROLES:
        recording.marked[role] = np.intersect1d(recording.marked[role], recording.cuts)


def settle(recording: Recording, shards: bool) -> None:
    """Decide whether each part is one episode, holds several, or continues the one before."""
    if not recording.apart:
        return
    if recording.reading.layout is None:
        clear_tails(recording)
    observed = next(iter(recording.roles.groups["observation"].values())).rows
    if shards and observed == recording.count:
        recording.apart = len(recording.last_rows(*MARKS)) == len(recording.cuts)
    if recording.roles.names.get("episode") == "eps_id":
        _join_fragments(recording)


def clear_tails(recording: Recording) -> None:
    """Keep an episode whole if a flag, once it is set, stays set until its end."""
    cuts = recording.cuts
    firsts = np.concatenate([[0], cuts[:-1] + 1])
    for role in recording.marked.keys() & FLAG_ROLES:
        rows = recording.marked[role]
        inside = rows[~among(rows, cuts)]
        # A part that is flagged from its first row on holds episodes of one step.
        if among(inside + 1, rows).all() and not among(inside, firsts).any():
            recording.marked[role] = rows[among(rows, cuts)]


def _join_fragments(recording: Recording) -> None:
    """RLlib cuts batches at a fixed length, so an episode may go on in the next one."""
    if "next_observation" in recording.roles.groups:
        seams = np.setdiff1d(recording.cuts[:-1], np.concatenate([*recording.marked.values()]))
        recording.cuts = np.setdiff1d(recording.cuts, seams[continued(recording.roles, seams)])
