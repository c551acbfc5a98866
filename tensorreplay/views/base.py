"""The base classes of views: of any, and of those that read along episodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from tensordict import is_tensor_collection

from tensorreplay.arena import Part, RandomStream
from tensorreplay.checks import is_overridden
from tensorreplay.errors import warn
from tensorreplay.indexes.arrays import Array
from tensorreplay.indexes.boundaries import Boundaries
from tensorreplay.indexes.episodes import (
    EpisodeIndex,
    as_index,
    device_slots,
    flat_slots,
    shared_table,
)
from tensorreplay.indexes.updates import Update
from tensorreplay.journal import LENGTH
from tensorreplay.samplers import Sampler
from tensorreplay.samplers.base import Info
from tensorreplay.schema import NestedKey, Path, as_key, as_path
from tensorreplay.storages import Storage
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.labels import DONE, StandIn
from tensorreplay.views.flags import unnamed_flags, with_flags
from tensorreplay.writers import Writer


class RowSource(Protocol):
    """A storage, or some keys of one."""

    def gather_rows(self, index: Any, label: bool = True) -> Any: ...
    def current_columns(self) -> Columns | None: ...


class Finder(Protocol):
    """Finds steps within episodes: the host's table, or `Nearby` for slots on a device."""

    def locate(self, slots: Array) -> Array: ...
    def shift(self, slots: Array, offsets: Array) -> Array: ...
    def window(self, slots: Array, offsets: Array) -> tuple[Array, Array]: ...


class Neighbours(Protocol):
    """The other parts of the buffer that a view is in."""

    @property
    def storage(self) -> Storage: ...
    @property
    def source(self) -> RowSource: ...
    @property
    def sampler(self) -> Sampler: ...
    @property
    def writer(self) -> Writer: ...
    @property
    def views(self) -> Sequence[View]: ...
    @property
    def transforms(self) -> Iterable[object]: ...
    @property
    def on_lanes(self) -> bool: ...


SERVING: ContextVar[Neighbours | None] = ContextVar("serving", default=None)
"""The buffer that is calling its views. One view may be in several buffers on the same rows."""


class View(Part):
    """Turns drawn slots into a batch. Both steps run under the storage's lock.

    >>> class WithPrevious(View):
    ...     def apply(self, batch, index, info, storage):
    ...         return batch.set("previous", storage.get((index - 1).clamp(min=0))["x"])
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4), views=[WithPrevious()])
    >>> _ = rb.extend(TensorDict(x=torch.tensor([7]), batch_size=[1]))
    >>> rb.sample(1)["previous"]
    tensor([7])
    """

    added_keys: tuple[Any, ...] = ()
    """Keys that this view adds to a sample, which is never refused for them on a write."""
    own_keys: tuple[Any, ...] = ()
    """Keys that `apply` reads from the storage and sets anew. The batch may come without them."""
    follows_goals = False
    """Whether it needs to know where a `Hindsight` before it took each goal from."""
    reads_stored: ClassVar[bool] = False
    """Whether it computes with stored values, so that no view before it may change their form."""
    on_lanes: ClassVar[bool] = True
    """Whether it can work with steps that `indexes/lanes.py` finds, which stay on a device."""
    _renamed: ClassVar[dict[str, str]] = {"_metadata_keys": "added_keys"}

    @property
    def stand_ins(self) -> Mapping[Any, StandIn]:
        """What `added_keys` are for the rows of an ensemble's members that lack this view.

        Each is a number, or a function from their rows to a tensor. A key without one is refused.
        """
        return {}

    def needed_keys(self) -> Iterable[NestedKey] | None:
        """Return the keys that `apply` reads in a batch, or None if that could be any.

        `sample(keys=...)` copies these too. Without this method, an own `apply` gets every key.
        """
        return ()

    def touched_keys(self) -> Iterable[NestedKey]:
        """Return the keys that it may change in a batch, which no later view should read anew."""
        return *self.own_keys, *(self.needed_keys() or ())

    def flags_of_keys(self) -> Mapping[Path, Path]:
        """Return the flag that it adds beside each of some keys, and that goes where that goes."""
        return {}

    def _views_around(self, parts: Neighbours) -> tuple[Sequence[View], Sequence[View]]:
        """Return the buffer's views before this one, and those after it."""
        at = [view is self for view in parts.views].index(True)
        return parts.views[:at], parts.views[at + 1 :]

    def join_buffer(self, parts: Neighbours) -> None:
        """Learn of the buffer's other parts. Refuse here one that cannot work."""

    def expand(self, index: Any, info: Info, storage: Storage) -> tuple[Any, Info]:
        """Return the index to read in place of the drawn one, and metadata for each of its rows."""
        return index, info

    def apply(self, batch: Any, index: Any, info: Info, storage: Storage) -> Any:
        """Return the batch to hand on. `batch` is a copy, which may be edited."""
        return batch

    def redirect_update(self, sample: Any, update: Update, storage: Storage) -> Update:
        """Redirect a sample's (slots, priorities, generations), say to the rows that were drawn."""
        return update

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def needs_of(views: Iterable[View]) -> set[Path] | None:
    """Return the keys that views read in a batch, or None if that could be any."""
    found: set[Path] = set()
    for view in views:
        if is_silent(view) or (keys := view.needed_keys()) is None:
            return None
        found.update(map(as_path, keys))
    return found


