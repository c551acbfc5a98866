"""Turn the rows that were copied from the members into the batch that the caller gets."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict

from tensorreplay.buffers import metadata
from tensorreplay.buffers.access import pinned
from tensorreplay.ensemble import dense, stacking
from tensorreplay.ensemble.labels import COMMON, Labels
from tensorreplay.ensemble.members import Member
from tensorreplay.ensemble.membership import Membership
from tensorreplay.ensemble.stacking import is_tensordict
from tensorreplay.samplers.base import Info
from tensorreplay.schema.batches import copy_row
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import INDEX

Finished = tuple[Any, torch.Tensor | None]
"""A part after its transforms, and which drawn row is where if they moved any."""


class OwnRows(NamedTuple):
    """A part that a plain member reads in its own way."""

    member: Member
    info: Info
    fetch: Callable[[], Any]

    def finish(self) -> Finished:
        member, info, buffer = self.member, self.info, self.member.buffer
        part, dims = self.fetch(), buffer._sampler._batch_dims
        if member.collate_fn is not None:
            part = member.collate_fn(copy_row(part))
        elif not buffer._views:
            part = buffer._collate(part)
        if dims > 1:
            part = buffer._sampler._shaped(part, info[INDEX][0].shape)
        before = part.batch_size if is_tensordict(part) else None
        part = member.transform(buffer._transform(part))
        if not is_tensordict(part):
            return part, None
        places = None
        if before is not None and (member.transform.reads or buffer._transform.reads):
            places = buffer._trace(part, info, before)
        if places is None and dims > 1:
            drawn = info[INDEX][0]
            places = torch.arange(drawn.numel()).view(drawn.shape)
        own = {key: value for key, value in info.items() if key not in COMMON}
        if own:
            metadata.attach(part, own, places, dims)
        return part, places


class InnerRows(NamedTuple):
    """A part that a nested ensemble has read."""

    member: Member
    read: Read

    def finish(self) -> Finished:
        inner: Any = self.member.buffer
        part = inner._assembled(self.read)
        before = part.batch_size if is_tensordict(part) else None
        part = self.member.transform(part)
        if before is None or not is_tensordict(part):
            return part, None
        if before[:1] != self.read.labels.shape:  # Its own transforms have reshaped it.
            before = self.read.labels.shape
        return part, self.read.labels.places_in(part, before)


@dataclasses.dataclass(slots=True)
class Read:
    """A batch whose rows are drawn. They are in either `copies` or `pending`."""

    ids: list[int]
    counts: list[int]
    storages: list[Storage]
    labels: Labels
    """The metadata of all rows, in the shape of the batch."""
    examples: Sequence[TensorDict] = ()
    """Batches of no rows, whose keys a dense batch must have too."""
    copies: Sequence[TensorDict] = ()
    """Each part's rows, if no member has anything to add."""
    together: bool = False
    """Whether `copies` is instead the whole batch in one piece, as the members agree."""
    pending: Sequence[OwnRows | InnerRows] = ()


class Assembly(Membership):
    """Part of `ReplayBufferEnsemble`. Nothing here needs a lock."""

    _lazy: bool
    _dense: str | None

    def _result(self, read: Read) -> tuple[Any, Any]:
        result = self._assembled(read), read.labels.as_info()
        return pinned(result) if self._pin_memory else result

    def _assembled(self, read: Read) -> Any:
        labels = read.labels
        if read.together:
            batch = read.copies[0]
            labels.put(batch)
        else:
            lead, parts = labels.shape, self._labelled_parts(read)
            # Copies are only kept apart if they differ, or were asked to be.
            batch = self._joined(parts, len(lead) > 1, bool(read.copies), read.examples)
            unlabelled = self._collate_fn and is_tensordict(batch) and INDEX not in batch
            if unlabelled and batch.batch_size[: len(lead)] == lead:
                labels.put(batch)
        return self._transformed(batch, labels) if self._transform.reads else batch

    def _transformed(self, batch: Any, labels: Labels) -> Any:
        """Apply the ensemble's own transform, and have the metadata follow the rows."""
        before = batch.batch_size if is_tensordict(batch) else None
        batch = self._transform(batch)
        if before is not None and is_tensordict(batch):
            _relabel(batch, labels.common(), labels.places_in(batch, before))
        return batch

    def _labelled_parts(self, read: Read) -> list[Any]:
        """Return each part, collated and transformed, with its rows' metadata."""
        if read.copies:
            read.labels.put_each(read.copies, read.counts)
            return list(read.copies)
        parts = []
        for rows, labels in zip(read.pending, read.labels.common().parts(read.counts), strict=True):
            with rows.member.blamed():
                part, places = rows.finish()
                if is_tensordict(part):
                    _relabel(part, labels, places)
            parts.append(part)
        return parts

    def _joined(
        self, parts: list[Any], stacked: bool, unlike: bool = False, examples: Sequence[Any] = ()
    ) -> Any:
        if self._collate_fn is not None:
            return self._collate_fn(parts)
        if not stacked:
            return self._chained(parts, examples)
        if not (self._dense and all(map(is_tensordict, parts))):
            return stacking.stack_parts(parts, self._lazy or unlike)
        if not parts[0].ndim or len({part.batch_size[:1] for part in parts}) > 1:
            return dense.join([part.unsqueeze(0) for part in parts], self._dense)
        return dense.join(parts, self._dense, examples, stacked=True)

    def _chained(self, parts: list[Any], examples: Sequence[Any] = ()) -> Any:
        if all(map(is_tensordict, parts)):
            return dense.join(parts, self._dense or "union", examples)
        return stacking.chain(parts)


def _relabel(batch: Any, labels: Labels, places: torch.Tensor | None) -> None:
    (labels if places is None else labels.moved(places)).put(batch)
