"""Keys by their dotted names, under which `("a", "b")` and `"a.b"` are one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from tensorreplay.schema import as_path

T = TypeVar("T")


def dotted(key: Any) -> str:
    """Return a key's name."""
    return ".".join(map(str, as_path(key)))


def by_name(option: str, given: Mapping[Any, T] | None) -> dict[str, T]:
    """Return a user's dict with names for keys."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{option} must be a dict by key, got {given!r}")
    named = {dotted(key): value for key, value in (given or {}).items()}
    if len(named) < len(given or {}):
        raise ValueError(f"{option} names a key twice: {list(given or {})}")
    return named


def nearest(names: Iterable[str], name: str) -> str | None:
    """Return the longest of `names` that is `name` or a branch above it."""
    above = (each for each in names if name == each or name.startswith(f"{each}."))
    return max(above, key=len, default=None)