def is_silent(view: View) -> bool:
    """Tell whether a user's view gets the batch, and does not say what it reads."""
    return is_overridden(view, "apply") and not is_overridden(view, "needed_keys")


class EpisodeView(View):
    """A view with an episode table for each storage that it serves.

    The tables are caches, as they hold nothing that the storage does not.
    """

    _caches: ClassVar[tuple[str, ...]] = ("_tables",)
    _tables: dict[int, EpisodeIndex]
    _boundaries = Boundaries()
    _defers = False
    """Whether a slice sampler's episodes count in place of `_boundaries`, which are defaults."""
    _warned: frozenset[str] = frozenset()

    def _find_episodes_by(
        self,
        traj_key: NestedKey | None,
        done_key: NestedKey,
        fragmented: bool | None,
        terminated_key: NestedKey | None = None,
        truncated_key: NestedKey | None = None,
    ) -> None:
        found = Boundaries.of_views(as_key(traj_key), as_key(done_key), fragmented)
        self._boundaries = with_flags(found, terminated_key, truncated_key)
        self._defers = self._boundaries == Boundaries.of_views(None, DONE, None)

    def _advise_of_flags(self, paths: list[Path], done_option: str, only_ends: bool) -> None:
        if all(path in paths for path in self._boundaries.required):  # Or else an error follows.
            self._advise(unnamed_flags(paths, self._boundaries.end_keys, done_option, only_ends))

    def _advise(self, advice: str | None) -> None:
        """Warn of something that this view does, if there is anything, but only once."""
        if advice is not None and advice not in self._warned:
            self._warned |= {advice}
            warn(f"{type(self).__name__} {advice}")

    def join_buffer(self, parts: Neighbours) -> None:
        if not parts.writer.keeps_order:
            raise ValueError(
                f"{type(self).__name__} reads consecutive steps, which a "
                f"{type(parts.writer).__name__} does not keep. Use a RoundRobinWriter."
            )
        self._tables = {}

    def _restored(self) -> None:
        for table in vars(self).get("_tables", {}).values():
            table._restored()

    def _neighbours(self, storage: Storage) -> Neighbours | None:
        """Return the parts of the buffer that uses this view on `storage`, if any does."""
        if (serving := SERVING.get()) is not None and serving.storage is storage:
            return serving
        found = (listener.parts for listener in storage.listeners)
        return next((parts for parts in found if any(v is self for v in parts.views)), None)

    def _views_with(self, storage: Storage) -> Sequence[View]:
        """Return all views of that buffer."""
        parts = self._neighbours(storage)
        return () if parts is None else parts.views

    def _source_of(self, storage: Storage) -> RowSource:
        parts = SERVING.get()
        return parts.source if parts is not None and parts.storage is storage else storage

    def _read_rows(self, storage: Storage, slots: Array) -> Any:
        """Return a copy of more rows, with the keys that the batch has."""
        if type(slots) is not np.ndarray:
            return rows_on_lanes(self._source_of(storage), storage, slots)
        rows = self._source_of(storage).gather_rows(as_index(storage, slots), False)
        return rows if storage.default_collate is None else storage.default_collate(rows)

    def _stream(self, storage: Storage) -> RandomStream:
        parts = self._neighbours(storage)
        return RandomStream() if parts is None else parts.sampler.random_stream

    def _table(self, storage: Storage) -> EpisodeIndex:
        if (parts := self._neighbours(storage)) is not None:
            sampler = parts.sampler
            if self._defers and (own := sampler.episode_index) and own.storage is storage:
                return own
            if sampler.subset_index is not None:
                return shared_table(storage, self._boundaries, sampler.subset_index)
        tables = vars(self).setdefault("_tables", {})
        table: EpisodeIndex | None = tables.get(id(storage))
        if table is None or table.storage is not storage:
            table = tables[id(storage)] = shared_table(storage, self._boundaries)
        return table

    def _reach(self, storage: Storage) -> tuple[int, int]:
        """Return how many steps before and after a drawn row this view may ask `_anchors` for."""
        raise NotImplementedError

    def _anchors(self, table: EpisodeIndex, index: Any) -> tuple[Finder, Array]:
        """Return what finds steps, and the drawn slots for it: on their device if that can be."""
        parts, storage = SERVING.get(), table.storage
        if parts is not None and parts.on_lanes and parts.storage is storage:
            lanes = table.lanes()
            if lanes is not None and (near := lanes.within(*self._reach(storage))) is not None:
                return near, device_slots(storage, index)
        return table, flat_slots(storage, index)

    def _check_batch(self, batch: Any) -> None:
        if not is_tensor_collection(batch):
            raise TypeError(
                f"{type(self).__name__} needs batches that are TensorDicts, "
                f"got {type(batch).__name__}"
            )


def rows_on_lanes(source: RowSource, storage: Storage, slots: torch.Tensor) -> Any:
    """Return a copy of the rows in slots that `Nearby` found, as one batch of their shape."""
    columns = source.current_columns()
    assert columns is not None
    return columns.gather(slots.reshape(-1), slots.shape, storage.journal.header[LENGTH])
