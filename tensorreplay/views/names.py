"""Keys by their dotted names, under which `("a", "b")` and `"a.b"` are one."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, TypeVar

from tensorreplay.schema import NestedKey, Path, as_path

T = TypeVar("T")


def dotted(key: NestedKey) -> str:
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


def spellings(key: NestedKey) -> list[Path]:
    """Return the paths that a key may mean, the most nested last.

    Only a bare string is split at its dots: `("a", "b.c")` may lie beside a leaf `("a", "b")`.
    """
    nested = [tuple(key.split("."))] if isinstance(key, str) and "." in key else []
    return [as_path(key), *nested]


def nearest(names: Container[str], key: NestedKey) -> str | None:
    """Return the longest of `names` that is a key or a branch above it."""
    path = spellings(key)[-1]
    above = (dotted(path[:end]) for end in range(len(path), 0, -1))
    return next((name for name in above if name in names), None)


def branch_of(name: str, path: Path) -> Path:
    """Return the start of a path that has this name."""
    return next(path[:end] for end in range(len(path), 0, -1) if dotted(path[:end]) == name)


def overlaps(one: Path, other: Path) -> bool:
    """Tell whether two keys are the same, or one is a branch above the other."""
    return one[: len(other)] == other[: len(one)]
