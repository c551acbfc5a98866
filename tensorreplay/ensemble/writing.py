"""Writes and edits that an ensemble passes on to its members: to all of them, or to none."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena.locks import Held
from tensorreplay.buffers.conditional import ConditionalUpdateResult, check_patch
from tensorreplay.buffers.parts import BufferParts, known_to_any
from tensorreplay.buffers.port import Port
from tensorreplay.buffers.writes import Offer, write_all
from tensorreplay.ensemble import labels
from tensorreplay.ensemble.labels import BUFFER_IDS, INNER_IDS
from tensorreplay.ensemble.members import Member, Needs, Roster
from tensorreplay.ensemble.parts import UNROUTED
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.episodes.ending import end_episodes
from tensorreplay.indexes.boundaries import one_per_row
from tensorreplay.interrupts import atomic
from tensorreplay.journal import CURSOR
from tensorreplay.samplers import Sampler
from tensorreplay.schema import Path, as_path
from tensorreplay.schema.batches import take_rows
from tensorreplay.schema.flatten import as_tensordict
from tensorreplay.storages import Storage, TensorStorage
from tensorreplay.storages.labels import GENERATION, INDEX
from tensorreplay.transaction import Pending, Step, carry_out
from tensorreplay.writers import RoundRobinWriter

Receipt = Callable[[list[Any]], Any]
"""Takes the results of all offers, and returns where some rows went."""


def write_routed(port: Port, data: Any, update_priority: bool | None) -> TensorDict:
    """Do an ensemble's `extend`."""
    offers: list[Offer] = []
    with port.parts.storage.mutex:
        receipt = _route(port, data, update_priority, offers)
        results = write_all(offers)
    return receipt(results)


def routed_rows(port: Port, data: Any, batched: bool) -> TensorDictBase:
    """Return a write as a TensorDict. Refuse it if the ensemble does not route, or cannot."""
    ensemble = port.buffer
    if ensemble.routing_key is None and ensemble.routing_dim is None:
        raise RuntimeError(UNROUTED)
    if isinstance(data, dict):
        dim = ensemble.routing_dim
        lead = int(batched) if dim is None else max(2, dim + 1, -dim)
        storages = (leaf.buffer.storage for leaf in port.roster.leaves())
        data = as_tensordict(data, lead, known_to_any(storages))
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"a routed write takes a TensorDict or a dict, got {type(data).__name__}")
    return data


def _route(port: Port, data: Any, update_priority: bool | None, offers: list[Offer]) -> Receipt:
    """Add to `offers` what each member that holds rows gets, with every inverse transform run."""
    ensemble, roster = port.buffer, port.roster
    data = routed_rows(port, data, True)
    data = port.parts.transforms.inv(data) if port.parts.transforms.writes else data
    ids, shares = np.zeros(0, np.int64), list[tuple[Member, Any, Any]]()
    if data is not None:
        ids, shares = _shares_of(roster, data, ensemble.routing_key, ensemble.routing_dim)
    receipts: list[tuple[Any, Receipt]] = []
    for member, positions, rows in shares:
        with member.blamed():
            rows = member.transform.inv(rows) if member.transform.writes else rows
            if rows is None:
                continue
            if member.port.roster is not None:
                receipts.append((positions, _route(member.port, rows, update_priority, offers)))
                continue
            storage = member.buffer.storage
            if storage.ndim > 1:
                raise RuntimeError(f"routed rows are flat, but the storage has ndim={storage.ndim}")
            offer = member.port.offer(rows, True, update_priority)
        if offer is not None:
            receipts.append((positions, operator.itemgetter(len(offers))))
            offer.within, offer.then = member.blamed, functools.partial(_receipt, storage)
            offers.append(offer)
    return lambda results: _joint_receipt(
        roster.needs, ids, [(at, of(results)) for at, of in receipts]
    )


def _shares_of(
    roster: Roster, data: TensorDictBase, key: Any, routing_dim: int | None
) -> tuple[np.ndarray, list[tuple[Member, Any, Any]]]:
    """Return each flat row's member id, and each member with its positions and its rows."""
    if routing_dim is not None:
        if not -data.ndim <= routing_dim < data.ndim:
            raise ValueError(
                f"routing_dim is {routing_dim}, but the batch size is {list(data.shape)}"
            )
        dim = routing_dim % data.ndim
        if data.shape[dim] != len(roster.members):
            raise ValueError(
                f"routing_dim {dim} has size {data.shape[dim]}, expected "
                f"{len(roster.members)} members"
            )
        numbers = [member.id for member in roster.members]
        ids = np.reshape(numbers, (-1, *(1,) * (data.ndim - dim - 1)))
        ids = np.broadcast_to(ids, data.shape).flatten()
        parts = dict(zip(numbers, data.unbind(dim), strict=True))
        return ids, [
            (roster.members[roster.places[number]], rows, _flat(parts[number]))
            for number, rows in group_rows(ids)
        ]
    data = _flat(data)
    ids = _ids_in(roster, data, key)
    return ids, [
        (roster.members[roster.places[number]], rows, take_rows(data, rows))
        for number, rows in group_rows(ids)
    ]


