"""How an ensemble reads a batch: plan, draw and copy under the locks; transform and join after."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay.arena.locks import Held
from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.prefetch import Ahead, defer
from tensorreplay.checks import is_overridden
from tensorreplay.ensemble import drawing, splitting
from tensorreplay.ensemble.assembly import Assembly, Read
from tensorreplay.ensemble.drawing import BUFFER_IDS, COMMON, IDS, SLOTS
from tensorreplay.ensemble.forms import Census, Form, form_of, gather_together
from tensorreplay.ensemble.members import Member
from tensorreplay.ensemble.membership import PARTS, ROWS
from tensorreplay.ensemble.mixes import Plan, plan_rows
from tensorreplay.samplers import RandomSampler
from tensorreplay.samplers.base import Info
from tensorreplay.storages.labels import INDEX

_WORTH_A_THREAD = 1 << 18
_DRAW = ReplayBuffer._draw


class Request(NamedTuple):
    """How a batch is wanted. An ensemble hands these down to the ensembles within it."""

    stacked: bool = False
    apart: bool = False
    """Whether the parts are wanted one by one."""
    ahead: bool = False
    """Whether large copies should wait for a prefetch thread."""
    generations: bool = False
    comparable: bool = False
    picks: torch.Tensor | None = None


class Reading(Assembly):
    """Part of `ReplayBufferEnsemble`."""

    _caches = ("_census", "_own_plans", "_usual")

    def _bind(self) -> None:
        super()._bind()
        self._census: Census | None = None
        if self._pending is None:
            self._own_plans = not is_overridden(self._sampler, "sample")
            self._usual = Request(stacked=self._sampler.mix == "parts")

    def _rows_in(self, info: Any) -> int:
        return info.batch_size.numel()  # type: ignore[no-any-return]

    def _sample(self, batch_size: int) -> tuple[Any, Any]:
        return self._result(self._read(batch_size, self._usual))

    def _draw_ahead(self, batch_size: int) -> Ahead:
        if is_overridden(self, "_sample"):
            return super()._draw_ahead(batch_size)
        read = self._read(batch_size, self._usual._replace(ahead=True))
        return Ahead(functools.partial(self._result, read), read.storages)

    def can_sample(self, batch_size: int | None = None) -> bool:
        with self._storage._lock:
            self._follow()
            with Held(self._storage._storages):
                return super().can_sample(batch_size)

    def _read(self, size: int, request: Request) -> Read:
        with self._storage._lock:
            sampler, needs = self._sampler, self._needed()
            comparable = needs.weights and (request.comparable or sampler.comparable_weights)
            if comparable or not sampler._mix.weighted or not self._own_plans:
                self._follow()
                with Held(self._storage._storages):
                    return self._carry_out(*self._plan(size, request, comparable))
            if sampler.on_short == "skip" or not sampler._weights.constant:
                self._follow()
            plan, request = self._plan(size, request, False)
            if self._follow(plan.places):
                return self._read(size, request)
            storages = self._storage._storages
            with Held([storages[place] for place in plan.places]):
                return self._carry_out(plan, request)

    def _plan(self, size: int, request: Request, comparable: bool) -> tuple[Plan, Request]:
        sampler = self._sampler
        sources = sampler._over(self._storage)
        if request.picks is not None:
            return plan_rows(sources.sizes(), request.picks.numpy()), request
        if not self._own_plans:
            return _plan_of(sampler.sample(self._storage, size), sources.storages), request
        plan = sampler._mix.plan(sources, size, request.stacked)
        if comparable and plan.shares is not None:
            ceilings = sources.ceilings(plan.shares)
            top = max(ceilings) or 1.0
            scales = [ceilings[place] / top for place in plan.places]
            return plan._replace(scales=scales), request._replace(comparable=True)
        return plan, request

    def _carry_out(self, plan: Plan, request: Request) -> Read:
        """Draw and copy. The locks of the members in the plan are held."""
        sources, needs = self._sampler._over(self._storage), self._needed()
        members = [self._members[place] for place in plan.places]
        storages = [member.buffer._storage for member in members]
        if plan.picks is None:
            sources.require(plan.places, plan.counts)
        forms, ids = list(map(form_of, members)), self._ids[plan.places]
        examples = self._examples(plan.places, forms, request)
        generations = request.generations or needs.generations
        nested: dict[int, Read] = {}
        infos: Sequence[Info] = ()
        if not (generations or plan.picks or needs.depth or needs.width > 1) and self._all_uniform(
            members
        ):
            counts = plan.counts
            info, slots = self._draw_together(ids, storages, counts, request.stacked)
        else:
            inner = request._replace(stacked=False, apart=False, generations=generations)
            infos = [self._draw_part(plan, part, inner, nested) for part in range(len(members))]
            if plan.extras:
                infos = [{**extra, **own} for extra, own in zip(plan.extras, infos, strict=True)]
            info, counts = drawing.joined_info(ids, infos, needs, plan.scales, request.stacked)
            slots = None
        if self._own_plans:
            self._sampler._mix.commit(sources, plan)
        roster = self._roster
        for place, count in zip(plan.places, counts, strict=True):
            roster[place, PARTS] += 1
            roster[place, ROWS] += count

        read = Read(members, storages, counts, info, infos, examples)
        stored = None not in forms
        if stored and request.ahead:
            stored = storages[0]._columns.row_bytes * sum(counts) < _WORTH_A_THREAD  # type: ignore[attr-defined]
        if stored and slots is None:
            pairs = zip(storages, infos, strict=True)
            slots = [storage._slots_of(own[INDEX]) for storage, own in pairs]
            slots = [rows[0] if type(rows) is tuple else rows for rows in slots]
            stored = all(rows.ndim == 1 and rows.is_contiguous() for rows in slots)
        if stored and slots is not None:
            read.unlike = forms.count(forms[0]) < len(forms)
            apart = request.apart or self._lazy or self._collate_fn is not None
            whole = all(key in COMMON or key in info for own in infos for key in own)
            if whole and not (read.unlike or apart or examples):
                read.batch = gather_together(storages, slots, tuple(info[IDS].shape))
            else:
                read.parts = [
                    storage._columns.gather(rows, (count,), len(storage))  # type: ignore[attr-defined]
                    for storage, rows, count in zip(storages, slots, counts, strict=True)
                ]
            return read
        if slots is not None and not infos:
            read.infos = infos = [{INDEX: rows} for rows in slots]
        read.nested = nested
        read.storages = [*storages, *(each for inner in nested.values() for each in inner.storages)]
        read.fetches = [
            None if part in nested else _fetch(member, infos[part], request.ahead)
            for part, member in enumerate(members)
        ]
        return read

    def _examples(self, places: list[int], forms: list[Form | None], request: Request) -> list[Any]:
        """Return a batch of no rows for each kind of member that a dense batch lacks this time."""
        if request.apart or (request.stacked and not self._dense) or len(places) == 0:
            return []
        census = self._census
        if census is None or not census.holds(places, forms):
            census = self._census = Census(self._members)
        return [example for form, example in census.examples.items() if form not in forms]

    def _all_uniform(self, members: Sequence[Member]) -> bool:
        """Tell whether one draw from the ensemble's own stream can stand for those of all parts."""
        generator = self._sampler._stream.generator
        for member in members:
            buffer = member.buffer
            sampler = buffer._sampler
            if (
                type(sampler) is not RandomSampler
                or sampler._stream.generator is not generator
                or buffer._views
                or type(buffer)._draw is not _DRAW
                or buffer._storage._slot_device.type != "cpu"
            ):
                return False
        return True

    def _draw_together(
        self, ids: np.ndarray, storages: Sequence[Any], counts: list[int], stacked: bool
    ) -> tuple[Info, Any]:
        both = np.array([ids, list(map(len, storages))]).repeat(counts, 1)
        rows = splitting.tickets(self._sampler._stream, both.shape[1]) % both[1]
        if stacked:
            index = torch.from_numpy(rows.reshape(len(counts), -1))
            return {
                IDS: torch.from_numpy(both[0].reshape(index.shape)),
                SLOTS: index,
            }, index.unbind(0)
        index = torch.from_numpy(rows)
        return {IDS: torch.from_numpy(both[0]), SLOTS: index}, index.split_with_sizes(counts)

    def _draw_part(self, plan: Plan, part: int, request: Request, nested: dict[int, Read]) -> Info:
        member, count = self._members[plan.places[part]], plan.counts[part]
        buffer, picks = member.buffer, plan.picks[part] if plan.picks else None
        try:
            if type(buffer._sampler) is not RandomSampler and isinstance(buffer, Reading):
                nested[part] = buffer._read(count, request._replace(picks=picks))
                return nested[part].info
            if picks is not None:
                return drawing.picked(buffer, picks, request.generations)
            return drawing.draw_exactly(buffer, count, request.generations)
        except Exception as error:
            member.blame(error)
            raise


