"""An ensemble's members: what may be one, and how names, ids and ports lead to each."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorreplay import registry
from tensorreplay.arena import Arena
from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.parts import Collate
from tensorreplay.buffers.port import Port
from tensorreplay.buffers.transforms import Transform, Transforms
from tensorreplay.ensemble.adapters import Adapter, Fit
from tensorreplay.errors import SchemaError
from tensorreplay.views import View
from tensorreplay.views.names import dotted, nearest
from tensorreplay.views.normalize import Normalize
from tensorreplay.views.windows import Windows

ID, PARTS, ROWS = range(3)
"""The columns of the roster's array. A line has a member's id, and what it served."""


def as_member(candidate: Any) -> ReplayBuffer:
    """Return `candidate` if it is one of our buffers, or else what an adapter makes of it."""
    if isinstance(candidate, ReplayBuffer):
        if candidate.rate_limiter is not None:
            raise ValueError(
                "a rate-limited buffer cannot be a member: an ensemble's draws would bypass it"
            )
        return candidate
    if (adopted := registry.adopt_buffer(candidate)) is not None:
        return adopted
    raise TypeError(f"expected a tensorreplay ReplayBuffer, got {type(candidate).__name__}")


@dataclasses.dataclass
class Member:
    """A buffer's seat in one ensemble."""

    buffer: ReplayBuffer
    name: str | None
    transform: Transforms
    collate_fn: Collate | None
    id: int = 0
    """What samples call it. It stays when other members leave, and is never used again."""
    views: tuple[View, ...] = ()
    """Those of the ensembles that it is in, innermost first. Only a roster's copy has any."""
    adapter: Adapter | None = None
    fit: Fit | None = None
    """Set in a roster's copy if its keys change, or if it has a `Normalize` of the ensemble's."""

    def within(self, views: tuple[View, ...], adapted: bool) -> Member:
        """Return the copy for a roster with these views. With `adapted`, any member is."""
        with self.blamed():
            if self.port.roster is not None and self.adapter is not None:
                raise ValueError("an ensemble takes no adapter: give one to each of its members")
            if self.port.roster or not (adapted or any(isinstance(v, Normalize) for v in views)):
                return dataclasses.replace(self, views=views) if views else self
            fit = Fit(self.adapter or (Adapter() if adapted else None), self.port.parts, views)
            fit.check(bool(self.transform.reads or self.collate_fn))
        return dataclasses.replace(self, views=fit.views, fit=fit)

    @property
    def label(self) -> str | int:
        return self.id if self.name is None else self.name

    @property
    def port(self) -> Port:
        return self.buffer._own_port

    def blame(self, error: Exception) -> None:
        """Name this member in an error, which keeps its type and its traceback."""
        where, args = f"in ensemble member {self.label!r}", error.args
        plain = type(error).__str__ in (BaseException.__str__, KeyError.__str__)
        if plain and not args:
            error.args = (where,)
        elif plain and len(args) == 1 and isinstance(args[0], str):
            error.args = (f"{args[0]} ({where})",)
        else:
            error.add_note(where)

    def blamed(self, given: Any = None) -> Blame:
        """Return a context that does so for any error, and that gives `given`."""
        return Blame(self, given)


def seated(
    buffers: Sequence[ReplayBuffer],
    names: Sequence[str | None],
    transforms: Sequence[Transform | None] | None,
    collate_fns: Sequence[Collate | None] | None,
    adapters: Sequence[Adapter | None] | None,
) -> list[Member]:
    """Return a seat for each buffer, from an ensemble's arguments of these names."""
    lists = {"transforms": transforms, "collate_fns": collate_fns, "adapters": adapters}
    for option, given in lists.items():
        if given is not None and len(given) != len(buffers):
            raise ValueError(f"got {len(given)} {option} for {len(buffers)} members")
    for adapter in adapters or ():
        if not isinstance(adapter, Adapter | None):
            raise TypeError(f"expected an Adapter or None for each member, got {adapter!r}")
    none = [None] * len(buffers)
    lines = zip(
        buffers, names, transforms or none, collate_fns or none, adapters or none, strict=True
    )
    return [Member(rb, name, Transforms(t), fn, adapter=a) for rb, name, t, fn, a in lines]


def options_of(members: Sequence[Member]) -> dict[str, Any]:
    """Undo `seated`."""
    given: dict[str, list[Any]] = {
        "transforms": [member.transform or None for member in members],
        "collate_fns": [member.collate_fn for member in members],
    }
    options = {key: values if any(values) else None for key, values in given.items()}
    adapters = [member.adapter for member in members]
    return options | ({"adapters": adapters} if any(adapters) else {})