def _flat(data: TensorDictBase) -> TensorDictBase:
    return data if data.ndim == 1 else data.reshape(-1)  # Torch cannot reshape jagged leaves.


def _ids_in(roster: Roster, data: TensorDictBase, key: Any) -> np.ndarray:
    given = data[key]
    if not isinstance(given, torch.Tensor):
        names = [given] * len(data) if isinstance(given, str) else list(given)
        unknown = [name for name in names if name not in roster.places]
        if unknown:
            raise ValueError(f"the ensemble has no member {unknown[0]!r}")
        return np.array([roster.members[roster.places[name]].id for name in names], np.int64)
    if given.numel() != len(data):
        raise ValueError(
            f"routing_key {key!r} must hold one member id per record, got shape "
            f"{list(given.shape)} for {len(data)} records"
        )
    if given.dtype is torch.bool or given.is_floating_point() or given.is_complex():
        raise TypeError(f"member ids must be integers, got {given.dtype}")
    ids = given.numpy(force=True).reshape(-1).astype(np.int64)
    unknown = [number for number in np.unique(ids).tolist() if number not in roster.places]
    if unknown:
        known = [member.id for member in roster.members]
        raise ValueError(f"member ids must lie in {known}, got {unknown[0]}")
    return ids


def _receipt(storage: Storage, index: Any) -> dict[str, torch.Tensor]:
    """Return the written rows' index and generation. A row may have been overwritten at once."""
    slots = torch.as_tensor(index).numpy(force=True).reshape(-1)
    order = slots.argsort(kind="stable")
    later = np.empty_like(slots)
    later[order] = slots[order].searchsorted(slots[order], side="right") - 1 - np.arange(len(slots))
    writes = storage.journal.writes
    generations = writes.take(slots, mode="clip") - 1 - later if len(writes) else slots
    generations = np.where(slots < 0, -1, generations)
    return {INDEX: torch.from_numpy(slots), GENERATION: torch.from_numpy(generations)}


def _joint_receipt(needs: Needs, ids: np.ndarray, written: list[tuple[Any, Any]]) -> TensorDict:
    """Return where each row went. One that a writer or a transform turned down has index -1."""
    count = len(ids)
    found = {INDEX: np.full((count, needs.width), -1)}
    if needs.depth:
        found[INNER_IDS] = np.full((count, needs.depth), -1)
    if needs.generations:
        found[GENERATION] = np.full((count, 1), -1)
    for positions, receipt in written:
        if BUFFER_IDS in receipt:
            path = [
                receipt[key].reshape(len(receipt), -1)
                for key in (BUFFER_IDS, INNER_IDS)
                if key in receipt
            ]
            receipt = {**receipt, INNER_IDS: torch.cat(path, 1)}
        for key, column in found.items():
            value = receipt.get(key)
            if value is not None and len(value) == len(ids[positions]):
                value = value.numpy(force=True).reshape(len(value), -1)
                column[positions, : value.shape[1]] = value
    for key in (GENERATION, INDEX):
        if key in found and found[key].shape[1] == 1:
            found[key] = found[key][:, 0]
    return TensorDict({BUFFER_IDS: ids, **found}, batch_size=[count])


