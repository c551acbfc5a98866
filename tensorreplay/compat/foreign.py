"""A TorchRL buffer or dataset behind our interface, so that it can be a member of an ensemble.

Nothing is copied: its own storage, sampler, writer and transforms do the work, at their speed.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import torch

from tensorreplay.buffers import ReplayBuffer, TensorDictReplayBuffer
from tensorreplay.samplers.base import Info, Sampler
from tensorreplay.schema.batches import copy_row
from tensorreplay.storages import Storage
from tensorreplay.storages.journal import CURSOR, LENGTH
from tensorreplay.writers import Writer


def adopt(buffer: Any) -> ReplayBuffer | None:
    """Return a live stand-in for one of TorchRL's buffers, or None for anything else."""
    theirs = sys.modules.get("torchrl.data.replay_buffers")
    if theirs is None or not isinstance(buffer, theirs.ReplayBuffer):
        return None
    if isinstance(buffer, theirs.ReplayBufferEnsemble) or buffer.service_backend != "direct":
        raise TypeError(
            f"a TorchRL {type(buffer).__name__} cannot be a member: "
            "give plain buffers or datasets that live in this process"
        )
    return ForeignBuffer(buffer, isinstance(buffer.sampler, theirs.PrioritizedSampler))


class ForeignStorage(Storage):
    """Reads a TorchRL buffer's storage, and keeps a journal of what its writer has done."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, self.ndim = buffer, buffer.storage.ndim
        self.checkpointer = None
        self._counted = 0

    @property
    def max_size(self) -> int:  # type: ignore[override]
        return int(self._buffer.storage.max_size)

    @property
    def _grid(self) -> tuple[int, ...]:
        inner = tuple(self._buffer.storage.shape[1:]) if self.ndim > 1 and len(self) else ()
        return (self.max_size // math.prod(inner), *inner)

    def __len__(self) -> int:
        return len(self._buffer.storage)

    def get(self, index: Any) -> Any:
        if type(index) is tuple and len(index) == 1:
            index = index[0]
        return self._buffer.storage.get(index)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> Any:
        return self._buffer.storage.set(cursor, data, set_cursor=set_cursor)

    def _check_shareable(self) -> None:
        raise RuntimeError("a TorchRL buffer cannot be shared through a tensorreplay ensemble")

    def follow(self) -> None:
        """Journal the rows written since the last call, so that generations tell of them."""
        journal, length, writer = self._journal, len(self), self._buffer.writer
        width, written = math.prod(self._grid[1:]), getattr(writer, "_write_count", 0)
        if length < journal.header[LENGTH] or written < self._counted:
            journal.clear()
            self._counted = 0
        grown = length - journal.header[LENGTH]
        overwritten = (written - self._counted) * width - grown
        self._counted = written
        journal.reserve(length, self.max_size)
        if grown:
            journal.append(grown, self.max_size)
        if overwritten > 0 and length == self.max_size:
            end = getattr(writer, "_cursor", 0) * width
            journal.header[CURSOR] = (end - overwritten) % length
            journal.append(overwritten, length)


class ForeignSampler(Sampler):
    """Draws with a TorchRL buffer's sampler."""

    def __init__(self, buffer: Any, prioritized: bool) -> None:
        self._buffer, self._needs_generations = buffer, prioritized
        self.reduction = getattr(buffer.sampler, "reduction", "max")

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, Info]:
        buffer = self._buffer
        storage.follow()
        index, info = buffer.sampler.sample(buffer.storage, batch_size)
        if buffer._sample_unit is not None:
            index, info = buffer._sample_unit.expand(index, info, buffer.storage)
        return index, info

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        return bool(self._buffer.can_sample(batch_size))

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        if len(index):
            self._buffer.update_priority(index, priority)

    @property
    def default_priority(self) -> float:
        return float(self._buffer.sampler.default_priority)

    @property
    def ran_out(self) -> bool:
        return bool(self._buffer.sampler.ran_out)

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self._buffer.sampler.ran_out = value


class ForeignWriter(Writer):
    """Writes through a TorchRL buffer, with its inverse transforms."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    @property
    def _write_count(self) -> int:  # type: ignore[override]
        return int(getattr(self._buffer.writer, "_write_count", 0))

    def add(self, data: Any) -> Any:
        return self._buffer.add(copy_row(data))  # TorchRL would put `index` in the caller's data.

    def extend(self, data: Any) -> torch.Tensor:
        return self._buffer.extend(copy_row(data))  # type: ignore[no-any-return]


class ForeignBuffer(TensorDictReplayBuffer):
    """What `adopt` returns. `original` is TorchRL's buffer."""

    _storage: ForeignStorage

    def __init__(self, original: Any, prioritized: bool) -> None:
        self.original, self._is_tensordict = original, original._is_tensordict
        super().__init__(
            storage=ForeignStorage(original),
            sampler=ForeignSampler(original, prioritized),
            writer=ForeignWriter(original),
            collate_fn=original._collate_fn,
            transform=self._transformed,
            batch_size=original.batch_size,
            dim_extend=original.dim_extend,
            priority_key=getattr(original, "priority_key", None),
        )

    def _bind(self) -> None:
        super()._bind()
        self._own_draws = self._own_reads = False
        self._prioritized = self._custom_updates = self._sampler._needs_generations

    def _transformed(self, data: Any) -> Any:
        transform = self.original.transform
        return transform(data) if len(transform) else data

    def add(self, data: Any) -> Any:
        return self._writer.add(data)

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        data = copy_row(tensordicts)
        return self.original.extend(data, update_priority=update_priority)  # type: ignore[no-any-return]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.original[index] = value

    def empty(self, empty_write_count: bool = True) -> None:
        self.original.empty(empty_write_count)
        self._storage.follow()

    def set_rng(self, generator: torch.Generator | None) -> None:
        super().set_rng(generator)
        self.original.set_rng(generator)

    def _as_arguments(self, update: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self._storage.follow()
        return super()._as_arguments(update)
