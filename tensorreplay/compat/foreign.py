"""A TorchRL buffer or dataset behind our interface, so that it can be a member of an ensemble.

Nothing is copied: its own storage, sampler, writer and transforms do the work, at their speed.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from tensorreplay.buffers import ReplayBuffer, TensorDictReplayBuffer
from tensorreplay.compat.registration import THEIRS
from tensorreplay.journal import CURSOR, LENGTH
from tensorreplay.samplers.base import DrawTraits, Info, Sampler
from tensorreplay.schema.batches import copy_row
from tensorreplay.storages import Storage
from tensorreplay.storages.foreign import ForeignStorage
from tensorreplay.writers import Writer


def adopt(buffer: Any) -> ReplayBuffer | None:
    """Return a live stand-in for one of TorchRL's buffers, or None for anything else."""
    theirs = sys.modules.get(THEIRS)
    if theirs is None or not isinstance(buffer, theirs.ReplayBuffer):
        return None
    if isinstance(buffer, theirs.ReplayBufferEnsemble) or buffer.service_backend != "direct":
        raise TypeError(
            f"a TorchRL {type(buffer).__name__} cannot be a member: "
            "give plain buffers or datasets that live in this process"
        )
    return ForeignBuffer(buffer, isinstance(buffer.sampler, theirs.PrioritizedSampler))


class MemberStorage(ForeignStorage):
    """A TorchRL buffer's storage. Its writer's count tells which rows have been overwritten."""

    def __init__(self, buffer: Any) -> None:
        super().__init__(buffer.storage)
        self._buffer, self._counted = buffer, 0

    def original(self) -> Any:
        return self._buffer.storage

    def follow(self) -> None:
        journal, written = self.journal, getattr(self._buffer.writer, "_write_count", 0)
        if written < self._counted or len(self) < journal.header[LENGTH]:
            journal.clear()
            self._counted = 0
        length, grown = len(self), len(self) - journal.header[LENGTH]
        overwritten = (written - self._counted) * self.grid.width - grown
        self._counted = written
        super().follow()
        if overwritten > 0 and length == self.max_size:
            journal.header[CURSOR] = (journal.header[CURSOR] - overwritten) % length
            journal.append(overwritten, length)


class ForeignSampler(Sampler):
    """Draws with a TorchRL buffer's sampler."""

    _wraps_foreign = True

    def __init__(self, buffer: Any, prioritized: bool) -> None:
        self._buffer, self._needs_generations = buffer, prioritized
        self.reduction = getattr(buffer.sampler, "reduction", "max")

    @property
    def draw_traits(self) -> DrawTraits:
        return DrawTraits(generations=self._needs_generations)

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
        if self._needs_generations and len(index):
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
    def _write_count(self) -> int:
        return int(getattr(self._buffer.writer, "_write_count", 0))

    @_write_count.setter
    def _write_count(self, value: int) -> None:
        self._buffer.writer._write_count = value

    def add(self, data: Any) -> Any:
        return self._buffer.add(copy_row(data))  # TorchRL would put `index` in the caller's data.

    def extend(self, data: Any) -> torch.Tensor:
        return self._buffer.extend(copy_row(data))


class ForeignBuffer(TensorDictReplayBuffer):
    """What `adopt` returns. `original` is TorchRL's buffer."""

    _storage: MemberStorage
    _wraps_foreign = True

    def __init__(self, original: Any, prioritized: bool) -> None:
        self.original, self._is_tensordict = original, original._is_tensordict
        super().__init__(
            storage=MemberStorage(original),
            sampler=ForeignSampler(original, prioritized),
            writer=ForeignWriter(original),
            collate_fn=original._collate_fn,
            transform=self._transformed,
            batch_size=original.batch_size,
            dim_extend=original.dim_extend,
            priority_key=getattr(original, "priority_key", None),  # type: ignore[arg-type]
        )

    def _transformed(self, data: Any) -> Any:
        transform = self.original.transform
        return transform(data) if len(transform) else data

    def add(self, data: Any) -> Any:
        return self._writer.add(data)

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        data = copy_row(tensordicts)
        return self.original.extend(data, update_priority=update_priority)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.original[index] = value

    def empty(self, empty_write_count: bool = True) -> None:
        self.original.empty(empty_write_count)
        self._storage.follow()

    def set_rng(self, generator: torch.Generator | None) -> None:
        super().set_rng(generator)
        self.original.set_rng(generator)
