"""A policy's inputs and outputs, between a mixture's scale and width and those of its members."""

from __future__ import annotations

from typing import Any

import torch

from tensorreplay.ensemble import dense, labels
from tensorreplay.ensemble.adapters import Fit
from tensorreplay.ensemble.contract import Padding
from tensorreplay.ensemble.members import Member, Roster
from tensorreplay.indexes.boundaries import MissingKeyError
from tensorreplay.schema import Path
from tensorreplay.views.names import dotted
from tensorreplay.views.normalize import Normalize, float_of


def normalize(member: Member, padding: Padding, key: Any, value: torch.Tensor) -> torch.Tensor:
    """Do an ensemble's method of this name."""
    with member.blamed():
        new, stored, shape = _leaf(member, key)
        for view in _views(member, stored, value.dtype):
            value = view.normalize(view.name_of(stored), value)
        dims, width = max(0, value.ndim - len(shape)), padding.widths.get(dotted(new))
        value = member.fit.adapter.resized(new, value, dims) if member.fit else value
        return value if width is None else dense.widened(new, value, dims, width, padding.fill)[0]


def invert(member: Member, padding: Padding, key: Any, value: torch.Tensor) -> torch.Tensor:
    """Return values on one member's scale, and in its width."""
    with member.blamed():
        new, stored, shape = _leaf(member, key)
        if len(shape) == 1 or dotted(new) in padding.widths:
            value = value[..., : shape[-1] if shape else 1]
        for view in reversed(_views(member, stored, value.dtype)):
            value = view.invert(view.name_of(stored), value)
        return value


def invert_rows(
    roster: Roster, padding: Padding, key: Any, value: torch.Tensor, sample: Any
) -> torch.Tensor:
    """Return each row on its own member's scale, with zeros for its padding."""
    address = labels.address_of(sample)
    lead = address.ids.shape
    if value.shape[: len(lead)] != lead:
        raise ValueError(f"values of {list(value.shape)} are not for a sample of {list(lead)}")
    (ids, _, inner), rows = labels.flat(address), value.reshape(-1, *value.shape[len(lead) :])
    out = torch.zeros_like(rows, dtype=float_of(value.dtype))
    for member, positions in labels.route(roster, ids, inner):
        if member is None:
            raise ValueError("a member of this sample has left, so its rows have no scale")
        if member.fit is None or member.fit.path_of(key) is not None:
            own = invert(member, padding, key, rows[positions]).to(out.dtype)
            out[(positions, *map(slice, own.shape[1:]))] = own
    return out.reshape(value.shape)


def _leaf(member: Member, key: Any) -> tuple[Path, Path, tuple[int, ...]]:
    """Return a key's path in the batch and in the member, and the shape of a stored row."""
    if member.port.roster is not None:
        raise TypeError("it is an ensemble: ask it, with one of its own members")
    storage = member.buffer.storage
    fit = member.fit or Fit(None, member.port.parts, ())
    if (new := fit.path_of(key)) is None:
        raise MissingKeyError(f"there is no {dotted(key)!r} among {[*map(dotted, fit.stored)]}")
    with storage.mutex:
        stored, columns = fit.stored[new], storage.current_columns()
        if columns is not None:
            return new, stored, columns.schema.leaves[columns.schema.paths.index(stored)].shape
        first = torch.zeros(1, dtype=torch.int64, device="cpu")
        return new, stored, tuple(storage.read_column(stored, first).shape[1:])


def _views(member: Member, stored: Path, dtype: torch.dtype) -> list[Normalize]:
    views = (*member.buffer.views, *member.views)
    return [v for v in views if isinstance(v, Normalize) and v.covers(v.name_of(stored), dtype)]
