"""Index the members of an ensemble."""

from __future__ import annotations

from typing import Any

from tensorreplay.storages import indexing


def select(index: Any, count: int) -> int | list[int] | None:
    """Return the member that `index` names, or a list of several, or None for `:` and `...`."""
    if isinstance(index, tuple):
        if len(index) != 1:
            raise IndexError(f"expected one index of members, got {len(index)}")
        index = index[0]
    if index is Ellipsis or (isinstance(index, slice) and index == slice(None)):
        return None
    chosen = indexing.positions(index, count, count)
    if chosen.ndim > 1:
        raise RuntimeError(f"an index of members has at most one dimension, got {chosen.ndim}")
    if not chosen.size:
        raise IndexError(f"{index!r} selects no member")
    return chosen.tolist()
