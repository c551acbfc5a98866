"""What every storage declares to the other parts, and how a user's subclass gets that."""

from __future__ import annotations

import functools
import json
import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.arena import CPU, Files, Part
from tensorreplay.arena.locks import Lent, Lock, Mutex
from tensorreplay.arena.part import Arguments
from tensorreplay.arena.shared import OnDeviceError, Shared
from tensorreplay.arena.space import Space
from tensorreplay.checkpoint import CheckpointError, PersistentStorage
from tensorreplay.checkpoint.checkpointers import StorageCheckpointerBase
from tensorreplay.checkpoint.journal import ABOUT, OWN
from tensorreplay.checks import Count, is_ours, is_overridden, row_count
from tensorreplay.errors import CapacityError, UnshareableError, warn
from tensorreplay.interrupts import atomic, interruptible
from tensorreplay.journal import CURSOR, LAST, LENGTH, Journal
from tensorreplay.schema import Leaf, Path, show_key
from tensorreplay.schema.batches import take_rows
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.storages import forks, indexing, labels, lending
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.dataset import StorageDataset
from tensorreplay.storages.indexing import Grid
from tensorreplay.storages.subclasses import Capacity, Derived, journalled, last_step
from tensorreplay.storages.undo import Undo
from tensorreplay.transaction import Pending, unchecked


class Listener(Protocol):
    """One of our buffers, as its storage sees it."""

    @property
    def buffer(self) -> Any: ...

    def hear_write(self, index: torch.Tensor) -> None:
        """Pass a write on to a user's `mark_update`. Our own samplers read the journal."""

    def hear_edit(self, index: Any) -> None:
        """Hear that a buffer's `mark_update` was called for these rows."""

    def join_storage(self) -> None:
        """Move the buffer's other parts to the shared memory that its storage is now in."""


