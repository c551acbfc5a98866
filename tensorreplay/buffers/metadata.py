"""Put what a sampler says about each row into a batch, wherever transforms moved the row."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from tensorreplay.arena.devices import held_as
from tensorreplay.samplers.base import Info
from tensorreplay.samplers.slices import MASK
from tensorreplay.schema.private_api import get_entry, is_tensordict, set_entry
from tensorreplay.schema.transfers import send, send_all
from tensorreplay.storages.indexing import Grid
from tensorreplay.storages.labels import GENERATION, INDEX, PADDED, spread
from tensorreplay.views.units import VALID

MASKS = (VALID, MASK)
"""The keys that are False on the padding of a sample."""


def mark_padding(info: Info) -> None:
    """Give padding a generation that no stored row has."""
    generations = info[GENERATION]
    for key in MASKS:
        real = info.get(key)
        if isinstance(real, torch.Tensor) and real.numel() == generations.numel():
            real = real if generations.is_cpu else send(real, generations.device)
            real = real.to(generations.device, torch.bool).reshape(generations.shape)
            info[GENERATION] = info[GENERATION].where(real, PADDED - generations)


def attach(
    batch: TensorDictBase, info: Info, places: torch.Tensor | None = None, dims: int = 1
) -> None:
    """Set each entry of `info`, which has one value per drawn row.

    `places` holds, for each element of the batch, the drawn row that it came from. Without it,
    rows are still in order along the first `dims` dimensions.
    """
    shape, device = batch.batch_size, batch.device
    plain = type(batch) is TensorDict
    if not plain or batch.is_locked:
        batch.unlock_()
    away, unsent = device is not None and device.type != "cpu", {}
    for key, value in info.items():
        if type(value) is tuple:
            value = value[0].unsqueeze(-1) if len(value) == 1 else torch.stack(value, -1)
        elif type(value) is not torch.Tensor:
            value = torch.as_tensor(value)
        if not value.ndim:
            value = value.expand(shape)
        elif places is not None:
            value = placed(value, dims, places)
        elif shape and len(shape) != dims:
            value = spread(value, dims, shape)
        if away and value.is_cpu:
            unsent[key] = value.to(held_as(value.dtype, device))
            continue
        fits = value.shape[0] == shape[0] if shape else True
        holder, name = batch, key
        if type(key) is tuple and len(key) == 2:
            holder, name = get_entry(batch, key[0]), key[1]
            fits &= type(holder) is TensorDict and holder.batch_size == shape
            fits = fits and not holder.is_locked and holder.device == device
        if plain and fits and type(name) is str and (device is None or value.device == device):
            set_entry(holder, name, value)
        else:
            batch.set(key, value)
    if unsent:  # They have the batch's shape by now.
        sent = dict(zip(unsent, send_all(list(unsent.values()), device), strict=True))
        attach(batch, sent, None, len(shape))


def attach_to_sample(batch: Any, info: Info, places: torch.Tensor | None, dims: int) -> None:
    """Attach, or refuse a batch that has no keys. A tensorclass has no room, and goes without."""
    if is_tensordict(batch):
        attach(batch, info, places, dims)
    elif not is_tensor_collection(batch):
        raise RuntimeError(
            "a TensorDictReplayBuffer puts metadata in its samples, and cannot in a "
            f"{type(batch).__name__}. Use a ReplayBuffer with return_info=True."
        )


def places_in(
    batch: TensorDictBase, info: Info, before: torch.Size, grid: Grid, dims: int
) -> torch.Tensor | None:
    """Return the `places` of a transformed batch, or None if its rows are where they were."""
    drawn, after = grid.slots_of(info[INDEX]), batch.batch_size
    carried: Any = batch.get(INDEX, None)
    if isinstance(carried, torch.Tensor) and carried.shape == (*after, grid.ndim):
        carried = grid.slots_of(carried)
    # Off the host, comparing them would wait for the device.
    on_host = isinstance(carried, torch.Tensor) and carried.is_cpu and drawn.is_cpu
    same = carried is None or (len(after) == 1 and on_host and torch.equal(carried, drawn))
    if before == after and same:
        return None
    return trace(drawn if dims > 1 else drawn.reshape(-1), carried, before, after)


def placed(value: torch.Tensor, dims: int, places: torch.Tensor) -> torch.Tensor:
    """Return the entries at `places` of the first `dims` dimensions, without leaving a device."""
    value = value if places.is_cpu else send(value, places.device)
    return value.flatten(0, dims - 1)[places]


def reshaped(info: Info, dims: int, shape: tuple[int, ...]) -> Info:
    """Return `info` with `shape` in place of the first `dims` dimensions of each entry."""

    def convert(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(convert, value))
        if getattr(value, "ndim", 0) < dims:
            return value
        return value.reshape(*shape, *value.shape[dims:])

    return {key: convert(value) for key, value in info.items()}


def trace(drawn: torch.Tensor, carried: Any, before: torch.Size, after: torch.Size) -> Any:
    """Return the `places` of a batch whose shape transforms took from `before` to `after`.

    `drawn` identifies each drawn row, and `carried` is what the batch now holds in their place,
    if anything. It shows where rows went when they were also reordered, repeated or dropped.
    """
    count, same_count = drawn.numel(), math.prod(before) == math.prod(after)
    order = torch.arange(count, device=drawn.device).view(drawn.shape)
    places, drawn = None, drawn.reshape(-1)
    if not after and getattr(carried, "shape", None) == before:  # Packed rows have no batch size.
        after, same_count = before, True
    if same_count:
        places = spread(order, order.ndim, before).reshape(after)
    elif after[: order.ndim] == order.shape:
        places = spread(order, order.ndim, after)
    if isinstance(carried, torch.Tensor) and (carried.shape, carried.dtype) == (after, drawn.dtype):
        drawn = send(drawn, carried.device)
        if places is not None:
            places = send(places, carried.device)
        if places is None or not (carried.is_cpu and torch.equal(drawn[places], carried)):
            ranked, order = drawn.sort()
            found = order[torch.searchsorted(ranked, carried.contiguous()).clamp(max=count - 1)]
            if places is not None and same_count:  # Decided without waiting for a device.
                expected = drawn[places]
                moved = (carried.flatten().sort().values == expected.flatten().sort().values).all()
                return torch.where(moved & (expected != carried), found, places)
            if torch.equal(drawn[found], carried):
                return found
    if places is None:
        raise RuntimeError(
            f"a transform turned a batch of shape {list(before)} into {list(after)} and lost its "
            "'index' key, so the sample's metadata cannot follow. Keep that key, or use a "
            "ReplayBuffer with return_info=True."
        )
    return places
