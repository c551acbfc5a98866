"""Torch's jagged tensors, as flat values and offsets. Torch itself can hardly index or join them.

Jagged tensors can only be combined if they have the very same offsets tensor, so the functions
that make several take a `Shared`, and keep together those that were together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch

from tensorreplay.arena.dtypes import selected
from tensorreplay.errors import SchemaError
from tensorreplay.schema.private_api import jagged_maker, jagged_values, public_jagged

Shared = dict[Any, Any]
"""What was worked out from offsets, by their ids. It holds them too, so that ids stay theirs."""


def is_jagged(leaf: object) -> TypeGuard[torch.Tensor]:
    """Tell whether a leaf is a nested tensor of the jagged layout."""
    return type(leaf) is not torch.Tensor and isinstance(leaf, torch.Tensor) and leaf.is_nested


def jagged(
    values: torch.Tensor, offsets: torch.Tensor, extremes: tuple[int, int] | None = None
) -> torch.Tensor:
    """Return the tensor whose row `i` is `values[offsets[i] : offsets[i + 1]]`, without a copy.

    Without the `extremes` of its lengths, torch pads it as if one row might have all values.
    They are worked out where that needs no wait for a device.
    """
    extremes = extremes or extremes_of(offsets)
    return (public_jagged if values.requires_grad else jagged_maker())(values, offsets, extremes)


def extremes_of(offsets: torch.Tensor) -> tuple[int, int] | None:
    """Return the shortest and the longest row's length, or None if `offsets` is on a device."""
    if not offsets.is_cpu:
        return None
    lengths = np.diff(offsets.numpy())
    return (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)


def parts_of(leaf: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Undo `jagged`. Rows with gaps between them are copied together."""
    if not isinstance(leaf.shape[1], torch.SymInt):
        raise SchemaError(f"expected a jagged tensor of shape [rows, j, ...], got {leaf.shape}")
    values, offsets, lengths = jagged_values(leaf), leaf.offsets(), leaf.lengths()
    if lengths is None:
        return values, offsets
    return selected(values, spans(offsets[:-1], packed := offsets_of(lengths))), packed


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    """Return where rows of these lengths begin if they lie end to end, and where the last ends."""
    return torch.cat([lengths.new_zeros(1, dtype=torch.int64), lengths.cumsum(0)])


def spans(starts: torch.Tensor, offsets: torch.Tensor, total: int | None = None) -> torch.Tensor:
    """Return each element's place if the rows of `offsets` began at `starts` instead."""
    shifts = (starts - offsets[:-1]).repeat_interleave(offsets.diff(), output_size=total)
    return shifts.add_(torch.arange(len(shifts), device=shifts.device))


def taken(leaf: torch.Tensor, rows: slice | torch.Tensor, shared: Shared) -> torch.Tensor:
    """Return copies of some rows."""
    values, offsets = parts_of(leaf)
    if id(offsets) not in shared:
        own = offsets_of(offsets.diff()[rows])
        shared[id(offsets)] = own, spans(offsets[:-1][rows], own), offsets
    own, places, _ = shared[id(offsets)]
    return jagged(selected(values, places), own)


def joined(leaves: Sequence[torch.Tensor], shared: Shared) -> torch.Tensor:
    """Put rows end to end. Those of a plain tensor all have the length of its second dimension."""
    values, offsets = zip(*map(_parts_of_any, leaves), strict=True)
    if len(shapes := {tuple(each.shape[1:]) for each in values}) > 1:
        raise SchemaError(f"rows of unlike length must have like elements, got {sorted(shapes)}")
    pairs = zip(leaves, offsets, strict=True)
    key = tuple(id(own) if is_jagged(leaf) else leaf.shape[:2] for leaf, own in pairs)
    if key not in shared:
        shared[key] = offsets_of(torch.cat([each.diff() for each in offsets])), offsets
    return jagged(torch.cat(values), shared[key][0])


def _parts_of_any(leaf: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if is_jagged(leaf):
        return parts_of(leaf)
    if leaf.ndim < 2:
        raise SchemaError("a row of one number cannot be joined with rows of unlike length")
    return leaf.flatten(0, 1), torch.arange(len(leaf) + 1, device=leaf.device) * leaf.shape[1]


def empty_rows(like: torch.Tensor, count: int) -> torch.Tensor:
    """Return a plain tensor of rows without elements, which `joined` takes beside `like`."""
    return torch.empty((count, 0, *like.shape[2:]), dtype=like.dtype, device=like.device)
