"""How an ensemble reads a batch: plan, draw and copy under the locks; transform and join after."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from tensorreplay.arena.locks import Held
from tensorreplay.buffers.prefetch import Ahead, defer
from tensorreplay.buffers.reading import _WORTH_A_THREAD
from tensorreplay.checks import is_overridden
from tensorreplay.ensemble import drawing, labels
from tensorreplay.ensemble.assembly import Assembly, InnerRows, OwnRows, Read
from tensorreplay.ensemble.direct import Direct, Directory, read_at_once, read_in_turn
from tensorreplay.ensemble.labels import BUFFER_IDS, Labels
from tensorreplay.ensemble.members import Member
from tensorreplay.ensemble.plans import Plan, plan_drawn, plan_rows
from tensorreplay.samplers.base import Info
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import INDEX


class Request(NamedTuple):
    """How a batch is wanted. An ensemble hands these down to the ensembles within it."""

    nested: bool = False
    apart: bool = False
    """Whether the parts are wanted one by one."""
    ahead: bool = False
    """Whether large copies should wait for a prefetch thread."""
    generations: bool = False
    comparable: bool | str = False
    picks: torch.Tensor | None = None
    """The rows to read, counted through all members, if an outer ensemble has chosen them."""


_USUAL = Request()


class Reading(Assembly):
    """Part of `ReplayBufferEnsemble`."""

    _caches: ClassVar[tuple[str, ...]] = ("_directory", "_own_plans")

    def _bind(self) -> None:
        super()._bind()
        if self._pending is None:
            self._directory = Directory(self._members, self._sampler._stream)
            self._own_plans = not is_overridden(self._sampler, "sample")

    def _rows_in(self, info: Any) -> int:
        return info.batch_size.numel()

    def _sample(self, batch_size: int) -> tuple[Any, Any]:
        return self._result(self._read(batch_size, _USUAL))

    def _draw_ahead(self, batch_size: int) -> Ahead:
        if is_overridden(self, "_sample"):
            return super()._draw_ahead(batch_size)
        read = self._read(batch_size, Request(ahead=True))
        return Ahead(functools.partial(self._result, read), read.storages)

    def _may_sample(self, size: int) -> bool:
        with self._all_held():
            return super()._may_sample(size)

    def _read(self, size: int, request: Request) -> Read:
        with self._storage._lock:
            if not self._directory.surveyed:
                with self._all_held():
                    self._directory.survey()
            sampler, needs = self._sampler, self._needed()
            comparable = needs.weights and (request.comparable or sampler.comparable_weights)
            if comparable or not (sampler._mix.weighted and self._own_plans):
                with self._all_held():
                    request = request._replace(comparable=comparable)
                    return self._carry_out(self._plan(size, request), request)
            # Otherwise only the members that are drawn are visited, however many there are.
            if sampler.on_short == "skip" or not sampler._weights.constant:
                self._follow()
            plan = self._plan(size, request)
            if self._follow(plan.places):
                return self._read(size, request)
            with Held(map(self._storage._storages.__getitem__, plan.places)):
                return self._carry_out(plan, request)

    def _plan(self, size: int, request: Request) -> Plan:
        sampler = self._sampler
        sources = sampler._over(self._storage)
        if request.picks is not None:
            return plan_rows(sources.sizes(), request.picks.numpy())
        if not self._own_plans:
            return plan_drawn(sources, *sampler.sample(self._storage, size))
        plan = sampler._mix.plan(sources, size, request.nested)
        if not request.comparable or plan.shares is None:
            return plan
        ceilings = sources.ceilings(plan.shares, request.comparable == "union")
        top = max(ceilings) or 1.0
        return plan._replace(scales=[ceilings[place] / top for place in plan.places])

    def _carry_out(self, plan: Plan, request: Request) -> Read:
        """Draw and copy. The locks of the members in the plan are held."""
        sampler, places = self._sampler, plan.places
        sources, directs = sampler._over(self._storage), self._directory.look_up(places)
        storages = [sources.storages[place] for place in places]
        stacked = sampler.mix == "parts" and not request.nested
        padded = not request.apart and (self._dense or not stacked)
        examples = self._directory.examples(directs) if padded else ()

        direct = None not in directs
        if direct and request.ahead:
            direct = directs[0].columns.row_bytes * sum(plan.counts) < _WORTH_A_THREAD
        together = (
            direct
            and not (request.apart or self._lazy or self._collate_fn or examples)
            and len({each.form for each in directs}) == 1
        )
        plain = direct and self._needed().plain and not (request.generations or plan.picks)
        if plain and all([each.uniform for each in directs]):
            read = self._read_uniform(plan, storages, directs, stacked, together)
        else:
            if plan.picks is None:
                sources.require(places, plan.counts)
            directs = directs if direct else []
            read = self._read_each(plan, storages, request, stacked, together, directs)
        read.examples = examples
        if self._own_plans:
            sampler._mix.commit(sources, plan)
        self._count_parts(places, read.counts)
        return read

    def _read_uniform(
        self,
        plan: Plan,
        storages: list[Storage],
        directs: list[Direct],
        stacked: bool,
        together: bool,
    ) -> Read:
        """Let one draw from the ensemble's own stream stand for those of all members."""
        sampler, counts, lengths = self._sampler, plan.counts, list(map(len, storages))
        if min(lengths) < sampler.min_rows:
            sampler._over(self._storage).require(plan.places, counts)
        ids = [self._members[place].id for place in plan.places]
        lead = (len(counts), counts[0]) if stacked else (sum(counts),)
        owners, slots, copies = read_at_once(
            sampler._stream.seed(), ids, directs, counts, lengths, lead if together else None
        )
        index = {
            BUFFER_IDS: torch.from_numpy(owners.reshape(lead)),
            INDEX: torch.from_numpy(slots.reshape(lead)),
        }
        return Read(ids, counts, storages, Labels(index, {}), copies=copies, together=together)

    def _read_each(
        self,
        plan: Plan,
        storages: list[Storage],
        request: Request,
        stacked: bool,
        together: bool,
        directs: Sequence[Direct],
    ) -> Read:
        """Have each member draw for itself. With `directs`, their rows need only be copied."""
        needs, members = self._needed(), [self._members[place] for place in plan.places]
        generations = request.generations or needs.generations
        inner = Request(True, False, request.ahead, generations, request.comparable)
        draws = [_draw(member, plan, part, inner) for part, member in enumerate(members)]
        own = [
            draw.labels
            if isinstance(draw, Read)
            else Labels.of_draw(draw, member.buffer._sampler._batch_dims)
            for member, draw in zip(members, draws, strict=True)
        ]
        ids = [member.id for member in members]
        joined, counts = labels.joined(ids, own, needs, plan.scales, stacked)
        read = Read(ids, counts, storages, joined)
        if not directs or any(part.rest.keys() - joined.rest.keys() for part in own):
            read.pending = list(map(functools.partial(_pending, request.ahead), members, draws))
            for draw in draws:
                read.storages += draw.storages if isinstance(draw, Read) else ()
            return read
        lengths, lead = list(map(len, storages)), tuple(joined.shape) if together else None
        if needs.width == 1 and all([each.source for each in directs]):
            chosen = joined.index[INDEX].numpy()
            read.copies = read_at_once(chosen, ids, directs, counts, lengths, lead)[2]
        else:
            pairs = zip(storages, own, strict=True)
            slots = [storage._slots_of(part.index[INDEX]).contiguous() for storage, part in pairs]
            read.copies = read_in_turn(slots, directs, lengths, lead)
        read.together = together
        return read


def _draw(member: Member, plan: Plan, part: int, request: Request) -> Info | Read:
    buffer, count = member.buffer, plan.counts[part]
    picks = plan.picks[part] if plan.picks else None
    with member.blamed():
        if isinstance(buffer, Reading):
            return buffer._read(count, request._replace(picks=picks))
        if picks is None:
            return drawing.draw_exactly(buffer, count, request.generations)
        said = plan.said[part] if plan.said else {}
        return drawing.picked(buffer, picks, said, request.generations)


def _pending(ahead: bool, member: Member, draw: Info | Read) -> OwnRows | InnerRows:
    """Return a part whose rows are those of now: copied, or if `ahead`, set to be."""
    if isinstance(draw, Read):
        return InnerRows(member, draw)
    seen = member.transform.reads or member.collate_fn is not None
    fetch: Callable[[], Any] = functools.partial(member.buffer._fetch, draw, True if seen else None)
    if ahead:
        return OwnRows(member, draw, defer(member.buffer._storage, fetch))
    with member.blamed():
        rows = fetch()
    return OwnRows(member, draw, lambda: rows)
