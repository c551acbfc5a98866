"""An ensemble's members: who they are, and how they join and leave."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Part
from tensorreplay.arena.locks import Held
from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.transforms import Transform, Transforms
from tensorreplay.ensemble.members import Member, as_member
from tensorreplay.ensemble.parts import StorageEnsemble, WriterEnsemble
from tensorreplay.ensemble.sampler import SamplerEnsemble, checked_labels
from tensorreplay.samplers import PrioritizedSampler

Collate = Callable[[Any], Any]
ID, PARTS, ROWS = range(3)
"""The columns of the roster, which has one line per member: its id, and what it has served."""
_REMADE = frozenset(
    {"storages", "samplers", "writers", "transforms", "collate_fns", "p", "schedule", "temperature"}
)
"""Arguments that a checkpoint takes from the ensemble as it is, not as it was made."""


class Membership(ReplayBuffer):
    """Part of `ReplayBufferEnsemble`. Inside it, a member is known by its place in `_members`."""

    _storage: StorageEnsemble
    _sampler: SamplerEnsemble
    _writer: WriterEnsemble
    _members: list[Member]
    _caches: ClassVar[tuple[str, ...]] = ("_roster", "_places", "_next_id", "_needs")

    def _seat(self, members: list[Member], lines: Any) -> None:
        self._members = members
        self._arena.allocate({"roster": ArraySpec((len(members), 3), torch.int64)})
        self._arena.array("roster")[:] = lines

    def _bind(self) -> None:
        super()._bind()
        roster = self._arena.array("roster")
        self._roster = roster.data
        self._next_id = self._arena.counters("next_id", 1)
        self._places: dict[str | int, int] = {}
        for place, member in enumerate(self._members):
            member.id = self._roster[place, ID]
            self._places[member.id] = self._places[member.label] = place
        self._needs: Needs | None = None
        if self._pending is None:
            self._sampler._labels = [member.label for member in self._members]

    def _parts(self) -> dict[str, Part]:
        members = {f"member{place}": each.buffer for place, each in enumerate(self._members)}
        return {**members, **super()._parts()}

    @property
    def _rbs(self) -> tuple[ReplayBuffer, ...]:
        return tuple(member.buffer for member in self._members)

    def _leaves(self) -> list[ReplayBuffer]:
        """Return each buffer that holds rows once, however deeply it is nested."""
        found = {}
        for buffer in self._rbs:
            for leaf in buffer._leaves() if isinstance(buffer, Membership) else (buffer,):
                found[id(leaf)] = leaf
        return list(found.values())

    def _count_parts(self, places: Sequence[int], counts: Sequence[int]) -> None:
        roster = self._roster
        for place, count in zip(places, counts, strict=True):
            roster[place, PARTS] += 1
            roster[place, ROWS] += count

    @property
    def members(self) -> dict[str | int, ReplayBuffer]:
        """The members in order, each under its name, or under its id if it has none."""
        return {member.label: member.buffer for member in self._members}

    def id_of(self, member: str | int) -> int:
        """Return the number that stands for a member in `buffer_ids`."""
        return self._members[self._place_of(member)].id

    def _place_of(self, member: Any) -> int:
        """Return the place of a name or an id. A negative number counts from the last member."""
        if not isinstance(member, str):
            member = operator.index(member)
            if -len(self._members) <= member < 0:
                return int(member + len(self._members))
        if member not in self._places:
            error = KeyError if isinstance(member, str) else IndexError
            raise error(f"the ensemble has no member {member!r}; they are {list(self.members)}")
        return self._places[member]

    def add_member(
        self,
        buffer: ReplayBuffer,
        *,
        name: str | None = None,
        weight: float | None = None,
        transform: Transform | None = None,
        collate_fn: Collate | None = None,
    ) -> int:
        """Add a last member, and return its id.

        `weight` is in the units that `p` was given in, and by default the mean of the others.
        """
        self._check_changeable()
        buffer, sampler = as_member(buffer), self._sampler
        if any(part is self for _, part in buffer._walk()):
            raise ValueError("an ensemble cannot be a member of itself")
        with self._storage._lock:
            member = Member(buffer, name, Transforms(transform), collate_fn, self._next_id[0])
            members = [*self._members, member]
            checked_labels([each.name for each in members], len(members))
            sampler._mix.admit([buffer._sampler], [member.label])
            if weight is not None:
                sampler._refuse_weights("weight")
            sampler._weights.append(weight, member.label)
            self._next_id[0] += 1
            if self._rng is not None:
                buffer.set_rng(self._rng)
            self._reseat(members, np.vstack([self._arena.array("roster"), [member.id, 0, 0]]))
        return member.id

    def remove_member(self, member: str | int) -> ReplayBuffer:
        """Take out a member, by name or id, and return it. The others keep their ids."""
        self._check_changeable()
        with self._storage._lock:
            gone = self._members[self._place_of(member)]
            kept = [place for place, each in enumerate(self._members) if each is not gone]
            if not kept:
                raise ValueError("an ensemble needs at least one member")
            self._sampler._weights.take(self._sampler._weights, kept)
            self._reseat(
                [self._members[place] for place in kept], self._arena.array("roster")[kept]
            )
        if self._prefetcher is not None:
            self._prefetcher.refill((), ())
        return gone.buffer

    def _check_changeable(self) -> None:
        if self.shared:
            raise RuntimeError(
                "the members of a shared ensemble are fixed, as other processes use it"
            )

    def _reseat(self, members: list[Member], lines: np.ndarray) -> None:
        self._seat(members, lines)
        self._sampler._mix.resize(len(members))
        self._rewire()

    def _rewire(self) -> None:
        """Make the three ensembles of parts match the members."""
        members, buffers = self._members, self._rbs
        self._storage._replace([rb._storage for rb in buffers], [rb._transform for rb in buffers])
        self._sampler._replace([rb._sampler for rb in buffers], [each.label for each in members])
        self._writer._replace([rb._writer for rb in buffers])
        prefetcher = self._prefetcher
        self._bind()
        self._prefetcher = prefetcher
        kept = {key: value for key, value in self._arguments[1].items() if key not in _REMADE}
        self._arguments = ((), kept)  # So that nothing keeps a former member alive.

    def _recipe(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kwargs = {key: value for key, value in super()._recipe()[1].items() if key not in _REMADE}
        kwargs.update(self._member_options(self._members))
        if type(self._sampler) is SamplerEnsemble:
            return self._rbs, {**kwargs, **self._sampler._settings()}
        parts = {"storages": self._storage, "samplers": self._sampler, "writers": self._writer}
        return (), {**kwargs, **parts}

    def _chains(self) -> list[Transforms]:
        return [self._transform, *(member.transform for member in self._members)]

    @staticmethod
    def _member_options(members: Sequence[Member]) -> dict[str, Any]:
        given: dict[str, list[Any]] = {
            "transforms": [member.transform or None for member in members],
            "collate_fns": [member.collate_fn for member in members],
        }
        return {key: values if any(values) else None for key, values in given.items()}

    def _follow(self, places: Iterable[int] | None = None) -> bool:
        """Catch up with members that have swapped a part, and tell whether any had."""
        members, samplers = self._members, self._sampler._samplers
        storages, writers = self._storage._storages, self._writer._writers
        for place in range(len(members)) if places is None else places:
            buffer = members[place].buffer
            if (
                buffer._sampler is not samplers[place]
                or buffer._storage is not storages[place]
                or buffer._writer is not writers[place]
            ):
                self._sampler._mix.admit([rb._sampler for rb in self._rbs], list(self.members))
                self._rewire()
                return True
        return False

    def _all_held(self) -> Held:
        """Return a context that holds every member's lock. The caller holds the ensemble's."""
        self._follow()
        return Held(self._storage._storages)

    def _needed(self) -> Needs:
        """Return the metadata that every row must carry, because some member's rows do."""
        if self._needs is None:
            self._needs = Needs(self._rbs)
        return self._needs.now() if self._needs.depth else self._needs

    def set_rng(self, generator: torch.Generator | None) -> None:
        super().set_rng(generator)
        for member in self._members:
            member.buffer.set_rng(generator)


