"""The read plan: draw and gather under the lock, then collate, transform and label after it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from tensordict import TensorDictBase
from torch.autograd.graph import increment_version

from tensorreplay.arena import CPU
from tensorreplay.buffers import metadata
from tensorreplay.buffers.outputs import Reuse, copy_into
from tensorreplay.buffers.parts import SAMPLE_CALLS, SAMPLED_ROWS, BufferParts
from tensorreplay.buffers.prefetch import Claim, Ticks, defer
from tensorreplay.buffers.selection import require_drawable
from tensorreplay.checkpoint.journal import OBJECTS
from tensorreplay.checks import is_ours, is_overridden
from tensorreplay.indexes.episodes import flat_slots
from tensorreplay.interrupts import interruptible
from tensorreplay.journal import CLOCK, LENGTH
from tensorreplay.samplers.base import DrawTraits, Info, traits_of
from tensorreplay.schema import Path, as_path
from tensorreplay.schema.batches import copy_row, pinned, shallow_copy
from tensorreplay.schema.private_api import is_tensordict, set_flat_entries, set_nested_entries
from tensorreplay.storages import Storage, indexing
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.labels import GENERATION, INDEX, WEIGHT
from tensorreplay.storages.picking import Picker
from tensorreplay.views import View
from tensorreplay.views.base import SERVING, RowSource, needs_of

T = TypeVar("T")
Sample = tuple[Any, Any]
"""A batch, and its info."""
Stage = Callable[[Any, Info], Any]
"""Takes rows and their info, and returns the rows to hand on."""
WORTH_A_THREAD = 1 << 18
"""Bytes in a plain batch below which handing it to a thread costs more than copying it."""


class Reads:
    """How a buffer makes its batches."""

    parts: BufferParts

    def sample(self, size: int, counted: bool = True) -> Sample:
        """Return a batch. It is counted as it is drawn, so Ctrl-C cannot come between the two."""
        raise NotImplementedError

    def claim(self, size: int, ahead: bool) -> Claim:
        """Fix a batch's rows now, uncounted. With `ahead`, their copy may wait for a thread."""
        return Claim(functools.partial(self.sample, size, False), size, [self.parts.storage])

    def can_sample(self, size: int) -> bool:
        """Tell whether there is a batch. The caller holds the lock."""
        storage, sampler, rules = self.parts.storage, self.parts.sampler, self.parts.rules
        return not (rules and rules.refusal()) and sampler.can_sample(storage, size)

    def count(self, rows: int, calls: int = 1) -> None:
        """Count batches that were served. The caller holds the lock."""
        counts = self.parts.counts
        counts[SAMPLE_CALLS] += calls
        counts[SAMPLED_ROWS] += rows

    def rows_in(self, info: Any) -> int:
        """Return how many rows a batch's info describes."""
        index = info[INDEX]
        return (index[0] if type(index) is tuple else index).numel()

    def holding(self, index: Any, ticks: Ticks | None = None) -> Callable[[], bool]:
        """Return `still_holds` for a batch that is drawn as of `ticks`, or of now."""
        storage = self.parts.storage
        tick = ticks[id(storage)] if ticks else storage.journal.header[CLOCK]
        return functools.partial(self.still_holds, index, tick)

    def still_holds(self, index: Any, tick: int) -> bool:
        """Tell whether no row of a batch from `tick` can have been removed. Views read more."""
        storage, journal = self.parts.storage, self.parts.storage.journal
        if journal.removed is None or self.parts.views:
            return journal.removed is None
        slots = flat_slots(storage, index)
        overwritten = journal.stamps.take(slots, mode="wrap") > tick  # Which clears the mark.
        return not (journal.removed.take(slots, mode="wrap") | overwritten).any()

    def worth_a_thread(self, size: int) -> bool:
        """Tell whether prefetching a batch would save time."""
        return True

    def sample_into(self, out: Any, size: int) -> Sample | None:
        """Gather a batch straight into `out`, or return None if it has to be copied there."""
        return None

    def sample_together(self, count: int, size: int) -> list[Any] | None:
        """Return `count` batches from one draw, or None if they would differ from single ones."""
        return None

    @property
    def runs_users_code(self) -> bool:
        """Whether making a batch calls code that may draw from torch's global generator."""
        parts = self.parts
        steps = (parts.sampler, *parts.views)
        return bool(parts.transforms.reads or parts.collate_fn) or not all(
            is_ours(type(step)) for step in steps
        )

    def sample_aside(self, size: int) -> Sample:
        """Return a batch from a plan for evaluation, and leave the global generator where it is."""
        if not self.runs_users_code:
            return self.sample(size, False)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.parts.sampler.random_stream.seed())
            return self.sample(size, False)

    def without_info(self, batch: Any) -> Any:
        """Remove the metadata from a batch, but for its `index`."""
        if self.parts.labelled and is_tensordict(batch):
            return batch.exclude(WEIGHT, GENERATION, *self.parts.added_keys, inplace=True)
        return batch


