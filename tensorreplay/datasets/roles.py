"""Which of a file's arrays is the observation, the reward, and so on."""

from __future__ import annotations

from collections.abc import Mapping

from tensorreplay.datasets.arrays import Key, Lazy, show
from tensorreplay.datasets.errors import DatasetError

_NAMES = {
    "observation": ["observations observation obs", "states state"],
    "next_observation": [
        "next_observations next_observation next_obs obs_next observations_next",
        "next_states next_state",
    ],
    "action": ["actions action acts act"],
    "reward": ["rewards reward rews rew"],
    "terminated": ["terminals terminal terminations terminated terminateds"],
    "truncated": ["timeouts timeout truncations truncated truncateds"],
    "done": ["dones done"],
    "not_done": ["not_dones not_done"],
    "start": ["episode_starts episode_start is_init"],
    "episode": ["episode episode_id episode_ids episode_index traj_id traj_ids"],
}
"""Each role's usual names. A later group only counts where an earlier one finds nothing."""
MARKS = ("terminated", "truncated", "done", "not_done", "start", "episode")
"""The roles that tell where episodes end."""
_NEEDED = ("observation", "action", "reward")

Group = dict[Key, Lazy]
"""The arrays at or below one name, by their path below it."""


class Roles:
    """Sorts arrays into `groups` by role, and `others`. `names` has the name behind each role."""

    def __init__(self, arrays: dict[Key, Lazy], chosen: Mapping[str, str | None]) -> None:
        unknown = sorted(set(chosen) - set(_NAMES))
        if unknown:
            raise DatasetError(f"keys has no role {unknown[0]!r}; the roles are {list(_NAMES)}")
        self.others = dict(arrays)
        self.groups: dict[str, Group] = {}
        self.names: dict[str, str] = {}
        self._listed = ", ".join(sorted({key[0] for key in arrays})) or "nothing"
        for role, name in chosen.items():
            if name is not None:
                self._take(role, name)
        for role in _NAMES:
            if role not in chosen:
                self._find(role)
        if "observation" not in self.groups:
            raise DatasetError("steps need an observation: name it with keys={'observation': NAME}")

    def _find(self, role: str) -> None:
        tops = sorted({key[0] for key in self.others})
        for usual in _NAMES[role]:
            found = [name for name in tops if name.lower() in usual.split()]
            if len(found) > 1:
                raise DatasetError(
                    f"each of {found} could be the {role}: "
                    f"choose with keys={{{role!r}: {found[0]!r}}}"
                )
            if found:
                return self._take(role, found[0])
        if role in _NEEDED:
            none = "" if role == "observation" else ", or None if there is none"
            raise DatasetError(
                f"no array is named as the {role} (there is {self._listed}): "
                f"name it with keys={{{role!r}: NAME}}{none}"
            )

    def _take(self, role: str, name: str) -> None:
        prefix = tuple(name.split("/"))
        keys = [key for key in self.others if key[: len(prefix)] == prefix]
        if not keys:
            raise DatasetError(
                f"keys names {name!r} as the {role}, but no unused array has that name "
                f"(there is {self._listed})"
            )
        if role in (*MARKS, "reward") and keys != [prefix]:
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

    def single(self, role: str) -> Lazy | None:
        """Return the one array of a reward or a mark, if there is one."""
        return self.groups[role][()] if role in self.groups else None
