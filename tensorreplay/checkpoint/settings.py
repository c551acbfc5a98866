"""The settings that a load restores, where the program passes others than the run began with."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tensorreplay.arena import Part
from tensorreplay.checkpoint.image import Record
from tensorreplay.errors import warn

Keep = bool | Collection[str] | None
"""Whether the program's settings stay, or the names of those that do. None is False, and warns."""
_INFINITY = {"float": "inf"}


class Change(NamedTuple):
    """One setting of one part."""

    part: Part
    where: str
    name: str
    saved: Any

    def __str__(self) -> str:
        given = self.part._given_settings[self.name]
        return f"{self.name} of {self.where} began as {self.saved!r}, and is given as {given!r}"


def first_of(part: Part) -> Mapping[str, Any]:
    """Return the settings that a part's run began with."""
    return part._first_settings or part._given_settings


def spelled(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings for a manifest, which has no number for infinity."""
    return {name: _INFINITY if each == math.inf else each for name, each in settings.items()}


def _saved(part: Part, record: Record) -> dict[str, Any]:
    """Format 1 has only the arguments, which are enough for plain numbers."""
    numbers = {k: v for k, v in record.get("kwargs", {}).items() if type(v) in (int, float)}
    saved = record.get("settings", numbers)
    found = ((name, saved[name]) for name in part._given_settings if name in saved)
    return {name: math.inf if each == _INFINITY else each for name, each in found}


def _shown(part: Part, record: Record) -> str:
    return f"the {type(part).__name__}" + (f" at {record['path']!r}" if record["path"] else "")


def _differ(first: Any, second: Any) -> bool:
    return bool(json.loads(json.dumps(first)) != json.loads(json.dumps(second)))


def to_keep(pairs: Sequence[tuple[Part, Record]], keep: Keep) -> list[Change]:
    """Return the settings that the user keeps. Warn of the others, unless they have chosen."""
    found = [
        Change(part, _shown(part, record), name, saved)
        for part, record in pairs
        for name, saved in _saved(part, record).items()
    ]
    if not isinstance(keep, bool | None):
        names = {keep} if isinstance(keep, str) else set(keep)
        known = {name for part, _ in pairs for name in part._given_settings}
        if names - known:
            raise ValueError(
                f"keep_settings has {sorted(names - known)}; the settings are {sorted(known)}"
            )
        parts = ((part, name) for part, _ in pairs for name in part._given_settings)
        return [Change(part, "", name, None) for part, name in parts if name in names]
    changed = [each for each in found if _differ(each.saved, each.part._given_settings[each.name])]
    news = [each for each in changed if _differ(each.saved, first_of(each.part)[each.name])]
    if keep is None and news:
        warn(
            f"The load restores the saved run's settings: {'; '.join(map(str, news))}. Pass "
            "keep_settings=True to keep yours, or False to take the saved ones in silence."
        )
    return changed if keep else []


def settle(pairs: Sequence[tuple[Part, Record]], kept: Sequence[Change], rebuilt: bool) -> None:
    """Once the parts are loaded, give back the `kept` settings."""
    for part, record in pairs:
        part._complete_from(record.get("kwargs", {}))
        if part._given_settings:
            part._first_settings = {**part._given_settings, **_saved(part, record)}
            if rebuilt:
                part._given_settings = part._first_settings
    for part, _, name, _ in kept:
        part._apply_setting(name, part._given_settings[name])
        part._first_settings = {**first_of(part), name: part._given_settings[name]}
