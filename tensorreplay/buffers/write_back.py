"""The way back from a sample to its rows' priorities."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import is_tensor_collection

from tensorreplay.buffers.wiring import Wiring
from tensorreplay.errors import PriorityError
from tensorreplay.samplers import PrioritizedSampler, updates
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages.labels import GENERATION, INDEX


class Update(NamedTuple):
    """One priority per flat slot, and the generation that each row had when it was sampled."""

    slots: torch.Tensor
    values: torch.Tensor
    generations: torch.Tensor | None = None


class WriteBack(Wiring):
    """A buffer's priority methods."""

    _routing = False
    """Whether we are inside a user's override that we called, which will call back."""

    @property
    def dropped_updates(self) -> int:
        """How many priority updates were dropped because their row had been overwritten."""
        sampler = self._sampler
        return sampler._index.dropped if isinstance(sampler, PrioritizedSampler) else 0

    def update_priority(self, index: Any, priority: Any = None) -> None:
        """Set priorities, all or none. A buffer without priorities ignores this.

        `index` may be a sample, or the info that came with one. Then updates for rows that have
        been overwritten since are dropped, and `priority` defaults to the sample's priority key.
        """
        if not self._prioritized:
            return
        if not isinstance(index, torch.Tensor) and _is_sample(index):
            return self._update_from(index, priority)
        if priority is None:
            raise TypeError("update_priority needs priorities, unless it is given a sample")
        with self._storage._lock:
            if not isinstance(self._sampler, PrioritizedSampler):
                index = torch.stack(index, -1) if isinstance(index, tuple) else index
                self._sampler.update_priority(
                    index, torch.as_tensor(priority), storage=self._storage
                )
                return None
            values = updates.as_values(priority)
            if self._dim_extend and values.ndim > self._dim_extend and values.shape[-1] > 1:
                values = values.transpose(0, self._dim_extend)
            self._apply(self._as_update(index, values, None, None))
        return None

    def _update_from(self, sample: Any, priority: Any) -> None:
        with self._storage._lock:
            update = self._read_update(sample, priority)
            if self._custom_route and not self._routing:
                self._routing = True
                try:
                    self.update_priority(*self._as_arguments(update))
                finally:
                    self._routing = False
            else:
                self._apply(update)

    def _read_update(self, sample: Any, priority: Any) -> Update:
        """Return the update that a sample, with its priority key or `priority`, stands for."""
        index = get_entry(sample, INDEX)
        if index is None:
            raise KeyError(f"the sample has no {INDEX!r} key, so its rows cannot be found")
        if priority is None and self.priority_key is not None:
            priority = get_entry(sample, self.priority_key)
            if priority is None:
                priority = self._sampler.default_priority
        if priority is None:
            raise TypeError("update_priority needs priorities, as this buffer has no priority_key")
        reduction = getattr(self._sampler, "reduction", "max")
        values = updates.as_values(priority)
        update = self._as_update(index, values, get_entry(sample, GENERATION), reduction)
        for view in reversed(self._views):
            update = Update(*view._write_back(sample, update, self._storage))
        return update

    def _as_update(
        self, index: Any, values: torch.Tensor, generations: Any, reduction: str | None
    ) -> Update:
        if self._storage.ndim == 1 and type(index) is torch.Tensor:
            if index.ndim == 2 and index.shape[1] == 1:
                index = index.squeeze(1)  # As slice samplers report it.
            if _is_flat(index, values, generations):
                return Update(index, values, generations)
        slots = updates.as_slots(index, self._storage)
        if generations is not None:
            if generations.numel() != slots.numel():
                raise PriorityError(f"{GENERATION!r} and {INDEX!r} differ in size")
            generations = (
                generations.reshape(slots.shape)
                if slots.ndim != 1 or generations.ndim != 1
                else generations
            )
        # Rows with batch dimensions of their own, such as trajectories, repeat their index.
        while slots.ndim > 1 and slots.shape[-1] and bool((slots == slots[..., :1]).all()):
            if slots.shape[-1] > 1:
                reduction = getattr(self._sampler, "reduction", "max")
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

    def _apply(self, update: Update) -> None:
        """Hand an update to the sampler. The caller holds the lock."""
        sampler = self._sampler
        if not self._custom_updates:
            sampler._update(*update)  # type: ignore[attr-defined]
        else:
            sampler.update_priority(*self._as_arguments(update), storage=self._storage)

    def _as_arguments(self, update: Update) -> tuple[torch.Tensor, torch.Tensor]:
        """Return an update's index and priorities, less the stale rows, for a user's method."""
        slots, values, generations = update
        storage = self._storage
        if generations is not None and len(storage):
            now = storage._journal.generations(slots.clamp(0, len(storage) - 1))
            kept = (slots < 0) | ((now == generations) & (slots < len(storage)))
            if isinstance(self._sampler, PrioritizedSampler):
                self._sampler._index._dropped[0] += int((~kept).sum())
            slots, values = slots[kept], values[kept]
        index = storage._index_of(slots)
        return torch.stack(index, -1) if isinstance(index, tuple) else index, values

    def _given_priorities(self, data: Any, rows: int) -> torch.Tensor | None:
        """Return the checked priorities that `rows` new rows bring under the priority key."""
        if not (is_tensor_collection(data) and self._prioritized and rows):
            return None
        priority = data.get(self.priority_key, None)
        if priority is None:
            return None
        sampler = self._sampler
        values = updates.per_row(
            updates.as_values(priority), rows, getattr(sampler, "reduction", "max")
        )
        if isinstance(sampler, PrioritizedSampler):
            sampler._index.validate(values)
        return values

    def _prioritize(self, index: Any, values: torch.Tensor | None) -> None:
        """Give the rows just written at `index` the priorities from `_given_priorities`."""
        if values is not None and index is not None:
            self._apply(Update(updates.as_slots(index, self._storage).reshape(-1), values))

    def mark_update(self, index: Any) -> None:
        """Say that rows were edited through a live view.

        Every buffer on the storage rereads them and gives them the default priority.
        """
        storage = self._storage
        with storage._lock:
            if self._routing:
                self._sampler.mark_update(index, storage=storage)
                return
            slots = updates.as_slots(index, storage).reshape(-1).numpy(force=True)
            if len(slots) and slots.max() >= storage.max_size:
                raise IndexError(f"index {slots.max()} is out of range for {storage.max_size} rows")
            storage._journal.edit(slots[(slots >= 0) & (slots < len(storage))])
            for entity in storage._attached_entities:
                if isinstance(entity, WriteBack):
                    entity._sampler.mark_update(index, storage=storage)
                else:
                    entity.mark_update(index)

    def _on_write(self, index: torch.Tensor) -> None:
        """Pass a write on to a user's `mark_update`. Our own samplers read the journal."""
        if self._hooked:
            routing, self._routing = self._routing, True
            try:
                self.mark_update(index)
            finally:
                self._routing = routing


def _is_sample(index: Any) -> bool:
    return isinstance(index, Mapping) or is_tensor_collection(index)


def _is_flat(index: torch.Tensor, values: torch.Tensor, generations: Any) -> bool:
    """Tell whether a sample's metadata is still as the buffer wrote it, with one value a row."""
    shape = index.shape
    flat = len(shape) == 1 and index.dtype is torch.int64 and values.shape == shape
    return flat and (generations is None or generations.shape == shape)
