"""The write path: inverse transforms once, then every check and reservation, then the commit."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection

from tensorreplay import interrupts
from tensorreplay.arena.locks import Held
from tensorreplay.buffers.gate import Gate
from tensorreplay.buffers.parts import BufferParts
from tensorreplay.buffers.priorities import Priorities
from tensorreplay.checks import is_overridden
from tensorreplay.errors import warn
from tensorreplay.journal import LENGTH
from tensorreplay.schema.batches import join_rows, transposed
from tensorreplay.schema.flatten import as_tensordict, leading_shape
from tensorreplay.schema.tree import ANY_RAGGED
from tensorreplay.storages import Storage, TensorStorage, indexing, lending
from tensorreplay.storages.packing.group import OverlapError
from tensorreplay.transaction import Pending, carry_out, unchecked
from tensorreplay.writers import RoundRobinWriter, Writer


class WritePath:
    """How rows get into one buffer."""

    def __init__(self, parts: BufferParts, priorities: Priorities, gate: Gate) -> None:
        self.parts, self.priorities, self.gate = parts, priorities, gate
        self._users_sampler = is_overridden(parts.sampler, "add", "extend")
        self._unheard = not (self._users_sampler or parts.rules)
        ours = not (
            is_overridden(parts.writer, "add", "extend", "write_at")
            or is_overridden(parts.storage, "set")
        )
        columns = isinstance(parts.storage, TensorStorage) and parts.in_ring and ours
        self._converts = parts.labelled and not (
            columns and self._unheard and not parts.transforms.writes
        )
        """Whether a dict has to become a TensorDict, as not only columns are going to read it."""
        self.as_given = not (parts.transforms.writes or parts.dim_extend or self._converts)
        self.is_fussy = parts.limiter is not None or parts.storage.links_rows
        """Whether a write to several buffers has to ask more than `prepare` does."""
        self._prepare_rows = (
            functools.partial(Writer.prepare_rows, parts.writer)
            if is_overridden(parts.writer, "add", "extend")
            else parts.writer.prepare_rows
        )
        self._can_be_bare = (
            self.as_given and self._unheard and not (parts.limiter or parts.storage.is_shared)
        )
        self._is_first = not (parts.labelled or parts.storage.journal.header[LENGTH])
        self._bare = self._can_be_bare and not self._is_first
        lanes = parts.dim_extend == 1 and parts.storage.ndim == 2
        plain = columns and self._unheard and not (parts.transforms.writes or parts.limiter)
        self._turning = (
            parts.writer
            if lanes
            and plain
            and isinstance(parts.writer, RoundRobinWriter)
            and not parts.storage.is_shared
            else None
        )

    def write(self, data: Any, batched: bool, with_priorities: bool = True) -> Any:
        """Do a buffer's `extend`, or without `batched` its `add`."""
        if self._bare and not (self.priorities.active and self.priorities.are_in(data)):
            return self.parts.writer.extend(data) if batched else self.parts.writer.add(data)
        if self._is_first:
            self._see_first(data, batched)
        if self._turning and batched and type(data) in (TensorDict, dict):
            index = None if self.priorities.are_in(data) else self._turning.extend_turned(data)
            if index is not None:
                return index
        rows = data if self.as_given else self.inverse(data, batched)
        if rows is None:
            return torch.zeros(0, self.parts.storage.ndim, dtype=torch.int64)
        try:
            if self.parts.limiter is None:
                return self.store(rows, batched, with_priorities)
            return self._store_in_turn(rows, batched, with_priorities)
        except lending.REFUSALS:
            if not self.parts.storage.take_back():
                raise
        return self.gate.current_port.writes._store_in_turn(rows, batched, with_priorities)  # noqa: SLF001

    def _see_first(self, data: Any, batched: bool) -> None:
        """Warn, as TorchRL's plain buffers do, of an `add` that looks like an `extend`."""
        self._is_first, self._bare = False, self._can_be_bare
        many = not batched and is_tensor_collection(data) and data.ndim >= self.parts.storage.ndim
        if many and os.environ.get("RL_WARNINGS", "1").lower() not in ("0", "false"):
            warn(
                f"Using `add()` with a TensorDict that has batch_size={list(data.shape)} stores it "
                "as one row, where `extend()` would store several. RL_WARNINGS=0 hides this."
            )

    def _store_in_turn(self, rows: Any, batched: bool, with_priorities: bool) -> Any:
        with interrupts.deferred, self.gate.admitting(self.count(rows, batched)):
            # The buffer may have been shared during the wait.
            return self.gate.current_port.writes.store(rows, batched, with_priorities)

    def inverse(self, data: Any, batched: bool) -> Any:
        """Return the rows to store for `data`, or None. This needs no lock."""
        parts = self.parts
        turned = parts.labelled and batched and parts.dim_extend
        if isinstance(data, dict) and (self._converts or (turned and _has_lists(data))):
            dims = max(parts.storage.ndim - 1 + batched, (parts.dim_extend + 1) * batched)
            data = as_tensordict(data, dims, parts.storage.known_leaves())
        if parts.transforms.writes:
            # Transforms expect a time dimension.
            timed = not (batched or parts.labelled) and is_tensor_collection(data)
            data = parts.transforms.inv(data.unsqueeze(-1) if timed else data)
            data = data.squeeze(-1) if timed and data is not None else data
        return transposed(data, parts.dim_extend) if batched and data is not None else data

    def count(self, rows: Any, batched: bool) -> int:
        """Return how many slots some rows fill."""
        storage, known = self.parts.storage, dict.fromkeys(self.parts.storage.ragged, ANY_RAGGED)
        return math.prod(
            leading_shape(rows, storage.ndim - 1 + batched, self.parts.labelled, known)
        )

    def store(self, rows: Any, batched: bool, with_priorities: bool) -> Any:
        """Write what `inverse` returned. Where only the writer has anything to do, it does all."""
        priorities, writer = self.priorities, self.parts.writer
        if self._unheard and not (
            priorities.active and with_priorities and priorities.are_in(rows)
        ):
            return writer.extend(rows) if batched else writer.add(rows)
        with self.parts.storage.mutex:
            return self.prepare(rows, batched, with_priorities).commit()

    def prepare(self, rows: Any, batched: bool, with_priorities: bool) -> Pending[Any]:
        """Make the checks of the priorities, the writer and the storage. The lock is held."""
        parts, values = self.parts, None
        if with_priorities and self.priorities.are_in(rows):
            values = self.priorities.brought_by(rows, self.count(rows, batched))
        count = None if parts.rules is None else parts.rules.tally(rows, batched)
        pending = self._prepare_rows(rows, batched)
        if count is not None:
            pending.then(count)
        if self._users_sampler:
            pending.then(
                functools.partial(_tell, parts.sampler.extend if batched else parts.sampler.add)
            )
        return pending if values is None else self.priorities.after(pending, values)

    def overwrite(self, index: Any, rows: Any) -> None:
        """Put what `inverse` would return at an index of the storage."""
        storage = self.parts.storage
        with storage.mutex:
            pending = Pending(lambda: storage.__setitem__(index, rows))
            if len(storage) and self.priorities.are_in(rows):
                slots = indexing.resolve(index, storage.live_shape(), storage.grid.shape[0]).ravel()
                if (values := self.priorities.brought_by(rows, len(slots))) is not None:
                    pending = self.priorities.after(pending.then(lambda _: slots), values)
            pending.commit()


