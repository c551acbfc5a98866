"""The metadata that says where each row of an ensemble's batch came from, and the way back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensor_collection

from tensorreplay.arena import CPU
from tensorreplay.buffers import metadata
from tensorreplay.ensemble.members import Member, Needs, Roster
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.errors import PriorityError
from tensorreplay.indexes.updates import on_host
from tensorreplay.samplers.base import Info
from tensorreplay.schema.private_api import get_entry, make_tensordict, set_entry
from tensorreplay.schema.transfers import send
from tensorreplay.storages import indexing
from tensorreplay.storages.labels import GENERATION, INDEX, WEIGHT, spread

BUFFER_IDS, INNER_IDS = "buffer_ids", "inner_ids"
ADDRESS = ((INDEX, BUFFER_IDS), (INDEX, INDEX), (INDEX, INNER_IDS))
"""The keys under which a sample says where its rows are."""
COMMON = frozenset({INDEX, GENERATION, WEIGHT})
"""The keys that every part gets if one does. Any others stay with their sampler's own part."""


class Labels:
    """The entries of a batch's `index`, and the `rest` of what samplers said of its rows."""

    __slots__ = ("index", "rest")

    def __init__(self, index: dict[str, torch.Tensor], rest: Info) -> None:
        self.index, self.rest = index, rest

    @classmethod
    def of_draw(cls, info: Info, dims: int) -> Labels:
        """Return a plain member's draw, whose rows have `dims` dimensions, as flat labels."""
        if dims > 1:
            info = metadata.reshaped(info, dims, (info[INDEX][0].numel(),))
        rest = dict(info)
        index = rest.pop(INDEX)
        if type(index) is tuple:
            index = index[0] if len(index) == 1 else torch.stack(index, -1)
        return cls({INDEX: index}, rest)

    @property
    def shape(self) -> torch.Size:
        return self.index[BUFFER_IDS].shape

    def common(self) -> Labels:
        return Labels(self.index, {key: self.rest[key] for key in self.rest if key in COMMON})

    def moved(self, places: torch.Tensor) -> Labels:
        """Return the labels with their rows where `places` says."""
        dims = len(self.shape)
        return self._cut(lambda value: (metadata.placed(value, dims, places),))[0]

    def parts(self, counts: Sequence[int] | None = None) -> list[Labels]:
        """Split stacked labels into their lines, and flat ones into runs of `counts` rows."""
        if counts is None or len(self.shape) > 1:
            return self._cut(torch.Tensor.unbind)
        return self._cut(lambda value: value.split_with_sizes(counts))

    def _cut(self, cut: Callable[[torch.Tensor], Sequence[torch.Tensor]]) -> list[Labels]:
        def lines(entries: Info) -> list[Info]:
            pieces = zip(*map(cut, entries.values()), strict=True)
            return [dict(zip(entries, line, strict=True)) for line in pieces]

        indices = lines(self.index)
        return list(map(Labels, indices, lines(self.rest) or [{}] * len(indices)))

    def put(self, batch: TensorDictBase) -> None:
        """Write the labels into a batch that begins with their shape. A lazy stack stays lazy."""
        ids, plain = self.index[BUFFER_IDS], type(batch) is TensorDict
        dims = ids.ndim
        if not plain and dims and isinstance(batch, LazyStackedTensorDict) and not batch.stack_dim:
            for part, line in zip(batch.unlock_().tensordicts, self.parts(), strict=True):
                line.put(part)
            return
        shape, device, index = batch.batch_size, batch.device, dict(self.index)
        if self.rest or not plain or batch.is_locked:
            metadata.attach(batch, self.rest, None, dims)
        if not shape:  # Packed rows have no batch size.
            index = {key: _on(value, device) for key, value in index.items()}
        elif len(shape) != dims or (device is not None and device != ids.device):
            index = {key: _on(spread(value, dims, shape), device) for key, value in index.items()}
        set_entry(batch, INDEX, make_tensordict(index, shape, device))

    def put_each(self, copies: Sequence[TensorDict], counts: Sequence[int]) -> None:
        """Write each part's labels into the rows that were just copied for it."""
        ids, slots = self.index[BUFFER_IDS], self.index[INDEX]
        bare = ids.is_cpu and not self.rest and len(self.index) == 2
        shape = ids.shape[1:]
        if bare and shape and {part.batch_size for part in copies} == {shape}:
            for part, own_ids, own_slots in zip(copies, ids.unbind(), slots.unbind(), strict=True):
                index = {BUFFER_IDS: own_ids, INDEX: own_slots}
                set_entry(part, INDEX, make_tensordict(index, shape, part.device))
        else:
            for part, labels in zip(copies, self.parts(counts), strict=True):
                labels.put(part)

    def as_info(self) -> TensorDict:
        """Return the TensorDict that `return_info` gives."""
        shape = self.index[BUFFER_IDS].shape
        info = make_tensordict({INDEX: make_tensordict(dict(self.index), shape, None)}, shape, None)
        if self.rest:
            metadata.attach(info, self.rest, None, len(shape))
        return info

    def places_in(self, batch: TensorDictBase, before: torch.Size) -> torch.Tensor | None:
        """Return which row, counted flat, each element of a transformed batch came from.

        None means that the rows are where they were.
        """
        carried, lead = get_entry(batch, INDEX), self.shape
        if not isinstance(carried, TensorDictBase):
            carried = {}
        index = {key: get_entry(carried, key) for key in self.index}
        if before == batch.batch_size and all(index[key] is self.index[key] for key in index):
            return None
        drawn = _identities(self.index).reshape(-1)
        if before[: len(lead)] == lead:
            before = torch.Size([len(drawn), *before[len(lead) :]])
        intact = all(isinstance(value, torch.Tensor) for value in index.values())
        return metadata.trace(drawn, _identities(index) if intact else None, before, batch.shape)


