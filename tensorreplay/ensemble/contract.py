"""What one dense batch may hold where its members' rows are unlike.

A key that a sampler or a view adds takes the value that it declares for other rows. Any other gap
is padded if the user asked for that, is refused if they asked for none, and otherwise warns.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from tensorreplay.ensemble import dense
from tensorreplay.ensemble.adapters import lead_of
from tensorreplay.ensemble.dense import Gap
from tensorreplay.ensemble.members import Member, Roster
from tensorreplay.errors import SchemaError, warn
from tensorreplay.samplers import Sampler
from tensorreplay.samplers.slices import MASK
from tensorreplay.samplers.unseen import IS_NEW
from tensorreplay.schema import Path, as_path, show_key
from tensorreplay.schema.batches import jagged_in
from tensorreplay.schema.padding import PRESENT, Fill, fill_of, fitted
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages.labels import StandIn
from tensorreplay.storages.picking import paths_in
from tensorreplay.views import View
from tensorreplay.views.n_step import STEPS
from tensorreplay.views.names import dotted
from tensorreplay.views.units import ANCHOR, LEARNED, VALID
from tensorreplay.views.windows import Windows

_WITHOUT_ENSEMBLE: Fill = {
    (STEPS,): 1,
    (VALID,): True,
    (LEARNED,): True,
    (ANCHOR,): -1,
    MASK: True,
    (IS_NEW,): False,
}
"""The stand-ins that need no knowledge of the members."""


def checked_fill(fill: Mapping[Any, Any] | None) -> dict[Path, Any]:
    """Return the user's `fill` by path."""
    if not isinstance(fill, Mapping | None):
        raise TypeError(f"fill must be a dict from keys to their padding, got {fill!r}")
    return {as_path(key): value for key, value in (fill or {}).items()}


def dense_batch(
    sample: Any, keys: str = "union", *, fill: Mapping[Any, Any] | None = None
) -> TensorDictBase:
    """Return an ensemble's lazy sample as one dense TensorDict, which drops nothing in silence.

    With `keys="union"` it has every key of any part, with "intersection" those of all parts, and
    "strict" refuses unlike parts. Unlike shapes are padded with zeros, or a key's value in `fill`,
    and unlike dtypes promoted. Each padded key has a mask under `("present", key)` that broadcasts
    against it. A list or dict of parts gives a flat batch.

    >>> arm = TensorDict(joints=torch.ones(1, 2), grip=torch.ones(1), batch_size=[1])
    >>> legs = TensorDict(joints=torch.ones(1, 3), batch_size=[1])
    >>> batch = dense_batch([arm, legs])
    >>> batch["joints"].tolist(), batch["present", "grip"].tolist()
    ([[1.0, 1.0, 0.0], [1.0, 1.0, 1.0]], [True, False])
    """
    if keys not in dense.KEYS:
        raise ValueError(f"keys must be one of {list(dense.KEYS)}, got {keys!r}")
    if isinstance(sample, LazyStackedTensorDict):
        dim, parts = sample.stack_dim, sample.tensordicts
        if not dim and any(type(part) is TensorDict and jagged_in(part) for part in parts):
            return _dense(parts, keys, fill, stacked=True)
        batch = dense_batch(
            [dense_batch(p, keys, fill=fill).unsqueeze(0) for p in parts], keys, fill=fill
        )
        return batch.permute(*range(1, dim + 1), 0, *range(dim + 1, batch.ndim)) if dim else batch
    if isinstance(sample, TensorDictBase):
        return sample
    parts = list(sample.values() if isinstance(sample, Mapping) else sample)
    if not parts or not all(isinstance(part, TensorDictBase) and part.ndim for part in parts):
        raise TypeError("expected a TensorDict, or some with at least one batch dimension")
    return _dense(parts, keys, fill, stacked=False)


def _dense(
    parts: Sequence[TensorDictBase], keys: str, fill: Mapping[Any, Any] | None, stacked: bool
) -> TensorDictBase:
    known, gaps = {**_WITHOUT_ENSEMBLE, **checked_fill(fill)}, list[Gap]()
    batch = dense.join(parts, keys, stacked=stacked, fill=known, gaps=gaps)
    single = {gap.part for gap in gaps if gap.path == (STEPS,)}
    for gap in (gap for gap in gaps if fill_of(known, gap.path) is None):
        if gap.path == ("discount",) and gap.part in single:
            raise SchemaError(
                f"part {gap.part} has no 'discount', which only its ensemble can work out: give "
                "that dense=True"
            )
        if keys == "strict":
            raise SchemaError(_described(gap, f"part {gap.part}"))
    return batch


@dataclasses.dataclass
class Padding:
    """What the user asked of an ensemble's dense batches."""

    keys: str | None
    fill: Fill
    warned: set[Path]
    widths: Mapping[str, int]
    """By dotted name."""


