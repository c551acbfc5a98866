"""The only classes that a checkpoint can name. Nothing is ever imported on its word."""

from __future__ import annotations

import collections
import dataclasses
import enum
import weakref
from typing import Any

import torch

from tensorreplay.arena import Part
from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checks import is_ours
from tensorreplay.registry import SAVED_CLASSES

STANDARD: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(bool, int, float, str, list, tuple, dict, set, torch.Size),
        *(collections.OrderedDict, collections.deque, collections.defaultdict),
        collections.namedtuple,
    )
}
SAVED_TYPES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""The user's row types that this process has saved, and so need not be told of again."""


def is_record(kind: type) -> bool:
    """Tell whether a class only describes data: an enum, a named tuple or a dataclass."""
    named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return named_tuple or issubclass(kind, enum.Enum) or dataclasses.is_dataclass(kind)


def nearest_ours(part: Part) -> str:
    """Return the name of a part's class, or for a user's subclass that of its base."""
    return next(k for k in type(part).__mro__ if is_ours(k) and issubclass(k, Part)).__name__


def own_bases(part: Part) -> set[str]:
    """Return the names of the classes of ours that a part is an instance of."""
    return {kind.__name__ for kind in type(part).__mro__ if is_ours(kind)}


def kind_of(part: Part) -> str | None:
    """Return "buffer", "storage", "sampler" or "writer", or None for any other part."""
    return None if part._part_kind == "index" else part._part_kind


def own_class(name: str, *, part: bool) -> Any:
    """Return one of tensorreplay's parts, or else one of its records, by its name in manifests."""
    kind = SAVED_CLASSES.get(name)
    if kind is None or issubclass(kind, Part) != part:
        raise CheckpointError(
            f"the manifest names {name[:80]!r}, which this release of tensorreplay lacks"
        )
    return kind
