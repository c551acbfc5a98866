"""One buffer's plans, and all that storages, ensembles and multi-agent buffers may ask of it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorreplay.arena import Part, RandomStream
from tensorreplay.arena.locks import Held
from tensorreplay.arena.part import share
from tensorreplay.arena.space import Space
from tensorreplay.buffers.gate import Event, Gate
from tensorreplay.buffers.keyed import KeyedReads, makes_keys, metadata_of, picking, unasked_flags
from tensorreplay.buffers.outputs import Reuse, copy_into, tensors_of
from tensorreplay.buffers.parts import BufferParts, Collate
from tensorreplay.buffers.prefetch import Claim, Prefetcher
from tensorreplay.buffers.priorities import Priorities
from tensorreplay.buffers.reads import ReadPlan, Reads, Sample, UserReads, plan_read
from tensorreplay.buffers.shared import SharedReadPlan, SharedWritePath
from tensorreplay.buffers.transforms import Transforms
from tensorreplay.buffers.writes import Offer, WritePath
from tensorreplay.checks import is_overridden
from tensorreplay.indexes import updates
from tensorreplay.interrupts import atomic
from tensorreplay.kernels.contract import slot_error
from tensorreplay.rate_limiter import check_timeout
from tensorreplay.schema import as_path
from tensorreplay.schema.batches import pinned
from tensorreplay.schema.padding import beside
from tensorreplay.storages.base import storages_of
from tensorreplay.storages.labels import INDEX
from tensorreplay.storages.picking import Keys, Picker, as_keys
from tensorreplay.views import View

_MAX_KEYED = 64


class Port:
    """It never changes: a buffer that does makes a new one, and this one `expired`.

    It holds its buffer weakly, only to call a subclass's own methods.
    """

    expired = False
    roster: Any = None
    """An ensemble's members."""

    def __init__(
        self,
        buffer: Any,
        parts: BufferParts,
        prefetcher: Prefetcher | None,
        reads: Reads | None = None,
    ) -> None:
        self._buffer, self.parts, self.prefetcher = weakref.ref(buffer), parts, prefetcher
        self.dependents: weakref.WeakSet[Port] = weakref.WeakSet()
        """The ports of the ensembles that have planned with this one."""
        storage, shared = parts.storage, parts.storage.is_shared
        self._keyed: dict[Keys, KeyedReads] = {}
        self.own_reads = self.reads = reads = reads or _planned(parts)
        """`reads` is what `sample` uses. They differ for a subclass with its own `_sample`."""
        if (method := self._overriding("_sample")) is not None:
            self.reads = UserReads(reads, method)
        self.gate, self._reuse = Gate(parts, self.reads.can_sample, self._buffer), Reuse()
        self.priorities = Priorities(parts, self._overriding("update_priority"))
        self.writes = (SharedWritePath if shared else WritePath)(parts, self.priorities, self.gate)
        self._own_methods = self._overriding("add"), self._overriding("extend")
        self._hooked = is_overridden(parts.sampler, "mark_update") or is_overridden(
            buffer, "mark_update"
        )
        self._hearing = False
        storage.listen(self, self._hooked)

    def _overriding(self, name: str) -> weakref.WeakMethod[Callable[..., Any]] | None:
        buffer = self.buffer
        return weakref.WeakMethod(getattr(buffer, name)) if is_overridden(buffer, name) else None

    @property
    def buffer(self) -> Any:
        """The buffer, or None once it is gone or has another port."""
        return None if self.expired else self._buffer()

    def expire(self) -> None:
        """Hear that the buffer has changed, and tell the ensembles that it is in."""
        self.expired = True
        for dependent in list(self.dependents):
            dependent.outdate()

    def outdate(self) -> None:
        """Hear that a member has changed. Only an ensemble has any."""

    def keyed(self, keys: Any) -> KeyedReads:
        """Return the plan for samples with only these keys, which is made once."""
        paths = as_keys(keys)
        if (reads := self._keyed.get(paths)) is None:
            if len(self._keyed) >= _MAX_KEYED:
                self._keyed.clear()
            reads = self._keyed[paths] = self._plan_keyed(paths)
        return reads

    def _plan_keyed(self, keys: Keys) -> KeyedReads:
        parts, users = self.parts, self.reads is not self.own_reads
        needed = parts.rules.kept_with(keys) if parts.rules else frozenset()
        some = parts if users else picking(parts, keys | needed)
        made = users or makes_keys(parts)
        return KeyedReads(
            self.reads if some is parts else _planned(some),
            keys,
            metadata_of(parts) - unasked_flags(parts, keys) | needed | beside(keys if made else ()),
            () if made else [parts],
            exact=some is not parts and not parts.views,
            made=made,
        )

    def queued_sample(
        self,
        reads: Reads,
        size: int,
        usual: bool,
        wait: bool,
        timeout: float | None,
        cancel: Event | None,
    ) -> Sample:
        """Return a batch that has to wait its turn: for rows, the limiter or the prefetcher.

        Only those of the `usual` size are prefetched.
        """
        self.gate.refuse_if_closed()
        if self.parts.limiter is not None or (wait and not self.prefetcher):
            ready = self._buffer().can_sample  # type: ignore[union-attr]
            return self.gate.sample(reads, size, ready, wait, check_timeout(timeout), cancel)
        if not usual:
            return reads.sample(size)
        if not isinstance(reads, KeyedReads):
            return self.next_batch(size)
        reads.check()  # Batches that were drawn ahead come first.
        return reads.trimmed(self.next_batch(size)) if self.prefetcher else reads.sample(size)

    def next_batch(self, size: int) -> Sample:
        """Return the prefetcher's next batch, where prefetching pays."""
        prefetcher, reads, sampler = self.prefetcher, self.reads, self.parts.sampler
        if prefetcher is None or not (
            prefetcher.depth and (prefetcher or reads.worth_a_thread(size))
        ):
            return reads.sample(size)
        return prefetcher.take(
            lambda: reads.claim(size, True), lambda: not sampler.ran_out, self._count
        )

    def requeue(self, batches: Sequence[Sample], clocks: list[list[int]] | None) -> None:
        """Have the prefetcher hold just these, which were drawn at `clocks` of the storages."""
        if self.prefetcher is None:
            return
        storages, claims = storages_of(self.buffer), []
        for place, batch in enumerate(batches):
            ticks = dict(zip(map(id, storages), clocks[place], strict=True)) if clocks else None
            holds = self.own_reads.holding(batch[1][INDEX], ticks)
            ready = functools.partial(pinned if self.parts.pin_memory else tuple, batch)
            claims.append(Claim(ready, self.reads.rows_in(batch[1]), storages, holds, ticks))
        self.prefetcher.refill(claims)

    def queued(self) -> tuple[list[Sample], list[list[int]]]:
        """Wait for the prefetched batches, and return the arguments of `requeue`."""
        if self.prefetcher is None:
            return [], []
        return self.prefetcher.ready(), self.prefetcher.ticks(storages_of(self.buffer))

    def copy_sample(self, out: Any, take: Callable[[], Sample]) -> Sample:
        """Return what `take` does, with the batch copied into `out`."""
        with Held([self.parts.storage]):
            apart = self._reuse.allows(tensors_of(out), self.parts.storage)
        batch, info = take()
        return copy_into(out, batch, apart), info

    def _count(self, rows: int) -> None:
        with self.parts.storage.mutex:
            self.reads.count(rows)

    def evaluation_reads(self, stream: RandomStream) -> Reads:
        """Plan reads that draw from `stream`, and change nothing."""
        parts = self.parts.for_evaluation(stream)
        return ReadPlan(parts, plan_read(parts))

    def refuse_if_subset(self, method: str) -> None:
        """Refuse a method that is about all stored rows."""
        if self.parts.sampler.subset_index is not None:
            raise RuntimeError(
                f"a subset shares its rows, so it cannot {method} them: call {method} on the "
                "buffer that it was taken from"
            )

    # For composites.

    def parts_within(self, views: tuple[View, ...]) -> BufferParts:
        """Return the parts with an ensemble's `views` after its own, or refuse those."""
        if not views:
            return self.parts
        parts = self.parts._replace(views=(*self.parts.views, *views))
        if len(set(map(id, parts.views))) < len(parts.views):
            raise ValueError("a view is given to both the ensemble and a member: choose one")
        for view in parts.views:
            view.join_buffer(parts)
        if parts.labelled:
            parts.storage.optional_keys |= set(map(as_path, parts.added_keys))
        return parts

    def plan_within(
        self,
        collate_fn: Collate | None,
        transforms: Transforms,
        views: tuple[View, ...],
        evaluation: RandomStream | None,
        keys: Keys | None = None,
    ) -> ReadPlan:
        """Plan the reads of this buffer as a member, with what the ensemble adds to them."""
        parts, first = self.parts, self.parts.transforms
        if evaluation is None:
            parts = self.parts_within(views)
        else:  # The training plan has joined the views.
            parts = parts._replace(views=(*parts.views, *views)).for_evaluation(evaluation)
        if collate_fn is not None and parts.views:  # Views need a batch, so it comes after them.
            first = Transforms().followed_by(collate_fn, *first.reads)
        elif collate_fn is not None:
            parts = parts._replace(collate_fn=collate_fn)
        parts = parts._replace(transforms=first.followed_by(*transforms.reads))
        if keys is not None and (parts := picking(parts, keys)).picker is None:
            narrow = Picker(parts.storage, keys).narrowed
            parts = parts._replace(transforms=parts.transforms.followed_by(narrow))
        return ReadPlan(parts, plan_read(parts))

    def offer(self, data: Any, batched: bool, update_priority: bool | None = None) -> Offer | None:
        """Return what `extend` or `add` would store, for `write_all`. None if it is nothing."""
        writes, storage, reference = self.writes, self.parts.storage, self._own_methods[batched]
        offer = Offer(writes, storage, id(storage), data, batched, update_priority is not False)
        if reference is not None and (method := reference()) is not None:
            options = {} if update_priority is None else {"update_priority": update_priority}
            offer.own_method = functools.partial(method, **options)
        elif not writes.as_given:
            offer.rows = writes.inverse(data, batched)
        return None if offer.rows is None else offer

    # For the storage.

    def hear_write(self, index: torch.Tensor) -> None:
        if self._hooked:
            hearing, self._hearing = self._hearing, True
            try:
                self.buffer.mark_update(index)
            finally:
                self._hearing = hearing

    def hear_edit(self, index: Any) -> None:
        self.parts.sampler.mark_update(index, storage=self.parts.storage)

    def mark_update(self, index: Any) -> None:
        """Do a buffer's `mark_update`, which its own override calls when it hears of a write."""
        storage = self.parts.storage
        with storage.mutex, atomic:
            if self._hearing:
                return self.hear_edit(index)
            slots = updates.as_slots(index, storage).reshape(-1).numpy(force=True)
            if len(slots) and slots.max() >= storage.max_size:
                raise slot_error(slots.max(), storage.max_size)
            storage.journal.edit(slots[(slots >= 0) & (slots < len(storage))])
            storage.announce_edit(index)

    def join_storage(self) -> None:
        buffer, space = self.buffer, self.parts.storage.mutex
        assert isinstance(space, Space)
        with space:
            parts: list[Part] = [part for _, part in buffer._walk()]
            share(parts, space)
            for chain in buffer._chains():
                chain.share_memory_()
            buffer.shared = True


def _planned(parts: BufferParts) -> ReadPlan:
    steps = plan_read(parts)
    brief = steps.direct and steps.traits.flat_info and steps.traits.independent
    return (SharedReadPlan if brief and parts.storage.is_shared else ReadPlan)(parts, steps)