def _fetch(member: Member, info: Info, ahead: bool) -> Callable[[], Any]:
    """Return a call that gives a part's rows as they are now."""
    buffer = member.buffer
    seen = member.transform.reads or member.collate_fn is not None
    fetch = functools.partial(buffer._fetch, info, True if seen else None)
    if ahead:
        return defer(buffer._storage, fetch)
    try:
        rows = fetch()
    except Exception as error:
        member.blame(error)
        raise
    return lambda: rows


def _plan_of(drawn: tuple[TensorDict, Any], storages: Sequence[Any]) -> Plan:
    """Return the plan that reads what a user's subclass of `SamplerEnsemble` drew."""
    index, info = drawn
    places, rows = index[BUFFER_IDS].tolist(), index[INDEX]
    if rows.ndim == 1:
        raise NotImplementedError("an override of SamplerEnsemble.sample needs mix='parts'")
    picks = []
    for place, line in zip(places, rows, strict=True):
        storage = storages[place]
        slots = storage._slots_of(line).reshape(-1).clone()
        if not ((slots >= 0) & (slots < len(storage))).all():
            raise IndexError(f"the sampler drew rows that member {place} does not have")
        picks.append(slots)
    extras = (
        [dict(line.items(True, True)) for line in info.unbind(0)]
        if getattr(info, "ndim", 0)
        else None
    )
    return Plan(places, list(map(len, picks)), picks=picks, extras=extras)
