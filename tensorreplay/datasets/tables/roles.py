"""How to read a table: the options, and which array is the observation, the reward and so on."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch

from tensorreplay.checks import positive_int
from tensorreplay.datasets.errors import DatasetError
from tensorreplay.datasets.tables.arrays import Key, Lazy, Table, show

CHOICES = {
    "ends": ("auto", "flags", "jumps"),
    "final_step": (None, "drop", "keep"),
    "layout": (None, "plain", "dreamer", "dreamer3", "rlds", "ogbench", "autoreset"),
    "time_dim": (None, 0, 1),
    "dtype": (None, torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
ROLES = {
    "observation": ["observations observation obs", "states state"],
    "next_observation": [
        "next_observations next_observation next_obs obs_next observations_next obs2 new_obs",
        "next_states next_state",
    ],
    "action": ["actions action acts act"],
    "reward": ["next/reward", "rewards reward rews rew"],
    "terminated": ["next/terminated", "terminals terminal terminations terminated terminateds"],
    "truncated": ["next/truncated", "timeouts timeout truncations truncated truncateds"],
    "done": ["next/done", "dones done", "dones_float"],
    "not_done": ["not_dones not_done"],
    "start": ["episode_starts episode_start is_init"],
    "episode": [
        "episode episode_id episode_ids episode_index",
        "traj_id traj_ids collector/traj_ids",
        "eps_id",
    ],
    "offsets": [],
}
"""Each role's usual names. A later group only counts where an earlier one finds nothing."""
FLAG_ROLES = ("terminated", "truncated", "done", "not_done")
MARKS = (*FLAG_ROLES, "start", "episode")
"""The roles that tell where episodes end."""
_NEEDED = ("observation", "action", "reward")
Names = str | Sequence[str] | None
"""The array or group that has a role. An observation may be made of several."""


@dataclass(frozen=True)
class Reading:
    """`import_dataset` explains each option."""

    keys: Mapping[str, Names] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    max_episode_steps: int | None = None
    ends: str = "auto"
    final_step: str | None = None
    time_dim: int | None = None
    dtype: torch.dtype | None = None
    progress: bool | None = field(default=None, compare=False)
    layout: str | None = None
    in_ram: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, got {getattr(self, name)!r}")
        if self.max_episode_steps is not None:
            limit = positive_int("max_episode_steps", self.max_episode_steps)
            object.__setattr__(self, "max_episode_steps", limit)
        for role in self.keys:
            if role not in ROLES:
                raise ValueError(f"keys has no role {role!r}; the roles are {list(ROLES)}")
        for given in self.names:
            if not isinstance(given, str):
                raise TypeError(f"arrays are named by strings such as 'infos/qpos', got {given!r}")

    @property
    def names(self) -> list[str]:
        """Every name that `keys` and `exclude` give."""
        chosen = (_each(role, names) for role, names in self.keys.items() if names is not None)
        return [*self.exclude, *(name for names in chosen for name in names)]

    def mentions(self, name: str) -> bool:
        """Tell whether an array is excluded or given a role."""
        return any(_is_within((name,), given) for given in self.names)

    def below(self, group: str) -> Reading:
        """Return the options with names that start within a group."""

        def short(names: Names) -> Names:
            if isinstance(names, str):
                return names.removeprefix(f"{group}/")
            return names and [name.removeprefix(f"{group}/") for name in names]

        keys = {role: short(names) for role, names in self.keys.items()}
        return replace(self, keys=keys, exclude=short(self.exclude) or ())

    def excludes(self, key: Key) -> bool:
        return any(_is_within(key, name) for name in self.exclude)

    def kept(self, arrays: Table) -> Table:
        """Return the arrays that are not excluded."""
        kept = {key: array for key, array in arrays.items() if not self.excludes(key)}
        for key, array in kept.items():
            if array.fault:
                raise DatasetError(f"{array.fault}. Leave it out with exclude=[{show(key)!r}].")
        return kept

    def check_excluded(self, keys: Collection[Key]) -> None:
        """Refuse a name in `exclude` that is none of the dataset's `keys`."""
        for name in self.exclude:
            if not any(_is_within(key, name) for key in keys):
                listed = ", ".join(sorted({key[0] for key in keys}))
                raise DatasetError(f"there is no array {name!r} to exclude (there is {listed})")


