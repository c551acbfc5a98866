"""The buffer made of other buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.access import pinned
from tensorreplay.buffers.transforms import Transform, Transforms
from tensorreplay.ensemble import dense as padding
from tensorreplay.ensemble import routing
from tensorreplay.ensemble.access import Access
from tensorreplay.ensemble.members import Member, as_member
from tensorreplay.ensemble.membership import PARTS, ROWS, Collate
from tensorreplay.ensemble.parts import StorageEnsemble, WriterEnsemble, members_of
from tensorreplay.ensemble.patching import Patching
from tensorreplay.ensemble.reading import Request
from tensorreplay.ensemble.sampler import SamplerEnsemble
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.ensemble.write_back import WriteBack
from tensorreplay.ensemble.writing import Writing


class ReplayBufferEnsemble(Access, Writing, WriteBack, Patching):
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
            of their keys: see `dense_batch`. A flat batch is always dense, by default the union.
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

    def __init__(
        self,
        *rbs: ReplayBuffer,
        storages: StorageEnsemble | None = None,
        samplers: SamplerEnsemble | None = None,
        writers: WriterEnsemble | None = None,
        transform: Transform | None = None,
        transforms: Sequence[Transform | None] | None = None,
        batch_size: int | None = None,
        collate_fn: Collate | None = None,
        collate_fns: Sequence[Collate | None] | None = None,
        p: Any = None,
        sample_from_all: bool = False,
        num_buffer_sampled: int | None = None,
        mix: str = "parts",
        temperature: float = 1.0,
        schedule: Any = None,
        on_short: str = "raise",
        min_rows: int = 1,
        comparable_weights: bool | str | None = None,
        names: Sequence[str | None] | None = None,
        lazy: bool = False,
        dense: bool | str = False,
        routing_key: Any = None,
        routing_dim: int | None = None,
        priority_key: Any = None,
        generator: torch.Generator | None = None,
        shared: bool = False,
        **kwargs: Any,
    ) -> None:
        mixing: dict[str, Any] = {
            "p": p,
            "sample_from_all": sample_from_all,
            "num_buffer_sampled": num_buffer_sampled,
            "mix": mix,
            "temperature": temperature,
            "schedule": schedule,
            "on_short": on_short,
            "min_rows": min_rows,
            "comparable_weights": comparable_weights,
            "names": names,
        }
        if rbs and not (storages is None and samplers is None and writers is None):
            raise RuntimeError("give either buffers, or storages, samplers and writers, not both")
        if samplers is not None and (given := _given(mixing)):
            raise ValueError(f"with samplers=, give {', '.join(given)} to the SamplerEnsemble")
        if routing_key is not None and routing_dim is not None:
            raise ValueError("routing_key and routing_dim are mutually exclusive")
        if routing_dim is not None and type(routing_dim) is not int:
            raise TypeError(f"routing_dim must be an integer, got {routing_dim!r}")
        for name in ("views", "sample_unit", "dim_extend", "consume_after_n_samples"):
            if kwargs.get(name):
                raise ValueError(f"an ensemble has no rows of its own: give {name} to its members")
        if kwargs.get("rate_limiter") is not None:
            raise ValueError("an ensemble cannot be rate-limited: its members are written apart")
        if storages is not None:
            rbs = _members_from(storages, samplers, writers)
        rbs = members_of(ReplayBuffer, list(map(as_member, rbs)))
        if samplers is None:
            samplers = SamplerEnsemble(*(rb._sampler for rb in rbs), **mixing)
        if storages is None:
            own = [rb._transform for rb in rbs]
            storages = StorageEnsemble(*(rb._storage for rb in rbs), transforms=own)
        self._lazy, self._dense = _checked_layout(lazy, dense, samplers.mix, collate_fn)
        self.routing_key, self.routing_dim = routing_key, routing_dim
        self.priority_key = priority_key
        members = _seated(rbs, samplers._settings()["names"], transforms, collate_fns)
        self._seat(members, [(number, 0, 0) for number in range(len(rbs))])
        self._arena.counters("next_id", 1)[0] = len(rbs)
        super().__init__(
            storage=storages,
            sampler=samplers,
            writer=WriterEnsemble(*(rb._writer for rb in rbs)) if writers is None else writers,
            transform=transform,
            batch_size=batch_size,
            collate_fn=collate_fn,
            generator=generator,
            shared=shared,
            **kwargs,
        )

    @property
    def p(self) -> Any:
        """The members' weights, as `sampler.p`. Setting them ends any schedule."""
        return self._sampler.p

    @p.setter
    def p(self, value: Any) -> None:
        self._sampler.p = value

    def sample_parts(self, batch_size: int | None = None) -> dict[str | int, Any]:
        """Draw a batch, and return each drawn member's rows on their own, with nothing padded.

        The ensemble's `transform` runs on each. `update_priority` takes one part, or all.
        """
        self._refuse_if_closed()
        read = self._read(self._size_of(batch_size), Request(apart=True))
        grouped: dict[str | int, list[Any]] = {}
        for number, part in zip(read.ids, self._labelled_parts(read), strict=True):
            grouped.setdefault(self._label_of(number), []).append(part)
        with self._storage._lock:
            self._count(read.labels.as_info())
        parts = {
            label: self._transform(own[0] if len(own) == 1 else self._chained(own))
            for label, own in grouped.items()
        }
        return pinned(parts) if self._pin_memory else parts

    def _label_of(self, number: int) -> str | int:
        place = self._places.get(number)
        return number if place is None else self._members[place].label

    def split(self, sample: TensorDictBase) -> dict[str | int, TensorDictBase]:
        """Return each member's rows of a sample, less the keys and the padding that it lacks."""
        grouped: dict[str | int, list[Any]] = {}
        for piece, _ in routing.pieces(sample, None):
            ids = routing.address_of(piece).ids
            dims = min(ids.ndim, 1 if self._sampler.mix != "parts" or piece is not sample else 2)
            rows = piece.reshape(-1, *piece.batch_size[dims:])
            ids = ids.reshape(len(rows), -1)
            if not ((ids == ids[:, :1]) | (ids < 0)).all():
                rows, ids = rows.reshape(-1), ids.reshape(-1, 1)
            for number, positions in group_rows(ids[:, 0]):
                own = padding.unpadded(rows[positions])
                grouped.setdefault(self._label_of(number), []).append(own)
        lazy = isinstance(sample, LazyStackedTensorDict)
        return {
            label: padding.join(own, "union") if lazy else own[0] for label, own in grouped.items()
        }

    def stats(self) -> dict[str, int | float | bool]:
        """Return sizes and counters for logging, summed over the members."""
        found = super().stats()
        if self.initialized:
            own = [leaf.stats() for leaf in self._leaves()]
            for key in ("size", "storage_size", "sampleable_size", "write_count", "capacity"):
                found[key] = sum(each[key] for each in own)
            found["utilization"] = found["storage_size"] / found["capacity"]
        return {**found, "num_buffers": len(self._members)}

    def member_stats(self) -> dict[str | int, dict[str, int | float]]:
        """Return each member's size and counters, and the `share` of a batch that it can expect."""
        found: dict[str | int, dict[str, int | float]] = {}
        with self._storage._lock, self._all_held():
            members, sources = self._members, self._sampler._over(self._storage)
            shares = self._sampler._mix.shares(sources, self._batch_size or sources.unit())
            for place, member in enumerate(members):
                mass = sources.mass(place)
                found[member.label] = {
                    "id": member.id,
                    "share": float(shares[place]),
                    "times_drawn": self._roster[place, PARTS],
                    "rows_sampled": self._roster[place, ROWS],
                    "dropped_updates": member.buffer.dropped_updates,
                    **({} if mass is None else {"priority_mass": mass.total}),
                }
        for member in members:  # Unlocked, as a member's prefetcher is locked before its storage.
            own = member.buffer.stats()
            found[member.label] |= {key: own[key] for key in ("size", "capacity", "write_count")}
        return found

    def _subset(self, places: list[int]) -> ReplayBufferEnsemble:
        members = [self._members[place] for place in places]
        subset = ReplayBufferEnsemble(
            *(member.buffer for member in members),
            transform=self._transform or None,
            batch_size=self._batch_size,
            collate_fn=self._collate_fn,
            generator=self._rng,
            lazy=self._lazy,
            dense=self._dense or False,
            priority_key=self.priority_key,
            **self._member_options(members),
            **self._sampler._options(places),
        )
        subset._sampler._weights.take(self._sampler._weights, places)
        return subset

    def __repr__(self) -> str:
        count = len(self._members)
        lines = [f"{member.label!r}: {member.buffer!r}," for member in self._members[:8]]
        lines += [f"... and {count - 8} more,"] if count > 8 else []
        lines += [f"sampler={self._sampler!r},", f"batch_size={self._batch_size},"]
        lines += [f"transform={self._transform!r},"] if self._transform else []
        return f"{type(self).__name__}(\n    " + "\n".join(lines).replace("\n", "\n    ") + "\n)"


