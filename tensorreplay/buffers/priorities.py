"""The way back from a sample, or from new rows, to their priorities."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict

from tensorreplay.arena import CPU
from tensorreplay.buffers.parts import BufferParts
from tensorreplay.buffers.write_back import row_shape
from tensorreplay.checks import is_overridden
from tensorreplay.errors import PriorityError
from tensorreplay.indexes import updates
from tensorreplay.indexes.updates import Update
from tensorreplay.kernels.contract import slot_error
from tensorreplay.samplers.base import traits_of
from tensorreplay.schema.private_api import get_entry, is_tensordict
from tensorreplay.storages.labels import GENERATION, INDEX, PADDED
from tensorreplay.transaction import Pending
from tensorreplay.views import View
from tensorreplay.views.units import VALID

Route = Callable[[], Callable[[torch.Tensor, torch.Tensor], object] | None]
"""A weak reference to the `update_priority` of a user's buffer."""


class Priorities:
    """A buffer's priorities, in our sampler or a user's. The caller holds the lock."""

    def __init__(self, parts: BufferParts, route: Route | None) -> None:
        self._parts, self._route, self._routing = parts, route, False
        self.index = parts.sampler.priority_index
        self._pads = bool(parts.views) or not traits_of(parts.sampler).flat_info
        self._users = is_overridden(parts.sampler, "update_priority")
        self.active = self._users or self.index is not None
        """Whether anyone takes updates. If not, they are ignored."""

    @property
    def _reduction(self) -> str:
        return getattr(self._parts.sampler, "reduction", "max")

    def of_sample(self, sample: Any, priority: Any, outer: tuple[View, ...] = ()) -> Update:
        """Return the update that a sample, with its priority key or `priority`, stands for.

        `outer` are the views of the ensemble that drew it.
        """
        parts, index = self._parts, get_entry(sample, INDEX)
        if index is None:
            raise KeyError(f"the sample has no {INDEX!r} key, so its rows cannot be found")
        if parts.rules is not None:
            priority = parts.rules.priorities_of(sample, priority)
        if priority is None and parts.priority_key is not None:
            priority = get_entry(sample, parts.priority_key)
            if priority is None:
                priority = parts.sampler.default_priority
        if priority is None:
            raise TypeError("update_priority needs priorities, as this buffer has no priority_key")
        values = updates.as_values(priority)
        generations = get_entry(sample, GENERATION)
        if generations is not None and (self._pads or outer):
            generations = generations.maximum(PADDED - generations)  # Undo `mark_padding`.
        update = self._as_update(index, values, generations, self._reduction)
        for view in reversed(parts.views + outer):
            update = view.redirect_update(sample, update, parts.storage)
        return update

    def set_at(self, index: Any, priority: Any) -> None:
        """Set the priorities at a bare index, which is in the layout of written data."""
        parts = self._parts
        if self.index is None:
            index = torch.stack(index, -1) if isinstance(index, tuple) else index
            parts.sampler.update_priority(index, torch.as_tensor(priority), storage=parts.storage)
            return
        values = updates.as_values(priority)
        if parts.dim_extend and values.ndim > parts.dim_extend and values.shape[-1] > 1:
            values = values.transpose(0, parts.dim_extend)
        self._hand_on(self._as_update(index, values, None, None))

    def _as_update(
        self, index: Any, values: torch.Tensor, generations: Any, reduction: str | None
    ) -> Update:
        storage = self._parts.storage
        if storage.ndim == 1 and type(index) is torch.Tensor:
            if index.ndim == 2 and index.shape[1] == 1:
                index = index.squeeze(1)  # As slice samplers report it.
            if _is_flat(index, values, generations):
                return Update(index, values, generations)
        if not values.is_cpu and self.index is not None and self.index.device is CPU:
            several = type(index) is tuple
            values, generations, *found = updates.on_host(
                values, generations, *(index if several else [index])
            )
            index = tuple(found) if several else found[0]
        slots = updates.as_slots(index, storage, late=generations is not None)
        if generations is not None:
            if generations.numel() != slots.numel():
                raise PriorityError(f"{GENERATION!r} and {INDEX!r} differ in size")
            generations = (
                generations.reshape(slots.shape)
                if slots.ndim != 1 or generations.ndim != 1
                else generations
            )
        # Rows with batch dimensions of their own, such as trajectories, repeat their index.
        while slots.ndim > 1 and slots.shape[-1] and self._repeats(slots):
            if slots.shape[-1] > 1:
                reduction = self._reduction
            slots = slots[..., 0]
            generations = None if generations is None else generations[..., 0]
        if slots.ndim != 1:
            slots = slots.reshape(-1)
            generations = None if generations is None else generations.reshape(-1)
        if generations is not None and generations.dtype is not torch.int64:
            generations = generations.long()
        values = updates.per_row(values, slots.numel(), reduction)
        return Update(
            slots.contiguous(),
            values,
            generations if generations is None else generations.contiguous(),
        )

    def _repeats(self, slots: torch.Tensor) -> bool:
        """Tell whether the last dimension holds one row. On a device, shapes say so if they can."""
        if not slots.is_cpu:
            if slots.shape[-1] == 1:
                return True
            parts = self._parts
            runs = VALID in parts.added_keys or parts.sampler.draw_traits.slices
            if slots.ndim == 2 and runs and not row_shape(parts.storage):
                return False  # These are the steps of a sequence or a slice.
        return bool((slots == slots[..., :1]).all())

    def apply(self, update: Update) -> None:
        """Carry out a sample's update, through a subclass's `update_priority` if there is one."""
        route = None if self._route is None or self._routing else self._route()
        if route is None:
            return self._hand_on(update)
        self._routing = True  # It will call ours.
        try:
            route(*self._as_arguments(update))
        finally:
            self._routing = False

    def prepare(
        self, update: Update, bounds: tuple[float, float] = (math.inf, math.inf)
    ) -> Pending[None]:
        """Raise what `apply` would. `bounds` are at least its highest slot and its highest value.

        A finite bound also says that no value is negative or NaN.
        """
        slots, capacity, index = update.slots, self._parts.storage.max_size, self.index
        if (
            bounds[0] >= capacity
            and update.generations is None  # Else it is from before a resize, and is dropped.
            and slots.numel()
            and (slot := int(updates.greatest(slots))) >= capacity
        ):
            raise slot_error(slot, capacity)
        if index is not None:
            if index.tree is None:
                index.catch_up()  # Which makes it, if there are rows.
            if bounds[1] == math.inf or not index.fits(bounds[1]):
                index.validate(update.values)
        if self._users or self._route or index is None:
            return Pending(functools.partial(self.apply, update), fallible=True)
        return Pending(functools.partial(index.update, *update))

    def are_in(self, rows: Any) -> bool:
        """Tell whether new rows bring priorities that count."""
        key = self._parts.priority_key
        if not self.active or key is None:
            return False
        keyed = type(rows) is TensorDict or isinstance(rows, dict) or is_tensordict(rows)
        return keyed and get_entry(rows, key) is not None

    def brought_by(self, rows: Any, count: int) -> torch.Tensor | None:
        """Return the checked priorities that `count` new rows bring under the priority key."""
        if not (count and self.are_in(rows)):
            return None
        given, rules = get_entry(rows, self._parts.priority_key), self._parts.rules
        given = given if rules is None else rules.priorities_of(rows, None).reshape(rows.batch_size)
        values = updates.per_row(updates.as_values(given), count, self._reduction)
        if self.index is not None:
            self.index.validate(values)
        return values

    def after(self, write: Pending[Any], values: torch.Tensor) -> Pending[Any]:
        """Return a write whose rows, at the index that it gives, also get `values`."""
        try:
            tree = None if self.index is None else self.index.reserve()
        except BaseException:
            write.abandon()
            raise

        def commit() -> Any:
            if tree is not None:
                tree.keep()
            index = write.commit()
            if index is not None:
                self._hand_on(
                    Update(updates.as_slots(index, self._parts.storage).reshape(-1), values)
                )
            return index

        def abandon() -> None:
            if tree is not None:
                tree.roll_back()
            write.abandon()

        return Pending(commit, abandon, write.fallible or self._users)

    def _hand_on(self, update: Update) -> None:
        if self._users or self.index is None:
            parts = self._parts
            parts.sampler.update_priority(*self._as_arguments(update), storage=parts.storage)
        else:
            self.index.update(*update)

    def _as_arguments(self, update: Update) -> tuple[torch.Tensor, torch.Tensor]:
        """Return an update's index and priorities, less the stale rows, for a user's method."""
        (slots, values, generations), storage = update, self._parts.storage
        if generations is not None and len(storage):
            now = storage.generations_at(slots.clamp(0, len(storage) - 1))
            kept = (slots < 0) | ((now == generations.to(now.device)) & (slots < len(storage)))
            if self.index is not None:
                self.index.count_dropped(int((~kept).sum()))
            slots, values = slots[kept], values[kept.to(values.device)]
        if self._pads and not slots.is_cpu:  # There, views mark what they would have left out.
            slots, values = slots[slots >= 0], values[(slots >= 0).to(values.device)]
        return storage.grid.stacked_index_of(slots), values


def _is_flat(index: torch.Tensor, values: torch.Tensor, generations: Any) -> bool:
    """Tell whether a sample's metadata is still as the buffer wrote it, with one value a row."""
    shape = index.shape
    flat = len(shape) == 1 and index.dtype is torch.int64 and values.shape == shape
    return flat and (generations is None or generations.shape == shape)