def _has_lists(value: Any) -> bool:
    """Tell whether a dict has lists, which are arrays here but containers to `transposed`."""
    if isinstance(value, dict | tuple):
        return any(map(_has_lists, value.values() if isinstance(value, dict) else value))
    return type(value) is list


def _tell(hear: Callable[[Any], None], index: Any) -> Any:
    hear(index)
    return index


@dataclasses.dataclass(slots=True)
class Offer:
    """One buffer's share of a write to several."""

    path: WritePath
    storage: Storage
    target: int
    """The storage's id."""
    rows: Any
    batched: bool
    with_priorities: bool = True
    own_method: Callable[[Any], Any] | None = None
    """A subclass's `add` or `extend`. It gets the rows as they came, and cannot be split."""
    within: Callable[[Any], AbstractContextManager[Any]] | None = None
    """The context of the checks. It takes the rows, and gives those to write."""
    then: Callable[[Any], Any] | None = None
    """Makes the result from the rows' index, right after they are written."""

    def prepare(self) -> Pending[Any]:
        """Check this share, and reserve its memory."""
        if self.own_method is not None:
            pending = unchecked(functools.partial(self.given_to, self.own_method))
        elif self.within is None:
            pending = self.path.prepare(self.rows, self.batched, self.with_priorities)
        else:
            with self.within(self.rows) as rows:
                pending = self.path.prepare(rows, self.batched, self.with_priorities)
        return pending if self.then is None else pending.then(self.then)

    def given_to(self, call: Callable[[Any], Any]) -> Any:
        """Call a function with the rows, in their context."""
        with (self.within or contextlib.nullcontext)(self.rows) as rows:
            return call(rows)

    def rehearse(self) -> Pending[Any]:
        """Do the same, but for how the rows follow on from earlier ones: `write_all` asks that."""
        try:
            return self.prepare()
        except OverlapError:
            return Pending(lambda: None)


