"""What every storage has: a lock, a journal, a ring cursor, and the buffers attached to it."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar, Self

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.arena import CPU, shared
from tensorreplay.arena.space import Space
from tensorreplay.checkpoint import PersistentStorage
from tensorreplay.checks import is_overridden, row_count
from tensorreplay.schema import Path
from tensorreplay.schema.batches import take_rows
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.storages import indexing, labels
from tensorreplay.storages.dataset import StorageDataset
from tensorreplay.storages.journal import CLOCK, CURSOR, LAST, LENGTH, Journal
from tensorreplay.storages.undo import Undo


class Storage(PersistentStorage, ABC):
    """The base class of storages. A subclass defines `set`, `get` and `__len__`.

    >>> class DictStorage(Storage):
    ...     def __init__(self, max_size):
    ...         super().__init__(max_size)
    ...         self.rows = {}
    ...     def set(self, cursor, data, *, set_cursor=True):
    ...         self.rows.update(zip(cursor.tolist(), data))
    ...     def get(self, index):
    ...         return [self.rows[i] for i in index.tolist()]
    ...     def __len__(self):
    ...         return len(self.rows)
    >>> rb = ReplayBuffer(storage=DictStorage(2), collate_fn=list)
    >>> rb.extend(["a", "b", "c"]), rb[torch.arange(2)]
    (tensor([0, 1, 0]), ['c', 'b'])
    """

    ndim = 1
    max_size: int
    _rng: torch.Generator | None = None
    """The buffer's `generator`, for subclasses to draw with."""
    _labelled = False
    """Whether rows show their slot under `index`, as TensorDict buffers ask."""
    _optional: frozenset[Path] = frozenset()
    """Keys that a write may bring or lack without an error or a warning."""
    _collate: Callable[[Any], Any] | None = None
    """How a buffer without a `collate_fn` turns what `get` returns into a batch."""
    _undo: Any = None
    """In a shared storage, what must hear of slots just before they are overwritten."""
    _caches: ClassVar[tuple[str, ...]] = (
        "_lock",
        "_undo",
        "_journal",
        "_header",
        "_attached",
        "_eager",
        "_deferred",
        "_custom_set",
    )
    _lock: Any
    """Guards this storage and every part of the buffers on it."""
    _attached: list[Callable[[], Any]]
    _eager: bool
    """Whether any attached object has to be told of writes, as it does not read the journal."""
    _deferred: list[Callable[[], Any]]
    """Reads of slots that were drawn ahead. They run before any row changes."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls, *args, **kwargs)
        self._lock = threading.RLock()
        self._attached, self._eager, self._deferred = [], False, []
        Storage._bind(self)
        return self

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "set" in vars(cls) and cls.__module__.partition(".")[0] != "tensorreplay":
            cls.set = _journalled(cls.set)  # type: ignore[method-assign]

    def __init__(self, max_size: int, checkpointer: Any = None, compilable: bool = False) -> None:
        self.max_size = row_count("max_size", max_size)
        self.checkpointer = checkpointer
        self._compilable = compilable

    def _bind(self) -> None:
        self._journal = Journal(self._arena)
        self._header = self._journal.header
        self._custom_set = is_overridden(self, "set")
        memory = self._arena.memory
        if isinstance(memory, shared.Shared):
            self._lock = memory.space
            if self._undo is None:
                self._undo = Undo(self._arena, memory.space)

    def _share(self) -> None:
        """Move this storage, and every buffer on it, into shared memory."""
        with self._lock:
            if self._undo is None:
                self._check_shareable()
                self._settle()
                self._arena.changing(slice(None))  # Other processes will not say when they write.
                space = Space(self._lock)
                with space:
                    shared.share(self, space)
            for entity in self._attached_entities:
                if hasattr(entity, "_join"):
                    entity._join()

    def _share_if_possible(self) -> None:
        with contextlib.suppress(TypeError, NotImplementedError, ValueError):
            self._share()

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:  # As with TorchRL, a new process sees the same rows.
            self._share_if_possible()
        return super().__getstate__()

    def _forked(self, child: bool) -> None:
        if not child and self._undo is None and getattr(self, "shared_init", False):
            self._share_if_possible()  # It is on no buffer yet, which would have shared it.
        if child and self._undo is not None:
            self._lock.forked()
        elif child:
            self._lock, self._deferred = threading.RLock(), []

    @abstractmethod
    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> Any:
        """Write rows at `cursor`. With `set_cursor`, rows right after the last one are counted."""

    @abstractmethod
    def get(self, index: Any) -> Any:
        """Read the rows at `index`."""

    def __len__(self) -> int:
        return self._header[LENGTH]

    def __getitem__(self, index: Any) -> Any:
        return self.get(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.set(index, value, set_cursor=False)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(self._live_shape()[0]))

    def __contains__(self, item: Any) -> bool:
        return bool(self.contains(item))

    def contains(self, item: int | torch.Tensor) -> Any:
        """Tell whether an index, or each of a tensor of them, is that of a stored row."""
        if not isinstance(item, (*indexing.INTEGERS, torch.Tensor)):
            raise NotImplementedError(f"expected an int or a tensor, got {type(item).__name__}")
        length = self._live_shape()[0]
        return (item >= -length) & (item < length)

    @property
    def shape(self) -> torch.Size | None:
        """The capacity, as a shape."""
        return torch.Size([self.max_size])

    def flatten(self) -> Storage:
        """Return a one-dimensional storage over the same rows."""
        return self

    def as_dataset(self) -> StorageDataset:
        """Return the rows as a map-style dataset for a `DataLoader`."""
        return StorageDataset(self)

    def attach(self, buffer: Any) -> None:
        """Signal every write to `buffer`, through `buffer.mark_update(index)`.

        Our own buffers attach themselves, are not kept alive by it, and read the journal instead.
        """
        with self._lock:
            known = self._attached_entities
            ours = hasattr(buffer, "_on_write")
            if not any(entity is buffer for entity in known):
                self._attached = [
                    reference for reference in self._attached if reference() is not None
                ]
                self._attached.append(weakref.ref(buffer) if ours else lambda: buffer)
            self._eager |= not ours
            unseen = len(self) - self._header[LENGTH]
            if unseen > 0:  # A subclass that was born with rows.
                self._journal.reserve(len(self), self.max_size)
                self._journal.append(unseen, self.max_size)

    @property
    def _attached_entities(self) -> list[Any]:
        return [entity for reference in self._attached if (entity := reference()) is not None]

    def _empty(self) -> None:
        """Forget every row, and keep the allocation."""
        with self._lock:
            self._settle()
            self._journal.clear()

    # What follows is how writers, samplers and buffers use a storage. They hold `_lock`.

    @property
    def _grid(self) -> tuple[int, ...]:
        """The capacity along each of the `ndim` dimensions."""
        return (self.max_size,)

    @property
    def _slot_device(self) -> torch.device:
        """Where samplers put the slots that they draw."""
        return CPU

    def _live_shape(self) -> tuple[int, ...]:
        inner = self._grid[1:]
        return (len(self) // math.prod(inner), *inner)

    def _check_shareable(self) -> None:
        """Refuse sharing unless all that a write changes is its slots in `Role.ROWS` arrays."""
        name = type(self).__name__
        if not (hasattr(self, "_columns") or self._parts()):
            raise TypeError(
                f"a {name} cannot be shared between processes. Use a LazyTensorStorage or a "
                "LazyMemmapStorage, or a RayReplayBuffer."
            )

    def decode_rows(self) -> None:
        """Decode every row that is not stored as it is read, and so raise if one cannot be."""

    def _label(self) -> None:
        """Show each row's slot under `index` from now on."""
        self._labelled = True

    def _append(self, data: Any, batched: bool) -> tuple[int, int]:
        """Write one row or a batch at the ring's cursor. Return the first slot and the count."""
        width = math.prod(self._grid[1:])
        start, steps = self._header[CURSOR], leading_shape(data, 1)[0] if batched else 1
        if steps:
            index = torch.arange(start // width, start // width + steps) % self._grid[0]
            if self._labelled and isinstance(data, TensorDictBase):
                data = labels.with_index(data, index if batched else index[0])
            self.set(index if batched else int(index), data)
            width = math.prod(self._grid[1:])
            self._header[CURSOR] = (start + steps * width) % self.max_size
        return start, steps * width

    def _set_new(self, slots: np.ndarray, data: Any, kept: np.ndarray | None = None) -> None:
        """Write a batch of new rows, or only those in `kept`, each to its entry of `slots`.

        One of our own parts chose those slots, so they are flat, distinct and within range.
        """
        if kept is not None:
            slots, data = slots[kept], take_rows(data, torch.from_numpy(kept))
        self.set(slots, data)

    def _gather(self, index: Any, label: bool = True) -> Any:
        """Return the rows at an index that one of our samplers drew, as the caller's own.

        Without `label` they need not show their `index`.
        """
        return self.get(index)

    def _direct_columns(self) -> Any:
        """Return the `Columns`, if rows are flat TensorDicts that are stored as they are read."""
        return None

    def _column(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        """Return one leaf of the rows in `slots`. Raises KeyError if rows do not have it."""
        rows = self.get(self._index_of(slots))
        if isinstance(rows, list):
            return torch.stack([torch.as_tensor(row[path]) for row in rows])
        return rows[path]

    def _one_key(self, path: Path) -> torch.Tensor | None:
        """Return `self[:][path]` where there is a cheaper way to it than that, else None."""
        return None

    def _edit(self, values: dict[Path, Any], index: Any) -> None:
        """Overwrite or add some keys of the rows at `index`: all of them, or none.

        The rows keep their generation and priority. A Python number fills its key.
        """
        with self._lock:
            shape = self._live_shape()
            slots = indexing.resolve(index, shape, shape[0])
            if slots.size:
                self._settle()
                if self._undo is not None:
                    self._undo.save(slots.reshape(-1))
                self._arena.changing(slots.reshape(-1))
                self._write_keys(values, slots)
                self._journal.edit(slots.reshape(-1))

    def _write_keys(self, values: dict[Path, Any], slots: np.ndarray) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot write single keys")

    def _index_of(self, slots: torch.Tensor) -> Any:
        """Return slots as samplers report them: a tensor, or with `ndim` above 1 a tuple."""
        return slots if self.ndim == 1 else indexing.coordinates(slots, self._grid)

    def _slots_of(self, index: Any) -> torch.Tensor:
        """Undo `_index_of`, also for a tuple stacked along the last dimension. Unchecked.

        An entry with any negative coordinate gives a negative slot.
        """
        if not isinstance(index, tuple):
            if self.ndim == 1:
                return index
            index = index.unbind(-1)
        slots: torch.Tensor = index[0]
        for coordinate, size in zip(index[1:], self._grid[1:], strict=True):
            slots = (slots * size + coordinate).masked_fill(coordinate < 0, -1)
        return slots

    def _settle(self) -> None:
        while self._deferred:
            self._deferred.pop()()

    def _record(self, slots: np.ndarray, set_cursor: bool, edits: np.ndarray | None = None) -> None:
        """Journal a write to distinct `slots`. Where `edits` is true, a row was only edited."""
        journal = self._journal
        if len(slots) and journal.size < self.max_size:
            journal.reserve(int(slots.max()) + 1, self.max_size)
        if edits is not None:
            journal.edit(slots[edits])
            slots = slots[~edits]
        journal.replace(slots)
        if set_cursor and len(slots):
            journal.lengthen(self.max_size)
            self._header[LAST] = int(slots[-1]) + 1
        if self._eager and len(slots):
            self._announce(torch.from_numpy(slots))

    def _announce(self, slots: torch.Tensor) -> None:
        index = self._index_of(slots)
        index = torch.stack(index, -1) if isinstance(index, tuple) else index
        for entity in self._attached_entities:
            (getattr(entity, "_on_write", None) or entity.mark_update)(index)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(len={len(self)}, max_size={self.max_size})"


def _journalled(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's `set`, so that it signals its write even if it never calls ours."""

    @functools.wraps(method)
    def set(self: Storage, cursor: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._settle()
            clock = self._header[CLOCK]
            result = method(self, cursor, data, *args, **kwargs)
            if self._header[CLOCK] == clock:
                slots = indexing.resolve(cursor, self._live_shape(), self._grid[0]).reshape(-1)
                kept = indexing.last_of_each(slots)
                self._record(slots if kept is None else slots[kept], kwargs.get("set_cursor", True))
            return result

    return set