def _each(role: str, names: str | Sequence[str]) -> Sequence[str]:
    several = role in ("observation", "next_observation") and isinstance(names, (list, tuple))
    return names if several and names else [cast(str, names)]


def _is_within(key: Key, name: str) -> bool:
    return f"{show(key)}/".startswith(f"{name}/")


class Roles:
    """Sorts arrays into `groups` by role, and `others`. `names` has the name behind each role.

    A group holds the arrays at or below its name, by their path below it.
    """

    def __init__(
        self, arrays: Table, chosen: Mapping[str, Names], needed: Collection[str] = _NEEDED
    ) -> None:
        self._needed = needed
        self.others = dict(arrays)
        self.groups: dict[str, Table] = {}
        self.names: dict[str, str] = {}
        self._listed = ", ".join(sorted({key[0] for key in arrays})[:40]) or "nothing"
        self._spelled = {
            name: name.lower().replace(".", "/")
            for name in sorted({show(key[:depth]) for key in arrays for depth in (1, 2)})
        }
        if chosen.get("observation", "") is None:
            raise DatasetError("steps need an observation: name it with keys={'observation': NAME}")
        for role, names in chosen.items():
            if isinstance(names, str):
                self._take(role, names)
            elif names is not None:
                self._take_several(role, names)
        for role in ROLES:
            if role not in chosen:
                self._find(role)

    def single(self, role: str) -> Lazy | None:
        """Return the one array of a reward or a mark, if there is one."""
        return self.groups[role][()] if role in self.groups else None

    def measure(self) -> tuple[str, Lazy]:
        """Return an array that has exactly one row per step, and its name."""
        role = next(r for r in (*MARKS, "reward", "action", "observation") if r in self.groups)
        return self.names[role], next(iter(self.groups[role].values()))

    def _unused(self, usual: str) -> list[str]:
        wanted, taken = usual.split(), self.names.values()
        return [name for name, as_ in self._spelled.items() if as_ in wanted and name not in taken]

    def _usual(self, role: str) -> list[str]:
        if role != "next_observation":
            return ROLES[role]
        # `next_states` goes with `states`, so it is not the next of `observations` beside those.
        pairs = zip(ROLES["observation"], ROLES[role], strict=True)
        seen = self.names.get("observation", "").lower()
        return [f"next_{seen} next/{seen}", *(then for now, then in pairs if not self._unused(now))]

    def _find(self, role: str) -> None:
        for usual in self._usual(role):
            found = self._unused(usual)
            if len(found) > 1:
                raise DatasetError(
                    f"each of {found} could be the {role}: "
                    f"choose with keys={{{role!r}: {found[0]!r}}}"
                )
            if found:
                return self._take(role, found[0])
        if role in self._needed:
            without = "" if role == "observation" else f", or do without: keys={{{role!r}: None}}"
            pickled = any(array.dtype.hasobject for array in self.others.values())
            raise DatasetError(
                f"no array is named as the {role} (there is {self._listed}): "
                f"name it with keys={{{role!r}: NAME}}{without}"
                + (". Pickled objects are never read: save plain arrays." if pickled else "")
            )

    def _take_several(self, role: str, names: Sequence[str]) -> None:
        """Make a group of arrays. The next ones go by the names of the observation's."""
        group: Table = {}
        for name in names:
            self._take(role, name)
            inner = name.removeprefix("next_").removeprefix("next/") if "next" in role else name
            group |= {(*inner.split("/"), *key): a for key, a in self.groups[role].items()}
        self.groups[role], self.names[role] = group, role

    def _take(self, role: str, name: str) -> None:
        prefix = tuple(name.split("/"))
        keys = [key for key in self.others if key[: len(prefix)] == prefix]
        if not keys:
            raise DatasetError(
                f"{name!r} is named as the {role}, but no unused array has that name "
                f"(there is {self._listed})"
            )
        if keys != [prefix] and (role in (*MARKS, "reward") or prefix in keys):
            raise DatasetError(f"the {role} must be one array, but {name!r} is a group")
        for key in keys:
            array = self.others[key]
            if not (array.storable and array.shape):
                raise DatasetError(
                    f"{show(key)!r} has dtype {array.dtype} and shape {list(array.shape)}, not "
                    "rows of numbers or text. Pickled objects are never read: save plain arrays."
                )
        self.groups[role] = {key[len(prefix) :]: self.others.pop(key) for key in keys}
        self.names[role] = name