class Blame:
    """What `Member.blamed` returns."""

    __slots__ = ("_given", "_member")

    def __init__(self, member: Member, given: Any) -> None:
        self._member, self._given = member, given

    def __enter__(self) -> Any:
        return self._given

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._member.blame(error)


class Needs(NamedTuple):
    """The metadata that every row of a sample must carry, because some member's rows do."""

    weights: bool
    generations: bool
    width: int
    """The most coordinates that a row's index has."""
    depth: int
    """How many levels of ensembles lie below."""


class Roster:
    """The members as of one plan. Inside an ensemble, a member is known by its place here."""

    def __init__(
        self, members: Sequence[Member], arena: Arena, views: tuple[View, ...], padded: bool
    ) -> None:
        self._seats, self._arena, self._views = members, arena, views
        self.adapted = padded or any(member.adapter for member in members)
        """Whether the ensemble has adapters or padded widths."""
        self.ports = [member.port for member in members]
        self.inner: list[Roster | None] = [
            port.roster and port.roster.within(views) for port in self.ports
        ]
        """The roster of each member that is an ensemble itself."""
        self.lines = arena.array("roster").data
        self.next_id, self.orphans = arena.counters("next_id", 1), arena.counters("orphans", 1)
        self.places: dict[str | int, int] = {}
        for place, member in enumerate(members):
            member.id = self.lines[place, ID]
            self.places[member.id] = self.places[member.label] = place
        self.members = [member.within(views, self.adapted) for member in members]
        self.waiting = [
            leaf.buffer.storage for leaf in self.leaves() if leaf.fit and leaf.fit.waiting
        ]
        """The storages whose first rows call for a new plan."""
        weights, generations, width, depth = zip(*map(_needs_of, self.ports), strict=True)
        self.needs = Needs(any(weights), any(generations), max(width), max(depth))

    def within(self, views: tuple[View, ...]) -> Roster:
        """Return this roster as an outer ensemble with these views sees it."""
        return self.anew(views) if views else self

    def anew(self, views: tuple[View, ...] = ()) -> Roster:
        """Return the roster for the keys that the members have now."""
        return Roster(self._seats, self._arena, self._views + views, self.adapted)

    def require_keys(self) -> None:
        """Refuse a key of a view that no member has, as each passes over those that it lacks."""
        fits = [leaf.fit for leaf in self.leaves()]
        if self.waiting or not all(fits):
            return
        paths = [path for fit in fits if fit for path in fit.stored]
        paths += [key for fit in fits if fit for view in fit.views for key in view.added_keys]
        for view in self._views:
            strict = view.offsets if isinstance(view, Windows) and view.strict else ()
            for name in map(dotted, view.modes if isinstance(view, Normalize) else strict):
                if not any(nearest([name], each) for each in paths):
                    raise SchemaError(
                        f"{type(view).__name__} names {name!r}, but the members' keys, after any "
                        f"renaming, are {list(dict.fromkeys(map(dotted, paths)))}"
                    )

    def place_of(self, member: Any) -> int:
        """Return the place of a name or an id. A negative number counts from the last member."""
        if not isinstance(member, str):
            member = operator.index(member)
            if -len(self.members) <= member < 0:
                return int(member + len(self.members))
        if member not in self.places:
            error = KeyError if isinstance(member, str) else IndexError
            labels = [each.label for each in self.members]
            raise error(f"the ensemble has no member {member!r}; they are {labels}")
        return self.places[member]

    def label_of(self, number: int) -> str | int:
        """Return the label of an id, which stands for itself if its member has left."""
        place = self.places.get(number)
        return number if place is None else self.members[place].label

    def leaves(self) -> list[Member]:
        """Return a seat of each buffer that holds rows, however deeply it is nested."""
        found = {}
        for member, inner in zip(self.members, self.inner, strict=True):
            found.update(
                {id(leaf.buffer): leaf for leaf in (inner.leaves() if inner else [member])}
            )
        return list(found.values())


def _needs_of(port: Port) -> Needs:
    if port.roster is not None:
        return port.roster.needs._replace(depth=port.roster.needs.depth + 1)
    storage, sampler, writer = port.parts[:3]
    if sampler.draw_traits.most_rows:
        raise ValueError(
            f"a {type(sampler).__name__} cannot draw for a member, as an ensemble decides how many "
            "rows each gives"
        )
    generations = sampler.draw_traits.generations or writer.tracks_generations
    return Needs(sampler.priority_index is not None, generations, storage.ndim, 0)
