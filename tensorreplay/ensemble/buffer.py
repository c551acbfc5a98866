"""The buffer made of other buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from tensorreplay.arena import Part
from tensorreplay.buffers import ReplayBuffer, metadata
from tensorreplay.buffers.access import pinned
from tensorreplay.buffers.prefetch import Ahead
from tensorreplay.buffers.transforms import Transform, Transforms
from tensorreplay.ensemble import drawing, stacking
from tensorreplay.ensemble.drawing import BUFFER_IDS
from tensorreplay.ensemble.members import as_member
from tensorreplay.ensemble.parts import UNROUTED, StorageEnsemble, WriterEnsemble, members_of
from tensorreplay.ensemble.sampler import SamplerEnsemble
from tensorreplay.ensemble.selection import select
from tensorreplay.samplers import PrioritizedSampler
from tensorreplay.samplers.base import Info
from tensorreplay.schema.batches import copy_row
from tensorreplay.storages import indexing
from tensorreplay.storages.labels import INDEX

Collate = Callable[[Any], Any]


class ReplayBufferEnsemble(ReplayBuffer):
    """One [parts, rows] sample from several buffers, which may differ in keys and shapes.

    Give either the member buffers, or `storages`, `samplers` and `writers`. Rows pass through
    their member's own transforms, then its entry in `transforms`, and the stack through
    `transform`. The sample is dense if the parts agree, and a `LazyStackedTensorDict` if they
    differ or `lazy` is set. `SamplerEnsemble` explains the mixing arguments.

    >>> members = [TensorDictReplayBuffer(storage=LazyTensorStorage(8)) for _ in range(2)]
    >>> rb = ReplayBufferEnsemble(*members, sample_from_all=True)
    >>> _ = rb[0].extend(TensorDict(pixels=torch.zeros(8, 3), batch_size=[8]))
    >>> _ = rb[1].extend(TensorDict(state=torch.zeros(8, 5), batch_size=[8]))
    >>> sample = rb.sample(4)
    >>> sample["index", "buffer_ids"].tolist(), sample[1]["state"].shape
    ([[0, 0], [1, 1]], torch.Size([2, 5]))
    """

    _storage: StorageEnsemble
    _sampler: SamplerEnsemble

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
        generator: torch.Generator | None = None,
        shared: bool = False,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        mixed = p is not None or sample_from_all or num_buffer_sampled is not None
        if rbs and not (storages is None and samplers is None and writers is None):
            raise RuntimeError("give either buffers, or storages, samplers and writers, not both")
        if samplers is not None and mixed:
            raise ValueError("with samplers=, give the mixing arguments to the SamplerEnsemble")
        if storages is not None:
            rbs = _members_from(storages, samplers, writers)
        self._rbs: tuple[ReplayBuffer, ...] = members_of(ReplayBuffer, list(map(as_member, rbs)))
        rbs = self._rbs
        for name, given in (("transforms", transforms), ("collate_fns", collate_fns)):
            if given is not None and len(given) != len(rbs):
                raise ValueError(f"got {len(given)} {name} for {len(rbs)} members")
        self._transforms = [Transforms(each) for each in transforms or [None] * len(rbs)]
        self._collate_fns = list(collate_fns or [None] * len(rbs))
        self._lazy = lazy
        if samplers is None:
            samplers = SamplerEnsemble(
                *(rb._sampler for rb in rbs),
                p=p,
                sample_from_all=sample_from_all,
                num_buffer_sampled=num_buffer_sampled,
            )
        if storages is None:
            storages = StorageEnsemble(
                *(rb._storage for rb in rbs), transforms=[rb._transform for rb in rbs]
            )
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

    def _bind(self) -> None:
        super()._bind()
        self._weighted = any(isinstance(rb._sampler, PrioritizedSampler) for rb in self._rbs)
        self._generations = any(
            rb._sampler._needs_generations or rb._writer.tracks_generations for rb in self._rbs
        )

    def _parts(self) -> dict[str, Part]:
        members = {f"member{number}": rb for number, rb in enumerate(self._rbs)}
        return {**members, **super()._parts()}

    def set_rng(self, generator: torch.Generator | None) -> None:
        super().set_rng(generator)
        for member in self._rbs:
            member.set_rng(generator)

    def add(self, data: Any) -> Any:
        raise RuntimeError(UNROUTED)

    def extend(self, data: Any, *, update_priority: bool | None = None) -> Any:
        raise RuntimeError(UNROUTED)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(UNROUTED)

    def update_priority(self, index: Any, priority: Any = None) -> None:
        raise NotImplementedError("update each member's priorities: rb[i].update_priority(...)")

    def empty(self, empty_write_count: bool = True) -> None:
        for member in self._rbs:
            member.empty(empty_write_count)

    def _rows_in(self, info: Any) -> int:
        return info.numel()  # type: ignore[no-any-return]

    def _sample(self, batch_size: int) -> tuple[Any, Any]:
        return self._draw_ahead(batch_size).finish()

    def _draw_ahead(self, batch_size: int) -> Ahead:
        share = self._sampler._share(batch_size)
        chosen = self._sampler._choose(self._storage, share)
        members = [self._rbs[number] for number in chosen]
        storages = [member._storage for member in members]
        forms = self._plain_forms(chosen)
        lazy = self._lazy or len(forms) > 1
        if len(forms) == 1 and not lazy:
            fused = self._fused(members, share)
            if fused is not None:
                return Ahead(
                    functools.partial(self._labelled, fused[0], chosen, fused[1]), storages
                )
        infos, parts = [], []
        plain = lazy and bool(forms)
        for number, member in zip(chosen, members, strict=True):
            with member._storage._lock:
                try:
                    infos.append(drawing.draw_exactly(member, share, self._generations))
                except RuntimeError as error:
                    raise RuntimeError(f"member {number}: {error}") from error
                parts.append(member._fetch(infos[-1], label=not forms))
        if plain and all(type(part) is TensorDict for part in parts):
            batch = stacking.stack_lazily(parts)
            return Ahead(lambda: self._labelled(batch, chosen, infos), storages)
        return Ahead(
            lambda: self._labelled(self._joined(chosen, parts, lazy), chosen, infos), storages
        )

    def _plain_forms(self, chosen: list[int]) -> set[Any]:
        """Return the kinds of rows that are stored, or nothing if any part may be changed."""
        forms = set()
        for number in chosen:
            columns = drawing.plain_columns(self._rbs[number])
            if columns is None or self._transforms[number].reads or self._collate_fns[number]:
                return set()
            forms.add(columns.form)
        return forms if self._collate_fn is None else set()

    def _fused(self, members: list[ReplayBuffer], share: int) -> tuple[Any, list[Info]] | None:
        """Copy like members' rows straight into one dense batch."""
        first, infos = members[0]._storage._columns, []  # type: ignore[attr-defined]
        lead = (len(members), share)
        leaves = first.mover.allocate(lead)
        for part, member in enumerate(members):
            storage: Any = member._storage
            with storage._lock:
                columns = storage._current()
                if columns.form != first.form or not len(storage):
                    return None
                infos.append(drawing.draw_exactly(member, share, self._generations))
                slots = storage._slots_of(infos[-1][INDEX])
                if slots.numel() != share:
                    return None
                columns.mover.gather_into(leaves, part * share, slots, len(storage))
        return first.schema.build(leaves, lead, first.layout.shown_device), infos

    def _joined(self, chosen: Sequence[int], parts: Sequence[Any], lazy: bool) -> Any:
        """Collate and transform each member's rows, and stack them."""
        done = []
        for number, part in zip(chosen, parts, strict=True):
            member, collate = self._rbs[number], self._collate_fns[number]
            if not member._views:
                part = member._collate(part) if collate is None else collate(copy_row(part))
            done.append(self._transforms[number](member._transform(part)))
        return self._stacked(done, lazy)

    def _stacked(self, parts: list[Any], lazy: bool) -> Any:
        if self._collate_fn is not None:
            return self._collate_fn(parts)
        return stacking.stack_parts(parts, lazy)

    def _labelled(self, batch: Any, chosen: list[int], infos: list[Info]) -> tuple[Any, Any]:
        info = drawing.stacked_info(chosen, infos, self._weighted)
        if isinstance(batch, TensorDictBase):
            self._label(batch, info)
        if self._transform.reads:
            before = batch.batch_size if isinstance(batch, TensorDictBase) else None
            batch = self._transform(batch)
            if before is not None and isinstance(batch, TensorDictBase):
                self._label(batch, info, before)
        result = batch, stacking.info_tensordict(info)
        return pinned(result) if self._pin_memory else result  # type: ignore[no-any-return]

    def _label(self, batch: TensorDictBase, info: Info, before: torch.Size | None = None) -> None:
        ids, after = info[INDEX, BUFFER_IDS], batch.batch_size
        if after[:2] == ids.shape and (before is None or isinstance(batch, LazyStackedTensorDict)):
            stacking.label(batch, info)
            return
        carried: Any = batch.get(INDEX, None)
        if isinstance(carried, TensorDictBase):
            carried = stacking.identities(carried.get(BUFFER_IDS), carried.get(INDEX))
        drawn = stacking.identities(ids, info[INDEX, INDEX]).reshape(-1)
        flat = torch.Size([len(drawn), *(() if before is None else before[ids.ndim :])])
        places = metadata.trace(drawn, carried if before is not None else None, flat, after)
        moved = {key: value.flatten(0, 1)[places] for key, value in info.items()}
        stacking.label(batch, moved, len(after))

    def __getitem__(self, index: Any) -> Any:
        """Return a member, an ensemble of several, or with two indices the members' rows.

        One-dimensional `rb[ids, index]` reads `index` from each of `ids`. A sample's own
        [parts, rows] metadata is read pair by pair.
        """
        index, *rest = index if isinstance(index, tuple) else (index,)
        if rest and not isinstance(index, slice) and index is not ... and np.ndim(_host(index)) > 1:
            return self._read_pairs(indexing.positions(index, len(self), len(self)), *rest)
        chosen = select(index, len(self))
        if isinstance(chosen, int):
            return self._rbs[chosen][tuple(rest)] if rest else self._rbs[chosen]
        if rest:
            chosen = chosen or list(range(len(self)))
            rows = rest[0] if len(rest) == 1 else tuple(rest)
            return self._read(chosen, [rows] * len(chosen))
        if chosen is None:
            return self
        return ReplayBufferEnsemble(
            *(self._rbs[number] for number in chosen),
            transform=self._transform,
            transforms=[self._transforms[number] for number in chosen],
            batch_size=self._batch_size,
            collate_fn=self._collate_fn,
            collate_fns=[self._collate_fns[number] for number in chosen],
            generator=self._rng,
            lazy=self._lazy,
            **self._sampler._options(chosen),
        )

    def _read(self, chosen: Sequence[int], indices: Sequence[Any]) -> Any:
        parts = []
        for number, index in zip(chosen, indices, strict=True):
            member = self._rbs[number]
            parts.append(self._transforms[number](copy_row(member[index])))
        return self._transform(self._stacked(parts, self._lazy))

    def _read_pairs(self, ids: np.ndarray, index: Any) -> Any:
        index = indexing.as_array(index)
        if index.shape[: ids.ndim] != ids.shape:
            raise IndexError(f"member ids of shape {ids.shape} do not pair with {index.shape}")
        while ids.ndim > 2 and (ids == ids[:, :, :1]).all() and (index == index[:, :, :1]).all():
            ids, index = ids[:, :, 0], index[:, :, 0]  # Rows with dimensions of their own.

        def rows(line: np.ndarray, places: np.ndarray) -> Any:
            number = int(line.flat[0])
            member = self._rbs[number]
            if (line != number).any():
                return stacking.stack_parts(list(map(rows, line, places)), False)
            if member._storage.ndim > 1:
                coordinates = list(np.moveaxis(places, -1, 0))
                dim = member._dim_extend
                coordinates[0], coordinates[dim] = coordinates[dim], coordinates[0]
                return self._transforms[number](member[tuple(coordinates)])
            return self._transforms[number](copy_row(member[places]))

        return self._transform(self._stacked(list(map(rows, ids, index)), self._lazy))

    def __repr__(self) -> str:
        members = [f"{number}: {rb!r}," for number, rb in enumerate(self._rbs[:8])]
        more = [f"... and {len(self) - 8} more,"] if len(self) > 8 else []
        lines = [*members, *more, f"sampler={self._sampler!r},", f"batch_size={self._batch_size},"]
        body = "\n".join(lines + ([f"transform={self._transform!r},"] if self._transform else []))
        return f"{type(self).__name__}(\n    " + body.replace("\n", "\n    ") + "\n)"


def _host(index: Any) -> Any:
    return index.cpu() if isinstance(index, torch.Tensor) else index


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
