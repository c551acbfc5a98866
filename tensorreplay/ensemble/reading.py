"""How an ensemble reads a batch: plan, draw and copy under the locks; transform and join after."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.arena import RandomStream
from tensorreplay.arena.locks import Held
from tensorreplay.buffers.keyed import KeyedReads, makes_keys, metadata_of, needs_of
from tensorreplay.buffers.parts import BufferParts
from tensorreplay.buffers.port import Port
from tensorreplay.buffers.prefetch import Claim, Prefetcher, Ticks
from tensorreplay.buffers.reads import WORTH_A_THREAD, ReadPlan, Reads, Sample
from tensorreplay.checks import is_overridden
from tensorreplay.ensemble import labels
from tensorreplay.ensemble.assembly import Assembly, InnerRows, OwnRows, Read
from tensorreplay.ensemble.contract import Contract, Padding
from tensorreplay.ensemble.direct import Direct, Directory, read_at_once, read_in_turn
from tensorreplay.ensemble.fitting import Fitter, has_fitting_views
from tensorreplay.ensemble.labels import BUFFER_IDS, Labels
from tensorreplay.ensemble.members import PARTS, ROWS, Member, Needs, Roster
from tensorreplay.ensemble.mixes import Plan, plan_drawn, plan_rows
from tensorreplay.ensemble.sampler import SamplerEnsemble
from tensorreplay.interrupts import interruptible
from tensorreplay.journal import CLOCK
from tensorreplay.samplers.base import Info
from tensorreplay.schema.batches import join_rows, pinned, take_rows
from tensorreplay.schema.padding import beside
from tensorreplay.schema.private_api import is_tensordict
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import DONE, GENERATION, INDEX, RESERVED, WEIGHT
from tensorreplay.storages.picking import Keys
from tensorreplay.views.normalize import Normalize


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
_FITTED_AHEAD = 16 * WORTH_A_THREAD
"""Bytes in a batch of unlike members from which a thread makes up for the general path."""
Copy = Callable[..., tuple[np.ndarray, np.ndarray, list[Any]]]
"""`read_at_once`, or what stands for it with unlike members."""


class EnsembleReads(Reads):
    """An ensemble's read plan, over those of its members."""

    def __init__(
        self,
        parts: BufferParts,
        roster: Roster,
        lazy: bool,
        padding: Padding,
        aside: bool = False,
        keys: Keys | None = None,
    ) -> None:
        """With `aside`, `parts` are for evaluation, and so are the plans of the members.

        With `keys`, the members' rows have no others, unless the ensemble's own code gets them.
        """
        keys = None if parts.transforms.reads or parts.collate_fn else keys
        assert isinstance(parts.sampler, SamplerEnsemble)
        self.parts, self._roster, self._aside = parts, roster, aside
        self._storage, self._sampler = parts.storage, parts.sampler
        stream = parts.sampler.random_stream
        self.plans: list[Any] = []
        """A `ReadPlan` for each member that holds rows, and an `EnsembleReads` for any other."""
        for member, port, inner in zip(roster.members, roster.ports, roster.inner, strict=True):
            with member.blamed():
                self.plans.append(_plan_of(member, port, inner, stream if aside else None, keys))
        contract, members = Contract(padding, roster, keys is None), roster.members
        self.assembly = Assembly(parts, lazy, contract)
        copied = [
            None if m.fit and m.fit.adapts else p for m, p in zip(members, self.plans, strict=True)
        ]
        self._directory = Directory(copied, [member.id for member in members], stream)
        self._fitter: Fitter | None = None
        if roster.adapted or any(map(has_fitting_views, self.plans)):
            example_of = functools.partial(_example_of, roster, keys) if roster.adapted else None
            self._fitter = Fitter(members, self.plans, contract, stream, example_of)
        given = (v for leaf in roster.leaves() for v in leaf.views if isinstance(v, Normalize))
        self._needs_lock = parts.storage.is_shared and any(view.has_own for view in given)
        """Whether views read statistics under the ensemble's lock, which a thread may not take."""
        self._own_plans = not is_overridden(parts.sampler, "sample")
        self._plain = roster.needs == Needs(False, False, 1, 0)
        """Whether a member's id and a slot are all there is to say of a row."""

    def planned_for(
        self, roster: Roster, evaluation: BufferParts | None, keys: Keys | None = None
    ) -> EnsembleReads:
        """Return this plan with an outer ensemble's views, for evaluation, or for some keys."""
        if roster is self._roster and evaluation is None and keys is None:
            return self
        lazy, padding = self.assembly.lazy, self.assembly.contract.padding
        return EnsembleReads(
            evaluation or self.parts, roster, lazy, padding, bool(evaluation), keys
        )

    def all_parts(self) -> Iterator[BufferParts]:
        """Yield the parts of this ensemble and of every buffer below it, as they are read here."""
        yield self.parts
        for member, plan in zip(self._roster.members, self.plans, strict=True):
            if isinstance(plan, EnsembleReads):
                yield plan.parts._replace(transforms=member.transform)
                yield from plan.all_parts()
            else:
                yield plan.parts

    @property
    def runs_users_code(self) -> bool:
        return super().runs_users_code or any(plan.runs_users_code for plan in self.plans)

    def sample(self, size: int, counted: bool = True) -> Sample:
        return self._result(self.read(size, _USUAL, counted))

    def claim(self, size: int, ahead: bool) -> Claim:
        read = self.read(size, Request(ahead=ahead and not self._needs_lock))
        return Claim(
            functools.partial(self._result, read),
            read.labels.shape.numel(),
            read.storages,
            self.holding(read.labels.index),
        )

    def holding(self, index: Any, ticks: Ticks | None = None) -> Callable[[], bool]:
        storages = (leaf.buffer.storage for leaf in self._roster.leaves())
        ticks = ticks or {id(storage): storage.journal.header[CLOCK] for storage in storages}
        return functools.partial(self._still_holds, index, ticks)

    def _still_holds(self, index: Any, ticks: dict[int, int]) -> bool:
        ids, slots, inner = labels.flat(labels.address_of(index))
        return all(
            member is not None
            and not (member.views and member.buffer.storage.journal.removed is not None)
            and member.port.own_reads.still_holds(
                torch.from_numpy(labels.own_index(member, slots[rows])),
                ticks.get(id(member.buffer.storage), -1),
            )
            for member, rows in labels.route(self._roster, ids, inner)
        )

    def _result(self, read: Read) -> Sample:
        result = self.assembly.assembled(read), read.labels.as_info()
        return pinned(result) if self.parts.pin_memory else result

    def can_sample(self, size: int) -> bool:
        with Held(self._storage.member_storages):
            return super().can_sample(size)

    def rows_in(self, info: Any) -> int:
        return info.batch_size.numel()

    def without_info(self, batch: Any) -> Any:
        keys = [key for leaf in self._roster.leaves() for key in leaf.port.parts.added_keys]
        keys += [key for leaf in self._roster.leaves() for v in leaf.views for key in v.added_keys]
        return (
            batch.exclude(WEIGHT, GENERATION, *keys, inplace=True)
            if is_tensordict(batch)
            else batch
        )

    def read(self, size: int, request: Request, counted: bool = False) -> Read:
        """Draw and copy a batch's rows."""
        storages, sampler = self._storage.member_storages, self._sampler
        with self._storage.mutex:
            if not self._directory.surveyed:
                self._roster.require_keys()
                with Held(storages):
                    self._directory.survey()
            weighted = self._roster.needs.weights
            comparable = weighted and (request.comparable or sampler.comparable_weights)
            waiting, planned = self._roster.waiting, sampler.mixer.weighted and self._own_plans
            if comparable or self._fitter or waiting or not planned:
                with Held(storages):
                    if any(map(len, waiting)):  # They came since the ensemble looked.
                        aside = self.parts if self._aside else None
                        reads = self.planned_for(self._roster.anew(), aside)
                        return reads.read(size, request, counted)
                    request = request._replace(comparable=comparable)
                    read = self._carry_out(self._plan(size, request), request)
            else:  # Only the members that are drawn are visited, however many there are.
                plan = self._plan(size, request)
                with Held(map(storages.__getitem__, plan.places)):
                    read = self._carry_out(plan, request)
            if counted:
                self.count(sum(read.counts))
        return read

    def _plan(self, size: int, request: Request) -> Plan:
        sampler = self._sampler
        sources = sampler.sources_over(self._storage)
        if request.picks is not None:
            return plan_rows(sources.stored(), request.picks.numpy())
        if not self._own_plans:
            return plan_drawn(sources, *sampler.sample(self._storage, size))
        plan = sampler.mixer.plan(sources, size, request.nested)
        if not request.comparable or plan.shares is None:
            return plan
        counts = dict(zip(plan.places, plan.counts, strict=True))
        scales, top = sources.scales(plan.shares, counts, request.comparable == "union")
        return plan._replace(scales=[scales[place] / (top or 1.0) for place in plan.places])

    def _carry_out(self, plan: Plan, request: Request) -> Read:
        """Draw and copy. The locks of the members in the plan are held."""
        sampler, places = self._sampler, plan.places
        sources = sampler.sources_over(self._storage)
        storages = [sources.storages[place] for place in places]
        stacked = sampler.mix == "parts" and not request.nested
        padded = not request.apart and (self.assembly.dense or not stacked)
        copy: Copy = read_at_once
        if padded and self._fitter and not self.parts.collate_fn:
            directs, copy, examples = self._fitter.look_up(places), self._fitter.read, None
            heavy = request.ahead and self._fitter.row_bytes * sum(plan.counts) > _FITTED_AHEAD
            together = direct = None not in directs and not heavy
        else:
            directs = self._directory.look_up(places)
            examples = self._directory.examples(directs) if padded else None
            direct = None not in directs
            if direct and request.ahead:
                direct = directs[0].columns.row_bytes * sum(plan.counts) < WORTH_A_THREAD
            together = (
                direct
                and not (request.apart or self.assembly.lazy or self.parts.collate_fn or examples)
                and len({each.form for each in directs}) == 1
            )
        plain = direct and self._plain and not (request.generations or plan.picks)
        if plain and all([each.uniform for each in directs]):
            read = self._read_uniform(plan, storages, directs, stacked, together, copy)
            self._settle(plan, read)
        else:
            if plan.picks is None:
                sources.require(places, plan.counts)
            directs = directs if direct else []
            read = self._read_each(plan, storages, request, stacked, together, directs, copy)
        if self._fitter and copy is not read_at_once and not read.together:
            examples = self._fitter.examples(read.ids)
        read.examples = examples
        return read

    def _settle(self, plan: Plan, read: Read) -> None:
        """Count a draw, before any code of the user's can fail or be interrupted on its rows."""
        sampler = self._sampler
        if self._own_plans:
            sampler.mixer.commit(sampler.sources_over(self._storage), plan)
        sampler.recent.append((read.ids, read.counts))
        lines, plans = self._roster.lines, self.plans
        for place, count in () if self._aside else zip(plan.places, read.counts, strict=True):
            lines[place, PARTS] += 1
            lines[place, ROWS] += count
            plans[place].count(count)

    def _read_uniform(
        self,
        plan: Plan,
        storages: list[Storage],
        directs: list[Direct],
        stacked: bool,
        together: bool,
        copy: Copy,
    ) -> Read:
        """Let one draw from the ensemble's own stream stand for those of all members."""
        sampler, counts, lengths = self._sampler, plan.counts, list(map(len, storages))
        if min(lengths) < sampler.min_rows:
            sampler.sources_over(self._storage).require(plan.places, counts)
        ids = [self._roster.members[place].id for place in plan.places]
        lead = (len(counts), counts[0]) if stacked else (sum(counts),)
        owners, slots, copies = copy(
            sampler.random_stream.seed(), ids, directs, counts, lengths, lead if together else None
        )
        at = 0
        for place, count in () if self._aside else zip(plan.places, counts, strict=True):
            self.plans[place].parts.watch.see(slots[at : (at := at + count)])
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
        copy: Copy,
    ) -> Read:
        """Have each member draw for itself. With `directs`, their rows need only be copied."""
        needs, members = self._roster.needs, [self._roster.members[at] for at in plan.places]
        readers, generations = (
            [self.plans[at] for at in plan.places],
            request.generations or needs.generations,
        )
        inner = Request(True, False, request.ahead, generations, request.comparable)
        draws = []
        for part, (member, reader) in enumerate(zip(members, readers, strict=True)):
            try:
                draws.append(_draw(reader, plan, part, inner))
            except Exception as error:
                member.blame(error)
                raise
        own = [
            draw.labels if isinstance(draw, Read) else Labels.of_draw(draw, reader.traits.dims)
            for reader, draw in zip(readers, draws, strict=True)
        ]
        ids = [member.id for member in members]
        joined, counts = labels.joined(ids, own, needs, plan.scales, stacked)
        read = Read(ids, counts, storages, joined)
        self._settle(plan, read)
        if not directs or any(part.rest.keys() - joined.rest.keys() for part in own):
            read.pending = list(
                map(functools.partial(_pending, request.ahead), members, readers, draws)
            )
            for draw in draws:
                read.storages += draw.storages if isinstance(draw, Read) else ()
            return read
        lengths, lead = list(map(len, storages)), tuple(joined.shape) if together else None
        if needs.width == 1 and all([each.source for each in directs]):
            chosen = joined.index[INDEX].numpy()
            read.copies = copy(chosen, ids, directs, counts, lengths, lead)[2]
        else:
            pairs = zip(storages, own, strict=True)
            slots = [
                storage.grid.slots_of(part.index[INDEX]).contiguous() for storage, part in pairs
            ]
            if copy is read_at_once:
                read.copies = read_in_turn(slots, directs, lengths, lead)
            else:
                read.copies = copy(torch.cat(slots).numpy(), ids, directs, counts, lengths, lead)[2]
        read.together = together
        return read