def _given(mixing: dict[str, Any]) -> list[str]:
    """Return the names of the arguments that are not at their defaults."""
    usual = SamplerEnsemble.__init__.__kwdefaults__ or {}
    return [
        name
        for name, value in mixing.items()
        if value is not usual[name] and (usual[name] is None or value != usual[name])
    ]


def _checked_layout(lazy: bool, dense: Any, mix: str, collate_fn: Any) -> tuple[bool, str | None]:
    if dense not in (False, True, None, *padding.KEYS):
        raise ValueError(f"dense must be True, False, 'union' or 'intersection', got {dense!r}")
    if lazy and (dense or mix != "parts"):
        raise ValueError("lazy=True needs mix='parts' and no dense; or use sample_parts()")
    if collate_fn is not None and (lazy or dense):
        raise ValueError("a collate_fn joins the parts itself, so lazy and dense cannot be given")
    return bool(lazy), "union" if dense is True else dense or None


def _seated(
    rbs: Sequence[ReplayBuffer], names: Any, transforms: Any, collate_fns: Any
) -> list[Member]:
    for name, given in (("transforms", transforms), ("collate_fns", collate_fns)):
        if given is not None and len(given) != len(rbs):
            raise ValueError(f"got {len(given)} {name} for {len(rbs)} members")
    nothing = [None] * len(rbs)
    own = map(Transforms, transforms or nothing)
    return list(map(Member, rbs, names, own, collate_fns or nothing))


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
            transform=None if storages._transforms is None else storages._transforms[number],
        )
        for number, storage in enumerate(storages._storages)
    )
