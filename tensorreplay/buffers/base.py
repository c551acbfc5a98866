"""The buffer's public face. Its `Port` has the plans that do the work."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, Unpack, overload

import torch
from tensordict import TensorDictBase, is_tensor_collection

from tensorreplay import registry
from tensorreplay.arena import Part, RandomStream, Role
from tensorreplay.arena.locks import Lent
from tensorreplay.arena.part import Arguments
from tensorreplay.arena.signatures import takes_options
from tensorreplay.buffers import access, subsets, whole, write_back
from tensorreplay.buffers.compilers import keep_from_compilers
from tensorreplay.buffers.conditional import ConditionalUpdateResult, check_patch
from tensorreplay.buffers.dataset import ReplayBufferDataset
from tensorreplay.buffers.gate import Event
from tensorreplay.buffers.options import (
    AnySampler,
    AnyStorage,
    AnyWriter,
    Batch,
    ForeignUnit,
    Int,
    RowIndex,
    SamplerLike,
    StorageLike,
    SubsetOptions,
    WriterLike,
)
from tensorreplay.buffers.parts import (
    SAMPLE_CALLS,
    SAMPLED_ROWS,
    BufferParts,
    Collate,
    Rules,
    as_ours,
    consuming_sampler,
    made,
)
from tensorreplay.buffers.port import Port
from tensorreplay.buffers.prefetch import Prefetcher
from tensorreplay.buffers.reads import Sample
from tensorreplay.buffers.selection import has_keys, named_slots
from tensorreplay.buffers.transforms import (
    Inverted,
    Transform,
    Transforms,
    append_saved,
    bare,
    check_shareable,
    load_states,
    saved_states,
)
from tensorreplay.buffers.watching import Tallies, Watch
from tensorreplay.checkpoint import Persistent
from tensorreplay.checks import is_ours, is_overridden, positive_int, row_count
from tensorreplay.episodes import ending
from tensorreplay.episodes.predicates import Predicate
from tensorreplay.episodes.search import query
from tensorreplay.episodes.trajectory import Trajectory
from tensorreplay.indexes.drawable import Drawable
from tensorreplay.indexes.draws import DrawCounts
from tensorreplay.interrupts import atomic, interruptible
from tensorreplay.rate_limiter import RateLimiter, check_timeout
from tensorreplay.samplers import RandomSampler, Sampler
from tensorreplay.schema import NestedKey, as_path
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.storages import ListStorage, Storage
from tensorreplay.storages.base import lend_all, share_all, storages_of
from tensorreplay.storages.labels import DONE
from tensorreplay.storages.lending import reclaiming
from tensorreplay.views import View
from tensorreplay.writers import RoundRobinWriter, Writer

_SWAPPED = {"_storage": "set_storage", "_sampler": "set_sampler", "_writer": "set_writer"}
_PLANNED = ("_collate_fn", "_dim_extend", "_transform", "_pin_memory", "priority_key")


class ReplayBuffer(Persistent, Generic[Batch]):
    """A replay buffer for tensors, TensorDicts, tensorclasses, pytrees or any objects.

    Args:
        storage: Holds the rows; `ListStorage(1000)` by default. Like `sampler` and `writer`,
            it may be given as a function that returns it.
        sampler: Chooses rows to read; uniformly by default.
        writer: Chooses slots to write; round robin by default.
        sample_unit: A view that runs first, such as `Sequence`.
        views: Read-time views, in order.
        collate_fn: Turns the rows that the storage returns into a batch.
        pin_memory: Returns batches in page-locked memory.
        prefetch: How many batches to prepare ahead on threads. Needs `batch_size`.
        transform: A callable for reads. Its `inv` method, if it has one, runs on writes.
        transform_factory: Returns the transform; implies `delayed_init`.
        batch_size: The batch size of iteration, and of `sample` without one.
        dim_extend: The dimension of `extend`'s data that counts rows.
        generator: The source of randomness; torch's global generator by default.
        shared: Lets other processes use this same buffer. See `share`.
        rate_limiter: Keeps sampling in step with writing.
        count_draws: Counts how often each row is drawn, for `diagnostics`.
        delayed_init: Makes the parts at first use.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
    >>> rb.extend({"x": torch.zeros(10, 3), "y": (torch.arange(10),)})
    tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 9])
    >>> len(rb), rb.sample()["x"].shape
    (10, torch.Size([4, 3]))
    """

    priority_key: Any = None
    _part_kind = "buffer"
    _is_tensordict = False
    _default_writer: type[Writer] = RoundRobinWriter
    _caches: ClassVar[tuple[str, ...]] = (
        "_own_port",
        "_closed",
        "_failed_update",
        "_iterator",
        "_watch",
        "_evaluation_rng",
    )
    _own_port: Port
    _storage: Storage
    _sampler: Sampler
    _writer: Writer
    _transform: Transforms
    _collate_fn: Collate | None
    _subset_index: Drawable | None = None
    _draw_counts: DrawCounts | None = None
    _warned_of_batch_size = False
    _iterator: Iterator[Any] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if kwargs.get("service_backend") == "ray":
            return registry.serve_on_ray(cls, *args, **kwargs)
        return super().__new__(cls, *args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_ours(cls):
            keep_from_compilers(cls)

    def __init__(
        self,
        *,
        storage: StorageLike | None = None,
        sampler: SamplerLike | None = None,
        sample_unit: View | ForeignUnit | None = None,
        writer: WriterLike | None = None,
        collate_fn: Collate | None = None,
        pin_memory: bool = False,
        prefetch: Int | None = None,
        transform: Transform | None = None,
        transform_factory: Callable[[], Transform] | None = None,
        batch_size: Int | None = None,
        dim_extend: int | None = None,
        checkpointer: Any = None,
        generator: torch.Generator | None = None,
        consume_after_n_samples: int | None = None,
        shared: bool = False,
        compilable: bool | None = None,
        delayed_init: bool | None = None,
        service_backend: str = "direct",
        service_backend_options: dict[str, Any] | None = None,
        transport: str = "auto",
        transport_options: dict[str, Any] | None = None,
        rate_limiter: RateLimiter | None = None,
        views: Sequence[View] = (),
        count_draws: bool = False,
    ) -> None:
        if transform is not None and transform_factory is not None:
            raise TypeError("transform and transform_factory are mutually exclusive")
        if prefetch and batch_size is None:
            raise ValueError("with prefetch, the batch-size must be specified: pass batch_size")
        if prefetch and shared:
            raise ValueError(
                "Cannot share prefetched replay buffers from the start, as in TorchRL: leave out "
                "shared=True, and call share(). Each process then prefetches for itself."
            )
        if dim_extend is not None and dim_extend < 0:
            raise ValueError(f"dim_extend must not be negative, got {dim_extend}")
        if pin_memory and not torch.accelerator.is_available():
            raise RuntimeError("pin_memory=True needs an accelerator, and torch finds none")
        if service_backend not in ("direct", None):
            raise ValueError(f"service_backend must be 'direct' or 'ray', got {service_backend!r}")
        if transport not in ("auto", "direct", None):
            raise ValueError("a direct buffer only supports transport='auto' or 'direct'")
        if service_backend_options or transport_options:
            raise ValueError(
                "service_backend_options and transport_options are only valid for a remote buffer"
            )
        if consume_after_n_samples is not None:
            positive_int("consume_after_n_samples", consume_after_n_samples)
        if rate_limiter is not None and not isinstance(rate_limiter, RateLimiter):
            raise TypeError(f"expected a RateLimiter, got {type(rate_limiter).__name__}")
        if prefetch and rate_limiter is not None:
            raise ValueError("a rate limit does not support prefetching, which would run ahead")
        self._limiter = rate_limiter
        self._draw_counts = DrawCounts() if count_draws else None
        self._consume_after_n_samples = consume_after_n_samples
        sample_unit = None if sample_unit is None else as_ours(sample_unit)
        self._views = (*(() if sample_unit is None else (sample_unit,)), *views)
        for view in self._views:
            if not isinstance(view, View):
                raise TypeError(f"a sample_unit or view must be a View, got {type(view).__name__}")
        self._sample_unit = sample_unit
        self._batch_size = None if batch_size is None else positive_int("batch_size", batch_size)
        self._prefetch = positive_int("prefetch", int(prefetch)) if prefetch else 0
        self._pin_memory, self._compilable, self.shared = pin_memory, bool(compilable), shared
        self._pending: dict[str, Any] | None = {
            "storage": storage,
            "sampler": sampler,
            "writer": writer,
            "collate_fn": collate_fn,
            "transform": transform,
            "transform_factory": transform_factory,
            "dim_extend": dim_extend,
            "checkpointer": checkpointer,
            "generator": generator,
        }
        if not (transform_factory is not None if delayed_init is None else delayed_init):
            self._init()

    def _init(self) -> None:
        """Make the parts. With `delayed_init`, the first use of any of them does."""
        given, self._pending = self._pending, None
        if given is None:
            return
        known = set(vars(self))
        try:
            self._assemble(**given)
        except BaseException:
            for name in vars(self).keys() - known:
                del vars(self)[name]
            self._pending = given
            raise

    def _assemble(
        self, storage: Any, sampler: Any, writer: Any, transform: Any, **rest: Any
    ) -> None:
        if "sample_unit" in self._arguments[1]:  # A checkpoint saves the converted one.
            self._arguments[1]["sample_unit"] = self._sample_unit
        self._storage = made(storage, Storage, lambda: ListStorage(1000))
        self._sampler = made(sampler, Sampler, self._default_sampler)
        if self._consume_after_n_samples is not None:
            self._sampler = consuming_sampler(self._sampler, self._consume_after_n_samples)
        self._writer = made(writer, Writer, self._default_writer)
        if self._batch_size is None and getattr(self._sampler, "drop_last", False):
            raise ValueError("Samplers with drop_last=True need the buffer to have a batch_size")
        factory, dim = rest["transform_factory"], rest["dim_extend"]
        self._transform = Transforms(transform if factory is None else factory())
        self._collate_fn = rest["collate_fn"]
        self._dim_extend: int = self._storage.ndim - 1 if dim is None else dim
        if rest["checkpointer"] is not None:
            self._storage.checkpointer = rest["checkpointer"]
        self._rng = rest["generator"]
        self._connect()

    def _default_sampler(self) -> Sampler:
        return RandomSampler()

    if not TYPE_CHECKING:  # A checker that saw these would take any typo for an attribute.

        def __getattr__(self, name: str) -> Any:
            if vars(self).get("_pending") is None or name.startswith("__"):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            self._init()
            return getattr(self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            """Take an assignment over a private part as a swap, as TorchRL's users make them."""
            built = "_own_port" in vars(self)
            if built and name in _SWAPPED:
                getattr(self, _SWAPPED[name])(value, *[self._collate_fn] * (name == "_storage"))
                return
            if name == "_transform" and not isinstance(value, Transforms):
                value = Transforms(value)
            object.__setattr__(self, name, value)
            if built and name in _PLANNED:
                self._changed()

    # Planning.

    def _connect(self, lend: bool = False) -> None:
        """Introduce the parts to each other. With `lend`, sharing them is not for good."""
        storage, sampler = self._storage, self._sampler
        if self._prefetch and sampler.consumption_index is not None:
            raise ValueError("Prefetching is not supported with a ConsumingSampler")
        if self._subset_index is None:
            self._writer.refill_from(sampler.consumption_index)
        if sampler.draw_traits.slices and not getattr(sampler, "fragmented", False):
            self._writer.check_order(type(sampler).__name__)
        with storage.mutex:
            for other in (each for each in storage.listeners if each.buffer is not self):
                if (
                    other.parts.sampler is sampler
                    and sampler.subset_index is not self._subset_index
                ):
                    raise ValueError("a subset needs a sampler of its own, not another buffer's")
            for index in filter(None, (self._subset_index, self._draw_counts)):
                index.follow(storage)
            if sampler.subset_index is not self._subset_index:
                sampler.subset_index = self._subset_index
            sampler.use_storage(storage)
            self._writer.register_storage(storage)
            self._bind()
            parts = self._own_port.parts
            for view in self._views:
                view.join_buffer(parts)
            if self._is_tensordict:
                storage.optional_keys |= set(map(as_path, (self.priority_key, *parts.added_keys)))
                storage.show_index()
            if self._rng is not None:
                self.set_rng(self._rng)
        if self.shared or storage.is_shared or storage.shared_init:
            self._share(lend or not self.shared)

    def _share(self, lend: bool) -> None:
        for storage in () if lend else storages_of(self):
            for listener in storage.listeners:
                for chain in listener.buffer._chains():
                    check_shareable(chain)
        share_all(self, lend)

    def _bind(self) -> None:
        if self._pending is None:
            self._closed = self._arena.counters("closed", 1, role=Role.DERIVED)
            self._replan()

    def _replan(self) -> None:
        """Make the port anew, from the parts as they are now."""
        old, storage = vars(self).get("_own_port"), self._storage
        if (
            self._collate_fn is None
            and is_overridden(self, "_sample")
            and not storage.member_storages
        ):
            vars(self)["_collate_fn"] = storage.default_collate or _unchanged  # It may call that.
        watch = vars(self).get("_watch")
        if watch is None or watch.storage is not storage:
            watch = vars(self)["_watch"] = Watch(storage, None)
        watch.counts = self._draw_counts
        parts = BufferParts(
            *(storage, self._sampler, self._writer, self._views, self._transform, self._limiter),
            *(self._collate_fn, self._pin_memory, self._is_tensordict, self.priority_key),
            *(self._dim_extend, self._arena.counters("counts", 2), self._closed, self._rules()),
            watch,
        )
        prefetcher = (
            old.prefetcher if old else Prefetcher(self._prefetch) if self._prefetch else None
        )
        with atomic:
            vars(self)["_own_port"] = self._make_port(parts, prefetcher)
            self._transform.watch(self._changed)
            if old is not None:
                old.expire()

    def _make_port(self, parts: BufferParts, prefetcher: Prefetcher | None) -> Port:
        return Port(self, parts, prefetcher)

    def _rules(self) -> Rules | None:
        return None

    def _changed(self) -> None:
        """Replan after a change that the prefetched batches do not show."""
        if self.shared:
            self._transform.share_memory_()
        self._replan()
        self._queue_batches(())

    def _parts(self) -> dict[str, Part]:
        parts: dict[str, Part | None] = {
            "storage": self._storage,
            "subset": self._subset_index,
            "sampler": self._sampler,
            "writer": self._writer,
            **{f"view{number}": view for number, view in enumerate(self._views)},
            "limiter": self._limiter,
            "draws": self._draw_counts,
        }
        return {name: part for name, part in parts.items() if part is not None}

    # The parts.

    @property
    def initialized(self) -> bool:
        """Whether the parts exist, which only `delayed_init` puts off."""
        return self._pending is None

    @property
    def storage(self) -> AnyStorage:
        """The part that holds the rows."""
        return self._storage  # type: ignore[return-value]

    @property
    def sampler(self) -> AnySampler:
        """The part that chooses rows to read."""
        return self._sampler  # type: ignore[return-value]

    @property
    def writer(self) -> AnyWriter:
        """The part that chooses slots to write."""
        return self._writer  # type: ignore[return-value]

    @functools.cached_property  # Which leaves the name free for a subclass to set.
    def views(self) -> tuple[View, ...]:
        """The read-time views, in order."""
        return self._views

    @property
    def transform(self) -> Transforms:
        """The transforms, as a sequence."""
        return self._transform

    @property
    def batch_size(self) -> int | None:
        """The batch size of iteration, and of `sample` without one."""
        return self._batch_size

    @property
    def dim_extend(self) -> int:
        """The dimension of written data that counts rows, or time steps with `ndim=2`."""
        return self._dim_extend

    @property
    def rate_limiter(self) -> RateLimiter | None:
        """What keeps sampling in step with writing, if anything does."""
        return self._limiter

    def set_rng(self, generator: torch.Generator | None) -> None:
        """Draw with `generator`, or with None from torch's global generator."""
        self._rng = self._sampler._rng = generator
        if self._subset_index is None:  # Else the other two are its parent's.
            self._writer._rng = self._storage._rng = generator

    def set_storage(self, storage: StorageLike, collate_fn: Collate | None = None) -> AnyStorage:
        """Use another storage, and return the old one."""
        new = made(storage, Storage)
        return reclaiming([self._storage], lambda: self._swap(_storage=new, _collate_fn=collate_fn))

    def set_sampler(self, sampler: SamplerLike) -> AnySampler:
        """Use another sampler, and return the old one."""
        return self._swap(_sampler=made(sampler, Sampler))

    def set_writer(self, writer: WriterLike) -> AnyWriter:
        """Use another writer, and return the old one."""
        return self._swap(_writer=made(writer, Writer))

    def _swap(self, **new: Any) -> Any:
        old, lend = {name: getattr(self, name) for name in new}, self._storage.is_lent
        with atomic:
            try:
                vars(self).update(new)
                self._connect(lend)
            except BaseException:
                vars(self).update(old)
                self._connect(lend)
                raise
            self._queue_batches(())
        return next(iter(old.values()))

    def append_transform(self, transform: Transform, *, invert: bool = False) -> Self:
        """Add a last transform. With `invert`, its call runs on write."""
        return self.insert_transform(len(self._transform), transform, invert=invert)

    def insert_transform(self, index: int, transform: Transform, *, invert: bool = False) -> Self:
        """Add a transform before position `index`. With `invert`, its call runs on write."""
        if self.shared and not any(storage.is_lent for storage in storages_of(self)):
            check_shareable(transform)
        self._transform.insert(index, transform, invert=invert)
        return self

    # Writing.

    @property
    def write_count(self) -> int:
        """How many rows have been written through this buffer."""
        return self._writer._write_count

    def add(self, data: Any) -> RowIndex:
        """Write one row, and return its index: with `ndim=2`, a tensor of each lane's."""
        return self._own_port.writes.write(data, False)

    def extend(self, data: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        """Write a batch of rows, and return their indices. A refused write changes nothing.

        A list is a list of rows. A tuple or dict is a pytree of batched leaves.
        """
        if update_priority is not None and not self._is_tensordict:
            raise NotImplementedError(
                "update_priority needs the priority_key of a TensorDict buffer"
            )
        return self._own_port.writes.write(data, True, update_priority is not False)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Overwrite rows, or one key of all rows. The length stays."""
        if access.is_key(index):
            self.set_(index, access.as_column(self._own_port.parts, value))
        elif (found := access.to_overwrite(self._own_port.parts, index, value)) is not None:
            reclaiming([self._storage], lambda: self._own_port.writes.overwrite(*found))

    def set_(self, key: NestedKey, value: Any) -> Self:
        """Overwrite one key of all rows, given in the storage's own layout."""
        return self.set_at_(key, value, slice(None))

    def set_at_(self, key: NestedKey, value: Any, index: Any) -> Self:
        """Overwrite one key of the rows at `index`, given in the storage's own layout."""
        return self._edit({as_path(key): value}, index)

    def update_(
        self,
        input_dict_or_td: Any,
        clone: bool = False,
        *,
        keys_to_update: Iterable[NestedKey] | None = None,
    ) -> Self:
        """Overwrite some keys of all rows. Values are always copied, whatever `clone` says."""
        data = input_dict_or_td
        if keys_to_update is None:
            keys_to_update = data.keys(True, True) if isinstance(data, TensorDictBase) else data
        return self._edit({as_path(key): data[key] for key in keys_to_update}, slice(None))

    def _edit(self, values: dict[Any, Any], index: Any) -> Self:
        reclaiming([self._storage], lambda: access.edit(self._own_port.parts, values, index))
        return self

    def update(self, sample: Any, values: write_back.Values) -> ConditionalUpdateResult:
        """Write `values`, shaped like a sample or its info, to the rows that it came from.

        Padding is skipped, and so are rows that were overwritten or removed since. Of several
        values for one row the last stays. A refused update changes nothing. From the first
        update on, samples carry `index_generation`.

        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4), sample_unit=Sequence(3))
        >>> _ = rb.add(TensorDict(state=0.0, episode=0))
        >>> rb.update(rb.sample(1), {"state": torch.tensor([1.0, 2.0, 3.0])}).updated
        tensor([ True, False, False])
        >>> rb["state"]
        tensor([1.])
        """
        return write_back.update(self._own_port.parts, sample, values)

    def update_if_present(
        self,
        *,
        index: torch.Tensor,
        generation: torch.Tensor,
        patch: Mapping[Any, torch.Tensor] | TensorDictBase,
        version_key: NestedKey | None = None,
        version: int | torch.Tensor | None = None,
        require_newer: bool = False,
        add_keys: bool = False,
    ) -> ConditionalUpdateResult:
        """Write the keys in `patch` to those sampled rows that have not been overwritten since.

        `index` and `generation` are a sample's `index` and `index_generation`. With a
        `version_key`, a row is only patched if `version` is at least the stored one, or with
        `require_newer` above it, and the version is stored too. A refused patch changes nothing.
        With `add_keys`, a key that is not stored becomes a column. Other rows hold zeros there, or
        nothing if it is ragged, and later writes may lack it.

        >>> writer = TensorDictRoundRobinWriter(track_generations=True)
        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(2), writer=writer)
        >>> index = rb.extend(TensorDict(value=torch.zeros(2), batch_size=[2]))
        >>> generation = rb.writer.generations_of(index)
        >>> _ = rb.add(TensorDict(value=5.0))
        >>> patch = {"value": torch.ones(2)}
        >>> rb.update_if_present(index=index, generation=generation, patch=patch).updated
        tensor([False,  True])
        >>> rb["value"]
        tensor([5., 1.])
        """
        if not (self._writer.tracks_generations or self._sampler.draw_traits.generations):
            raise RuntimeError(
                "Conditional updates are not supported by this buffer, as its samples carry no "
                "generation: give it a writer with track_generations=True"
            )
        storage, options = self._storage, (version_key, version, require_newer, add_keys)

        def update() -> ConditionalUpdateResult:
            with storage.mutex:
                return check_patch(storage, index, generation, patch, *options).prepare().commit()

        return reclaiming([storage], update)

    def submit_update_if_present(
        self,
        *,
        index: torch.Tensor,
        generation: torch.Tensor,
        patch: Mapping[Any, torch.Tensor] | TensorDictBase,
        version_key: NestedKey | None = None,
        version: int | torch.Tensor | None = None,
        require_newer: bool = False,
        add_keys: bool = False,
    ) -> Future[ConditionalUpdateResult]:
        """Like `update_if_present`, with the result or the error in a future.

        The update runs at once, so the future is done on return.
        """
        self._own_port.gate.refuse_if_closed("accept updates")
        future: Future[ConditionalUpdateResult] = Future()
        try:
            result = self.update_if_present(
                index=index,
                generation=generation,
                patch=patch,
                version_key=version_key,
                version=version,
                require_newer=require_newer,
                add_keys=add_keys,
            )
        except Exception as error:
            vars(self).setdefault("_failed_update", error)
            future.set_exception(error)
        else:
            future.set_result(result)
        return future

    def empty(self, empty_write_count: bool = True) -> None:
        """Forget every row, and keep the allocation."""
        self._own_port.refuse_if_subset("empty")
        whole.empty(self._own_port.parts, empty_write_count)

    def resize(self, max_size: Int | float) -> None:
        """Change the capacity. The newest rows stay, oldest first, with their priorities.

        They get new indices, in every buffer on the storage. Late updates are dropped.

        >>> rb = ReplayBuffer(storage=LazyTensorStorage(4))
        >>> _ = rb.extend(torch.arange(6))
        >>> rb.resize(3)
        >>> rb[:]
        tensor([3, 4, 5])
        """
        self._own_port.refuse_if_subset("resize")
        whole.resize(self._own_port.parts, row_count("max_size", max_size))

    # Choosing rows.

    def remove(self, index: Any) -> int:
        """Take rows out of all later draws from this storage, and return how many that is.

        `index` is indices, a slice, a mask, or a sample or its info. A removed row ends the run
        of steps before it, and keeps its slot until it is overwritten.

        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
        >>> _ = rb.extend(TensorDict(x=torch.tensor([5, -1, 7]), batch_size=[3]))
        >>> rb.remove(rb["x"] < 0), len(rb), rb["x"]
        (1, 2, tensor([5, 7]))
        """
        with self._storage.mutex:
            return self._storage.journal.remove(named_slots(self._own_port.parts, index))

    def end_episodes(self, env_ids: Any = None) -> None:
        """End the unfinished episodes, as a truncation would, for a reset that no flag announces.

        `env_ids` limits it to some lanes, or some values of `("collector", "env_ids")`. No stored
        value changes, and it holds for every buffer on this storage.

        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
        >>> _ = rb.extend(TensorDict(episode=[0, 0], batch_size=[2]))
        >>> rb.end_episodes()
        >>> _ = rb.extend(TensorDict(episode=[0], batch_size=[1]))
        >>> Episodes(rb).lengths
        tensor([2, 1])
        """
        ending.end_episodes([self._storage], env_ids)

    def drawable_index(self) -> torch.Tensor:
        """Return the index of each row that may be drawn, in the order of their slots."""
        storage = self._storage
        with storage.mutex:
            slots = named_slots(self._own_port.parts, slice(None))
            return storage.grid.stacked_index_of(torch.from_numpy(slots))

    @takes_options()
    def subset(self, where: Any, **options: Unpack[SubsetOptions]) -> ReplayBuffer[Batch]:
        """Return a buffer over some of these rows, without copying any.

        `where` is what `remove` takes, or a predicate from a batch of stored rows to a mask,
        which later and edited rows are put to as well. `options` are a buffer's, such as
        `sampler`, `views` or `batch_size`; by default they are as here.

        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
        >>> wins = rb.subset(lambda rows: rows["reward"] > 0)
        >>> _ = rb.extend(TensorDict(reward=torch.tensor([0.0, 1.0, 0.0]), batch_size=[3]))
        >>> len(wins), wins.sample(2)["index"]
        (1, tensor([1, 1]))
        """
        with self._storage.mutex:
            return self._over(subsets.chosen_by(self._own_port.parts, where), options)

    @takes_options()
    def split_episodes(
        self,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        end_key: NestedKey = DONE,
        traj_key: NestedKey | None = None,
        **options: Unpack[SubsetOptions],
    ) -> list[ReplayBuffer[Batch]]:
        """Return subsets that get these fractions of the episodes, stored and to come.

        The storage remembers each episode's side, so the same call finds it again after a load.
        The two keys are those of `Episodes`, and `options` those of `subset`. Each side gets a
        `sampler` of its own, like the given one.

        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(30))
        >>> _ = rb.extend(TensorDict(episode=torch.arange(30) // 3, batch_size=[30]))
        >>> train, valid = rb.split_episodes([0.9, 0.1], seed=0)
        >>> len(train), len(valid)
        (27, 3)
        """
        with self._storage.mutex:
            sides = subsets.sides_of(self._own_port.parts, fractions, seed, end_key, traj_key)
            if isinstance(given := options.get("sampler"), Sampler):
                options["sampler"] = functools.partial(subsets.fresh_like, given)
            return [self._over(side, options) for side in sides]

    def _over(self, rows: Drawable, options: Mapping[str, Any]) -> ReplayBuffer:
        """Return a buffer like this one, on the rows of a subset's index."""
        own = {"batch_size": self._batch_size, "prefetch": self._prefetch, "generator": self._rng}
        given = {**own, "count_draws": self.count_draws, **options}
        buffer = self._plain_like(**subsets.arguments(self._own_port.parts, given))
        buffer._narrow(rows)  # noqa: SLF001
        subsets.inherit_priorities(self._own_port.parts, buffer._own_port.parts)
        return buffer

    def _plain_like(self, **options: Any) -> ReplayBuffer:
        return ReplayBuffer(**options)

    def _narrow(self, rows: Drawable) -> None:
        """Make the parts of a buffer with `delayed_init`, as those of a subset."""
        self._subset_index = rows
        self._init()

    # Reading.

    def __len__(self) -> int:
        return self._sampler.live_length(self._storage)

    def __getitem__(self, index: Any) -> Any:
        """Return rows, transformed, or one key of all rows. Ints and slices give live views."""
        return access.read(self._own_port.parts, index)

    def latest(self, n: Int) -> Batch:
        """Return copies of the newest `n` rows, or of all if there are fewer, oldest first.

        They are transformed as with `[]`. With `ndim=2` they are each environment's last steps.

        >>> rb = ReplayBuffer(storage=LazyTensorStorage(4))
        >>> _ = rb.extend(torch.arange(6))
        >>> rb.latest(3)
        tensor([3, 4, 5])
        """
        return access.latest(self._own_port.parts, positive_int("n", n))

    def can_sample(self, batch_size: Int | None = None) -> bool:
        """Tell whether `sample` would succeed."""
        port, size = self._own_port, self._size_of(batch_size)
        with self._storage.mutex:
            return port.gate.allows(size)

    @overload
    def sample(
        self,
        batch_size: Int | None = None,
        return_info: Literal[False] = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Event | None = None,
        out: Any = None,
        keys: Iterable[NestedKey] | None = None,
    ) -> Batch: ...
    @overload
    def sample(
        self,
        batch_size: Int | None = None,
        return_info: Literal[True] = True,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Event | None = None,
        out: Any = None,
        keys: Iterable[NestedKey] | None = None,
    ) -> tuple[Batch, Any]: ...
    @overload
    def sample(
        self,
        batch_size: Int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Event | None = None,
        out: Any = None,
        keys: Iterable[NestedKey] | None = None,
    ) -> Any: ...
    def sample(
        self,
        batch_size: Int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Event | None = None,
        out: Any = None,
        keys: Iterable[NestedKey] | None = None,
    ) -> Any:
        """Return a batch that is the caller's own, and with `return_info` its metadata.

        With `wait`, first wait until there is one: TimeoutError after `timeout` seconds, and
        RuntimeError once `cancel_event` is set or the buffer is shut down.

        `out` is an earlier sample to overwrite and return, which saves allocating one. Keys that
        were added to it are left as they are.
        With `include_info=False`, a TensorDict carries no metadata apart from its `index`.
        With `keys`, it has only those keys or branches and its metadata, and no other is copied.

        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4))
        >>> _ = rb.add(TensorDict(pixels=torch.zeros(84, 84), reward=1.0))
        >>> sorted(rb.sample(2, keys=["reward"]).keys())
        ['index', 'reward']
        """
        port, size = self._own_port, self._batch_size
        if size is None or (batch_size is not None and batch_size != size):
            size = self._size_of(batch_size)
            if self._batch_size is not None:
                self._warn_of_batch_size(size)
        reads = port.reads if keys is None else port.keyed(keys)
        if wait or self._limiter is not None or self._closed[0] or port.prefetcher is not None:
            turn = size == self._batch_size, wait, timeout, cancel_event
            take = functools.partial(port.queued_sample, reads, size, *turn)
            drawn = take() if out is None else port.copy_sample(out, take)
        elif out is None:
            drawn = reads.sample(size)
        else:
            drawn = reads.sample_into(out, size) or port.copy_sample(
                out, functools.partial(reads.sample, size)
            )
        if include_info is False:
            drawn = port.reads.without_info(drawn[0]), drawn[1]
        return drawn if return_info else drawn[0]

    def _sample(self, batch_size: int) -> Sample:
        """Return a batch and its info. As in TorchRL, a subclass may override this."""
        return self._own_port.own_reads.sample(batch_size, False)

    def sample_many(self, count: Int, batch_size: Int | None = None) -> list[Batch]:
        """Return `count` batches, as that many calls of `sample` in a row would.

        Uniform and prioritized batches without transforms are drawn and copied in one go, so
        they are parts of the same arrays.
        """
        port, count, size = self._own_port, positive_int("count", count), self._size_of(batch_size)
        waits = self._limiter is not None or self._closed[0] or port.prefetcher is not None
        apart = waits or self.shared or type(self).sample is not ReplayBuffer.sample
        batches = None if apart else port.reads.sample_together(count, size)
        return batches or [self.sample(batch_size) for _ in range(count)]

    @overload
    def evaluation_sample(
        self,
        batch_size: Int | None = None,
        return_info: Literal[False] = False,
        *,
        generator: torch.Generator | None = None,
    ) -> Batch: ...
    @overload
    def evaluation_sample(
        self,
        batch_size: Int | None = None,
        return_info: Literal[True] = True,
        *,
        generator: torch.Generator | None = None,
    ) -> tuple[Batch, Any]: ...
    @overload
    def evaluation_sample(
        self,
        batch_size: Int | None = None,
        return_info: bool = False,
        *,
        generator: torch.Generator | None = None,
    ) -> Any: ...
    def evaluation_sample(
        self,
        batch_size: Int | None = None,
        return_info: bool = False,
        *,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Return a batch without moving any epoch, counter, rate limit or training random stream.

        A sampler that serves each row once draws with replacement here, from all its rows.
        Without a `generator`, the buffer uses one that it keeps for this.

        >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), sampler=FIFOSampler())
        >>> _ = rb.add(torch.tensor(7))
        >>> rb.evaluation_sample(2), rb.sample(2)
        (tensor([7, 7]), tensor([7]))
        """
        reads = self._own_port.evaluation_reads(self._evaluation_stream(generator))
        drawn = reads.sample_aside(self._size_of(batch_size))
        return drawn if return_info else drawn[0]

    def _evaluation_stream(self, generator: torch.Generator | None) -> RandomStream:
        self._own_port.gate.refuse_if_closed()
        if "_evaluation_rng" not in vars(self):
            seed = (self._rng or torch.default_generator).initial_seed()
            self._evaluation_rng = torch.Generator().manual_seed(hash((seed, 1)) % 2**63)
        stream = RandomStream()
        stream.generator = generator or self._evaluation_rng
        stream.salt = 0 if generator else self._sampler.random_stream.salt
        return stream

    def __iter__(self) -> Iterator[Batch]:
        """Yield batches until the sampler's epoch ends, or for ever if it has none."""
        if self._batch_size is None and not self._sampler.draw_traits.most_rows:
            raise RuntimeError(
                "Cannot iterate over the replay buffer. Batch_size was not specified: give one to "
                "the constructor."
            )
        if self._sampler.ran_out and not self._own_port.prefetcher:
            self._sampler.ran_out = False  # type: ignore[misc]
        while not self._sampler.ran_out or self._own_port.prefetcher:
            yield self.sample()

    def _size_of(self, batch_size: Any) -> int:
        if batch_size is not None:
            return (
                batch_size
                if type(batch_size) is int and batch_size > 0
                else positive_int("batch_size", batch_size)
            )
        size = self._batch_size
        if size is None and self._limiter is None:  # A limiter has to know how many rows to allow.
            size = self._sampler.draw_traits.most_rows
        if size is None:
            raise RuntimeError("batch_size not specified: give one here, or to the constructor")
        return size

    def _warn_of_batch_size(self, size: int) -> None:
        if not self._warned_of_batch_size:
            self._warned_of_batch_size = True
            warnings.warn(
                f"Got conflicting batch_sizes: {self._batch_size} in the constructor and {size} in "
                "sample(). The one given to sample() is used.",
                stacklevel=3,
            )

    def synchronize(self) -> None:
        """Wait for prefetched batches, and raise any error from them or a submitted update."""
        self._queued()
        if "_failed_update" in vars(self):
            raise vars(self).pop("_failed_update")

    def as_dataset(self, *, num_batches: int | None = None) -> ReplayBufferDataset:
        """Return this buffer's batches as a dataset, for a `DataLoader` with `batch_size=None`."""
        return ReplayBufferDataset(self, num_batches=num_batches)

    def query(
        self, predicate: Predicate | None = None, *, trajectory_key: NestedKey | None = None
    ) -> list[Trajectory]:
        """Return copies of the stored episodes, transformed, that pass `predicate`, oldest first.

        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
        >>> steps = {"episode": torch.tensor([0, 0, 1]), "reward": torch.tensor([1.0, 2.0, 2.0])}
        >>> _ = rb.extend(TensorDict(steps, batch_size=[3]))
        >>> [found.reward for found in rb.query(traj.reward.sum() > 2)]
        [tensor([1., 2.])]
        """
        with self._storage.mutex:
            chain, subset = self._transform, self._subset_index
            return query(self._storage, subset, chain, chain.reads, predicate, trajectory_key)

    def export(
        self,
        exporter: Any,
        /,
        *,
        trajectory_key: NestedKey | None = None,
        step_key: NestedKey | None = None,
    ) -> Any:
        """Return `exporter.to_external(dataset)` of the stored rows, while no write can happen.

        Rows are not transformed. With the two keys, they come by episode and then by step.
        """
        with self._storage.mutex:
            rows = whole.exported(self._own_port.parts, trajectory_key, step_key)
            with interruptible():
                return exporter.to_external(rows)

    @property
    def service_backend(self) -> str:
        """Where the rows are: "direct", for in this process."""
        return "direct"

    def client(self) -> Self:
        """Return what a worker should be handed, which for a local buffer is the buffer."""
        return self

    def stats(self) -> dict[str, int | float | bool]:
        """Return sizes and counters for logging. A delayed buffer is not built for this."""
        if self._pending is not None:
            capacity = getattr(self._pending["storage"], "max_size", None)
            return Tallies().flat(capacity, initialized=False)
        parts, queued = self._own_port.parts, len(self._own_port.prefetcher or ())
        with self._storage.mutex:
            size, stored, written = len(self), len(self._storage), self._writer._write_count
            calls, rows = parts.counts[SAMPLE_CALLS], parts.counts[SAMPLED_ROWS]
            tallies = Tallies(size, stored, size, written, calls, rows, queued)
            return tallies.flat(self._storage.max_size, initialized=True)

    @property
    def count_draws(self) -> bool:
        """Whether each row's draws are counted. Set it before other processes get the buffer."""
        return self._draw_counts is not None

    @count_draws.setter
    def count_draws(self, wanted: bool) -> None:
        if bool(wanted) != self.count_draws:
            self._swap(_draw_counts=DrawCounts() if wanted else None)

    def draw_counts(self) -> torch.Tensor:
        """Return how often each stored row has been drawn, by slot. This needs `count_draws`."""
        if self._draw_counts is None:
            raise RuntimeError("draws are not counted: pass or set count_draws=True")
        with self._storage.mutex:
            return torch.from_numpy(self._draw_counts.counts().astype("int64"))

    def diagnostics(self) -> dict[str, int | float]:
        """Return numbers on what is drawn, for a logger. This goes over every stored row.

        >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), sampler=FIFOSampler(), count_draws=True)
        >>> _ = rb.extend(torch.arange(4)), rb.sample(3)
        >>> found = rb.diagnostics()
        >>> found["age/mean"], found["never_drawn"], found["replay_ratio"]
        (2.0, 0.25, 0.75)
        """
        with self._storage.mutex:
            figures = self._own_port.parts.figures()
        return figures.flat()

    # Priorities.

    @property
    def dropped_updates(self) -> int:
        """How many priority updates were dropped because their row had been overwritten."""
        index = self._sampler.priority_index
        return 0 if index is None else index.dropped

    def update_priority(self, index: Any, priority: Any = None) -> None:
        """Set priorities, all or none. A buffer without priorities changes nothing.

        `index` may be a sample, or the info that came with one. Then updates for rows that have
        been overwritten since are dropped, and `priority` defaults to the sample's priority key.
        """
        priorities = self._own_port.priorities
        if not priorities.active:
            if priority is not None and not has_keys(index):  # The sampler warns, as in TorchRL.
                self._sampler.update_priority(index, priority, storage=self._storage)
            return
        bare_index = isinstance(index, torch.Tensor)
        is_sample = not bare_index and (isinstance(index, Mapping) or is_tensor_collection(index))
        if priority is None and not is_sample:
            raise TypeError("update_priority needs priorities, unless it is given a sample")
        with self._storage.mutex:
            if is_sample:
                priorities.apply(priorities.of_sample(index, priority))
            else:
                priorities.set_at(index, priority)

    def mark_update(self, index: Any) -> None:
        """Say that rows were edited through a live view.

        Every buffer on the storage rereads them and gives them the default priority.
        """
        self._own_port.mark_update(index)

    # Processes.

    def share(self, shared: bool = True) -> Self:
        """Move all state into shared memory, for the processes that this buffer is then given to.

        Other buffers on the same storage move with it. Sharing cannot be undone.
        """
        if not shared:
            if self.shared:
                raise ValueError("sharing cannot be undone; copy.deepcopy gives a private buffer")
            return self
        self._share(False)
        return self

    @property
    def _shared_but_delayed(self) -> bool:
        """Whether a hand-over must end a `delayed_init`, lest each process build its own parts."""
        pending = vars(self).get("_pending")
        storage = None if pending is None else pending["storage"]
        shared_rows = isinstance(storage, Storage) and (storage.shared_init or storage.is_shared)
        return pending is not None and (self.shared or shared_rows)

    def _forked(self, child: bool) -> None:
        if not child and self._shared_but_delayed:
            self._init()
            for _, part in self._walk():  # These were made too late to hear of the fork.
                part._forked(child)
        port = vars(self).get("_own_port")
        if child and port is not None and port.prefetcher is not None:
            port.prefetcher = Prefetcher(self._prefetch)  # The threads are gone.

    @property
    def is_alive(self) -> bool:
        """Whether `shutdown` has not been called."""
        return not self._closed[0]

    def start(self) -> Self:
        """Return the buffer, which needs no starting."""
        self._own_port.gate.refuse_if_closed("be restarted")
        return self

    def shutdown(self, timeout: float | None = None) -> None:
        """End all sampling and all waiting, in every process. This never waits itself.

        Like `synchronize`, it raises the error of a submitted update.
        """
        check_timeout(timeout)
        self._closed[0] = 1
        if "_failed_update" in vars(self):
            raise vars(self).pop("_failed_update")

    def wait_until_sampleable(
        self,
        min_items: Int | None = None,
        timeout: float | None = None,
        cancel_event: Event | None = None,
    ) -> bool:
        """Wait until a batch of `min_items` can be drawn. False on a timeout or `cancel_event`."""
        size = self._size_of(None) if min_items is None else positive_int("min_items", min_items)
        return self._own_port.gate.wait(
            lambda: self.can_sample(size), check_timeout(timeout), cancel_event
        )

    # Checkpoints and copies. Beside its arenas, a buffer has its transforms and prefetched batches.

    def register_save_hook(self, hook: Callable[..., Any]) -> None:
        """Have `dumps` save `hook(rows, path=folder)` in place of the stored rows."""
        self._storage.register_save_hook(hook)

    def register_load_hook(self, hook: Callable[..., Any]) -> None:
        """Have `loads` take the rows from `hook(saved, out=None)`."""
        self._storage.register_load_hook(hook)

    def _paused(self) -> contextlib.AbstractContextManager[object]:
        prefetcher = self._own_port.prefetcher
        return super()._paused() if prefetcher is None else prefetcher.paused()

    def _recipe(self) -> Arguments:
        """Return the arguments that make this buffer as it is now, after any swaps."""
        args, kwargs = self._arguments[0], dict(self._arguments[1])
        for name in ("storage", "sampler", "writer"):
            if name in kwargs:
                kwargs[name] = getattr(self, f"_{name}")
        for name in ("transform", "transform_factory", "collate_fn", "checkpointer", "count_draws"):
            kwargs.pop(name, None)
        if self._draw_counts is not None:
            kwargs["count_draws"] = True
        if self._subset_index is not None:
            kwargs["subset"] = self._subset_index
        if self._collate_fn is not None:
            kwargs["collate_fn"] = self._collate_fn
        if self._transform:
            kwargs["transform"] = [bare(step) for step in self._transform]
        return args, kwargs

    def _recipe_details(self) -> Any:
        return {"inverted": [isinstance(step, Inverted) for step in self._transform]}

    @classmethod
    def _remake(cls, args: list[Any], kwargs: dict[str, Any], details: Any) -> Self:
        """Undo `_recipe`. Transforms are given as one, or as a list of them in order."""
        given = kwargs.pop("transform", [])
        if (rows := kwargs.pop("subset", None)) is None:
            buffer = cls(*args, **kwargs)
        else:
            buffer = cls(*args, **kwargs, delayed_init=True)
            buffer._narrow(rows)
        append_saved(buffer._transform, given, details["inverted"])
        return buffer

    def _chains(self) -> list[Transforms]:
        """Return the transforms whose state is this buffer's to save."""
        return [self._transform]

    def _saved_state(self) -> dict[str, Any] | None:
        transforms, (queued, ticks) = saved_states(self._chains()), self._queued()
        batches = [(b, dict(info) if isinstance(info, dict) else info) for b, info in queued]
        state = {"transforms": transforms, "batches": batches}
        return state | {"ticks": ticks} if batches else state if transforms else None

    def _load_state(self, state: Any, on_failure: Callable[[Callable[[], Any]], None]) -> None:
        load_states(self._chains(), state["transforms"], on_failure)
        self._loaded_batches = [(batch, info) for batch, info in state["batches"]]
        self._loaded_ticks = state.get("ticks")
        on_failure(lambda: [vars(self).pop(name) for name in ("_loaded_batches", "_loaded_ticks")])

    def _after_load(self, exact: bool) -> None:
        self._rng = self._sampler._rng
        if self._subset_index is None:
            self._writer._rng = self._rng
        batches = vars(self).pop("_loaded_batches", ())
        self._queue_batches(batches if exact else ())

    def _complete_from(self, arguments: Mapping[str, Any]) -> None:
        size = arguments.get("batch_size")
        if self._batch_size is None and type(size) is int and size > 0:
            self._batch_size = size
            if is_ours(type(self)):  # A user's constructor may not take it.
                self._arguments[1]["batch_size"] = size

    def _queued(self) -> tuple[list[Sample], list[list[int]]]:
        return self._own_port.queued() if self._prefetch and self.initialized else ([], [])

    def _queue_batches(self, batches: Sequence[Sample]) -> None:
        self._own_port.requeue(batches, vars(self).pop("_loaded_ticks", None))

    def __getstate__(self) -> dict[str, Any]:
        if self._shared_but_delayed:
            self._init()
        if get_spawning_popen() is not None and self.initialized and not self.shared:
            lend_all(self)  # As with TorchRL, a new process sees the same rows where it can.
        state, (batches, ticks) = super().__getstate__(), self._queued()
        return {**state, "_loaded_batches": batches, "_loaded_ticks": ticks} if batches else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.initialized:
            self.shared = self._arena.is_shared
            self._queue_batches(vars(self).pop("_loaded_batches", ()))

    def __repr__(self) -> str:
        if not self.initialized:
            return f"{type(self).__name__}(delayed_init=True, not built yet)"
        shown = {
            "storage": self._storage,
            "sampler": self._sampler,
            "writer": self._writer,
            "views": self._views or None,
            "transform": self._transform or None,
            "batch_size": self._batch_size,
            "prefetch": self._prefetch or None,
            "collate_fn": self._collate_fn,
        }
        lines = (
            f"{name}={value!r},".replace("\n", "\n    ")
            for name, value in shown.items()
            if value is not None
        )
        return "\n    ".join([f"{type(self).__name__}(", *lines]) + "\n)"

    # What TorchRL's own code, and programs written for it, also use.

    def next(self) -> Batch | None:
        """Return the next batch of an iteration that the buffer keeps, or None when it ends."""
        iterator, self._iterator = self._iterator or iter(self), None
        batch: Any = next(iterator, None)
        if batch is not None:
            self._iterator = iterator
        return batch.clear_device_() if is_tensor_collection(batch) else batch

    def read_all_in_order(self, end: int | None = None) -> Batch:
        """Return `rb[:end]`: the rows in the order of their slots."""
        return self[:end]

    def write_all(self, data: Any, end: int | None = None) -> None:
        """Overwrite `rb[:end]`, by default as many rows as `data` has."""
        if end is None:
            end = len(data) if isinstance(data, list) else leading_shape(data, 1)[0]
        self[:end] = data

    @classmethod
    def as_remote(cls, remote_config: dict[str, Any] | None = None) -> Any:
        """Return this class as a Ray actor class. `RayReplayBuffer` is the easier way."""
        import ray

        return ray.remote(**remote_config)(cls) if remote_config else ray.remote(cls)

    _initialized = initialized

    @property
    def _prefetch_cap(self) -> int:
        return self._prefetch

    @property
    def _replay_lock(self) -> Lent:
        return Lent(self._storage.mutex)

    @property
    def _service_cls(self) -> type | None:
        """TorchRL's class of the same name. Its `isinstance` checks then accept this buffer."""
        theirs = sys.modules.get("torchrl.data.replay_buffers")
        twins = (getattr(theirs, kind.__name__, None) for kind in type(self).__mro__)
        return next(filter(None, twins), None)


def _unchanged(rows: Any) -> Any:
    return rows


keep_from_compilers(ReplayBuffer)