class EnsemblePort(Port):
    """Its ensemble plans again at its next use once this is `outdated`."""

    outdated = False
    roster: Roster
    own_reads: EnsembleReads

    def __init__(
        self, buffer: Any, reads: EnsembleReads, prefetcher: Prefetcher | None, roster: Roster
    ) -> None:
        super().__init__(buffer, reads.parts, prefetcher, reads)
        self.roster, self.assembly = roster, reads.assembly
        for port in roster.ports:
            port.dependents.add(self)
            self.outdated |= port.expired

    def evaluation_reads(self, stream: RandomStream, p: Any = None) -> Reads:
        """With `p`, the members have those weights in place of theirs."""
        parts = self.parts.for_evaluation(stream)
        if p is not None:
            assert isinstance(self.parts.sampler, SamplerEnsemble)
            parts = parts._replace(sampler=self.parts.sampler.for_evaluation(stream, p))
        return self.own_reads.planned_for(self.roster, parts)

    def _plan_keyed(self, keys: Keys) -> KeyedReads:
        every, users = list(self.own_reads.all_parts()), self.reads is not self.own_reads
        leaves = [parts for parts in every if not parts.storage.member_storages]
        kept = {(key,) for key in RESERVED}.union(
            *(metadata_of(parts._replace(labelled=True)) for parts in leaves),
            *(parts.rules.kept_with(keys) for parts in leaves if parts.rules),
        )
        # One member's rows give the stand-ins for what another's views add.
        views = [view for parts in leaves for view in parts.views]
        needs = needs_of(view for view in views if view.stand_ins)
        wanted = None if users or needs is None else keys | kept | needs
        renamed = any(leaf.fit and leaf.fit.adapts for leaf in self.roster.leaves())
        made = users or renamed or any(map(makes_keys, every))
        reads = self.reads if users else self.own_reads.planned_for(self.roster, None, wanted)
        kept |= self.assembly.contract.flags.keys()
        kept |= beside(keys | kept)
        if any(map(makes_keys, every[1:])):  # Any key may come from a member that is not drawn.
            kept |= keys
        return KeyedReads(reads, keys, kept, leaves, exact=not (made or views), made=made)

    def outdate(self) -> None:
        self.outdated = True
        for dependent in list(self.dependents):
            dependent.outdate()


