"""Add members to a class of a lower layer, which then need not know of TorchRL."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T", bound=type)


def graft(target: type) -> Callable[[T], T]:
    """Copy the decorated class's members to `target`. None may replace one that it defines."""

    def copy_members(donor: T) -> T:
        for name, member in vars(donor).items():
            if name == "_caches":
                member = (*vars(target).get(name, ()), *member)
            elif name.startswith("__") and not (callable(member) or type(member) is classmethod):
                continue  # What Python puts in every class.
            elif name in vars(target):
                raise TypeError(f"{target.__name__} already has {name}")
            setattr(target, name, member)
        return donor

    return copy_members


def alias(name: str) -> property:
    """Return a property that reads and sets the attribute `name`."""
    return property(lambda self: getattr(self, name), lambda self, new: setattr(self, name, new))
