"""Turns a table of arrays, as D4RL and its relatives store them, into TorchRL's steps."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
from tensordict import TensorDict

from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.tables.arrays import (
    NO_ROWS,
    Key,
    Lazy,
    Table,
    among,
    as_rows,
    show,
    spans,
)
from tensorreplay.datasets.tables.ends import find_ends
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.storages.labels import END_NAMES, RESERVED

REWARD, EPISODE = ("next", "reward"), ("episode",)
_PLACES = {"action": ("action",), "reward": REWARD, "next_observation": ("next", "observation")}
_TAKEN = (
    *((*side, name) for side in ((), ("next",)) for name in ("observation", *END_NAMES)),
    *((name,) for name in ("action", *RESERVED)),
    REWARD,
    EPISODE,
)


class Steps:
    """A recording as `rows` steps."""

    def __init__(self, recording: Recording) -> None:
        self._roles, self._count, self._cuts = recording.roles, recording.count, recording.cuts
        self._dtype, self._fillers = recording.reading.dtype, recording.fillers
        self._ends = find_ends(recording)
        # A filler's observation is the final one of the step before it.
        breaks = self._cuts if recording.apart else self._ends.rows
        self._breaks = np.setdiff1d(breaks, self._fillers - 1)
        """The rows that the following row does not continue."""
        self._plain: Table = {}
        self._paired: dict[Key, tuple[Lazy, np.ndarray]] = {}
        """Arrays that also give the next step's value, and the rows followed by a final value."""
        self._place_roles()
        self._place_others()
        self._dropped = np.union1d(self._without_next(recording.reading.final_step), self._fillers)
        lone = self._ends.rows[np.diff(self._ends.rows, prepend=-1) == 1]
        self._vanished = lone[among(lone, self._dropped)]
        """The dropped rows that were a whole episode."""
        self.rows = self._count - len(self._dropped)
        if not self.rows:
            raise DatasetError("no step has a next observation; final_step='keep' keeps them")

    def _finals(self, array: Lazy) -> np.ndarray | None:
        """Return the rows after which `array` has one more, or None if its length fits nothing."""
        options = (NO_ROWS, self._breaks, self._cuts, self._ends.rows[-1:])
        return next((rows for rows in options if len(rows) == array.rows - self._count), None)

    def _place_roles(self) -> None:
        roles = self._roles
        for key, array in roles.groups["observation"].items():
            finals = self._finals(array)
            if finals is None:
                raise DatasetError(
                    f"{show((roles.names['observation'], *key))!r} has {array.rows} rows, for "
                    f"{self._count} steps in {len(self._ends.rows)} episodes. It needs one row "
                    "per step, or one more per episode."
                )
            if "next_observation" in roles.groups:
                self._plain[("observation", *key)] = array
            else:
                self._paired[("observation", *key)] = (array, finals)
        for role, place in _PLACES.items():
            self._plain |= {(*place, *key): a for key, a in roles.groups.get(role, {}).items()}

    def _place_others(self) -> None:
        roles, taken, left_out = self._roles, list(_TAKEN), []
        # D4RL describes its policy there, in arrays of which some may have a fitting length.
        described = any(
            k[0] == "metadata" and a.rows != self._count for k, a in roles.others.items()
        )
        for key, array in roles.others.items():
            restated = show(key) in END_NAMES and roles.names.get(key[0], "").startswith("next")
            if restated or (described and key[0] == "metadata"):
                continue
            place = ("info", *key[1:]) if key[0] == "infos" else key
            finals = self._finals(array) if array.storable else None
            places = [place] if finals is None or not len(finals) else [place, ("next", *place)]
            if finals is None or any(_overlap(mine, other) for mine in places for other in taken):
                left_out.append(show(key))
                continue
            taken += places
            if len(finals):
                self._paired[place] = (array, finals)
            else:
                self._plain[place] = array
        if left_out:
            warn(
                f"Left out {left_out}, as they do not hold numbers or text for each step, or have "
                "a name that steps use. Confirm that with exclude=[NAME]."
            )

    def _without_next(self, final_step: str | None) -> np.ndarray:
        """Return the rows to drop: those that are bootstrapped from, and lack a next state."""
        cut = np.setdiff1d(self._breaks, self._ends.rows[self._ends.terminated])
        cut = np.setdiff1d(cut, self._fillers)
        lacking = NO_ROWS
        for key, (_, finals) in self._paired.items():
            if key[0] == "observation":
                lacking = np.union1d(lacking, np.setdiff1d(cut, finals))
        if len(lacking) and final_step is None:
            warn(
                f"The last step of {len(lacking)} truncated episodes has no next observation, so "
                "it is dropped and the step before it is marked as truncated. Confirm that with "
                "final_step='drop', or pass final_step='keep' to repeat its own observation."
            )
        return NO_ROWS if final_step == "keep" else lacking

    def chunks(
        self, first_episode: int = 0, only: Collection[Key] | None = None
    ) -> Iterator[TensorDict]:
        """Yield the steps in order, a bounded number at a time.

        With `only`, no array is read but for those keys. The episode and the flags are free.
        """
        paired, plain = self._paired, self._plain
        if only is not None:
            paired = {key: each for key, each in paired.items() if {key, ("next", *key)} & {*only}}
            plain = {key: array for key, array in plain.items() if key in only}
        size = sum(array.row_bytes for array in plain.values())
        size += sum(2 * array.row_bytes for array, _ in paired.values())
        for start, stop in spans(0, self._count, size):
            rows, columns = np.arange(start, stop), {}
            for key, (array, finals) in paired.items():
                columns[key], columns[("next", *key)] = self._now_and_then(array, finals, rows)
            columns |= {key: array.read(start, stop) for key, array in plain.items()}
            if REWARD in columns:
                columns[REWARD] = _as_reward(columns[REWARD])
            columns |= self._outcomes(rows, first_episode)
            kept = ~among(rows, self._dropped)
            if not kept.all():
                columns = {key: values[kept] for key, values in columns.items()}
            if kept.any():
                yield as_rows(columns, int(kept.sum()), self._dtype)

    def _now_and_then(
        self, array: Lazy, finals: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        now = rows + np.searchsorted(finals, rows)
        then = now + (~among(rows, self._breaks) | among(rows, finals))
        block = array.read(int(now[0]), int(then[-1]) + 1)
        return block[now - now[0]], block[then - now[0]]

    def _outcomes(self, rows: np.ndarray, first_episode: int) -> dict[Key, np.ndarray]:
        ends = self._ends
        episode = np.searchsorted(ends.rows, rows)
        last = ends.rows[episode] == rows
        terminated = last & ends.terminated[episode]
        truncated = np.where(last, ends.truncated[episode], among(rows + 1, self._dropped))
        columns: dict[Key, np.ndarray] = {}
        for name, flag in zip(
            END_NAMES, (terminated | truncated, terminated, truncated), strict=True
        ):
            columns[(name,)] = np.zeros((len(rows), 1), bool)
            columns["next", name] = flag[:, None]
        columns[EPISODE] = first_episode + episode - np.searchsorted(self._vanished, rows)
        return columns


def _as_reward(values: np.ndarray) -> np.ndarray:
    floats = values if values.dtype.kind == "f" else values.astype(np.float32)
    return floats[:, None] if floats.ndim == 1 else floats


def _overlap(first: Key, second: Key) -> bool:
    """Tell whether one key is the other, or lies below it."""
    return first[: len(second)] == second[: len(first)]