class UserReads(Reads):
    """A subclass's own `_sample`, which as in TorchRL may leave the metadata to `sample`."""

    def __init__(self, ours: Reads, method: Callable[[], Callable[[int], Sample] | None]) -> None:
        self.parts, self._ours, self._method = ours.parts, ours, method

    def sample(self, size: int, counted: bool = True) -> Sample:
        method = self._method()
        assert method is not None
        batch, info = method(size)
        if self.parts.labelled and is_tensordict(batch):
            metadata.attach(batch, {k: v for k, v in info.items() if batch.get(k, None) is None})
        if counted:
            with self.parts.storage.mutex:
                self.count(self._ours.rows_in(info))
        return batch, info

    def can_sample(self, size: int) -> bool:
        return self._ours.can_sample(size)

    def rows_in(self, info: Any) -> int:
        return self._ours.rows_in(info)

    def without_info(self, batch: Any) -> Any:
        return self._ours.without_info(batch)


class Steps(NamedTuple):
    """What `plan_read` chose."""

    traits: DrawTraits
    gather: Callable[[Any], Any]
    """Copies the rows at a drawn index."""
    locked: Sequence[Stage]
    """What must see the storage as it was at the draw."""
    after: Sequence[Stage]
    """What makes the batch that transforms get."""
    label: Callable[[Any, Info], bool] | None
    """Sets metadata unchecked, and tells whether it could."""
    direct: bool
    """Whether all that happens under the lock is a draw and a copy of the drawn rows."""
    copies: bool
    """Whether, on top of that, nothing happens to them after it."""
    served: BufferParts
    """The parts as views see them."""


def plan_read(parts: BufferParts) -> Steps:
    """Choose how a buffer reads. A user's subclass is called wherever TorchRL would call it."""
    storage, views, traits = parts.storage, parts.views, traits_of(parts.sampler)
    if any(is_overridden(view, "expand") for view in views):
        traits = traits._replace(trusted=False)
    ours = traits.trusted and not is_overridden(storage, "get")
    seen = parts.collate_fn is not None or bool(parts.transforms.reads and not _only_moves(parts))
    locked: list[Stage] = []
    after: list[Stage] = []
    if ours:
        gather = functools.partial(
            _first_source(parts).gather_rows, label=seen or not parts.labelled
        )
        lent = parts.collate_fn is not None and storage.default_collate is not None
    else:
        gather, lent = functools.partial(_user_get, storage), storage.keeps_rows_as == OBJECTS
    if lent and not storage.copies:
        if parts.labelled or views or parts.transforms.reads:
            locked.append(lambda rows, info: shallow_copy(rows))
    elif lent:  # They are the stored objects themselves.
        locked.append(lambda rows, info: copy_row(rows))
    if parts.collate_fn or storage.default_collate:
        (locked if views else after).append(lambda rows, info: parts.collate(rows))
    # Lanes check no slot, and give no answer on the host.
    away = getattr(storage, "device", CPU) != CPU
    if away and traits.trusted and all(view.on_lanes for view in views):
        parts = parts._replace(on_lanes=True)
    locked += [
        functools.partial(_apply, view, is_overridden(view, "apply"), parts) for view in views
    ]
    if traits.dims > 1:
        after.append(lambda rows, info: parts.sampler.shape_batch(rows, info[INDEX][0].shape))
    direct = ours and not locked and traits.dims == 1
    copies = direct and not (after or parts.transforms.reads)
    label = None
    if copies and parts.labelled and not parts.pin_memory and traits.exact_info:
        label = set_flat_entries if traits.flat_info and storage.ndim == 1 else set_nested_entries
    return Steps(traits, gather, locked, after, label, direct, copies, parts)


def _only_moves(parts: BufferParts) -> bool:
    """Tell whether all that is done to a batch with metadata is to send it to a device."""
    return parts.labelled and parts.collate_fn is None and parts.transforms.only_move


