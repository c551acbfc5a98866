"""The base class of everything that keeps state in an arena, and the hooks that it declares."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Self

from tensorreplay.arena import locks
from tensorreplay.arena.arena import Arena
from tensorreplay.arena.shared import Shared
from tensorreplay.arena.signatures import Checked
from tensorreplay.arena.space import Space

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_LIVE: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()


class Part(Checked):
    """An object whose mutable state is all in `_arena`.

    Its other attributes are settings, other parts, or caches over the arena. The arena exists
    before `__init__` runs, so a user's subclass need not call `super().__init__`.

    Sharing, copies and checkpoints know a part only by the members declared here. They have
    underscores to stay out of users' way, and run under the lock of the part's storage.
    """

    _arena: Arena
    _arguments: Arguments
    """What the constructor was called with."""
    _caches: ClassVar[tuple[str, ...]] = ()
    """The attributes that this class's `_bind` sets. Copies leave them out."""
    _renamed: ClassVar[dict[str, str]] = {}
    """The present names of the attributes that earlier releases pickled under others."""
    _part_kind: ClassVar[str | None] = None
    """Says "buffer", "storage", "sampler", "writer" or "index", if it is one of those."""
    _expendable: ClassVar[bool] = False
    """Whether a load may leave out this part's saved state where it has no place."""
    _given_settings: Mapping[str, Any] = MappingProxyType({})
    """Its constructor's values, as plain JSON, for the settings that a load restores."""
    _first_settings: Mapping[str, Any] | None = None
    """Those that the run began with, if it was resumed with others."""

    if not TYPE_CHECKING:

        def __new__(cls, *args: Any, **kwargs: Any) -> Self:
            self = super().__new__(cls, **kwargs)
            self._arena = Arena()
            self._arguments = (args, kwargs)
            _LIVE[id(self)] = self
            return self

    if TYPE_CHECKING:  # Or checkers would let a part without a constructor take anything.

        def __init__(self) -> None: ...

    def _parts(self) -> dict[str, Part]:
        """Return the parts that this one is made of, under stable names."""
        return {}

    def _slot_owner(self) -> Any:
        """Return the storage whose slots this part goes by, or None."""

    def _bind(self) -> None:
        """Make the caches over the arena's arrays. Runs again whenever those are replaced."""

    def _recovered(self) -> None:
        """Repair the arena after a process died while it may have been changing it."""
        self._restored()

    def _forked(self, child: bool) -> None:
        """React to a fork: called just before it in the parent, and after it in the child."""

    def _paused(self) -> contextlib.AbstractContextManager[object]:
        """Return what keeps this part still for a save or load. It is entered before any lock."""
        return contextlib.nullcontext()

    def _recipe(self) -> Arguments:
        """Return the arguments that make this part as it is now."""
        return self._arguments

    def _recipe_details(self) -> Any:
        """Return what `_remake` needs beside those, as plain JSON, or None."""

    @classmethod
    def _remake(cls, args: list[Any], kwargs: dict[str, Any], details: Any) -> Self:
        """Undo `_recipe`."""
        return cls(*args, **kwargs)

    def _saved_state(self) -> Any:
        """Return the state that is not in the arena, or None."""

    def _load_state(self, state: Any, on_failure: Callable[[Callable[[], Any]], None]) -> None:
        """Undo `_saved_state`, and give `on_failure` what takes that back."""

    def _apply_setting(self, name: str, value: Any) -> None:
        """Take on one of `_given_settings` again."""
        setattr(self, name, value)

    def _complete_from(self, arguments: Mapping[str, Any]) -> None:
        """After a load, take what the program left open from the saved part's plain arguments."""

    def _member_names(self) -> list[str | None] | None:
        """Return the names of its members, if it is an ensemble."""
        return None

    def _rearranged(self, state: Any, order: list[int | None]) -> Any:
        """Return a `_saved_state` for members that had these places, or None, when it was saved."""
        return state

    def _unlike(self, saved: Mapping[str, Any]) -> str | None:
        """Say why a strict load must not go on from a part with these arguments, in JSON."""
        return None

    def _needs_saved_state(self) -> str | None:
        """Say why it cannot start afresh after a load that has nothing for it."""
        return None

    def _check_loaded(self) -> None:
        """Refuse what a load has put in the arena. Large arrays may not be filled yet."""

    def _restored(self) -> None:
        """Recompute `Role.DERIVED` arrays, once a load can no longer be refused."""

    def _after_load(self, exact: bool) -> None:
        """Hear that every part is loaded. `exact` tells whether all rows kept their slots."""

    def _walk(self) -> Iterator[tuple[str, Part]]:
        """Yield each part below this one once, with its path: a part after its own parts."""
        return _visit("", self, set())

    def __getstate__(self) -> dict[str, Any]:
        caches = {name for cls in type(self).__mro__ for name in vars(cls).get("_caches", ())}
        return {name: value for name, value in vars(self).items() if name not in caches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tables = [vars(cls).get("_renamed", {}) for cls in type(self).__mro__]
        renamed = {old: new for table in tables for old, new in table.items() if new not in state}
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})
        watch(self)
        self._bind()


def _visit(path: str, part: Part, seen: set[int]) -> Iterator[tuple[str, Part]]:
    if id(part) not in seen:
        seen.add(id(part))
        for name, child in part._parts().items():
            yield from _visit(f"{path}/{name}" if path else name, child, seen)
        yield path, part


class Savepoint:
    """Which arrays and notes a part has, and its attributes. End it by one of its two methods."""

    __slots__ = ("_attributes", "_mark", "_notes", "_part", "_version")

    def __init__(self, part: Part) -> None:
        arena = part._arena
        self._part, self._attributes, self._notes = part, dict(vars(part)), dict(arena.notes)
        self._version, self._mark = arena.version, arena.mark()

    def keep(self) -> None:
        """Let go of the arrays that were replaced since."""
        self._part._arena.keep()

    def roll_back(self) -> None:
        """Put back what was replaced, in memory and on disk. Values edited in place stay."""
        part, arena = self._part, self._part._arena
        arena.roll_back(self._mark)
        if arena.version != self._version:
            arena.notes = self._notes
            for name in vars(part).keys() - self._attributes.keys():
                del vars(part)[name]
            vars(part).update(self._attributes)
            arena.changed()
            part._bind()


def share(parts: Iterable[Part], space: Space, key: str | None = None) -> None:
    """Move the parts that are still private into `space`, whose lock is held."""
    for part in parts:
        if not part._arena.is_shared:
            part._arena.move_to(space, key)
            watch(part)
            part._bind()


def watch(part: Part) -> None:
    """Rebind `part` whenever another process changes its arena, if that is shared."""
    memory = part._arena.memory
    if isinstance(memory, Shared):
        memory.space.members[id(part)], memory.space.on_catalog = part, _refresh
        memory.space.forget_catalog()  # It may have moved on since the arena was read.


def _refresh(space: Space) -> None:
    for part in [part for part in list(space.members.values()) if part._arena.pull()]:
        part._bind()


def _announce_fork(child: bool) -> None:
    if child:
        locks.renew_after_fork()
    try:
        for reference in _LIVE.valuerefs():
            part = reference()
            if part is not None:
                part._forked(child)
    finally:
        if not child:
            locks.hold_for_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _announce_fork(False),
        after_in_parent=locks.release_after_fork,
        after_in_child=lambda: _announce_fork(True),
    )