def update_if_present(
    roster: Roster,
    index: TensorDictBase,
    generation: torch.Tensor,
    patch: Mapping[Any, torch.Tensor] | TensorDictBase,
    version_key: Any,
    version: int | torch.Tensor | None,
    require_newer: bool,
    add_keys: bool,
) -> ConditionalUpdateResult:
    """Do the ensemble's method of this name, under its lock."""
    if not labels.is_container(index):
        raise TypeError("index must be a sample's 'index' entry, or what a routed write returned")
    if (version_key is None) != (version is None):
        raise ValueError("version_key and version must be provided together")
    if not roster.needs.generations:
        raise RuntimeError(
            "Conditional updates need generations: give the members writers with "
            "track_generations=True"
        )
    address = labels.address_of(index)
    shape = address.ids.shape
    ids, slots, inner = labels.flat(address)

    def per_record(name: Any, value: Any) -> torch.Tensor:
        value = torch.as_tensor(value)
        if value.is_nested and value.size(0) == len(ids):
            return value
        if value.shape[: len(shape)] != shape and value.shape[:1] != ids.shape:
            raise ValueError(f"{name!r} has shape {list(value.shape)}, but index has {list(shape)}")
        lead = len(shape) if value.shape[: len(shape)] == shape else 1
        return value if lead == 1 else value.reshape(len(ids), *value.shape[lead:])

    entries = patch.items(True, True) if isinstance(patch, TensorDictBase) else patch.items()
    values = {key: per_record(key, value) for key, value in entries}
    generation = per_record("generation", generation)
    versions = None
    if isinstance(version, torch.Tensor) and version.numel() > 1:
        versions = per_record("version", version)

    def prepare(member: Member, rows: Any) -> Pending[ConditionalUpdateResult]:
        own = {key: take_rows(value, rows) for key, value in values.items()}
        place = member.buffer.storage, labels.own_index(member, slots[rows]), generation[rows]
        offered = version if versions is None else versions[rows]
        with member.blamed():
            return check_patch(*place, own, version_key, offered, require_newer, add_keys).prepare()

    routes = [(m, rows) for m, rows in labels.route(roster, ids, inner) if m is not None]
    steps = [Step(functools.partial(prepare, m, rows), id(m.buffer.storage)) for m, rows in routes]
    with Held([member.buffer.storage for member, _ in routes]):
        results = carry_out(steps)
    updated, rejected = (torch.zeros(len(ids), dtype=torch.bool) for _ in range(2))
    for (_, rows), result in zip(routes, results, strict=True):
        updated[rows] = result.updated
        if result.version_rejected is not None:
            rejected[rows] = result.version_rejected
    return ConditionalUpdateResult(
        updated=updated.reshape(shape),
        version_rejected=None if version_key is None else rejected.reshape(shape),
        batch_size=shape,
    )


def end_streams(
    buffers: Sequence[BufferParts], end_key: Any, terminated_key: Any, truncated_key: Any
) -> None:
    """Flag the newest row of every buffer, or of none. Their locks are held."""
    end = as_path(end_key)
    terminated, truncated = (
        None if k is None else as_path(k) for k in (terminated_key, truncated_key)
    )
    given = [path for path in (end, terminated, truncated) if path is not None]
    if len(set(given)) != len(given):
        raise ValueError("the end, terminated and truncated keys must be distinct")
    edits = []
    for buffer in buffers:
        storage = buffer.storage
        flat = isinstance(storage, TensorStorage) and storage.ndim == 1
        if not (flat and isinstance(buffer.writer, RoundRobinWriter)):
            raise RuntimeError(
                "end_streams requires one-dimensional tensor storages and round-robin writers"
            )
        _check_sampler(buffer.sampler, storage, end)
        if len(storage):
            last = torch.tensor([(storage.journal.header[CURSOR] - 1) % len(storage)])
            flags = _flags(storage.get(last), end, terminated, truncated)
            edits.append(Step(functools.partial(storage.prepare_edit, flags, last), id(storage)))
    with atomic:
        carry_out(edits)
        end_episodes([buffer.storage for buffer in buffers])  # For samplers that go by ids.


def _check_sampler(sampler: Sampler, storage: Storage, end: Path) -> None:
    """Refuse a slice sampler that goes by another flag, or by ids that differ."""
    if not sampler.draw_traits.slices:
        return
    ends = getattr(sampler, "end_keys", None) or [getattr(sampler, "end_key", None)]
    if end not in [as_path(key) for key in ends]:
        raise RuntimeError(f"end_streams requires slice samplers whose end_key is {end}")
    if (key := getattr(sampler, "given_traj_key", None)) is not None and len(storage):
        ids = one_per_row(storage, as_path(key))(np.arange(len(storage)))
        if (ids != ids[0]).any():
            raise RuntimeError(
                "with a traj_key, end_streams needs the same trajectory id in all of a member's "
                "rows: a restarted producer may use its ids again"
            )


def _flags(row: Any, end: Path, terminated: Path | None, truncated: Path | None) -> dict[Path, Any]:
    done = row[end]
    if done.dtype is not torch.bool:
        raise TypeError(f"end_streams requires a boolean end_key, got {done.dtype}")
    flags = {end: torch.ones_like(done)}
    if truncated is not None and row.get(truncated, None) is not None:
        natural = None if terminated is None else row.get(terminated, None)
        flags[truncated] = row[truncated] | ~(done if natural is None else done | natural)
    return flags
