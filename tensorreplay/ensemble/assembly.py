"""Turn the rows that were copied from the members into the batch that the caller gets."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import LazyStackedTensorDict, TensorDict

from tensorreplay.buffers import metadata
from tensorreplay.buffers.parts import BufferParts
from tensorreplay.buffers.reads import ReadPlan
from tensorreplay.ensemble.contract import Contract
from tensorreplay.ensemble.labels import COMMON, Labels
from tensorreplay.ensemble.members import Member
from tensorreplay.samplers.base import Info
from tensorreplay.schema.batches import join_rows, stack_alike, stack_rows
from tensorreplay.schema.padding import OFFSETS
from tensorreplay.schema.private_api import is_tensordict, lazy_stack
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import INDEX

Finished = tuple[Any, torch.Tensor | None]
"""A part after its transforms, and which drawn row is where if they moved any."""


class OwnRows(NamedTuple):
    """A part that a plain member reads in its own way."""

    member: Member
    plan: ReadPlan
    info: Info
    fetch: Callable[[], Any]

    def finish(self) -> Finished:
        info, dims, fit = self.info, self.plan.traits.dims, self.member.fit
        part, places = self.plan.transformed(self.fetch(), info, True)
        if not is_tensordict(part):
            return fit.finish(part) if fit else part, None
        if places is None and dims > 1:
            drawn = info[INDEX][0]
            places = torch.arange(drawn.numel()).view(drawn.shape)
        own = {key: value for key, value in info.items() if key not in COMMON}
        if own:
            metadata.attach(part, own, places, dims)
        return fit.finish(part) if fit else part, places


class InnerRows(NamedTuple):
    """A part that a nested ensemble has read."""

    member: Member
    assembly: Assembly
    read: Read

    def finish(self) -> Finished:
        part = self.assembly.assembled(self.read)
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
    examples: Mapping[int, TensorDict] | None = None
    """Batches of no rows, by member id, whose keys a dense batch must have too."""
    copies: Sequence[TensorDict] = ()
    """Each part's rows, if no member has anything to add."""
    together: bool = False
    """Whether `copies` is instead the whole batch in one piece, as the members agree."""
    pending: Sequence[OwnRows | InnerRows] = ()


class Assembly:
    """How one ensemble joins its parts. Nothing here needs a lock."""

    def __init__(self, parts: BufferParts, lazy: bool, contract: Contract) -> None:
        self._collate_fn, self._transform = parts.collate_fn, parts.transforms
        self.lazy, self.contract, self.dense = lazy, contract, contract.padding.keys

    def assembled(self, read: Read) -> Any:
        """Return the batch, labelled and transformed."""
        labels = read.labels
        if read.together:
            batch = read.copies[0]
            labels.put(batch)
            if self.contract.adds_keys and (self.dense or batch.ndim == 1):
                batch = self.contract.completed([batch], read.ids)[0]
        else:
            lead, parts = labels.shape, self.labelled_parts(read)
            # Copies are only kept apart if they differ, or were asked to be.
            batch = self.joined(parts, len(lead) > 1, bool(read.copies), read)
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

    def labelled_parts(self, read: Read) -> list[Any]:
        """Return each part, collated and transformed, with its rows' metadata."""
        if read.copies:
            read.labels.put_each(read.copies, read.counts)
            return list(read.copies)
        parts = []
        for rows, labels in zip(read.pending, read.labels.common().parts(read.counts), strict=True):
            with rows.member.blamed():
                part, places = rows.finish()
                if is_tensordict(part):
                    if not part.ndim and OFFSETS in part:
                        raise ValueError("packed parts cannot be joined: pack the ensemble's batch")
                    _relabel(part, labels, places)
            parts.append(part)
        return parts

    def joined(
        self, parts: list[Any], stacked: bool, unlike: bool = False, read: Read | None = None
    ) -> Any:
        """Return the parts stacked, or else end to end. Without a `read` they are no sample."""
        if self._collate_fn is not None:
            return self._collate_fn(parts)
        if not stacked:
            return self.chained(parts, read)
        if not (self.dense and all(map(is_tensordict, parts))):
            return _stack_parts(parts, self.lazy or unlike)
        ids, examples = (read.ids, read.examples or {}) if read else ((), {})
        if not parts[0].ndim or len({part.batch_size[:1] for part in parts}) > 1:
            return self.contract.join([part.unsqueeze(0) for part in parts], ids, {})
        return self.contract.join(parts, ids, examples, stacked=True)

    def chained(self, parts: list[Any], read: Read | None = None) -> Any:
        """Return the parts end to end, padded where they differ."""
        if not all(map(is_tensordict, parts)):
            return join_rows(parts)
        return self.contract.join(parts, *((read.ids, read.examples or {}) if read else ((), {})))


def _stack_parts(parts: Sequence[Any], lazy: bool) -> Any:
    """Stack densely if the parts agree in keys and shapes and `lazy` is off, else lazily."""
    if not all(map(is_tensordict, parts)):
        return stack_rows(parts)
    if len({part.device for part in parts}) > 1:
        parts = [part.copy().clear_device_() for part in parts]
    dense = None if lazy else stack_alike(parts)
    if dense is not None:
        return dense
    alike = len({part.batch_size for part in parts}) == 1
    return lazy_stack(parts) if alike else LazyStackedTensorDict(*parts)


def _relabel(batch: Any, labels: Labels, places: torch.Tensor | None) -> None:
    (labels if places is None else labels.moved(places)).put(batch)