class Needs:
    """What the metadata of a sample from some buffers holds."""

    def __init__(self, buffers: Sequence[ReplayBuffer]) -> None:
        self._nested = [rb for rb in buffers if isinstance(rb, Membership)]
        plain = [rb for rb in buffers if not isinstance(rb, Membership)]
        self._own = (
            any(isinstance(rb._sampler, PrioritizedSampler) for rb in plain),
            any(rb._sampler._needs_generations or rb._writer.tracks_generations for rb in plain),
            max((rb._storage.ndim for rb in plain), default=1),
        )
        self.weights, self.generations, self.width = self._own
        """`width` is the most coordinates that a row's index has."""
        self.depth = int(bool(self._nested))
        """How many levels of ensembles lie below."""
        self.plain = not (self.weights or self.generations or self.depth) and self.width == 1
        """Whether a member's id and a slot are all there is to say of a row."""

    def now(self) -> Needs:
        """Take in the nested ensembles, whose members may have changed."""
        inner = [rb._needed() for rb in self._nested]
        self.weights = self._own[0] or any(each.weights for each in inner)
        self.generations = self._own[1] or any(each.generations for each in inner)
        self.width = max(self._own[2], *(each.width for each in inner))
        self.depth = 1 + max(each.depth for each in inner)
        return self
