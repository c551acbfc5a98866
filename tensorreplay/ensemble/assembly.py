"""Turn the rows that were copied from the members into the batch that the caller gets."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from tensorreplay.buffers import metadata
from tensorreplay.buffers.access import pinned
from tensorreplay.ensemble import dense, stacking
from tensorreplay.ensemble.drawing import COMMON, IDS
from tensorreplay.ensemble.members import Member
from tensorreplay.ensemble.membership import Membership
from tensorreplay.samplers.base import Info
from tensorreplay.schema.batches import copy_row
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import INDEX


@dataclasses.dataclass(slots=True)
class Read:
    """A batch whose rows are drawn. They are in one of `batch`, `parts` and `fetches`."""

    members: list[Member]
    storages: list[Storage]
    counts: list[int]
    info: Info
    """The metadata of all rows, in the shape of the batch."""
    infos: Sequence[Info]
    """What each part's own sampler said, unless that was only the index."""
    examples: list[Any]
    batch: Any = None
    """All rows in one piece, if the members agree and none has anything to add."""
    parts: list[Any] | None = None
    """Each part's rows, if no member has anything to add."""
    unlike: bool = False
    fetches: Sequence[Callable[[], Any] | None] = ()
    nested: dict[int, Read] | None = None


class Assembly(Membership):
    """Part of `ReplayBufferEnsemble`. Nothing here needs a lock."""

    _lazy: bool
    _dense: str | None

    def _result(self, read: Read) -> tuple[Any, Any]:
        result = self._assembled(read), stacking.info_tensordict(read.info)
        return pinned(result) if self._pin_memory else result  # type: ignore[no-any-return]

    def _assembled(self, read: Read) -> Any:
        batch, info = read.batch, read.info
        lead = info[IDS].shape
        if batch is not None:
            stacking.label(batch, info, len(lead))
        else:
            batch = self._joined(
                self._labelled_parts(read), len(lead) > 1, read.unlike, read.examples
            )
            if self._collate_fn is not None and _is_tensordict(batch) and INDEX not in batch:
                if batch.batch_size[: len(lead)] == lead:
                    stacking.label(batch, info, len(lead))
        return self._transformed(batch, info) if self._transform.reads else batch

    def _transformed(self, batch: Any, info: Info) -> Any:
        """Apply the ensemble's own transform, and have the metadata follow the rows."""
        before = batch.batch_size if _is_tensordict(batch) else None
        batch = self._transform(batch)
        if before is None or not _is_tensordict(batch):
            return batch
        lead = info[IDS].shape
        if isinstance(batch, LazyStackedTensorDict) and batch.batch_size == before:
            parts = batch.tensordicts
            if all(isinstance(part.get(INDEX, None), TensorDictBase) for part in parts):
                return batch
            if before[: len(lead)] == lead:
                stacking.label(batch, info, len(lead))
                return batch
        common = {key: value for key, value in info.items() if key in COMMON}
        places = stacking.places_in(batch, info, before)
        stacking.label(batch, stacking.moved(common, places), places.ndim)
        return batch

    def _joined(
        self, parts: list[Any], stacked: bool, unlike: bool = False, examples: Sequence[Any] = ()
    ) -> Any:
        if self._collate_fn is not None:
            return self._collate_fn(parts)
        if stacked and not self._dense:
            return stacking.stack_parts(parts, self._lazy or unlike)
        if not all(map(_is_tensordict, parts)):
            return stacking.stack_parts(parts, False) if stacked else stacking.chain(parts)
        keys = self._dense or "union"
        if stacked and not (parts[0].ndim and len({part.batch_size[:1] for part in parts}) == 1):
            return dense.join([part.unsqueeze(0) for part in parts], keys)
        batch = dense.join(parts, keys, [e for e in examples if e.ndim == parts[0].ndim])
        return batch.reshape(len(parts), -1, *batch.batch_size[1:]) if stacked else batch

    def _chained(self, parts: list[Any]) -> Any:
        if all(map(_is_tensordict, parts)):
            return dense.join(parts, self._dense or "union")
        return stacking.chain(parts)

    def _labelled_parts(self, read: Read) -> list[Any]:
        """Return each part, collated and transformed, with its rows' metadata."""
        info = {key: value for key, value in read.info.items() if key in COMMON}
        if info[IDS].ndim > 1:
            lines = zip(*[value.unbind(0) for value in info.values()], strict=True)
        else:
            lines = zip(
                *[value.split_with_sizes(read.counts) for value in info.values()], strict=True
            )
        parts = []
        for number, line in enumerate(lines):
            own = dict(zip(info, line))  # noqa: B905
            places = None
            if read.parts is not None:
                part = read.parts[number]
            else:
                try:
                    part, places = self._finished(read, number)
                except Exception as error:
                    read.members[number].blame(error)
                    raise
            if type(part) is TensorDict or isinstance(part, TensorDictBase):
                if read.infos and not (read.nested and number in read.nested):
                    extras = {k: v for k, v in read.infos[number].items() if k not in COMMON}
                    if extras:
                        metadata.attach(part, extras, places)
                if places is None:
                    stacking.label(part, own, 1)
                else:
                    stacking.label(part, stacking.moved(own, places), places.ndim)
            parts.append(part)
        return parts

    def _finished(self, read: Read, number: int) -> tuple[Any, torch.Tensor | None]:
        """Return a part after its transforms, and which drawn row is where if they moved any."""
        member, fetch, info = read.members[number], read.fetches[number], read.infos[number]
        buffer: Any = member.buffer
        if fetch is None:
            assert read.nested is not None
            part = buffer._assembled(read.nested[number])
            before = part.batch_size if _is_tensordict(part) else None
            part = member.transform(part)
            untouched = not (member.transform.reads or buffer._transform.reads)
            if before is None or not _is_tensordict(part):
                return part, None
            if untouched and before[:1] == info[IDS].shape:
                return part, None
            return part, stacking.places_in(part, info, before)
        part = fetch()
        if member.collate_fn is not None:
            part = member.collate_fn(copy_row(part))
        elif not buffer._views:
            part = buffer._collate(part)
        before = part.batch_size if _is_tensordict(part) else None
        part = member.transform(buffer._transform(part))
        if before is None or not _is_tensordict(part):
            return part, None
        if not (member.transform.reads or buffer._transform.reads) and before[:1] == (
            read.counts[number],
        ):
            return part, None
        return part, buffer._trace(part, info, before)


def _is_tensordict(value: Any) -> bool:
    return type(value) is TensorDict or isinstance(value, TensorDictBase)
