"""The four ways to fill a batch from the members."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.arena import CPU, ArraySpec, Part, RandomStream
from tensorreplay.buffers.selection import require_drawable
from tensorreplay.ensemble import splitting
from tensorreplay.ensemble.weights import SAMPLEABLE, Label, Sources
from tensorreplay.samplers import (
    Sampler,
)
from tensorreplay.samplers.base import traits_of
from tensorreplay.samplers.uniform import Among, Epoch


class Plan(NamedTuple):
    """The parts of one batch: for each, its member's place and its number of rows."""

    places: list[int]
    counts: list[int]
    shares: np.ndarray | None = None
    """The fixed shares that the batch was split by."""
    scales: list[float] | None = None
    """What each part's importance weights are multiplied by."""
    picks: list[torch.Tensor] | None = None
    """Each part's slots, if its member's sampler is not to choose them."""
    said: list[dict[Any, Any]] | None = None
    """Metadata that comes with the `picks`."""
    owed: list[float] | None = None
    """The fractions of a row that each member is owed after this batch, if they change."""


def plan_rows(sizes: np.ndarray, rows: np.ndarray) -> Plan:
    """Plan to read `rows`, which count through all members' rows, one member after another."""
    ends = sizes.cumsum()
    groups = splitting.group_rows(ends.searchsorted(rows, side="right"))
    picks = [torch.from_numpy(rows[at] - (ends[place] - sizes[place])) for place, at in groups]
    return Plan([place for place, _ in groups], list(map(len, picks)), picks=picks)


def plan_drawn(sources: Sources, index: Any, info: Any) -> Plan:
    """Plan to read what a user's subclass of `SamplerEnsemble` drew."""
    places, rows = index["buffer_ids"].tolist(), index["index"]
    if rows.ndim == 1:
        raise NotImplementedError("an override of SamplerEnsemble.sample needs mix='parts'")
    picks = []
    for place, line in zip(places, rows, strict=True):
        if not 0 <= place < len(sources.storages):
            raise IndexError(f"the sampler drew member {place}, which the ensemble does not have")
        storage = sources.storages[place]
        slots = storage.grid.slots_of(line).reshape(-1).clone()
        if not ((slots >= 0) & (slots < len(storage))).all():
            raise IndexError(f"the sampler drew rows that member {place} does not have")
        if (drawable := sources.samplers[place].drawable(storage)) is not None:
            require_drawable(drawable, slots.numpy(force=True), f"It is of member {place}.")
        picks.append(slots)
    lines = info.unbind(0) if getattr(info, "ndim", 0) else ()
    said = [dict(line.items(True, True)) for line in lines]
    return Plan(places, list(map(len, picks)), picks=picks, said=said)


def _runs(counts: list[int], unit: int) -> tuple[list[int], list[int]]:
    if unit == 1 and all(counts):
        return list(range(len(counts))), counts
    places = [place for place, count in enumerate(counts) if count]
    return places, [counts[place] * unit for place in places]


def _nobody() -> RuntimeError:
    return RuntimeError("Cannot sample: no member of the ensemble that has any weight is ready.")


class Mix(Part, ABC):
    """Plans batches. A plan that is not committed leaves no trace but in the random stream."""

    weighted = True
    """Whether the mix follows the ensemble's weights. If not, it plans with all members locked."""
    ran_out = False
    rounds_by: RandomStream | None = None
    """Set for a single batch, which has no later ones to make up for its rounding."""

    def __init__(self, count: int) -> None:
        self.resize(count)

    def resize(self, count: int) -> None:
        """Start afresh with `count` members."""

    def restart(self) -> None:
        """Hear that the members were emptied."""

    def admit(self, samplers: Sequence[Sampler], labels: Sequence[Label]) -> None:
        """Refuse members that this mix cannot draw from."""

    @abstractmethod
    def plan(self, sources: Sources, size: int, nested: bool) -> Plan:
        """Split `size` rows. If `nested` in another ensemble, none may be missing."""

    def commit(self, sources: Sources, plan: Plan) -> None:
        """Hear that the plan was carried out."""
        sources.owner.member_weights.advance()

    @abstractmethod
    def can_fill(self, sources: Sources, size: int, nested: bool) -> bool:
        """Tell whether every plan for `size` rows can be carried out."""

    @abstractmethod
    def shares(self, sources: Sources, size: int) -> np.ndarray:
        """Return the part of a batch that each member can expect."""


def _units(sources: Sources, size: int) -> tuple[int, int]:
    unit = sources.unit()
    if size % unit:
        raise ValueError(
            f"the batch size ({size}) must be divisible by {unit}, to keep slices whole"
        )
    return size // unit, unit


