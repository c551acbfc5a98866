"""What may be a member of an ensemble, and what the ensemble keeps for each."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.transforms import Transforms

ADAPTERS: list[Callable[[Any], ReplayBuffer | None]] = []
"""Each turns some foreign object into a buffer of ours, and returns None for anything else."""


def as_member(candidate: Any) -> ReplayBuffer:
    """Return `candidate` if it is one of our buffers, or else what an adapter makes of it."""
    if isinstance(candidate, ReplayBuffer):
        if candidate._limiter is not None:
            raise ValueError(
                "a rate-limited buffer cannot be a member: an ensemble's draws would bypass it"
            )
        return candidate
    for adapter in ADAPTERS:
        adapted = adapter(candidate)
        if adapted is not None:
            return adapted
    raise TypeError(f"expected a tensorreplay ReplayBuffer, got {type(candidate).__name__}")


@dataclasses.dataclass
class Member:
    """A buffer's seat in one ensemble."""

    buffer: ReplayBuffer
    name: str | None
    transform: Transforms
    collate_fn: Callable[[Any], Any] | None
    id: int = 0
    """What samples call it. It stays when other members leave, and is never used again."""

    @property
    def label(self) -> str | int:
        return self.id if self.name is None else self.name

    def blamed(self) -> Blame:
        """Return a context that names this member in any error."""
        return Blame(self)


class Blame:
    """Adds a member's label to the error that passes, which keeps its type and its traceback."""

    __slots__ = ("_member",)

    def __init__(self, member: Member) -> None:
        self._member = member

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):
            return
        where, args = f"in ensemble member {self._member.label!r}", error.args
        plain = type(error).__str__ in (BaseException.__str__, KeyError.__str__)
        if plain and not args:
            error.args = (where,)
        elif plain and len(args) == 1 and isinstance(args[0], str):
            error.args = (f"{args[0]} ({where})",)
        else:
            error.add_note(where)
