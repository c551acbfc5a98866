"""The buffer made of other buffers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, Self, Unpack, cast, overload
from urllib.parse import quote

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.arena import ArraySpec, Part
from tensorreplay.arena.locks import Held
from tensorreplay.arena.part import Arguments
from tensorreplay.arena.signatures import takes_options
from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.conditional import ConditionalUpdateResult
from tensorreplay.buffers.options import Batch, Int
from tensorreplay.buffers.parts import SAMPLED_ROWS, BufferParts, Collate
from tensorreplay.buffers.prefetch import Prefetcher
from tensorreplay.buffers.transforms import Transform, Transforms
from tensorreplay.buffers.write_back import Values
from tensorreplay.checks import positive_int
from tensorreplay.ensemble import access, curation, labels, scales, write_back, writing
from tensorreplay.ensemble.adapters import Adapter
from tensorreplay.ensemble.contract import Padding, checked_fill
from tensorreplay.ensemble.dense import KEYS
from tensorreplay.ensemble.members import (
    ID,
    Member,
    Roster,
    as_member,
    options_of,
    seated,
)
from tensorreplay.ensemble.options import (
    AnyBuffer,
    EnsembleOptions,
    MixOptions,
    Sampled,
    Shares,
    SubsetOptions,
)
from tensorreplay.ensemble.parts import UNROUTED, StorageEnsemble, WriterEnsemble, members_of
from tensorreplay.ensemble.priorities import update_priorities
from tensorreplay.ensemble.reading import EnsemblePort, EnsembleReads, Request
from tensorreplay.ensemble.sampler import SamplerEnsemble, checked_labels
from tensorreplay.ensemble.writing import routed_rows, write_routed
from tensorreplay.errors import warn
from tensorreplay.interrupts import atomic
from tensorreplay.schema import Path, as_key
from tensorreplay.schema.batches import pinned
from tensorreplay.storages.labels import DONE
from tensorreplay.views.names import by_name
from tensorreplay.views.normalize import Normalize

_REMADE = frozenset(
    {"storages", "samplers", "writers", "p", "schedule", "temperature"}
    | {"transforms", "collate_fns", "adapters"}
)
"""Arguments that a checkpoint takes from the ensemble as it is, not as it was made."""
_OF_A_MIX = ("sample_from_all", "num_buffer_sampled", "comparable_weights", "lazy")
"""Arguments that a subset with another mix does not inherit."""
REFUSED = (
    *("set_", "set_at_", "update_", "write_all", "mark_update"),
    *("query", "export", "read_all_in_order", "register_save_hook", "register_load_hook"),
    *("resize", "drawable_index", "draw_counts", "latest"),
)
"""The methods of a buffer that are about its own rows, of which an ensemble has none."""


class ReplayBufferEnsemble(ReplayBuffer[Batch]):
    """One batch from several buffers, which may differ in keys and shapes.

    Give either the member buffers, or `storages`, `samplers` and `writers`. Rows pass through
    their member's own transforms and its entry in `transforms`, then the batch through `transform`.

    Args:
        mix: "parts" draws a member for each of `num_buffer_sampled` equal parts, or takes each
            once with `sample_from_all`, and stacks them as [parts, rows]. The others give a flat
            batch. "exact" gives each member its share of every batch; "priority" draws as one big
            prioritized buffer would; "epoch" serves every row of every member once per epoch.
        p: The members' weights, as a sequence or by name; or "size", or "sampleable".
        temperature: Shares go by weight ** (1 / temperature).
        schedule: (step, weights) pairs in place of `p`. A step is one batch.
        on_short: Whether to "raise" for or "skip" a member that cannot serve its rows.
        min_rows: A member with fewer rows counts as short.
        comparable_weights: Puts all members' importance weights on one scale, as "exact" does by
            default. With "union" they also undo the shares, as if all rows were one buffer.
        names: The members' names, for `rb[name]`, `p`, statistics and errors.
        lazy: Stacks parts lazily even if they agree.
        dense: Pads unlike parts into a dense batch with the "union" (True) or the "intersection"
            of their keys: see `dense_batch`. "strict" refuses them. A flat batch is always dense,
            by default the union, with a warning if that pads anything.
        fill: The padding of some keys, in place of zeros.
        adapters: An `Adapter` or None for each member: its renaming, statistics and image size.
        pad_to: The last dimension of some keys, with masks under "present". The batch is dense.
        views: Views for every member's rows, after its own. So is a `sample_unit`.
        routing_key: Lets `add` and `extend` send each row to the member that this key names.
        routing_dim: Lets `extend` send each entry along this dimension to one member.
        priority_key: Where samples hold new priorities; by default, each member's own key.

    >>> members = [TensorDictReplayBuffer(storage=LazyTensorStorage(8)) for _ in range(2)]
    >>> rb = ReplayBufferEnsemble(*members, sample_from_all=True)
    >>> _ = rb[0].extend(TensorDict(pixels=torch.zeros(8, 3), batch_size=[8]))
    >>> _ = rb[1].extend(TensorDict(state=torch.zeros(8, 5), batch_size=[8]))
    >>> sample = rb.sample(4)
    >>> sample["index", "buffer_ids"].tolist(), sample[1]["state"].shape
    ([[0, 0], [1, 1]], torch.Size([2, 5]))
    >>> ReplayBufferEnsemble(*members, mix="exact", p=[1, 3]).sample(4)["index", "buffer_ids"]
    tensor([0, 1, 1, 1])
    """

    _storage: StorageEnsemble
    _sampler: SamplerEnsemble
    _writer: WriterEnsemble
    _fill: Mapping[Path, Any] = MappingProxyType({})
    _widths: Mapping[str, int] = MappingProxyType({})
    _caches = ("_padded_keys",)

    @takes_options(SamplerEnsemble.__init__, ReplayBuffer.__init__)
    def __init__(
        self,
        *rbs: ReplayBuffer[Batch] | Sampled,
        storages: StorageEnsemble | None = None,
        samplers: SamplerEnsemble | None = None,
        writers: WriterEnsemble | None = None,
        transforms: Sequence[Transform | None] | None = None,
        collate_fns: Sequence[Collate | None] | None = None,
        lazy: bool = False,
        dense: bool | str = False,
        fill: Mapping[Any, Any] | None = None,
        adapters: Sequence[Adapter | None] | None = None,
        pad_to: Mapping[Any, int] | None = None,
        routing_key: Any = None,
        routing_dim: int | None = None,
        priority_key: Any = None,
        **options: Unpack[EnsembleOptions],
    ) -> None:
        kwargs: dict[str, Any] = dict(options)
        mixing = {name: kwargs.pop(name) for name in options if name in MixOptions.__annotations__}
        if rbs and not (storages is None and samplers is None and writers is None):
            raise RuntimeError("give either buffers, or storages, samplers and writers, not both")
        if samplers is not None and (given := _given(mixing)):
            raise ValueError(f"with samplers=, give {', '.join(given)} to the SamplerEnsemble")
        if routing_key is not None and routing_dim is not None:
            raise ValueError("routing_key and routing_dim are mutually exclusive")
        if routing_dim is not None and type(routing_dim) is not int:
            raise TypeError(f"routing_dim must be an integer, got {routing_dim!r}")
        for name in ("dim_extend", "consume_after_n_samples"):
            if kwargs.get(name):
                raise ValueError(f"an ensemble has no rows of its own: give {name} to its members")
        if kwargs.get("rate_limiter") is not None:
            raise ValueError("an ensemble cannot be rate-limited: its members are written apart")
        rbs = rbs if storages is None else _members_from(storages, samplers, writers)
        buffers, collate_fn = (
            members_of(ReplayBuffer, [*map(as_member, rbs)]),
            kwargs.get("collate_fn"),
        )
        if samplers is None:
            samplers = SamplerEnsemble(*(rb.sampler for rb in buffers), **mixing)
        if storages is None:
            own = [rb.transform for rb in buffers]
            storages = StorageEnsemble(*(rb.storage for rb in buffers), transforms=own)
        if writers is None:
            writers = WriterEnsemble(*(rb.writer for rb in buffers))
        widths = by_name("pad_to", pad_to).items()
        self._widths = {name: positive_int(f"pad_to[{name!r}]", width) for name, width in widths}
        dense = dense or bool(self._widths)
        self._lazy, self._dense = _checked_layout(lazy, dense, samplers.mix, collate_fn)
        self._fill = checked_fill(fill)
        if fill and not self._dense and (samplers.mix == "parts" or collate_fn is not None):
            raise ValueError("fill is for dense batches: pass dense=True, or a mix that is flat")
        self.routing_key, self.routing_dim = as_key(routing_key), routing_dim
        self.priority_key = as_key(priority_key)
        members = seated(buffers, samplers.arguments()["names"], transforms, collate_fns, adapters)
        self._seat(members, [(number, 0, 0) for number in range(len(members))])
        self._arena.counters("next_id", 1)[0] = len(members)
        if kwargs.pop("count_draws", False):
            self.count_draws = True
        super().__init__(storage=storages, sampler=samplers, writer=writers, **kwargs)
        declared = (each.adapter for each in members if each.adapter)
        unused = any(each.statistics or each.exempt for each in declared)
        if unused and not any(isinstance(view, Normalize) for view in self._views):
            warn("An adapter has statistics or exempt, but the ensemble's views lack a Normalize.")

    # Planning.

    def _seat(self, members: list[Member], lines: Any) -> None:
        self._members = members
        self._arena.allocate({"roster": ArraySpec((len(members), 3), torch.int64)})
        self._arena.array("roster")[:] = lines

    def _parts(self) -> dict[str, Part]:
        members = {f"member{place}": each.buffer for place, each in enumerate(self._members)}
        adapters = {  # By name, as a load may find the members in another order.
            f"adapter_{place if each.name is None else quote(repr(each.name), '')}": each.adapter
            for place, each in enumerate(self._members)
            if each.adapter
        }
        return {**members, **adapters, **super()._parts()}

    @property
    def _own_port(self) -> EnsemblePort:  # type: ignore[override]
        """The port, made again first if a member has changed."""
        port: EnsemblePort | None = vars(self).get("_own_port")
        if port is None:
            raise AttributeError("_own_port")  # For `delayed_init` to make it.
        if port.outdated or (port.roster.waiting and any(map(len, port.roster.waiting))):
            with self._storage.mutex:
                self._replan()
        return vars(self)["_own_port"]

    @property
    def _roster(self) -> Roster:
        return self._own_port.roster

    def _make_port(self, parts: BufferParts, prefetcher: Prefetcher | None) -> EnsemblePort:
        roster = Roster(self._members, self._arena, parts.views, bool(self._widths))
        sampler = self._sampler
        sampler.member_labels = labels = [member.label for member in self._members]
        self._writer.member_ids = [member.id for member in self._members]
        storages, samplers, writers, _, transforms = zip(
            *(p.parts[:5] for p in roster.ports), strict=True
        )
        held = (
            *self._storage.member_storages,
            *sampler.member_samplers,
            *self._writer.member_writers,
        )
        if list(map(id, held)) != list(map(id, (*storages, *samplers, *writers))):
            sampler.mixer.admit(samplers, labels)
            self._storage.reseat(storages, transforms)
            sampler.reseat(samplers, labels)
            self._writer.reseat(writers)
            kept = {key: value for key, value in self._arguments[1].items() if key not in _REMADE}
            self._arguments = ((), kept)  # So that nothing keeps a former member alive.
        warned = vars(self).setdefault("_padded_keys", set())
        asked = Padding(self._dense, self._fill, warned, self._widths)
        reads = EnsembleReads(parts, roster, self._lazy, asked)
        return EnsemblePort(self, reads, prefetcher, roster)

    def _swap(self, **new: Any) -> Any:
        """Take an ensemble of parts, and give each member its own of them."""
        name, given = next(iter(new.items()))
        kind = {
            "_storage": StorageEnsemble,
            "_sampler": SamplerEnsemble,
            "_writer": WriterEnsemble,
        }[name]
        if not isinstance(given, kind) or len(given) != len(self):
            raise TypeError(
                f"an ensemble's set{name} takes a {kind.__name__} of {len(self)}, got {given!r}. "
                f"For one member, use rb[i].set{name}."
            )
        with atomic, contextlib.ExitStack() as undo:
            for place, buffer in enumerate(self._rbs):
                if (old := getattr(buffer, name)) is not given[place]:
                    setattr(buffer, name, given[place])
                    undo.callback(setattr, buffer, name, old)
            old = super()._swap(**new)
            undo.pop_all()
        return old

    def _recipe(self) -> Arguments:
        kwargs = {key: value for key, value in super()._recipe()[1].items() if key not in _REMADE}
        kwargs.update(options_of(self._members))
        if type(self._sampler) is SamplerEnsemble:
            return self._rbs, {**kwargs, **self._sampler.arguments()}
        parts = {"storages": self._storage, "samplers": self._sampler, "writers": self._writer}
        return (), {**kwargs, **parts}

    def _chains(self) -> list[Transforms]:
        return [self._transform, *(member.transform for member in self._members)]

    def _member_names(self) -> list[str | None]:
        return [member.name for member in self._members]

    def _rearranged(self, state: Any, order: list[int | None]) -> Any:
        """A transform's state is under its chain, where the first is the ensemble's own."""
        chains = {"0": "0"} | {
            str(1 + was): str(1 + at) for at, was in enumerate(order) if was is not None
        }
        keys = {key: key.partition(".") for key in state["transforms"]}
        moved = {
            f"{chains[c]}.{at}": state["transforms"][k]
            for k, (c, _, at) in keys.items()
            if c in chains
        }
        return {**state, "transforms": moved}

    # Members.

    @property
    def _rbs(self) -> tuple[ReplayBuffer, ...]:
        return tuple(member.buffer for member in self._members)

    @property
    def members(self) -> dict[str | int, AnyBuffer]:
        """The members in order, each under its name, or under its id if it has none."""
        return {member.label: cast(AnyBuffer, member.buffer) for member in self._roster.members}

    def id_of(self, member: str | int) -> int:
        """Return the number that stands for a member in `buffer_ids`."""
        return self._members[self._roster.place_of(member)].id

    def add_member(
        self,
        buffer: ReplayBuffer | Sampled,
        *,
        name: str | None = None,
        weight: float | None = None,
        transform: Transform | None = None,
        collate_fn: Collate | None = None,
        adapter: Adapter | None = None,
    ) -> int:
        """Add a last member, and return its id.

        `weight` is in the units that `p` was given in, and by default the mean of the others.
        """
        self._check_changeable()
        buffer, sampler, roster = as_member(buffer), self._sampler, self._roster
        if any(part is self for _, part in buffer._walk()):
            raise ValueError("an ensemble cannot be a member of itself")
        with self._storage.mutex, atomic:
            (member,) = seated([buffer], [name], [transform], [collate_fn], [adapter])
            member.id = roster.next_id[0]
            members = [*self._members, member]
            checked_labels([each.name for each in members], len(members))
            sampler.mixer.admit([buffer.sampler], [member.label])
            seat = member.within(self._views, roster.adapted or bool(adapter))
            with member.blamed():
                inner = member.port.roster and member.port.roster.within(self._views)
                for leaf in inner.leaves() if inner else [seat]:
                    leaf.port.parts_within(leaf.views)
            if weight is not None:
                sampler.refuse_weights("weight")
            sampler.member_weights.append(weight, member.label)
            roster.next_id[0] += 1
            if self._rng is not None:
                buffer.set_rng(self._rng)
            buffer.count_draws |= self.count_draws
            self._reseat(members, np.vstack([self._arena.array("roster"), [member.id, 0, 0]]))
        return member.id

    def remove_member(self, member: str | int) -> ReplayBuffer:
        """Take out a member, by name or id, and return it. The others keep their ids."""
        self._check_changeable()
        with self._storage.mutex, atomic:
            gone = self._members[self._roster.place_of(member)]
            kept = [place for place, each in enumerate(self._members) if each is not gone]
            if not kept:
                raise ValueError("an ensemble needs at least one member")
            self._sampler.member_weights.take(self._sampler.member_weights, kept)
            self._reseat(
                [self._members[place] for place in kept], self._arena.array("roster")[kept]
            )
        self._queue_batches(())
        return gone.buffer

    def _check_changeable(self) -> None:
        if self.shared and not self._storage.take_back():
            raise RuntimeError(
                "the members of a shared ensemble are fixed, as other processes use it"
            )

    def _reseat(self, members: list[Member], lines: np.ndarray) -> None:
        self._seat(members, lines)
        self._sampler.mixer.resize(len(members))
        self._replan()
        if not (self._own_port.parts.counts[SAMPLED_ROWS] or self._sampler._first_settings):
            self._sampler.note_settings()

    @overload
    def __getitem__(self, index: Int | str) -> AnyBuffer: ...

    @overload
    def __getitem__(self, index: slice | list[int] | list[str]) -> ReplayBufferEnsemble[Batch]: ...

    @overload
    def __getitem__(self, index: Any) -> Any: ...

    def __getitem__(self, index: Any) -> Any:
        """Return a member by id or name, an ensemble of several, or with two indices their rows.

        One-dimensional `rb[ids, index]` reads `index` from each of `ids`, as stored. A sample's
        `index` entry, or its [parts, rows] metadata, reads the rows as the sample showed them.
        """
        return access.read(self._own_port, index, self._of_places)

    def set_rng(self, generator: torch.Generator | None) -> None:
        super().set_rng(generator)
        for member in self._members:
            member.buffer.set_rng(generator)

    # Writing.

    def add(self, data: Any) -> Any:
        """Write one row to the member under its `routing_key`, and return its metadata."""
        if self.routing_dim is not None:
            raise RuntimeError("with a routing_dim, write with extend()")
        data = routed_rows(self._own_port, data, False)
        if data.ndim:
            raise ValueError(f"add() takes one row, got the batch size {list(data.batch_size)}")
        written = self.extend(data.unsqueeze(0))
        return written[0] if len(written) else written

    def extend(self, data: Any, *, update_priority: bool | None = None) -> Any:
        """Send each row to its member, and return the rows' `buffer_ids` and `index`.

        All members check their rows before any writes, so a refused write changes none.
        A dict has one batch dimension, or with a `routing_dim` two: members and steps.
        """
        return write_routed(self._own_port, data, update_priority)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(UNROUTED)

    def update(self, sample: Any, values: Values) -> ConditionalUpdateResult:
        """Write `values` to a sample's rows, as a member's own method does: in all, or in none.

        Where a dense sample padded a key, a member gets only the part that it has, if any.
        """
        with self._storage.mutex:
            return write_back.update(self._roster, sample, values)

    def update_if_present(
        self,
        *,
        index: TensorDictBase,
        generation: torch.Tensor,
        patch: Mapping[Any, torch.Tensor] | TensorDictBase,
        version_key: Any = None,
        version: int | torch.Tensor | None = None,
        require_newer: bool = False,
        add_keys: bool = False,
    ) -> ConditionalUpdateResult:
        """Patch the rows at a sample's `index`, or a routed write's, that are still stored.

        It works as a member's own method does. A patch that one member refuses changes none.
        """
        with self._storage.mutex:
            rule = version_key, version, require_newer, add_keys
            return writing.update_if_present(self._roster, index, generation, patch, *rule)

    def end_streams(
        self,
        *,
        end_key: Any = ("next", "done"),
        terminated_key: Any = ("next", "terminated"),
        truncated_key: Any = ("next", "truncated"),
    ) -> None:
        """End the episode that each member is recording, so that no slice joins it to the next.

        Its last row gets `end_key`, and `truncated_key` unless it had ended already.
        """
        leaves = [leaf.port.parts for leaf in self._roster.leaves()]
        with Held([self._storage]):
            writing.end_streams(leaves, end_key, terminated_key, truncated_key)

    def empty(self, empty_write_count: bool = True) -> None:
        """Empty every member, or none if one holds a dataset that refuses."""
        leaves = self._roster.leaves()
        with Held([self._storage]), atomic:
            for leaf in leaves:
                leaf.port.refuse_if_subset("empty")
                leaf.buffer.writer.check_writable()
                leaf.buffer.storage.begin_write()
            for buffer in self._rbs:
                buffer.empty(empty_write_count)
            self._sampler._empty()

    # Priorities.

    @property
    def dropped_updates(self) -> int:
        """How many priority updates came too late: the row was overwritten, or its member left."""
        roster = self._roster
        return roster.orphans[0] + sum(leaf.buffer.dropped_updates for leaf in roster.leaves())

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priorities of a sample's rows from the priority key."""
        self.update_priority(data)

    def update_priority(self, index: Any, priority: Any = None) -> None:
        """Set priorities in the members that have any: all of them, or none.

        `index` is a sample, its info, its parts, its `index` entry, or a pair (buffer_ids, index).
        With the first three, updates for rows that have been overwritten since are dropped, and
        `priority` defaults to the priority key.
        """
        roster, pooled = self._roster, self._sampler.mix == "priority"
        with Held([self._storage]) if pooled else self._storage.mutex:
            update_priorities(roster, index, priority, self.priority_key)
            if pooled:
                self._sampler.sources_over(self._storage).pool_highest()

    # Reading.

    @property
    def p(self) -> Any:
        """The members' weights, as `sampler.p`. Setting them ends any schedule."""
        return self._sampler.p

    @p.setter
    def p(self, value: Shares | None) -> None:
        self._sampler.p = value

    def sample_parts(self, batch_size: Int | None = None) -> dict[str | int, Batch]:
        """Draw a batch, and return each drawn member's rows on their own, with nothing padded.

        The ensemble's `transform` runs on each. `update_priority` takes one part, or all.
        """
        port = self._own_port
        port.gate.refuse_if_closed()
        read = port.own_reads.read(self._size_of(batch_size), Request(apart=True), True)
        grouped: dict[str | int, list[Any]] = {}
        for number, part in zip(read.ids, port.assembly.labelled_parts(read), strict=True):
            grouped.setdefault(port.roster.label_of(number), []).append(part)
        parts = {
            label: self._transform(own[0] if len(own) == 1 else port.assembly.chained(own))
            for label, own in grouped.items()
        }
        return pinned(parts) if self._pin_memory else parts

    def split(self, sample: TensorDictBase) -> dict[str | int, TensorDictBase]:
        """Return each member's rows of a sample, less the keys and the padding that it lacks."""
        return access.split(self._roster, sample, self._sampler.mix == "parts")

    def normalize(self, key: Any, value: torch.Tensor, member: str | int) -> torch.Tensor:
        """Return a member's values of one key, such as a live observation, as a batch has them.

        They are normalised, resized and padded. The key is the batch's, after any renaming.
        """
        roster, padding = self._roster, self._own_port.assembly.contract.padding
        seat = roster.members[roster.place_of(member)]
        return scales.normalize(seat, padding, key, torch.as_tensor(value))

    def invert(self, key: Any, value: torch.Tensor, member: Any) -> torch.Tensor:
        """Return a policy's values of one key on a member's own scale, and in its own width.

        With a sample in place of a name or an id, each row goes by its member, and padding is 0.
        """
        roster, padding = self._roster, self._own_port.assembly.contract.padding
        if labels.is_container(member):
            return scales.invert_rows(roster, padding, key, torch.as_tensor(value), member)
        seat = roster.members[roster.place_of(member)]
        return scales.invert(seat, padding, key, torch.as_tensor(value))

    def stats(self) -> dict[str, int | float | bool]:
        """Return sizes and counters for logging, summed over the members."""
        found = super().stats()
        if self.initialized:
            own = [leaf.buffer.stats() for leaf in self._roster.leaves()]
            for key in ("size", "storage_size", "sampleable_size", "write_count", "capacity"):
                found[key] = sum(each[key] for each in own)
            found["utilization"] = found["storage_size"] / found["capacity"]
        return {**found, "num_buffers": len(self._members)}

    def member_stats(self) -> dict[str | int, dict[str, int | float]]:
        """Return each member's size and counters, and the `share` of a batch that it can expect."""
        return curation.member_stats(self._own_port)

    @property
    def count_draws(self) -> bool:
        """Whether every member counts its rows' draws. Setting it sets that of all."""
        return all(buffer.count_draws for buffer in self._rbs)

    @count_draws.setter
    def count_draws(self, wanted: bool) -> None:
        for buffer in self._rbs:
            buffer.count_draws = wanted

    def diagnostics(self) -> dict[str, int | float]:
        """Return numbers for a logger: of the whole, and under `members/<name>/` of each member."""
        return curation.diagnostics(self._own_port)

    def evaluation_sample(
        self,
        batch_size: Int | None = None,
        return_info: bool = False,
        *,
        generator: torch.Generator | None = None,
        p: Shares | None = None,
    ) -> Any:
        """Return a batch without moving any schedule, epoch, counter or training random stream.

        `p` gives the members other weights for this one batch.
        """
        with self._storage.mutex:
            reads = self._own_port.evaluation_reads(self._evaluation_stream(generator), p)
        drawn = reads.sample_aside(self._size_of(batch_size))
        return drawn if return_info else drawn[0]

    # Choosing rows.

    def remove(self, index: Any) -> int:
        """Remove rows from their members, and return how many that is.

        `index` is a sample or some of its rows, its info, its parts, or a pair (buffer_ids, index).
        """
        return curation.remove(self._own_port, index)

    @takes_options(__init__)
    def subset(self, where: Any, **options: Unpack[SubsetOptions]) -> Self:
        """Return an ensemble like this one, of a subset of each member.

        `where` is one predicate, or a dict from members to what their own `subset` takes. A member
        that it leaves out stays whole. `options` replace the ensemble's arguments, and with a
        `sampler` each subset gets one like it.
        """
        rest, own = curation.divided(options)
        return self._of_buffers(curation.subsets(self._roster, where, own), rest)

    @takes_options(__init__)
    def split_episodes(  # type: ignore[override]
        self,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        end_key: Any = DONE,
        traj_key: Any = None,
        **options: Unpack[SubsetOptions],
    ) -> list[Self]:
        """Split every member, and return an ensemble like this one for each side."""
        sides, (rest, own) = [], curation.divided(options)
        for member in self._roster.members:
            with member.blamed():
                split = member.buffer.split_episodes
                sides.append(split(fractions, seed=seed, end_key=end_key, traj_key=traj_key, **own))
        return [self._of_buffers(buffers, rest) for buffers in zip(*sides, strict=True)]

    def _of_buffers(self, buffers: Sequence[ReplayBuffer], options: dict[str, Any]) -> Any:
        """Return an ensemble like this one, with these in its members' places."""
        kept = {"routing_key": self.routing_key, "routing_dim": self.routing_dim}
        kept |= {"prefetch": self._prefetch, "pin_memory": self._pin_memory}
        kept["shared"] = self.shared and not self._storage.is_lent
        like = self._of_places(range(len(buffers)), buffers, kept | options)
        like._arena.array("roster")[:, ID] = [member.id for member in self._members]
        like._arena.array("next_id")[:] = self._arena.array("next_id")
        like._bind()
        return like

    def _of_places(
        self,
        places: Sequence[int],
        buffers: Sequence[ReplayBuffer] = (),
        options: Mapping[str, Any] = MappingProxyType({}),
    ) -> ReplayBufferEnsemble:
        members = [self._members[place] for place in places]
        arguments: dict[str, Any] = self._shared_arguments() | {
            "collate_fn": self._collate_fn,
            "generator": self._rng,
            "lazy": self._lazy,
            "priority_key": self.priority_key,
            "pad_to": self._widths or None,
            **options_of(members),
            **self._sampler.arguments_for(list(places)),
        }
        if options.get("mix", self._sampler.mix) != self._sampler.mix:
            arguments = {key: value for key, value in arguments.items() if key not in _OF_A_MIX}
        like = ReplayBufferEnsemble(
            *(buffers or [m.buffer for m in members]), **(arguments | {**options})
        )
        sampler = cast(SamplerEnsemble, like.sampler)
        weighted = sampler.mixer.weighted and not sampler.sample_from_all
        if weighted and not options.keys() & {"p", "schedule"}:
            sampler.take_weights(self._sampler, places)
            sampler.temperature = options.get("temperature", sampler.temperature)
        return like

    def _shared_arguments(self) -> dict[str, Any]:
        """Return those that say what a batch looks like, in any class of ensemble."""
        return {
            "transform": self._transform or None,
            "batch_size": self._batch_size,
            "dense": self._dense or False,
            "fill": dict(self._fill) or None,
            "views": self._views,
        }

    def __repr__(self) -> str:
        count = len(self._members)
        lines = [f"{member.label!r}: {member.buffer!r}," for member in self._members[:8]]
        lines += [f"... and {count - 8} more,"] if count > 8 else []
        lines += [f"sampler={self._sampler!r},", f"batch_size={self._batch_size},"]
        lines += [f"transform={self._transform!r},"] if self._transform else []
        return f"{type(self).__name__}(\n    " + "\n".join(lines).replace("\n", "\n    ") + "\n)"