class _Added(NamedTuple):
    """A key that some members' samplers or views add."""

    stand_in: StandIn | None
    source: Sampler | View
    always: bool
    """Whether a batch has it even if none of those members is drawn."""


class Contract:
    """Joins one ensemble's parts, each of which is known by its member's id."""

    def __init__(self, padding: Padding, roster: Roster, whole: bool) -> None:
        """`whole` tells whether batches have all keys, and not only some that were asked for."""
        self.padding, self._roster, self._whole = padding, roster, whole
        self.flags: dict[Path, Any] = {
            new: value
            for leaf in roster.leaves()
            for view in (*leaf.port.parts.views, *leaf.views)
            if isinstance(view, Windows)
            for path, value in view.stand_ins.items()
            if (new := leaf.fit.shared(path) if leaf.fit else path)
        }
        """What the flags of windows are for a member that lacks their key."""
        self._sources: list[tuple[Sampler | View, tuple[Any, ...], bool]] = []
        self._own: dict[int, set[Path]] = {}
        self._samplers: dict[int, list[Sampler]] = {}
        for member, inner in zip(roster.members, roster.inner, strict=True):
            own = self._own[member.id] = set()
            for leaf, shown in _leaves(member, inner):
                parts = leaf.port.parts
                found: list[tuple[Sampler | View, tuple[Any, ...]]] = [
                    (parts.sampler, parts.sampler.draw_traits.keys),
                    *((view, view.added_keys) for view in (*parts.views, *leaf.views)),
                ]
                own.update(as_path(key) for _, keys in found for key in keys)
                self._samplers.setdefault(member.id, []).append(parts.sampler)
                slices = parts.sampler.draw_traits.slices
                self._sources += [(s, keys, shown) for s, keys in found if keys or slices]
        self.adds_keys = bool(self._sources)

    def join(
        self,
        parts: Sequence[TensorDictBase],
        ids: Sequence[int],
        examples: Mapping[int, TensorDictBase],
        stacked: bool = False,
    ) -> TensorDictBase:
        """Return the dense batch. Without `ids`, the parts are stored rows and no sample."""
        padding, gaps = self.padding, list[Gap]()
        examples = {n: rows for n, rows in examples.items() if rows.ndim == parts[0].ndim}
        everything, owners = [*parts, *examples.values()], [*ids, *examples]
        if self.adds_keys and ids:
            everything = self.completed(everything, owners)
        if padding.widths and owners:
            everything = list(map(self._widened, everything, owners))
        keys, count, fill = padding.keys or "union", len(parts), {**self.flags, **padding.fill}
        batch = dense.join(everything[:count], keys, everything[count:], stacked, fill, gaps)
        if gaps and padding.keys in (None, "strict"):
            unasked = (gap for gap in gaps if fill_of(fill, gap.path) is None)
            self._report(unasked, owners, count)
        return batch

    def _widened(self, part: TensorDictBase, member: int) -> TensorDictBase:
        widths, part = self.padding.widths, part.copy().unlock_()
        for path in {path: None for path in paths_in(part) if dotted(path) in widths}:
            try:
                value, real = dense.widened(
                    path,
                    part.get(path),
                    lead_of(part, path),
                    widths[dotted(path)],
                    self.padding.fill,
                )
            except SchemaError as error:
                raise SchemaError(f"in member {self._roster.label_of(member)!r}, {error}") from None
            lead = (*part.batch_size, *(1,) * (value.ndim - part.ndim - 1))
            mask = real.expand(*lead, -1).contiguous()
            if (earlier := part.get((PRESENT, *path), None)) is not None:
                earlier = earlier.reshape(dense.ranked(earlier.shape, mask.ndim))
                wider = (0, len(real) - earlier.shape[-1]) if earlier.shape[-1] > 1 else (0, 0)
                mask = mask & torch.nn.functional.pad(earlier, wider)
            part.set(path, value).set((PRESENT, *path), mask)
        return part

    def require_widths(self, parts: Sequence[TensorDictBase]) -> None:
        """Refuse a width for a key that is in none of these rows, which are of all members."""
        names = {dotted(path): None for part in parts for path in paths_in(part)}
        for name in self.padding.widths.keys() - names.keys() if self._whole else ():
            raise SchemaError(f"pad_to names {name!r}, but the members' leaves are {list(names)}")

    def _added(self) -> dict[Path, _Added]:
        found: dict[Path, _Added] = {}
        for source, keys, shown in self._sources:
            stand_ins = {as_path(key): value for key, value in source.stand_ins.items()}
            declared = set(map(as_path, keys))
            for path in (*map(as_path, keys), *stand_ins):
                new = _Added(stand_ins.get(path), source, shown and path in declared)
                old = found.get(path, new)
                agreed = new.stand_in if new.stand_in == old.stand_in else None
                found[path] = _Added(agreed, old.source, new.always or old.always)
        return found

    def completed(
        self, parts: Sequence[TensorDictBase], ids: Sequence[int]
    ) -> list[TensorDictBase]:
        """Return the parts with the keys that only other members add.

        Each comes from a part's own rows, and never from another stand-in.
        """
        done = list(parts)
        for path, added in self._added().items():
            values = [get_entry(part, path) for part in parts]
            having = next((at for at, value in enumerate(values) if value is not None), None)
            like = None if having is None else (values[having], parts[having].ndim)
            fill = fill_of(self.padding.fill, path)
            if (like and fill is not None) or not (like or added.always):
                continue
            for at in (at for at, value in enumerate(values) if value is None):
                try:
                    if added.stand_in is None:
                        raise SchemaError("it has no one value for other rows")
                    if path in self._own[ids[at]]:
                        raise SchemaError("its own did not get through its transforms")
                    value = _stand_in(self._evidence(parts[at], ids[at]), added.stand_in, like)
                except SchemaError as error:
                    needed = like or (added.stand_in is not None and fill is None)
                    if needed and self.padding.keys != "intersection":
                        raise self._refusal(path, added, ids[at], str(error)) from None
                    continue
                if fill is not None:
                    value = value.clone().copy_(
                        fitted(path, fill, value.dtype, value.shape[parts[at].ndim :])
                    )
                done[at] = _with(done[at], path, value)
        return done

    def _evidence(self, part: TensorDictBase, member: int) -> TensorDictBase:
        """Return a part without the end flags of slices, where those hide which rows terminate."""
        for sampler in self._samplers[member]:
            for *parent, name in map(as_path, sampler.stand_ins):
                if name == "terminated":
                    part = part.exclude((*parent, name), (*parent, "done"))
        return part

    def _refusal(self, path: Path, added: _Added, member: int, reason: str) -> SchemaError:
        return SchemaError(
            f"member {self._roster.label_of(member)!r} lacks {show_key(path)}, which another's "
            f"{type(added.source).__name__} adds, and {reason}. Give it one too, as views= on the "
            "ensemble does, or say what it is with fill=."
        )

    def _report(self, gaps: Iterable[Gap], owners: Sequence[int], drawn: int) -> None:
        news, warned = [], self.padding.warned
        for gap in gaps:
            named = len(owners) >= drawn
            whose = (
                f"member {self._roster.label_of(owners[gap.part])!r}"
                if named
                else f"part {gap.part}"
            )
            if self.padding.keys == "strict":
                raise SchemaError(f"with dense='strict', {_described(gap, whose)}")
            if gap.part < drawn and gap.path not in warned:
                warned.add(gap.path)
                news.append(_described(gap, whose))
        if news:
            warn(
                f"The batch is padded with zeros: {'; '.join(news)}. Rename or add keys in a "
                "transform, or pass dense='strict' to refuse this. To ask for it, pass "
                "dense=True or fill={key: value}."
            )


