"""What the end flags of rows mean to the views that make training targets."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import LazyStackedTensorDict

from tensorreplay.indexes.boundaries import Boundaries
from tensorreplay.schema import Path, as_key, as_path, show_key
from tensorreplay.schema.private_api import edit_count, get_entry

_SPELLINGS = [
    re.compile(rf"(is_|episode_|timelimit\.)?({names})s?(_float)?")
    for names in (
        "done|last|end",
        "term|terminal|terminated|termination",
        "trunc|truncated|truncation|time_?out|time_?limit",
    )
]
"""What other libraries call the three flags."""


class Flags(NamedTuple):
    """The end flags of some rows, each None if they lack it."""

    done: torch.Tensor | None
    terminated: torch.Tensor | None
    truncated: torch.Tensor | None

    @classmethod
    def of(cls, rows: Any, end_keys: Sequence[Path]) -> Flags:
        return cls(*(_leaf(rows, path) for path in end_keys))

    def terminal(self) -> torch.Tensor | None:
        """Tell which rows terminate: without `terminated`, those done and not truncated."""
        if self.terminated is not None or self.done is None:
            return None if self.terminated is None else self.terminated.bool()
        done = self.done.bool()
        return done if self.truncated is None else done & ~self.truncated.bool().reshape_as(done)


def _leaf(rows: Any, path: Path) -> torch.Tensor | None:
    for name in path:
        rows = get_entry(rows, name)
        if rows is None:
            break
    leaf: torch.Tensor | None = rows
    return leaf


def with_flags(boundaries: Boundaries, terminated_key: Any, truncated_key: Any) -> Boundaries:
    """Return a view's boundaries with named flags in place of the siblings of its first."""
    done, *siblings = boundaries.end_keys
    named = [None if key is None else as_path(key) for key in (terminated_key, truncated_key)]
    if named[0] is not None and named[0] == named[1]:
        raise ValueError(f"terminated_key and truncated_key are both {show_key(named[0])}")
    ends = (done, *(path or sibling for path, sibling in zip(named, siblings, strict=True)))
    return boundaries._replace(end_keys=ends, required=(*boundaries.required, *filter(None, named)))


def unnamed_flags(
    paths: Iterable[Path], end_keys: Sequence[Path], done_option: str, only_ends: bool = False
) -> str | None:
    """Advise on stored keys that look like flags which a view misses, if there are any.

    With `only_ends` it is enough to know where episodes end, and not why.
    """
    paths = list(paths)
    done, terminated, truncated = (path in paths for path in end_keys)
    alike = [
        next((p for p in paths if names.fullmatch(str(p[-1]).lower()) and p not in taken), None)
        for names, taken in zip(_SPELLINGS, (end_keys, end_keys[1:], end_keys[1:]), strict=True)
    ]
    every_end = done and not _SPELLINGS[1].fullmatch(str(end_keys[0][-1]).lower())
    if (terminated and truncated) or (every_end and (terminated or truncated or only_ends)):
        return None
    options = (done_option, "terminated_key", "truncated_key")
    missed = {
        option: path
        for option, path, stored in zip(options, alike, (done, terminated, truncated), strict=True)
        if path is not None and not stored
    }
    if set(missed.values()) <= {end_keys[0]}:
        return None
    fix = ", ".join(f"{option}={as_key(path)!r}" for option, path in missed.items())
    return (
        "does not read end flags under other names, so it may run past an episode's end or take a "
        f"truncation for a termination. If they mean what they seem to, pass {fix}."
    )


class FlagEdits:
    """Finds the flags that a user's function sets in some rows, by assignment or in place."""

    def __init__(self, rows: Any, end_keys: Sequence[Path]) -> None:
        self._rows, self._keys = rows, end_keys
        self._lent = Flags.of(rows, end_keys)
        self._counts = [edit_count(f) if f is not None else None for f in self._lent]
        self.before = Flags(*(None if flag is None else flag.clone() for flag in self._lent))

    def result(self) -> Flags | None:
        """Return the rows' flags if any was set, with the others made to agree."""
        now, before = Flags.of(self._rows, self._keys), self.before
        edited = [f if f is not None and self._was_set(at, f) else None for at, f in enumerate(now)]
        like = next((flag for flag in (*before, *edited) if flag is not None), None)
        if like is None or all(flag is None for flag in edited):
            return None
        for path, flag in zip(self._keys, edited, strict=True):
            if flag is not None and flag.numel() != like.numel():
                raise RuntimeError(
                    f"reward_fn must give {show_key(path)} the shape {list(like.shape)}, "
                    f"got {list(flag.shape)}"
                )
        old = completed(before, like)
        done, terminated, truncated = (
            was if flag is None else flag.to(like.device, torch.bool).reshape(like.shape)
            for flag, was in zip(edited, old, strict=True)
        )
        if edited[0] is None:
            same = (terminated == old[1]) & (truncated == old[2])
            done = torch.where(same, done, terminated | truncated)
        elif edited[1] is None:
            terminated = torch.where(done == old[0], terminated, done & ~truncated)
        flags = zip((done, terminated, truncated), edited, before, strict=True)
        return Flags(*(None if new is None and was is None else f for f, new, was in flags))

    def _was_set(self, at: int, flag: torch.Tensor) -> bool:
        before, count = self.before[at], self._counts[at]
        lazy = isinstance(self._rows, LazyStackedTensorDict)  # It makes leaves anew at each read.
        if before is None or (flag is not self._lent[at] and not lazy):
            return True
        if flag.is_cpu or lazy or count is None:
            return not torch.equal(flag, before)
        return edit_count(flag) != count  # Comparing would wait for the device.


def completed(flags: Flags, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return all three flags as booleans shaped as `like`. The others imply one that is absent."""
    unset = torch.zeros_like(like, dtype=torch.bool)
    done, terminated, truncated = (
        unset if flag is None else flag.bool().reshape(like.shape)
        for flag in (flags.done, flags.terminal(), flags.truncated)
    )
    return terminated | truncated if flags.done is None else done, terminated, truncated