def _on(value: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    return value if device is None or device == value.device else send(value, device)


def _identities(index: dict[str, torch.Tensor]) -> torch.Tensor:
    """Return one number per row that tells rows of different members and slots apart."""
    numbers = ids = index[BUFFER_IDS]
    for value in (value for key, value in index.items() if key != BUFFER_IDS):
        for coordinate in value.unbind(-1) if value.ndim > ids.ndim else (value,):
            numbers = numbers * (2**40 + 15) + coordinate
    return numbers


def joined(
    ids: Sequence[int],
    parts: Sequence[Labels],
    needs: Needs,
    scales: Sequence[float] | None,
    stacked: bool,
) -> tuple[Labels, list[int]]:
    """Return the flat labels of all parts, stacked or end to end, and each part's number of rows.

    `scales` multiply each part's importance weights.
    """
    indices = [part.index[INDEX] for part in parts]
    counts, device = [index.shape[0] for index in indices], indices[0].device
    if stacked and len(set(counts)) > 1:
        raise RuntimeError(
            f"the members drew {counts} rows, which cannot be stacked: use mix='exact'"
        )

    def join(values: list[Any]) -> torch.Tensor:
        if any(value.device != device for value in values):
            values = [send(value, device) for value in values]
        return torch.stack(values) if stacked else torch.cat(values)

    def per_row(values: Sequence[float], like: torch.Tensor) -> torch.Tensor:
        rows = np.array(values).repeat(counts)
        spread_out = torch.from_numpy(rows.reshape(len(counts), -1) if stacked else rows)
        return spread_out if like.is_cpu else send(spread_out.to(like.dtype), device)

    if needs.width > 1:
        indices = [_widened(index, needs.width) for index in indices]
    index = {BUFFER_IDS: per_row(ids, indices[0]), INDEX: join(indices)}
    if needs.depth:
        index[INNER_IDS] = join([_widened(_path(part), needs.depth) for part in parts])
    rest: Info = {}
    if needs.weights or any(WEIGHT in part.rest for part in parts):
        weights = [
            part.rest[WEIGHT] if WEIGHT in part.rest else torch.ones(count, device=device)
            for part, count in zip(parts, counts, strict=True)
        ]
        rest[WEIGHT] = whole = join(weights)
        if scales is not None:
            whole.mul_(per_row(scales, whole))
    for key in (key for key in parts[0].rest if key != WEIGHT):
        values: list[Any] = [part.rest.get(key) for part in parts]
        per_row_in_all = all(isinstance(value, torch.Tensor) and value.ndim for value in values)
        if per_row_in_all and len({value.shape[1:] for value in values}) == 1:
            rest[key] = join(values)
    return Labels(index, rest), counts


def _path(part: Labels) -> torch.Tensor:
    """Return the ids that lead from a nested ensemble down to each row's buffer."""
    if BUFFER_IDS not in part.index:
        return torch.zeros(len(part.index[INDEX]), 0, dtype=torch.int64)
    top = part.index[BUFFER_IDS][:, None]
    return torch.cat([top, part.index[INNER_IDS]], 1) if INNER_IDS in part.index else top


def _widened(index: torch.Tensor, width: int) -> torch.Tensor:
    index = index[:, None] if index.ndim == 1 else index
    return torch.nn.functional.pad(index, (0, width - index.shape[1]), value=-1)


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
    if not getattr(index, "is_cpu", True):
        ids, index, inner = on_host(ids, index, inner)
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


def is_on_device(value: Any) -> bool:
    """Tell whether a sample or a tensor says that it is on a device."""
    device = getattr(value, "device", None)
    return type(device) is torch.device and device != CPU


def has_address(sample: Any) -> bool:
    """Tell whether this is a sample or its info, and not a bare address."""
    return is_container(sample) and is_container(get_entry(sample, INDEX))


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