def _leaves(member: Member, inner: Roster | None) -> Iterator[tuple[Member, bool]]:
    """Yield each buffer that holds rows, and whether no code of the user's can drop its keys."""
    parts = member.port.parts
    shown = not (parts.transforms.reads or member.transform.reads or member.collate_fn)
    if inner is None:
        yield member, shown
        return
    for below in map(_leaves, inner.members, inner.inner):
        yield from ((leaf, kept and shown and not parts.collate_fn) for leaf, kept in below)


def _described(gap: Gap, whose: str) -> str:
    if gap.shape is None:
        return f"{whose} lacks {show_key(gap.path)}"
    return f"{whose} has {show_key(gap.path)} of shape {list(gap.shape)}, not {list(gap.wanted)}"


def _stand_in(
    part: TensorDictBase, stand_in: StandIn, like: tuple[torch.Tensor, int] | None
) -> torch.Tensor:
    """Return a part's stand-in, in the form of another's tensor and its batch dimensions."""
    lead = part.batch_size
    value = stand_in(part) if callable(stand_in) else torch.full(lead, stand_in, device=part.device)
    if like is None:
        return value
    row = like[0].shape[like[1] :]
    if value.numel() == lead.numel():
        value = value.reshape(*lead, *(1,) * len(row)).expand(*lead, *row)
    return value.to(like[0])


def _with(part: TensorDictBase, path: Path, value: torch.Tensor) -> TensorDictBase:
    shape = (*part.batch_size, *(1,) * (value.ndim - part.ndim))
    absent = value.new_zeros(shape, dtype=torch.bool)
    return part.copy().unlock_().set(path, value).set((PRESENT, *path), absent)