class Exact(Mix):
    """Gives each member its share of every batch, to the row."""

    _caches = ("_owed", "_last")

    def resize(self, count: int) -> None:
        self._arena.allocate({"owed": ArraySpec((count,), torch.float64)})
        self._bind()

    def _bind(self) -> None:
        self._owed = self._arena.array("owed")
        self._last: tuple[bytes, int, splitting.ExactSplit] | None = None

    def shares(self, sources: Sources, size: int) -> np.ndarray:
        owner = sources.owner
        if owner.member_weights.constant and owner.on_short == "raise":
            return owner.member_weights.shares()
        shares = sources.shares(sources.unit())
        skips = owner.on_short == "skip" or owner.member_weights.kind == SAMPLEABLE
        while skips and (short := self._short(sources, shares, size)).any():
            shares = np.where(short, 0.0, shares)  # The others must now serve more, so ask again.
            shares = shares / (shares.sum() or 1)
        return shares

    def _short(self, sources: Sources, shares: np.ndarray, size: int) -> np.ndarray:
        unit = sources.unit()
        most = np.maximum(np.ceil(shares * (size / unit) - 1e-9), shares > 0)
        return sources.short(most.astype(np.int64) * unit)

    def plan(self, sources: Sources, size: int, nested: bool) -> Plan:
        units, unit = _units(sources, size)
        shares = self.shares(sources, size)
        counts, owed = self._split(shares, units)
        return Plan(*_runs(counts, unit), shares, owed=owed)

    def _split(self, shares: np.ndarray, count: int) -> tuple[list[int], list[float] | None]:
        last = self._last
        if last is None or last[1] != count or last[0] != shares.tobytes():
            if not shares.any():
                raise _nobody()
            last = self._last = (shares.tobytes(), count, splitting.ExactSplit(shares, count))
        if self.rounds_by is not None:
            return last[2].at_random(self.rounds_by), None
        return last[2](self._owed)

    def commit(self, sources: Sources, plan: Plan) -> None:
        sources.owner.member_weights.advance()
        if plan.owed is not None:
            self._owed[:] = plan.owed

    def can_fill(self, sources: Sources, size: int, nested: bool) -> bool:
        shares = self.shares(sources, size)
        ready = shares.any() and not self._short(sources, shares, size).any()
        return bool(ready) and not size % sources.unit()


class Parts(Exact):
    """Draws a member for each of several equal parts, as TorchRL does.

    Inside another ensemble, which may ask for any number of rows, it splits them exactly
    whenever equal parts do not fit.
    """

    def _fits(self, sources: Sources, size: int) -> bool:
        return not size % (sources.owner.num_buffer_sampled * sources.unit())

    def _chances(self, sources: Sources, rows: int) -> np.ndarray:
        shares, skips = sources.shares(rows), sources.owner.on_short == "skip"
        while skips and (short := self._lacking(sources, shares, rows)).any():
            shares = np.where(short, 0.0, shares)
            shares = shares / (shares.sum() or 1)
        return shares

    def _lacking(self, sources: Sources, shares: np.ndarray, rows: int) -> np.ndarray:
        """Tell for each member whether it is short of the most parts that it may get."""
        owner, parts = sources.owner, (shares > 0).astype(np.int64)
        most = parts * owner.num_buffer_sampled
        if owner.sample_from_all:
            most = np.ceil(shares * len(shares) - 1e-9) if owner.on_short == "skip" else parts
        asked = enumerate(np.where(sources.dry, most, parts).astype(np.int64).tolist())
        return np.array([n and sources.fault(at, rows, n) is not None for at, n in asked], bool)

    def plan(self, sources: Sources, size: int, nested: bool) -> Plan:
        if nested and not self._fits(sources, size):
            return super().plan(sources, size, nested)
        owner = sources.owner
        if owner.sample_from_all:
            return self._all(sources, size)
        parts, weights = owner.num_buffer_sampled, owner.member_weights
        rows = _divided(size, parts)
        if weights.constant:  # Nothing here visits every member, unless one turns out short.
            places = splitting.draw_sources(owner.random_stream, weights.bounds, parts).tolist()
            faults = (sources.fault(at, rows, parts) for at in places)
            if owner.on_short == "raise" or not any(faults):
                return Plan(places, [rows] * parts, weights.shares())
        shares = self._chances(sources, rows)
        if not shares.any():
            raise _nobody()
        places = splitting.draw_sources(owner.random_stream, shares.cumsum(), parts).tolist()
        return Plan(places, [rows] * parts, shares)

    def _all(self, sources: Sources, size: int) -> Plan:
        """Take each member once. The parts of those that are skipped go to the others in turn."""
        parts = len(sources.samplers)
        places, rows = list(range(parts)), _divided(size, parts)
        shares = sources.owner.member_weights.shares()
        if sources.owner.on_short == "skip":
            shares = self._chances(sources, rows)
            counts, owed = self._split(shares, parts)
            return Plan(np.repeat(places, counts).tolist(), [rows] * parts, shares, owed=owed)
        return Plan(places, [rows] * parts, shares)

    def can_fill(self, sources: Sources, size: int, nested: bool) -> bool:
        if nested and not self._fits(sources, size):
            return super().can_fill(sources, size, nested)
        rows, rest = divmod(size, sources.owner.num_buffer_sampled)
        if rest:
            return False
        shares = self._chances(sources, rows)
        return bool(shares.any() and not self._lacking(sources, shares, rows).any())