def _listed(value: object) -> object:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"about holds JSON values and arrays, got {type(value).__name__}")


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
    max_size: int = Capacity()  # type: ignore[assignment]
    mutex: Lock
    """The lock over this storage, and over every part of the buffers on it."""
    journal: Journal
    member_storages: Sequence[Storage] = ()
    """The storages that this one is made of, if it is an ensemble's."""
    shows_index = False
    """Whether rows show their slot under `index`, as TensorDict buffers ask."""
    optional_keys: frozenset[Path] = frozenset()
    """Keys that a write may bring or lack without an error or a warning."""
    default_collate: Callable[[Any], Any] | None = None
    """How a buffer without a `collate_fn` turns what `get` returns into a batch."""
    copies = True
    """Whether reads are to be copies, even where the stored objects could be handed out."""
    links_rows = False
    """Whether a write is checked against the rows before it, and not only against the schema."""
    reads_slowly = False
    """Whether rows take so long to read that workers are better off with copies than one lock."""
    mapped_from: object = None
    """The checkpoint that the rows are read from, which makes them read-only."""
    mapped_rows: object = None
    """How another checkpoint can refer to those rows."""
    shared_init = False
    _rng: torch.Generator | None = None
    """The buffer's `generator`, for subclasses to draw with."""
    _undo: Undo | None = None
    _lender: int | None = None
    """The process that shared these rows without being asked to, and so may take them back."""
    _since_fork: forks.Writer | None = None
    _caches: ClassVar[tuple[str, ...]] = (
        *("mutex", "journal", "grid", "mapped_from", "mapped_rows", "_header", "_undo", "_lender"),
        *("_custom_set", "_listeners", "_outsiders", "_eager", "_deferred", "_since_fork"),
    )
    _renamed: ClassVar[dict[str, str]] = {"_labelled": "shows_index", "_optional": "optional_keys"}
    _listeners: list[weakref.ref[Listener]]
    _outsiders: list[Any]
    _eager: bool
    """Whether anyone has to be told of writes, as they do not read the journal."""
    _deferred: list[Callable[[], object]]

    if not TYPE_CHECKING:

        def __new__(cls, *args: Any, **kwargs: Any) -> Self:
            self = super().__new__(cls, *args, **kwargs)
            vars(self).update(
                mutex=Mutex(), _listeners=[], _outsiders=[], _eager=False, _deferred=[]
            )
            Storage._bind(self)
            return self

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "set" in vars(cls) and not is_ours(cls):
            cls.set = journalled(cls.set)  # type: ignore[method-assign]

    def __init__(
        self,
        max_size: Count,
        checkpointer: StorageCheckpointerBase | None = None,
        compilable: bool = False,
    ) -> None:
        vars(self)["max_size"] = self._first_size = row_count("max_size", max_size)
        self.checkpointer = checkpointer
        self._compilable = compilable

    def _bind(self) -> None:
        self.journal = Journal(self._arena)
        self._header = self.journal.header
        self._custom_set = is_overridden(self, "set")
        vars(self).pop("grid", None)
        memory = self._arena.memory
        if isinstance(memory, Shared):
            self.mutex = memory.space
            if lending.LEFT in self._arena.notes:
                memory.space.on_catalog = lending.refuse_left
                lending.refuse_left()
            if self._undo is None:
                self._undo = Undo(self._arena, memory.space)

    def _recipe(self) -> Arguments:
        args, kwargs = self._arguments
        first, width = vars(self).get("_first_size", self.max_size), self.grid.width
        if self.max_size in (first, -(-first // width) * width):
            return args, kwargs
        place = 1 if args and args[0] is None else 0  # A `TensorStorage`'s data comes first.
        if len(args) <= place:
            return args, {**kwargs, "max_size": self.max_size}
        if isinstance(args[place], int | float | np.integer):
            args = (*args[:place], self.max_size, *args[place + 1 :])
        return args, kwargs

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:  # As with TorchRL, a new process sees the same rows.
            self.share_if_possible()
        state = super().__getstate__()
        if self.is_shared and self.mapped_from is not None:
            state["_mapped"] = self.mapped_from, self.mapped_rows
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        mapped = state.pop("_mapped", None)
        super().__setstate__(state)
        if mapped is not None and self.is_shared:  # Any other copy has rows of its own.
            self.mapped_from, self.mapped_rows = mapped

    def _forked(self, child: bool) -> None:
        if child and isinstance(self.mutex, Space):
            self.mutex.forked()
        elif child:
            self._deferred, device = [], vars(self).get("device")
            if isinstance(device, torch.device) and device != CPU:  # Most children never write.
                self._deferred = [functools.partial(_warn_of_copy, OnDeviceError(device))]
            if self._since_fork is not None and self.journal.size:
                if not isinstance(self.mutex, forks.Borrowed):
                    self.mutex = forks.Borrowed(self._since_fork, self)
                self._deferred = [forks.refuse_write]  # Which keeps writes off their short cuts.
        elif not self.is_shared:
            if self.shared_init:
                self.share_if_possible()  # It is on no buffer yet, which would have shared it.
            self._watch_files()

    def _watch_files(self) -> None:
        """Before a fork, see to it that the child hears of the next write to any files."""
        if not isinstance(self._arena.memory, Files) or isinstance(self.mutex, forks.Borrowed):
            return
        if not self.journal.size:
            if self._since_fork is None and getattr(self, "scratch_dir", None) is not None:
                self._since_fork = forks.Writer()
        elif self._since_fork is None or self._since_fork:
            self._since_fork = forks.Writer()
            self._deferred.append(self._since_fork)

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
        return (self[position] for position in range(self.live_shape()[0]))

    def __contains__(self, item: Any) -> bool:
        return bool(self.contains(item))

    def contains(self, item: int | torch.Tensor) -> Any:
        """Tell whether an index, or each of a tensor of them, is that of a stored row."""
        if not isinstance(item, (*indexing.INTEGERS, torch.Tensor)):
            raise NotImplementedError(f"expected an int or a tensor, got {type(item).__name__}")
        length = self.live_shape()[0]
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
        with self.mutex:
            if not (isinstance(buffer, Part) or any(each is buffer for each in self._outsiders)):
                self._outsiders.append(buffer)
                self._eager = True

    def __repr__(self) -> str:
        return f"{type(self).__name__}(len={len(self)}, max_size={self.max_size})"

    # What other parts may ask. They hold `mutex`. The defaults go through `set` and `get`.

    @functools.cached_property
    def grid(self) -> Grid:
        """How slots are laid out."""
        return Grid((self.max_size,), self.ndim)

    def live_shape(self) -> tuple[int, ...]:
        """Return the stored rows' extent along each of the `ndim` dimensions."""
        grid = self.grid
        return (len(self) // grid.width, *grid.shape[1:])

    def oldest_slot(self) -> int:
        """Return where the ring's oldest row is. A user's writer moves `LAST`, not the cursor."""
        header, width = self._header, self.grid.width
        if header[LENGTH] < self.max_size:
            return 0
        return header[CURSOR] or -(-header[LAST] // width) * width % header[LENGTH]

    def stored_slots(self, index: Any) -> np.ndarray:
        """Return the slots of a user's index, in its shape, or refuse one past the stored rows."""
        shape = self.live_shape()
        return indexing.resolve(index, shape, shape[0])

    def gather_rows(self, index: indexing.Index, label: bool = True) -> Any:
        """Return the rows that one of our samplers drew. Without `label` they need no `index`."""
        with interruptible():
            return self.get(index)

    def read_column(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        """Return a copy of one leaf of the rows in `slots`. KeyError if rows do not have it."""
        rows = self.get(self.grid.index_of(slots))
        if isinstance(rows, list):
            return torch.stack([torch.as_tensor(row[path]) for row in rows])
        return rows[path]

    @property
    def ragged(self) -> dict[Path, int]:
        """The keys whose rows differ in length, by path, with each one's room in elements."""
        return {}

    def read_lengths(self, path: Path, slots: np.ndarray) -> np.ndarray:
        """Return the lengths of the rows in `slots` under a ragged key, without their values."""
        raise KeyError(f"{show_key(path)} is not ragged: name it in the storage's ragged=")

    def generations_at(self, slots: torch.Tensor) -> torch.Tensor:
        """Return how often each of some stored slots has been overwritten."""
        return self.journal.generations(slots)

    def read_key(self, path: Path) -> torch.Tensor | None:
        """Return `self[:][path]` where there is a cheaper way to it than that, else None."""
        return None

    @property
    def about(self) -> dict[str, Any]:
        """A copy of the facts about the rows, such as a dataset's `fps`. Assign to replace them.

        They are plain JSON values, so arrays become lists. They are shared, saved and loaded with
        the rows.
        """
        with self.mutex:
            return dict(json.loads(self._arena.notes.get(ABOUT, "{}")))

    @about.setter
    def about(self, facts: Mapping[str, Any]) -> None:
        if not isinstance(facts, Mapping):
            raise TypeError(f"about must be a dict, got {type(facts).__name__}")
        text = json.dumps(dict(facts), default=_listed)
        with self.mutex:
            self._arena.note(ABOUT, text)

    def current_columns(self) -> Columns | None:
        """Return the columns that hold the rows, if there are any yet. They last for one hold."""
        return None

    def overlaps_rows(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Tell whether writing to these tensors could change stored rows."""
        return any(member.overlaps_rows(tensors) for member in self.member_storages)

    def prepare_append(self, data: Any, batched: bool) -> Pending[tuple[int, int]]:
        """Prepare one row or a batch for the ring's cursor. It gives the first slot and count."""
        steps = leading_shape(data, 1)[0] if batched else 1

        def append() -> tuple[int, int]:
            start, grid, rows = self._header[CURSOR], self.grid, data
            if steps:
                index = (start // grid.width + torch.arange(steps)) % grid.shape[0]
                if self.shows_index and isinstance(data, TensorDictBase):
                    rows = labels.with_index(data, index if batched else index[0])
                self.set(index if batched else int(index), rows)
                self._header[CURSOR] = (start + steps * self.grid.width) % self.max_size
            return start, steps * self.grid.width

        return Pending(append, fallible=True)

    def append_rows(self, data: Any, batched: bool) -> tuple[int, int]:
        """Do at once what `prepare_append` would."""
        return self.prepare_append(data, batched).commit()

    def append_turned(self, data: Any) -> tuple[int, int] | None:
        """Do that for a batch of [environments, time] without turning it, or return None."""
        return None

    def add_unguarded(self, data: Any, tally: memoryview) -> int | None:
        """Append one row, count it in `tally` and return its slot, or do nothing and return None.

        This takes the lock itself. Putting Ctrl-C off would cost as much as a small row's copy,
        so an interrupted write is finished instead.
        """
        return None

    def known_leaves(self) -> Mapping[Path, Leaf]:
        """Return the dtype and shape that each leaf of a row must have, as far as that is fixed."""
        return {}

    def prepare_set(self, cursor: Any, data: Any, set_cursor: bool = True) -> Pending[None]:
        """Prepare what `set` does."""
        if self._custom_set:
            return Storage._prepare_set(self, cursor, data, set_cursor)
        return self._prepare_set(cursor, data, set_cursor)

    def _prepare_set(self, cursor: Any, data: Any, set_cursor: bool) -> Pending[None]:
        options = {} if set_cursor else {"set_cursor": False}
        return unchecked(lambda: self.set(cursor, data, **options))

    def prepare_new(self, slots: np.ndarray, data: Any, kept: np.ndarray | None) -> Pending[None]:
        """Prepare a batch of new rows, or only those in `kept`, each for its entry of `slots`.

        One of our own parts chose those slots, so they are flat, distinct and within range.
        """
        if kept is not None:
            slots, data = slots[kept], take_rows(data, kept)
        return self.prepare_set(slots, data)

    def prepare_edit(self, values: dict[Path, Any], index: Any) -> Pending[None]:
        """Prepare to overwrite or add some keys of the rows at `index`.

        The rows keep their generation and priority. A Python number fills its key.
        """
        slots = self.stored_slots(index)
        if not slots.size:
            return Pending(lambda: None)
        return self._prepare_keys(values, slots).then(lambda _: self.journal.edit(slots.ravel()))

    def prepare_addition(self, values: dict[Path, Any], index: Any) -> Pending[None]:
        """Do `prepare_edit`, and let later writes lack the keys that it adds, in every process."""
        return self.prepare_edit(values, index)

    def _prepare_keys(self, values: dict[Path, Any], slots: np.ndarray) -> Pending[None]:
        raise NotImplementedError(f"{type(self).__name__} cannot write single keys")

    def begin_write(self) -> None:
        """Refuse if rows may not change. Otherwise finish the reads of them that were put off."""
        if self.mapped_from is not None:
            raise CheckpointError(
                f"this buffer is read-only, as it maps {self.mapped_from}. "
                "To write, load it without mmap=True."
            )
        if isinstance(self.mutex, forks.Borrowed):
            forks.refuse_write()
        if self._since_fork is not None and not self.journal.size:
            self._since_fork()
        while self._deferred:
            self._deferred.pop()()

    def before_next_write(self, read: Callable[[], object]) -> None:
        """Have `read` run before any row changes: at once, if other processes may change them."""
        if self.is_shared:
            read()
        else:
            self._deferred.append(read)

    def run_early(self, read: Callable[[], object]) -> None:
        """Run now what `before_next_write` was given, unless a write already has."""
        if read in self._deferred:
            self._deferred.remove(read)
            read()

    def record_write(
        self, slots: np.ndarray, set_cursor: bool, edits: np.ndarray | None = None
    ) -> None:
        """Journal a write to distinct `slots`. Where `edits` is true, a row was only edited."""
        journal = self.journal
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
            self._announce(slots)

    def _record_ring(self, start: int, count: int) -> tuple[int, int]:
        self.journal.append(count, self.max_size)
        if self._eager:
            self._announce(self.grid.ring(start, count))
        return start, count

    def show_index(self) -> None:
        """Show each row's slot under `index` from now on."""
        self.shows_index = True

    def set_length(self, length: int) -> None:
        """Count just the first `length` slots as stored rows, and write on from there."""
        if length != len(self):
            raise AttributeError(
                "only a plain tensor storage that has been written has a free _len"
            )

    def check_capacity(self, size: int) -> None:
        """Refuse another `max_size`, unless the slots in use stay as they are."""
        if size < self.journal.size and size < self.max_size:
            raise self._fixed_capacity()

    def _fixed_capacity(self) -> ValueError:
        return ValueError(
            f"max_size is fixed at {self.max_size}, as memory has been laid out for it. Use the "
            "buffer's resize(), which moves the rows."
        )

    def hand_over(self) -> Self:
        """Return a private storage over these arrays, to read them by once they are replaced."""
        if self.keeps_rows_as == OWN or is_overridden(self, "set", "get", "__len__"):
            raise NotImplementedError(f"a {type(self).__name__} keeps its rows in its own way")
        twin: Self = object.__new__(type(self))
        own: dict[str, object] = {
            "mutex": Mutex(),
            "_undo": None,
            "_listeners": [],
            "_deferred": [],
            "_eager": False,
        }
        vars(twin).update(vars(self), **own, _arena=self._arena.lent())
        twin._bind()
        return twin

    def lay_out_for(self, size: int) -> None:
        """Take another capacity, once the arena has no array that goes by slot."""
        self._header[LENGTH], vars(self)["max_size"] = 0, size
        self._bind()
        self._empty()

    def _empty(self) -> None:
        """Forget every row, and keep the allocation."""
        with self.mutex:
            self.begin_write()
            self.journal.clear()

    def listen(self, listener: Listener, eagerly: bool) -> None:
        """Count a buffer as being on this storage for as long as `listener` lives."""
        with self.mutex:
            known = [each for each in self.listeners if each.buffer is not listener.buffer]
            self._listeners = list(map(weakref.ref, (*known, listener)))
            self._eager |= eagerly
            unseen = len(self) - self._header[LENGTH]
            if unseen > 0 and not self.member_storages:  # A subclass that was born with rows.
                self.journal.reserve(len(self), self.max_size)
                self.journal.append(unseen, self.max_size)

    @property
    def listeners(self) -> list[Any]:
        """Our buffers that are on this storage."""
        found = (reference() for reference in self._listeners)
        return [each for each in found if each is not None and each.buffer is not None]

    def announce_edit(self, index: Any) -> None:
        """Pass a buffer's `mark_update` on to everyone on this storage."""
        for listener in self.listeners:
            listener.hear_edit(index)
        for outsider in self._outsiders:
            outsider.mark_update(index)

    def _announce(self, slots: np.ndarray) -> None:
        index = self.grid.stacked_index_of(torch.from_numpy(slots))
        for listener in self.listeners:
            listener.hear_write(index)
        for outsider in self._outsiders:
            outsider.mark_update(index)

    @property
    def is_shared(self) -> bool:
        """Whether other processes may be using these rows."""
        return self._undo is not None

    def check_shareable(self) -> None:
        """Refuse sharing unless all that a write changes is its slots in `Role.ROWS` arrays."""
        if not self.member_storages:
            raise UnshareableError(
                f"a {type(self).__name__} cannot be shared between processes. Use a "
                "LazyTensorStorage or a LazyMemmapStorage, or a RayReplayBuffer."
            )

    @property
    def is_lent(self) -> bool:
        """Whether this process has shared the rows only because other processes turned up."""
        return self.is_shared and self._lender == os.getpid()

    def share_rows(self, lend: bool = False) -> Space:
        """Move this storage, and every buffer on it, into shared memory, and return that.

        With `lend`, `take_back` can undo it, unless it is also shared without.
        """
        with self.mutex:
            space = self.mutex
            if isinstance(space, Mutex):
                self.check_shareable()
                if isinstance(space, forks.Borrowed):
                    raise UnshareableError("these rows are the files of this process's parent")
                if self.mapped_from is None:
                    self.begin_write()
                space = lending.move_in(self, space, read_only=self.mapped_from is not None)
                self._lender = os.getpid()
            if self.shared_init or not lend:
                self._lender = None
            for listener in self.listeners:
                listener.join_storage()
        assert isinstance(space, Space)
        return space

    def share_if_possible(self) -> None:
        """Lend this storage if it can be shared, and otherwise leave it as it is."""
        lend_all(self)

    def take_back(self) -> bool:
        """Make lent rows private again, and tell whether they were. Other processes then refuse."""
        space = self.mutex
        if not (self.is_lent and isinstance(space, Space)):
            return False
        with space.local, atomic:
            if space.depth:  # A caller goes on with what it has read under the lock.
                return False
            parts = lending.move_out(self, space, self._undo)
            self.mutex, self._undo = space.local, None
            for part in parts:
                part._bind()
            for listener in self.listeners:
                listener.buffer.shared = False
        return True

    # What programs and subclasses that were written for TorchRL use.

    _len = Derived(len)
    _len_along_dim0 = Derived(lambda storage: storage.live_shape()[0])
    _is_full = Derived(lambda storage: len(storage) >= storage.max_size)
    _total_shape = Derived(lambda storage: torch.Size(storage.grid.shape))
    _last_cursor_index = Derived(last_step)
    # TorchRL has every step of the last write here, and its users take the last of them.
    _last_cursor = Derived(lambda it: None if (at := last_step(it)) is None else torch.tensor([at]))
    _lock = Derived(lambda storage: Lent(storage.mutex))
    supports_conditional_update = False
    """Whether a buffer's `update_if_present` can patch these rows."""

    @property
    def _attached_entities(self) -> list[Any]:
        return [*(listener.buffer for listener in self.listeners), *self._outsiders]

    def _rand_given_ndim(self, batch_size: int) -> Any:
        """Return a uniform index, as a sampler reports it."""
        device = self.grid.device if self._rng is None else self._rng.device
        slots = torch.randint(len(self), (batch_size,), generator=self._rng, device=device)
        return self.grid.index_of(slots.to(self.grid.device))

    def _max_size_along_dim0(self, *, single_data: Any = None, batched_data: Any = None) -> int:
        """Return the capacity in time steps, which before the first write depends on the data."""
        if len(self.grid.shape) == self.ndim:
            return self.grid.shape[0]
        if single_data is not None:
            inner = leading_shape(single_data, self.ndim - 1)
        else:
            inner = leading_shape(batched_data, self.ndim)[1:]
        return -(-self.max_size // math.prod(inner))


def storages_of(root: Part) -> list[Storage]:
    """Return every storage below `root`, members first."""
    return [part for _, part in root._walk() if isinstance(part, Storage)]


def reads_slowly(root: Part) -> bool:
    """Tell whether that holds of every storage with rows below `root`."""
    return all(each.reads_slowly for each in storages_of(root) if not each.member_storages)


def share_all(root: Part, lend: bool = False) -> None:
    """Share every storage below `root`, with the buffers on it, unless one cannot be."""
    storages = storages_of(root)
    for storage in storages:
        storage.check_shareable()
    with atomic:
        for storage in storages:
            storage.share_rows(lend)


def lend_all(root: Part, slow_too: bool = False) -> None:
    """Share all below `root` for a process that is starting, or if that fails nothing new."""
    if not slow_too and reads_slowly(root):
        return
    private = [storage for storage in storages_of(root) if not storage.is_shared]
    try:
        share_all(root, lend=True)
    except (TypeError, NotImplementedError, ValueError, CapacityError) as error:
        for storage in private:
            storage.take_back()
        if isinstance(error, OnDeviceError):
            _warn_of_copy(error)


def _warn_of_copy(error: OnDeviceError) -> None:
    warn(f"A new process gets its own copy of this buffer, and nobody else sees its rows: {error}")
