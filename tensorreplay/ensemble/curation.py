"""Removal, subsets and diagnostics for an ensemble, which passes each on to its members."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch

from tensorreplay import interrupts
from tensorreplay.arena.locks import Held
from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.parts import SAMPLED_ROWS
from tensorreplay.buffers.port import Port
from tensorreplay.buffers.selection import named_slots, sampled_slots
from tensorreplay.buffers.subsets import fresh_like
from tensorreplay.buffers.watching import Figures
from tensorreplay.ensemble import labels
from tensorreplay.ensemble.members import PARTS, ROWS, Member, Roster
from tensorreplay.ensemble.priorities import is_parts
from tensorreplay.ensemble.sampler import SamplerEnsemble
from tensorreplay.ensemble.weights import Sources
from tensorreplay.samplers import Sampler
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages.labels import GENERATION


def remove(port: Port, rows: Any) -> int:
    """Do an ensemble's `remove`: in every member, or in none."""
    with Held([port.parts.storage]):
        found = list(_named(port.roster, rows))
        with interrupts.atomic:
            return sum(member.buffer.storage.journal.remove(slots) for member, slots in found)


def _named(roster: Roster, rows: Any) -> Iterator[tuple[Member, np.ndarray]]:
    if is_parts(rows):
        for part in rows.values() if isinstance(rows, Mapping) else rows:
            yield from _named(roster, part)
        return
    for piece, _ in labels.pieces(rows, None):
        address = labels.address_of(piece)
        ids, index, inner = labels.flat(address)
        if not labels.is_container(piece) and len(ids) and min(ids.min(), index.min()) < 0:
            raise IndexError("an id or an index is negative, and so names no row")
        sampled = get_entry(piece, GENERATION) if labels.is_container(piece) else None
        for member, at in labels.route(roster, ids, inner):
            if member is not None:
                own = torch.from_numpy(labels.own_index(member, index[at]))
                with member.blamed():
                    if labels.is_container(piece):
                        then = None if sampled is None else sampled.reshape(-1)[at]
                        yield member, sampled_slots(member.buffer.storage, own, then)
                    else:
                        yield member, named_slots(member.port.parts, own)


def divided(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a subset's options for the ensemble, and for its members, which get the `sampler`."""
    rest = dict(options)
    given = rest.pop("sampler", None)
    given = functools.partial(fresh_like, given) if isinstance(given, Sampler) else given
    return rest, {} if given is None else {"sampler": given}


def subsets(roster: Roster, where: Any, options: dict[str, Any]) -> list[ReplayBuffer]:
    """Return each member's subset: by one predicate, or by its own entry if it has one."""
    if callable(where):
        where = {member.label: where for member in roster.members}
    elif not isinstance(where, dict):
        raise TypeError(
            "an ensemble's subset takes a predicate, or a dict from members to their own rows"
        )
    chosen, found = {roster.place_of(member): rows for member, rows in where.items()}, []
    for place, member in enumerate(roster.members):
        with member.blamed():
            whole = member.buffer
            found.append(whole.subset(chosen[place], **options) if place in chosen else whole)
    return found


def member_stats(port: Port) -> dict[str | int, dict[str, int | float]]:
    """Return each member's counters, by its label."""
    found: dict[str | int, dict[str, int | float]] = {}
    members, lines = port.roster.members, port.roster.lines
    with Held([port.parts.storage]):
        sources, shares = _shares(port)
        for place, member in enumerate(members):
            mass = sources.mass(place)
            found[member.label] = {
                "id": member.id,
                "share": shares[place],
                "times_drawn": lines[place, PARTS],
                "rows_sampled": lines[place, ROWS],
                "dropped_updates": member.buffer.dropped_updates,
                **({} if mass is None else {"priority_mass": mass.total}),
            }
    for member in members:  # Unlocked, as a member's prefetcher is locked before its storage.
        own = member.buffer.stats()
        found[member.label] |= {key: own[key] for key in ("size", "capacity", "write_count")}
    return found


def _shares(port: Port) -> tuple[Sources, list[float]]:
    """Return an ensemble's sources, and the part of a batch that each can expect."""
    sampler = cast(SamplerEnsemble, port.parts.sampler)
    sources = sampler.sources_over(port.parts.storage)
    return sources, sampler.mixer.shares(sources, port.buffer.batch_size or sources.unit()).tolist()


def diagnostics(port: Port) -> dict[str, int | float]:
    """Return the figures of the whole, and under `members/<label>/` those of each member."""
    with Held([port.parts.storage]):
        return _figures(port)[1]


def _figures(port: Port) -> tuple[Figures, dict[str, int | float]]:
    sampler, roster = port.parts.sampler, port.roster
    if not isinstance(sampler, SamplerEnsemble):
        figures = port.parts.figures()
        return figures, figures.flat()
    shares = _shares(port)[1]
    own = [_figures(each) for each in roster.ports]
    rows = collections.Counter[int]()
    for ids, counts in sampler.recent:
        for number, count in zip(ids, counts, strict=True):
            rows[number] += count
    latest = [  # A member remembers its own latest draws, however long ago those were.
        figures._replace(
            ages=np.resize(figures.ages[::-1], rows[member.id] * bool(len(figures.ages)))
        )
        for member, (figures, _) in zip(roster.members, own, strict=True)
    ]
    whole = Figures.mixed(latest, shares, port.parts.counts[SAMPLED_ROWS])
    found = whole.flat()
    for member, share, (_, flat) in zip(roster.members, shares, own, strict=True):
        found |= {f"members/{member.label}/{k}": v for k, v in {**flat, "share": share}.items()}
    return whole, found
