"""Edits of stored rows that belong to several members: all of them, or none."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from tensorreplay.arena.locks import Held
from tensorreplay.buffers.conditional import ConditionalUpdateResult, check_patch
from tensorreplay.buffers.parts import BufferParts
from tensorreplay.ensemble import routing
from tensorreplay.ensemble.members import Member, Roster
from tensorreplay.journal import CURSOR
from tensorreplay.samplers import Sampler
from tensorreplay.schema import Path, as_path
from tensorreplay.storages import TensorStorage
from tensorreplay.transaction import Pending, Step, carry_out
from tensorreplay.writers import RoundRobinWriter


def update_if_present(
    roster: Roster,
    index: TensorDictBase,
    generation: torch.Tensor,
    patch: Mapping[Any, torch.Tensor] | TensorDictBase,
    version_key: Any,
    version: int | torch.Tensor | None,
    require_newer: bool,
) -> ConditionalUpdateResult:
    """Do the ensemble's method of this name, under its lock."""
    if not routing.is_container(index):
        raise TypeError("index must be a sample's 'index' entry, or what a routed write returned")
    if (version_key is None) != (version is None):
        raise ValueError("version_key and version must be provided together")
    if not roster.needs.generations:
        raise RuntimeError(
            "Conditional updates need generations: give the members writers with "
            "track_generations=True"
        )
    address = routing.address_of(index)
    shape = address.ids.shape
    ids, slots, inner = routing.flat(address)

    def per_record(name: Any, value: Any) -> torch.Tensor:
        value = torch.as_tensor(value)
        if value.shape[: len(shape)] != shape and value.shape[:1] != ids.shape:
            raise ValueError(f"{name!r} has shape {list(value.shape)}, but index has {list(shape)}")
        lead = len(shape) if value.shape[: len(shape)] == shape else 1
        return value.reshape(len(ids), *value.shape[lead:])

    entries = patch.items(True, True) if isinstance(patch, TensorDictBase) else patch.items()
    values = {key: per_record(key, value) for key, value in entries}
    generation = per_record("generation", generation)
    versions = None
    if isinstance(version, torch.Tensor) and version.numel() > 1:
        versions = per_record("version", version)

    def prepare(member: Member, rows: Any) -> Pending[ConditionalUpdateResult]:
        own = {key: value[rows] for key, value in values.items()}
        place = member.buffer.storage, routing.own_index(member, slots[rows]), generation[rows]
        offered = version if versions is None else versions[rows]
        with member.blamed():
            return check_patch(*place, own, version_key, offered, require_newer).prepare()

    routes = [(m, rows) for m, rows in routing.route(roster, ids, inner) if m is not None]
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
        _check_sampler(buffer.sampler, end)
        if len(storage):
            last = torch.tensor([(storage.journal.header[CURSOR] - 1) % len(storage)])
            flags = _flags(storage.get(last), end, terminated, truncated)
            edits.append(Step(functools.partial(storage.prepare_edit, flags, last), id(storage)))
    carry_out(edits)


def _check_sampler(sampler: Sampler, end: Path) -> None:
    """Refuse a slice sampler that would not see the flag."""
    if not sampler.draw_traits.slices:
        return
    ends = getattr(sampler, "end_keys", None) or [getattr(sampler, "end_key", None)]
    if end not in [as_path(key) for key in ends]:
        raise RuntimeError(f"end_streams requires slice samplers whose end_key is {end}")
    if getattr(sampler, "traj_key", None) is not None:
        raise RuntimeError(
            "end_streams requires slice samplers that go by their end_key, not by a traj_key: "
            "a restarted producer may use its trajectory ids again"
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