def _refusal(name: str) -> Callable[..., NoReturn]:
    @functools.wraps(getattr(ReplayBuffer, name), assigned=("__name__",), updated=())
    def refuse(self: ReplayBufferEnsemble, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"an ensemble has no rows of its own: call {name} on each member, as in rb[i].{name}"
        )

    refuse.__doc__ = "Refuse: call this on a member."
    return refuse


for _name in REFUSED:
    setattr(ReplayBufferEnsemble, _name, _refusal(_name))


def _given(mixing: dict[str, Any]) -> list[str]:
    """Return the names of the arguments that are not at their defaults."""
    usual = SamplerEnsemble.__init__.__kwdefaults__ or {}
    return [
        name
        for name, value in mixing.items()
        if value is not usual[name] and (usual[name] is None or value != usual[name])
    ]


def _checked_layout(lazy: bool, dense: Any, mix: str, collate_fn: Any) -> tuple[bool, str | None]:
    if dense not in (False, True, None, *KEYS):
        raise ValueError(f"dense must be True, False or one of {list(KEYS)}, got {dense!r}")
    if lazy and (dense or mix != "parts"):
        raise ValueError("lazy=True needs mix='parts' and no dense; or use sample_parts()")
    if collate_fn is not None and (lazy or dense):
        raise ValueError("a collate_fn joins the parts itself, so lazy and dense cannot be given")
    return bool(lazy), "union" if dense is True else dense or None


def _members_from(
    storages: StorageEnsemble, samplers: SamplerEnsemble | None, writers: WriterEnsemble | None
) -> tuple[ReplayBuffer, ...]:
    for name, parts in (("samplers", samplers), ("writers", writers)):
        if parts is not None and len(parts) != len(storages):
            raise ValueError(f"got {len(parts)} {name} for {len(storages)} storages")
    return tuple(
        ReplayBuffer(
            storage=storage,
            sampler=None if samplers is None else samplers[number],
            writer=None if writers is None else writers[number],
            transform=storages.member_transforms[number],
        )
        for number, storage in enumerate(storages.member_storages)
    )