def write_all(offers: Sequence[Offer]) -> list[Any]:
    """Write every offer or none, and return their results."""
    try:
        return _write_all(offers)
    except lending.REFUSALS:
        ours = all(offer.own_method is None for offer in offers)  # Those may have written.
        if not (ours and sum(offer.storage.take_back() for offer in offers)):
            raise
    for offer in offers:
        offer.path = offer.path.gate.current_port.writes
    return _write_all(offers)


def _write_all(offers: Sequence[Offer]) -> list[Any]:
    storages = [offer.storage for offer in offers]
    if not any([offer.path.is_fussy for offer in offers]):
        with Held(storages):
            return carry_out(offers)
    ours = [offer for offer in offers if offer.own_method is None]
    gates = [offer.path.gate for offer in ours]
    with interrupts.deferred, contextlib.ExitStack() as stack:
        for offer, gate in zip(ours, gates, strict=True):
            if offer.path.parts.limiter is not None:
                rows = offer.path.count(offer.rows, offer.batched)
                stack.enter_context(gate.admitting(rows, [g for g in gates if g is not gate]))
        stack.enter_context(Held(storages))
        for storage in {id(each): each for each in storages if each.links_rows}.values():
            _check_in_line([offer for offer in ours if offer.storage is storage])
        return carry_out(offers)


def _check_in_line(group: list[Offer]) -> None:
    """Refuse offers to one storage whose rows, end to end, do not follow on as it demands."""
    if len(group) > 1 and all(offer.path.parts.writer.follows_ring for offer in group):
        batches = [offer.rows if offer.batched else offer.rows.unsqueeze(0) for offer in group]
        whole = dataclasses.replace(group[0], rows=join_rows(batches, fill=True))
        whole.given_to(lambda rows: whole.storage.prepare_append(rows, True).abandon())


def empty_all(buffers: Sequence[Any], empty_write_count: bool = True) -> None:
    """Empty some buffers that hold rows, or none if one refuses."""
    with Held([buffer.storage for buffer in buffers]), interrupts.atomic:
        for buffer in buffers:
            buffer._own_port.refuse_if_subset("empty")
            buffer.writer.check_writable()
            buffer.storage.begin_write()
        for buffer in buffers:
            buffer.empty(empty_write_count)
