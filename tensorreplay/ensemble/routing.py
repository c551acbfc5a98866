"""Find the member and the row that each element of a sample came from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection

from tensorreplay.ensemble.labels import BUFFER_IDS, INNER_IDS
from tensorreplay.ensemble.members import Member, Roster
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.errors import PriorityError
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages import indexing
from tensorreplay.storages.labels import INDEX


class Address(NamedTuple):
    """Where some rows are stored. Each array begins with the shape of `ids`."""

    ids: np.ndarray
    slots: np.ndarray
    inner: np.ndarray | None


def is_container(value: Any) -> bool:
    """Tell whether `value` holds entries by key."""
    return type(value) is TensorDict or isinstance(value, Mapping) or is_tensor_collection(value)


def address_of(sample: Any) -> Address:
    """Return the address in a sample, its info or its `index`, or in a pair (ids, index)."""
    inner = None
    if type(sample) is tuple and len(sample) == 2:
        ids, index = sample
    elif is_container(sample):
        holder = get_entry(sample, INDEX)
        holder = holder if is_container(holder) else sample
        ids, index, inner = (get_entry(holder, key) for key in (BUFFER_IDS, INDEX, INNER_IDS))
        if ids is None or index is None:
            raise KeyError(
                f"the sample has no {(INDEX, BUFFER_IDS)} and {(INDEX, INDEX)} keys, so its rows "
                "cannot be found"
            )
    else:
        raise TypeError(
            "an ensemble finds rows by a sample, its 'index' entry or a pair (buffer_ids, index), "
            f"but got a {type(sample).__name__}, which does not say whose rows they are"
        )
    ids, index = indexing.as_array(ids), indexing.as_array(index)
    if "b" in (ids.dtype.kind, index.dtype.kind):
        raise TypeError("member ids and indices must be integers, not masks")
    if not ids.ndim and index.ndim and type(sample) is tuple:
        ids = np.broadcast_to(ids, index.shape[:1])
    if index.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"member ids of shape {ids.shape} do not pair with indices of {index.shape}"
        )
    index = index.astype(np.int64, copy=False)
    return Address(ids, index, None if inner is None else indexing.as_array(inner))


def pieces(sample: Any, values: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the dense pieces of a sample, each with its own share of `values`, without copying."""
    if type(sample) is TensorDict or not isinstance(sample, LazyStackedTensorDict):
        yield sample, values
        return
    parts, dim, shape = sample.tensordicts, sample.stack_dim, sample.batch_size
    shares = [values] * len(parts)
    if values is not None and values.numel() != 1:
        if values.shape[: dim + 1] != shape[: dim + 1] or values.numel() == len(values):
            if values.shape[:1] != (shape.numel(),):
                raise PriorityError(
                    f"expected one priority for each row of {list(shape)}, "
                    f"got shape {list(values.shape)}"
                )
            values = values.unflatten(0, shape)
        shares = values.unbind(dim)
    for part, share in zip(parts, shares, strict=True):
        yield from pieces(part, share)


def route(
    roster: Roster, ids: np.ndarray, inner: np.ndarray | None
) -> Iterator[tuple[Member | None, Any]]:
    """Yield each buffer that the flat `ids` lead to, with the positions of its rows.

    The member is None if it has left the ensemble. Rows with the id -1 are padding, and skipped.
    """
    for number, rows in group_rows(ids):
        place = roster.places.get(number)
        if place is None:
            if not -1 <= number < roster.next_id[0]:
                raise UnknownMemberError(f"the ensemble has never had a member with id {number}")
            if number >= 0:
                yield None, rows
            continue
        member, nested = roster.members[place], roster.inner[place]
        if nested is None:
            yield member, rows
            continue
        if inner is None or not inner.shape[1]:
            raise KeyError(
                f"member {member.label!r} is an ensemble, so its rows need {INNER_IDS!r}"
            )
        positions, path = np.arange(len(ids))[rows], inner[rows]
        for leaf, within in route(nested, path[:, 0], path[:, 1:]):
            yield leaf, positions[within]


def flat(address: Address) -> Address:
    """Return the address with one line for each of its elements."""
    ids, index, inner = address
    count, dims = ids.size, ids.ndim
    if inner is not None:
        inner = inner.reshape(count, *inner.shape[dims:])
    return Address(ids.reshape(count), index.reshape(count, *index.shape[dims:]), inner)


def own_index(member: Member, index: np.ndarray) -> np.ndarray:
    """Return a flat index without the coordinates that only other members have."""
    if index.ndim == 1:
        return index
    width = member.buffer.storage.ndim
    return index[:, 0] if width == 1 else index[:, :width]


class UnknownMemberError(IndexError, ValueError):
    """An id names no member: an index error, and a ValueError as in TorchRL."""
