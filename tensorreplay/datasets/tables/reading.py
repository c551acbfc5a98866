"""The options that say how to read a table."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from tensorreplay.checks import positive_int
from tensorreplay.datasets.errors import DatasetError
from tensorreplay.datasets.tables.arrays import Key, Table, show
from tensorreplay.datasets.tables.roles import ROLES

CHOICES = {
    "ends": ("auto", "flags", "jumps"),
    "final_step": (None, "drop", "keep"),
    "time_dim": (None, 0, 1),
    "dtype": (None, torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


@dataclass(frozen=True)
class Reading:
    """`import_dataset` explains each option."""

    keys: Mapping[str, str | None] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    max_episode_steps: int | None = None
    ends: str = "auto"
    final_step: str | None = None
    time_dim: int | None = None
    dtype: torch.dtype | None = None
    progress: bool | None = field(default=None, compare=False)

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
        for given in (*self.exclude, *(name for name in self.keys.values() if name is not None)):
            if not isinstance(given, str):
                raise TypeError(f"arrays are named by strings such as 'infos/qpos', got {given!r}")

    def excludes(self, key: Key) -> bool:
        return any(_is_within(key, name) for name in self.exclude)

    def kept(self, arrays: Table) -> Table:
        """Return the arrays that are not excluded."""
        return {key: array for key, array in arrays.items() if not self.excludes(key)}

    def check_excluded(self, keys: Collection[Key]) -> None:
        """Refuse a name in `exclude` that is none of the dataset's `keys`."""
        for name in self.exclude:
            if not any(_is_within(key, name) for key in keys):
                listed = ", ".join(sorted({key[0] for key in keys}))
                raise DatasetError(f"there is no array {name!r} to exclude (there is {listed})")


def _is_within(key: Key, name: str) -> bool:
    return f"{show(key)}/".startswith(f"{name}/")