def _divided(size: int, parts: int) -> int:
    if size % parts:
        raise ValueError(
            f"the batch size ({size}) must be divisible by num_buffer_sampled ({parts}). "
            "With mix='exact' any batch size works."
        )
    return size // parts


class ByPriority(Mix):
    """Draws as one prioritized buffer over all members' rows would."""

    weighted = False

    def admit(self, samplers: Sequence[Sampler], labels: Sequence[Label]) -> None:
        for sampler, label in zip(samplers, labels, strict=True):
            if not sampler.draws_by_priority:
                raise ValueError(
                    f"mix='priority' needs members that draw by priority, but member {label!r} "
                    f"has a {sampler!r}"
                )
            if sampler.draw_traits.fixed_count:
                raise ValueError(
                    f"with mix='priority' a member's rows vary, so member {label!r} needs a "
                    "slice_len in place of num_slices"
                )

    def shares(self, sources: Sources, size: int) -> np.ndarray:
        totals = np.array([mass.total for mass in sources.masses()])
        return totals / (totals.sum() or 1)

    def plan(self, sources: Sources, size: int, nested: bool) -> Plan:
        units, unit = _units(sources, size)
        masses = sources.masses()
        counts = splitting.split_by_mass(
            sources.owner.random_stream, [m.total for m in masses], units
        )
        places, rows = _runs(counts, unit)
        scales = splitting.global_scales(masses)
        return Plan(places, rows, scales=[scales[place] for place in places])

    def can_fill(self, sources: Sources, size: int, nested: bool) -> bool:
        shares, unit = self.shares(sources, size), sources.unit()
        return bool(
            shares.any() and not size % unit and not sources.short((shares > 0) * unit).any()
        )


class Epochs(Mix):
    """Serves every row of every member once per epoch. A change of length begins a new one."""

    weighted = False

    def __init__(self, count: int) -> None:
        self._epoch = Epoch()
        super().__init__(count)

    def _parts(self) -> dict[str, Part]:
        return {"epoch": self._epoch}

    def resize(self, count: int) -> None:
        self._arena.allocate({"sizes": ArraySpec((count,), torch.int64)})
        self.restart()

    def restart(self) -> None:
        self._epoch.restart()

    @property
    def ran_out(self) -> bool:
        return self._epoch.ran_out

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self._epoch.ran_out = value

    def admit(self, samplers: Sequence[Sampler], labels: Sequence[Label]) -> None:
        for sampler, label in zip(samplers, labels, strict=True):
            if not traits_of(sampler).shuffles:
                raise ValueError(
                    f"mix='epoch' shuffles all rows itself, so it cannot honour the {sampler!r} "
                    f"of member {label!r}"
                )

    def _sizes(self, sources: Sources) -> np.ndarray:
        sizes = sources.sizes()
        if sources.owner.on_short == "skip":
            sizes[sizes < sources.owner.min_rows] = 0
        return sizes

    def shares(self, sources: Sources, size: int) -> np.ndarray:
        sizes = self._sizes(sources)
        return sizes / (sizes.sum() or 1)

    def plan(self, sources: Sources, size: int, nested: bool) -> Plan:
        sizes, known = self._sizes(sources), self._arena.array("sizes")
        if not sizes.any():
            raise _nobody()
        stored = sources.stored()
        if sources.owner.on_short == "skip":
            stored[stored < sources.owner.min_rows] = 0
        if (stored != known).any():
            ready = sizes.nonzero()[0].tolist()
            sources.require(ready, [1] * len(ready))
            known[:] = stored
            self._epoch.restart()
        stream, total, among = sources.owner.random_stream, int(stored.sum()), None
        if sizes.sum() < total:
            served = sizes > 0

            def has(rows: np.ndarray) -> np.ndarray:
                return (
                    sources.allows(stored, rows)
                    & served[stored.cumsum().searchsorted(rows, "right")]
                )

            among = Among(has, int(sizes.sum()))
        take = functools.partial(
            self._epoch.take, stream, total, shuffle=True, drop_last=False, among=among
        )
        rows = take(size, CPU)
        while nested and len(rows) < size:
            rows = torch.cat([rows, take(size - len(rows), CPU)])
        return plan_rows(stored, rows.numpy())

    def can_fill(self, sources: Sources, size: int, nested: bool) -> bool:
        sizes = self._sizes(sources)
        return bool(sizes.any() and (sizes[sizes > 0] >= sources.owner.min_rows).all())


MIXES: dict[str, type[Mix]] = {
    "parts": Parts,
    "exact": Exact,
    "priority": ByPriority,
    "epoch": Epochs,
}