def _plan_of(
    member: Member,
    port: Port,
    inner: Roster | None,
    evaluation: RandomStream | None,
    keys: Keys | None,
) -> Reads:
    if inner is None:
        keys = member.fit.wanted(keys) if keys and member.fit else keys
        return port.plan_within(member.collate_fn, member.transform, member.views, evaluation, keys)
    assert isinstance(port, EnsemblePort)
    parts = None if evaluation is None else port.parts.for_evaluation(evaluation)
    return port.own_reads.planned_for(inner, parts, None if member.transform.reads else keys)


def _example_of(roster: Roster, keys: Keys | None, place: int) -> Any:
    """Return a few of a member's rows, or None, by a plan that changes nothing."""
    member, stream = roster.members[place], RandomStream()
    stream.generator = torch.Generator()
    plan = _plan_of(member, roster.ports[place], roster.inner[place], stream, keys)
    size = plan.parts.sampler.draw_traits.unit
    if not isinstance(plan, ReadPlan) or not plan.can_sample(size):
        return None
    with interruptible():
        return plan.sample_aside(size)[0]


def _draw(reader: ReadPlan | EnsembleReads, plan: Plan, part: int, request: Request) -> Info | Read:
    count, picks = plan.counts[part], plan.picks[part] if plan.picks else None
    if isinstance(reader, EnsembleReads):
        return reader.read(count, request._replace(picks=picks))
    if picks is not None:  # As if the member's sampler had chosen them.
        grid, said = reader.parts.storage.grid, plan.said[part] if plan.said else {}
        return reader.expand(grid.index_of(picks.to(grid.device)), said, request.generations)
    index, info = reader.draw_anchors(count)
    info[INDEX] = index
    if reader.rows_in(info) < count:
        info = _filled(reader, info, count)
    return reader.expand(info.pop(INDEX), info, request.generations)