def _first_source(parts: BufferParts) -> RowSource:
    """Return what to copy drawn rows from, less the keys that a view will read by itself."""
    spared: set[Path] = set()
    for at, view in enumerate(parts.views):
        needs = needs_of(parts.views[:at]) if view.own_keys and not parts.collate_fn else None
        if needs is not None:
            spared.update(map(as_path, view.own_keys))
    if not spared:
        return parts.source
    return Picker(parts.storage, parts.picker.paths if parts.picker else None, spared)


class ReadPlan(Reads):
    """Carries out the steps. An ensemble calls them one by one, in its own order."""

    def __init__(self, parts: BufferParts, steps: Steps) -> None:
        self.parts, self.steps, self.traits = parts, steps, steps.traits
        self._storage, self._sampler = parts.storage, parts.sampler
        self._reuse, self._watch, self._source = Reuse(), parts.watch, parts.source
        self._unruled = steps.traits.trusted and parts.rules is None
        self._only_moves = _only_moves(parts)
        self._pads = bool(parts.views or steps.traits.keys) or not steps.traits.trusted

    def sample(self, size: int, counted: bool = True) -> Sample:
        steps = self.steps
        with self._storage.mutex:
            info = self.draw(size)
            index = info[INDEX]
            rows = steps.gather(index) if steps.direct else self.fetch(info)
            if counted:
                self.count((index[0] if type(index) is tuple else index).numel())
        if steps.label is not None and steps.label(rows, info):
            return rows, info
        return self.finish(rows, info)

    def can_sample(self, size: int) -> bool:
        if not (self.traits.independent and self.traits.flat_info):
            return super().can_sample(size)
        rules = self.parts.rules  # Any row will do.
        return self._sampler.drawable_count(self._storage) > 0 and not (rules and rules.refusal())

    def claim(self, size: int, ahead: bool) -> Claim:
        with self._storage.mutex:
            info = self.draw(size)
            rows = self.fetch_later(info) if ahead else self.fetch(info)
            holds = self.holding(info[INDEX])
        return Claim(
            lambda: self.finish(rows() if ahead else rows, info),
            self.rows_in(info),
            [self._storage],
            holds,
        )

    # Under the lock.

    def draw(self, size: int, generations: bool = False) -> Info:
        """Choose the rows. Returns their metadata, with the `index`."""
        index, info = (
            self._sampler.sample(self._storage, size) if self._unruled else self.draw_anchors(size)
        )
        return self.expand(index, info, generations)

    def draw_anchors(self, size: int) -> tuple[Any, Info]:
        """Return what the sampler draws, before any view has seen it."""
        rules = self.parts.rules
        if rules is not None and (reason := rules.refusal()):
            raise RuntimeError(reason)
        if self.traits.trusted:
            return self._sampler.sample(self._storage, size)
        with interruptible():
            index, info = self._sampler.sample(self._storage, size)
        index = _owned(index)
        if (drawable := self._sampler.drawable(self._storage)) is not None:
            name = type(self._sampler).__name__
            advice = f"{name} has to draw among the slots of self.drawable(storage)."
            require_drawable(drawable, self._storage.stored_slots(index).reshape(-1), advice)
        return index, dict(info)

    def expand(self, index: Any, info: Info, generations: bool = False) -> Info:
        """Pass drawn rows through the views, and complete their metadata."""
        storage, trusted = self._storage, self.traits.trusted
        for view in self.parts.views:
            with contextlib.nullcontext() if trusted else interruptible():
                index, info = _serving(self.steps.served, view.expand, index, info, storage)
        info[INDEX] = index
        if self._watch is not None:
            self._watch.see(index)
        if generations or self.traits.generations or self.parts.writer.tracks_generations:
            if trusted:
                slots = storage.grid.drawn_slots(index)
            else:
                slots = torch.from_numpy(storage.stored_slots(index))
            info[GENERATION] = storage.journal.generations(slots)
            if self._pads:
                metadata.mark_padding(info)
        return info

    def fetch(self, info: Info) -> Any:
        """Copy the drawn rows out of the storage."""
        steps, index = self.steps, info[INDEX]
        if self.traits.dims > 1 and index[0].ndim > 1:  # Read flat; a later stage shapes the batch.
            flat = metadata.reshaped(info, self.traits.dims, (index[0].numel(),))
            rows = self.fetch(flat)
            info.clear()
            info.update(metadata.reshaped(flat, 1, index[0].shape))
            return rows
        rows = steps.gather(index)
        for stage in steps.locked:
            rows = stage(rows, info)
        return rows

    def fetch_later(self, info: Info) -> Callable[[], Any]:
        """Return a call, for any thread, that gives what `fetch` would now."""
        return defer(self._storage, functools.partial(self.fetch, info))

    def columns(self) -> Columns | None:
        """Return the columns, if a batch is nothing but a copy of their drawn rows."""
        columns = self._source.current_columns() if self.steps.copies else None
        return columns if columns is not None and columns.form is not None else None

    # After the lock.

    def finish(self, rows: Any, info: Info) -> Sample:
        """Collate, transform, attach the metadata, and pin."""
        label = self.steps.label
        if label is not None and label(rows, info):
            return rows, info
        if self._only_moves:  # The metadata goes along in the one copy.
            for stage in self.steps.after:
                rows = stage(rows, info)
            metadata.attach_to_sample(rows, info, None, self.traits.dims)
            batch = self.parts.transforms(rows)
        else:
            batch, places = self.transformed(rows, info, self.parts.labelled)
            if self.parts.labelled:
                metadata.attach_to_sample(batch, info, places, self.traits.dims)
        return pinned((batch, info)) if self.parts.pin_memory else (batch, info)

    def transformed(self, rows: Any, info: Info, trace: bool) -> tuple[Any, torch.Tensor | None]:
        """Return the batch, and with `trace` which drawn row is where if transforms moved any."""
        for stage in self.steps.after:
            rows = stage(rows, info)
        if not self.parts.transforms.reads:
            return rows, None
        if not (trace and is_tensordict(rows)):
            return self.parts.transforms(rows), None
        before = rows.batch_size
        batch, kept = self.parts.transforms.following(rows, INDEX)
        if not isinstance(batch, TensorDictBase):
            return batch, None
        if kept and batch.batch_size == before and self.parts.collate_fn is None:
            return batch, None
        return batch, metadata.places_in(batch, info, before, self._storage.grid, self.traits.dims)

    # Short ways for batches that are copies, with one flat tensor for each metadata key.

    def _flat_columns(self) -> Columns | None:
        columns = self.columns() if self.steps.label is set_flat_entries else None
        return columns if columns is not None and columns.is_flat else None

    def worth_a_thread(self, size: int) -> bool:
        with self._storage.mutex:
            columns = self._source.current_columns() if self.steps.copies else None
        small = columns is not None and columns.row_bytes * size < WORTH_A_THREAD
        return self.parts.pin_memory or not small

    def sample_into(self, out: Any, size: int) -> Sample | None:
        with self._storage.mutex:
            columns = self._flat_columns()
            leaves = None if columns is None else columns.reusable(out, size)
            if columns is None or leaves is None or out.is_locked:
                return None
            if not self._reuse.allows(leaves, self._storage):
                return None
            info = self.draw(size)
            self.count(rows := info[INDEX].numel())
            if rows != size:  # The end of an epoch.
                return copy_into(out, self.finish(self.fetch(info), info)[0], True), info
            columns.mover.gather_into(leaves, 0, info[INDEX], self._storage.journal.header[LENGTH])
            increment_version(leaves)  # So that autograd refuses a graph over the old rows.
            _label(out, info)
        return out, info

    def sample_together(self, count: int, size: int) -> list[Any] | None:
        with self._storage.mutex:
            columns = self._flat_columns() if self.traits.independent else None
            if columns is None:
                return None
            info = self.draw(count * size)
            batches = columns.gather_batches(info[INDEX], count, len(self._storage))
            self.count(count * size, count)
        sizes = [size] * count  # Unlike views, these parts each count their own edits.
        lines = zip(*(each.unsafe_split_with_sizes(sizes) for each in info.values()), strict=True)
        for batch, values in zip(batches, lines, strict=True):
            _label(batch, dict(zip(info, values, strict=True)))
        return batches


def _label(batch: TensorDictBase, info: Info) -> None:
    if not set_flat_entries(batch, info):
        batch.update(info)


def _user_get(storage: Storage, index: Any) -> Any:
    with interruptible():
        return storage.get(index)


def _apply(view: View, users: bool, parts: BufferParts, rows: Any, info: Info) -> Any:
    with interruptible() if users else contextlib.nullcontext():
        return _serving(parts, view.apply, rows, info[INDEX], info, parts.storage)


def _serving(parts: BufferParts, step: Callable[..., T], *arguments: Any) -> T:
    token = SERVING.set(parts)
    try:
        return step(*arguments)
    finally:
        SERVING.reset(token)


def _owned(index: Any) -> Any:
    """Copy an index from a user's sampler into tensors, as it may be a view of their state."""
    if isinstance(index, tuple):
        return tuple(map(_owned, index))
    if isinstance(index, torch.Tensor):
        return index.clone()
    return torch.tensor(indexing.as_array(index))
