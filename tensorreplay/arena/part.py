"""The base class of everything that keeps state in an arena."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from tensorreplay.arena import shared
from tensorreplay.arena.arena import Arena

_LIVE: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()


class Part:
    """An object whose mutable state is all in `_arena`.

    Its other attributes are settings, other parts, or caches over the arena. `_bind` makes
    the caches, and runs again whenever the arrays are replaced. The arena exists before
    `__init__` runs, so a user's subclass need not call `super().__init__`.
    """

    _arena: Arena
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """What the constructor was called with."""
    _caches: ClassVar[tuple[str, ...]] = ()
    """The attributes that this class's `_bind` sets. Copies leave them out."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._arena = Arena()
        self._arguments = (args, kwargs)
        _LIVE[id(self)] = self
        return self

    def _bind(self) -> None:
        """Make the caches over the arena's arrays, allocating any that are missing."""

    def _restored(self) -> None:
        """Recompute `Role.DERIVED` arrays, after `_bind` on a loaded arena."""

    def _recovered(self) -> None:
        """Repair the arena after a process died while it may have been changing it."""
        self._restored()

    def _forked(self, child: bool) -> None:
        """React to a fork: called just before it in the parent, and after it in the child."""

    def _parts(self) -> dict[str, Part]:
        """Return the parts that this one is made of, under stable names."""
        return {}

    def _walk(self) -> Iterator[tuple[str, Part]]:
        """Yield each part below this one once, with its path: a part after its own parts."""
        seen: set[int] = set()

        def visit(path: str, part: Part) -> Iterator[tuple[str, Part]]:
            if id(part) not in seen:
                seen.add(id(part))
                for name, child in part._parts().items():
                    yield from visit(f"{path}/{name}" if path else name, child)
                yield path, part

        return visit("", self)

    def __getstate__(self) -> dict[str, Any]:
        caches = {name for cls in type(self).__mro__ for name in vars(cls).get("_caches", ())}
        return {name: value for name, value in vars(self).items() if name not in caches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        shared.watch(self)
        self._bind()


def _announce_fork(child: bool) -> None:
    for reference in _LIVE.valuerefs():
        part = reference()
        if part is not None:
            part._forked(child)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _announce_fork(False), after_in_child=lambda: _announce_fork(True)
    )