class _JoinedSlices(dict[Any, Any]):
    """The metadata of several draws, which like that of one says where each slice begins."""

    firsts: np.ndarray


def _filled(reader: ReadPlan, info: Info, count: int) -> Info:
    """Draw on until there are `count` rows, although an epoch has ended or slices were short."""
    sampler = reader.parts.sampler
    traits = sampler.draw_traits
    while (missing := count - reader.rows_in(info)) > 0:
        whole = count if traits.fixed_count else -(-missing // traits.unit) * traits.unit
        index, more = reader.draw_anchors(whole)
        more[INDEX] = index
        if not (rows := reader.rows_in(more)):
            raise RuntimeError(f"{type(sampler).__name__} drew no rows")
        most = missing if traits.dims == 1 else missing // index[0].shape[1]
        firsts = [each.firsts for each in (info, more) if hasattr(each, "firsts")]
        info = join_rows([dict(info), take_rows({key: more[key] for key in info}, slice(most))])
        if firsts:
            info = _JoinedSlices(info)
            info.firsts = np.concatenate(firsts, axis=None)[: reader.rows_in(info)]
        if rows > missing and traits.dims == 1:  # The last slice was cut, so it ends here.
            for key in {getattr(sampler, "truncated_key", None), DONE} & info.keys():
                info[key][-1] = True
    return info


def _pending(ahead: bool, member: Member, reader: Any, draw: Info | Read) -> OwnRows | InnerRows:
    """Return a part whose rows are those of now: copied, or if `ahead`, set to be."""
    if isinstance(draw, Read):
        return InnerRows(member, reader.assembly, draw)
    if ahead:
        return OwnRows(member, reader, draw, reader.fetch_later(draw))
    with member.blamed():
        rows = reader.fetch(draw)
    return OwnRows(member, reader, draw, lambda: rows)
