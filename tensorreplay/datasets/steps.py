"""Turns a table of arrays, as D4RL and its relatives store them, into TorchRL's steps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay.checks import positive_int
from tensorreplay.datasets import arrays as lazy
from tensorreplay.datasets.arrays import Key, Lazy, show
from tensorreplay.datasets.ends import find_ends
from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.roles import MARKS, Roles

_TAKEN = ("observation", "action", "next", "done", "terminated", "truncated", "episode")
_METADATA = ("index", "index_generation", "priority_weight")


@dataclass(frozen=True)
class Reading:
    """The options of `import_dataset` that say how to read a table."""

    keys: Mapping[str, str | None] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    max_episode_steps: int | None = None
    ends: str = "auto"
    final_step: str | None = None
    time_dim: int | None = None
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        choices = {
            "ends": ("auto", "flags", "jumps"),
            "final_step": (None, "drop", "keep"),
            "time_dim": (None, 0, 1),
            "dtype": (None, torch.float16, torch.bfloat16, torch.float32, torch.float64),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, got {getattr(self, name)!r}")
        if self.max_episode_steps is not None:
            limit = positive_int("max_episode_steps", self.max_episode_steps)
            object.__setattr__(self, "max_episode_steps", limit)

    def excludes(self, key: Key) -> bool:
        return any(f"{show(key)}/".startswith(f"{name}/") for name in self.exclude)


class Steps:
    """A checked table. `cuts` are the last rows of its episodes, if they were stored apart."""

    def __init__(
        self, arrays: dict[Key, Lazy], reading: Reading, cuts: np.ndarray | None = None
    ) -> None:
        self._dtype = reading.dtype
        kept = {key: array for key, array in arrays.items() if not reading.excludes(key)}
        roles = self._roles = Roles(kept, reading.keys)
        episode_ends = cuts
        if reading.time_dim is not None:
            if cuts is not None:
                raise DatasetError("time_dim is for arrays of [episodes, time] or [time, envs]")
            cuts = self._merge_lanes(reading.time_dim)
        self._count = self._checked_count()
        self._ends = find_ends(roles, self._count, cuts, reading.max_episode_steps, reading.ends)
        self._cuts = cuts
        self._breaks = self._ends.rows if episode_ends is None else episode_ends
        """The rows that the following row does not continue."""
        self._plain: dict[Key, Lazy] = {}
        self._paired: dict[Key, tuple[Lazy, np.ndarray]] = {}
        """Arrays that also give the next step's value, and the rows followed by a final value."""
        self._sort_arrays()
        self._dropped = self._without_next(reading.final_step)
        self.rows = self._count - len(self._dropped)
        if not self.rows:
            raise DatasetError("no step has a next observation; final_step='keep' keeps them")

    def _merge_lanes(self, time_dim: int) -> np.ndarray:
        roles = self._roles
        lead = self._measure()[1].shape[:2]
        if len(lead) < 2:
            raise DatasetError(f"time_dim={time_dim} needs two leading dimensions, got {lead}")
        lanes, steps = lead[1 - time_dim], lead[time_dim]
        for group in (*roles.groups.values(), roles.others):
            for key, array in group.items():
                if len(array.shape) > 1 and array.shape[1 - time_dim] == lanes:
                    group[key] = lazy.time_last(array, time_dim)
        return np.arange(1, lanes + 1) * steps - 1

    def _measure(self) -> tuple[str, Lazy]:
        """Return an array that has exactly one row per step."""
        groups = self._roles.groups
        role = next(r for r in (*MARKS, "reward", "action", "observation") if r in groups)
        return self._roles.names[role], next(iter(groups[role].values()))

    def _checked_count(self) -> int:
        roles, (measure, first) = self._roles, self._measure()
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
        paired = "next_observation" not in roles.groups
        for role, group in roles.groups.items():
            for key, array in group.items():
                if array.rows != first.rows and not (paired and role == "observation"):
                    raise DatasetError(
                        f"{show((roles.names[role], *key))!r} has {array.rows} rows, "
                        f"but {measure!r} has {first.rows}"
                    )
        if not paired:
            now, then = (
                {show(key): list(array.shape) for key, array in roles.groups[role].items()}
                for role in ("observation", "next_observation")
            )
            if now != then:
                raise DatasetError(
                    f"observations are {now.get('', now)} but next ones {then.get('', then)}; "
                    "keys={'next_observation': None} takes them from the following rows"
                )
        reward = roles.single("reward")
        if reward is not None and reward.dtype.kind not in "biuf":
            raise DatasetError(f"{roles.names['reward']!r} has dtype {reward.dtype}, not numbers")
        return first.rows

    def _finals(self, array: Lazy) -> np.ndarray | None:
        """Return the rows after which `array` has one more, or None if its length fits nothing."""
        extra, rows = array.rows - self._count, self._ends.rows
        options = (rows[:0], self._breaks, self._cuts, rows[-1:])
        return next((one for one in options if one is not None and len(one) == extra), None)

    def _sort_arrays(self) -> None:
        roles = self._roles
        places = {
            "action": ("action",),
            "reward": ("next", "reward"),
            "next_observation": ("next", "observation"),
        }
        for role, place in places.items():
            self._plain |= {(*place, *key): a for key, a in roles.groups.get(role, {}).items()}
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
        left_out = []
        for key, array in roles.others.items():
            place = ("info", *key[1:]) if key[0] == "infos" else key
            finals = self._finals(array) if array.storable else None
            if key[0] == "metadata" and finals is None:
                continue
            if finals is None or place[0] in (*_TAKEN, *_METADATA):
                left_out.append(show(key))
            elif len(finals):
                self._paired[place] = (array, finals)
            else:
                self._plain[place] = array
        if left_out:
            warn(
                f"Left out {left_out}, as they do not hold numbers or text for each step, or have "
                "a name that steps use. Name them in exclude= to confirm."
            )

    def _without_next(self, final_step: str | None) -> np.ndarray:
        """Return the rows to drop: those that are bootstrapped from, and lack a next state."""
        cut = np.setdiff1d(self._breaks, self._ends.rows[self._ends.terminated])
        lacking = cut[:0]
        for key, (_, finals) in self._paired.items():
            if key[0] == "observation":
                lacking = np.union1d(lacking, np.setdiff1d(cut, finals))
        if len(lacking) and final_step is None:
            warn(
                f"The last step of {len(lacking)} truncated episodes has no next observation, so "
                "it is dropped and the step before it is marked as truncated. Confirm that with "
                "final_step='drop', or pass final_step='keep' to repeat its own observation."
            )
        return lacking[:0] if final_step == "keep" else lacking

    def chunks(self, first_episode: int = 0) -> Iterator[TensorDict]:
        """Yield the steps in order, a bounded number at a time."""
        size = sum(array.row_bytes for array in self._plain.values())
        size += sum(2 * array.row_bytes for array, _ in self._paired.values())
        for start, stop in lazy.spans(0, self._count, size):
            rows = np.arange(start, stop)
            rows = rows[~_among(rows, self._dropped)]
            if len(rows):
                steps = lazy.as_rows(self._columns(rows, first_episode), len(rows))
                yield steps if self._dtype is None else steps.apply(self._cast)

    def _cast(self, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.to(self._dtype) if leaf.is_floating_point() else leaf

    def _columns(self, rows: np.ndarray, first_episode: int) -> dict[Key, np.ndarray]:
        ends = self._ends
        episode = np.searchsorted(ends.rows, rows)
        last = ends.rows[episode] == rows
        columns = {}
        for key, (array, finals) in self._paired.items():
            now = rows + np.searchsorted(finals, rows)
            then = now + (~_among(rows, self._breaks) | _among(rows, finals))
            block = array.read(int(now[0]), int(then[-1]) + 1)
            columns[key], columns[("next", *key)] = block[now - now[0]], block[then - now[0]]
        columns |= {key: lazy.picked(array, rows) for key, array in self._plain.items()}
        reward = columns.get(("next", "reward"))
        if reward is not None:
            reward = reward if reward.dtype.kind == "f" else reward.astype(np.float32)
            columns["next", "reward"] = reward[:, None] if reward.ndim == 1 else reward
        terminated = last & ends.terminated[episode]
        truncated = np.where(last, ends.truncated[episode], _among(rows + 1, self._dropped))
        flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        for name, flag in flags.items():
            columns[(name,)] = np.zeros((len(rows), 1), bool)
            columns["next", name] = flag[:, None]
        columns[("episode",)] = episode + first_episode
        return columns


def _among(rows: np.ndarray, rising: np.ndarray) -> np.ndarray:
    return np.searchsorted(rising, rows, "right") > np.searchsorted(rising, rows)
