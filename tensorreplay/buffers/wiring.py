"""How a buffer gets its parts, and swaps them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, ClassVar, Self, TypeVar

import torch

from tensorreplay.arena import Part, Role
from tensorreplay.buffers.prefetch import Prefetcher
from tensorreplay.buffers.transforms import Transform, Transforms
from tensorreplay.checkpoint import Persistent
from tensorreplay.checks import is_overridden, positive_int
from tensorreplay.rate_limiter import RateLimiter
from tensorreplay.samplers import (
    PrioritizedSampler,
    RandomSampler,
    Sampler,
    SamplerWithoutReplacement,
)
from tensorreplay.schema import as_path
from tensorreplay.schema.private_api import untraced
from tensorreplay.storages import ListStorage, Storage
from tensorreplay.views import View
from tensorreplay.writers import RoundRobinWriter, Writer

T = TypeVar("T")
SAMPLE_CALLS, SAMPLED_ROWS = range(2)
_OPERATORS = ("__len__", "__iter__", "__getitem__", "__setitem__")
CONVERTERS: list[Callable[[Any], Any]] = []
"""Each turns another library's part into one of ours, and returns anything else as it is."""


class Wiring(Persistent):
    """A buffer's constructor and parts. `ReplayBuffer` documents the arguments."""

    priority_key: Any = None
    _is_tensordict = False
    _default_writer: type[Writer] = RoundRobinWriter
    _caches: ClassVar[tuple[str, ...]] = (
        "_prefetcher",
        "_counts",
        "_closed",
        "_gated",
        "_own_draws",
        "_own_reads",
        "_hears",
        "_plain",
        "_bare",
        "_hooked",
        "_custom_updates",
        "_custom_route",
        "_prioritized",
    )
    _storage: Storage
    _sampler: Sampler
    _writer: Writer
    _transform: Transforms
    _collate_fn: Callable[[Any], Any] | None
    _dim_extend: int
    _prefetcher: Prefetcher | None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keep our public methods out of compiled graphs, as kernels cannot be traced."""
        super().__init_subclass__(**kwargs)
        if cls.__module__.partition(".")[0] == "tensorreplay":
            for name, member in list(vars(cls).items()):
                if name in _OPERATORS or not name.startswith("_"):
                    if isinstance(member, FunctionType):
                        setattr(cls, name, untraced(member))
                    elif isinstance(member, property) and member.fget is not None:
                        setattr(cls, name, member.getter(untraced(member.fget)))

    def __init__(
        self,
        *,
        storage: Storage | Callable[[], Storage] | None = None,
        sampler: Sampler | Callable[[], Sampler] | None = None,
        sample_unit: View | None = None,
        writer: Writer | Callable[[], Writer] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        transform: Transform | None = None,
        transform_factory: Callable[[], Transform] | None = None,
        batch_size: int | None = None,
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
    ) -> None:
        if transform is not None and transform_factory is not None:
            raise TypeError("transform and transform_factory are mutually exclusive")
        if prefetch and batch_size is None:
            raise ValueError("prefetch needs a batch_size, given to the buffer's constructor")
        if prefetch and shared:
            raise ValueError("a shared buffer cannot prefetch: pass prefetch=0 or shared=False")
        if dim_extend is not None and dim_extend < 0:
            raise ValueError(f"dim_extend must not be negative, got {dim_extend}")
        if pin_memory and not torch.accelerator.is_available():
            raise RuntimeError("pin_memory=True needs an accelerator, and torch finds none")
        if service_backend not in ("direct", None) or service_backend_options:
            raise ValueError(f"service_backend must be 'direct' or 'ray', got {service_backend!r}")
        if transport not in ("auto", "direct", None) or transport_options:
            raise ValueError("only a remote buffer has a transport other than 'auto' or 'direct'")
        if rate_limiter is not None and not isinstance(rate_limiter, RateLimiter):
            raise TypeError(f"expected a RateLimiter, got {type(rate_limiter).__name__}")
        if prefetch and rate_limiter is not None:
            raise ValueError("a rate-limited buffer cannot prefetch: that would run ahead of it")
        self._limiter = rate_limiter
        self._consume_after_n_samples = consume_after_n_samples
        sample_unit = None if sample_unit is None else as_ours(sample_unit)
        self._views = (*(() if sample_unit is None else (sample_unit,)), *views)
        for view in self._views:
            if not isinstance(view, View):
                raise TypeError(f"expected a sample unit or a View, got {type(view).__name__}")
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
                delattr(self, name)
            self._pending = given
            raise

    def _assemble(
        self, storage: Any, sampler: Any, writer: Any, transform: Any, **rest: Any
    ) -> None:
        self._storage = _made(storage, Storage, lambda: ListStorage(1000))  # type: ignore[type-abstract]
        self._sampler = _made(sampler, Sampler, RandomSampler)  # type: ignore[type-abstract]
        self._writer = _made(writer, Writer, self._default_writer)  # type: ignore[type-abstract]
        if self._batch_size is None and getattr(self._sampler, "drop_last", False):
            raise ValueError("drop_last=True needs a batch_size, given to the buffer's constructor")
        factory = rest["transform_factory"]
        self._transform = Transforms(transform if factory is None else factory())
        self._collate_fn = rest["collate_fn"]
        self._dim_extend = (
            self._storage.ndim - 1 if rest["dim_extend"] is None else rest["dim_extend"]
        )
        if rest["checkpointer"] is not None:
            self._storage.checkpointer = rest["checkpointer"]
        self._rng = rest["generator"]
        self._connect()

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("_pending") is None or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self._init()
        return getattr(self, name)

    def _connect(self) -> None:
        """Introduce the parts to each other."""
        storage = self._storage
        with storage._lock:
            self._sampler._attach(storage)
            self._writer.register_storage(storage)
            for view in self._views:
                view._attach(self)
            if self._is_tensordict:
                added = [
                    key for part in (self._sampler, *self._views) for key in part._metadata_keys
                ]
                storage._optional |= {as_path(key) for key in (self.priority_key, *added)}
                storage._label()
            if self._rng is not None:
                self.set_rng(self._rng)
            self._bind()
        if self.shared or storage._undo is not None or getattr(storage, "shared_init", False):
            self.share()

    def share(self, shared: bool = True) -> Self:
        raise NotImplementedError

    def _bind(self) -> None:
        if self._pending is not None:
            return
        sampler, storage = self._sampler, self._storage
        self._counts = self._arena.counters("counts", 2)
        self._closed = self._arena.counters("closed", 1, role=Role.DERIVED)
        self._gated = self._limiter is not None or storage._undo is not None
        """Whether writes and samples take the longer way, past the limiter or other processes."""
        self._prefetcher = Prefetcher(self._prefetch) if self._prefetch else None
        # A user's subclass is called wherever TorchRL would call it.
        self._own_draws = not is_overridden(sampler, "sample") and not any(
            is_overridden(view, "expand") for view in self._views
        )
        self._own_reads = self._own_draws and not is_overridden(storage, "get")
        untouched = (
            self._is_tensordict
            and self._own_reads
            and not (self._views or self._collate_fn or storage._collate or self._pin_memory)
        )
        self._bare = untouched and sampler._exact_info and sampler._batch_dims == 1
        """Whether a sample is just the gathered rows and metadata that needs no checks."""
        usual = type(sampler) in (RandomSampler, PrioritizedSampler, SamplerWithoutReplacement)
        self._plain = untouched and usual and storage.ndim == 1
        """Whether a sample is just the gathered rows and a flat tensor for each metadata key."""
        self._hears = is_overridden(sampler, "add") or is_overridden(sampler, "extend")
        self._hooked = is_overridden(sampler, "mark_update") or is_overridden(self, "mark_update")
        self._custom_updates = is_overridden(sampler, "update_priority")
        self._custom_route = is_overridden(self, "update_priority")
        self._prioritized = self._custom_updates or isinstance(sampler, PrioritizedSampler)
        storage.attach(self)
        storage._eager |= self._hooked

    def _forked(self, child: bool) -> None:
        if child and vars(self).get("_prefetcher") is not None:
            self._prefetcher = Prefetcher(self._prefetch)

    def _parts(self) -> dict[str, Part]:
        views: dict[str, Part] = {f"view{number}": view for number, view in enumerate(self._views)}
        if self._limiter is not None:
            views["limiter"] = self._limiter
        return {"storage": self._storage, "sampler": self._sampler, "writer": self._writer, **views}

    @property
    def initialized(self) -> bool:
        """Whether the parts exist, which only `delayed_init` puts off."""
        return self._pending is None

    @property
    def storage(self) -> Storage:
        """The part that holds the rows."""
        return self._storage

    @property
    def sampler(self) -> Sampler:
        """The part that chooses rows to read."""
        return self._sampler

    @property
    def writer(self) -> Writer:
        """The part that chooses slots to write."""
        return self._writer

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

    def set_rng(self, generator: torch.Generator | None) -> None:
        """Draw with `generator`, or with None from torch's global generator."""
        self._rng = self._sampler._rng = self._writer._rng = generator

    def set_storage(self, storage: Storage, collate_fn: Callable[[Any], Any] | None = None) -> Any:
        """Use another storage, and return the old one."""
        old = self._swap("_storage", storage, Storage)
        old._attached = [reference for reference in old._attached if reference() is not self]
        self._storage.attach(self)
        self._collate_fn = collate_fn
        self._bind()
        return old

    def set_sampler(self, sampler: Sampler) -> Any:
        """Use another sampler, and return the old one."""
        return self._swap("_sampler", sampler, Sampler)

    def set_writer(self, writer: Writer) -> Any:
        """Use another writer, and return the old one."""
        return self._swap("_writer", writer, Writer)

    def _swap(self, name: str, part: Any, kind: type) -> Any:
        old = getattr(self, name)
        vars(self)[name] = _made(part, kind, lambda: None)
        try:
            self._connect()
        except BaseException:
            vars(self)[name] = old
            self._connect()
            raise
        return old

    def append_transform(self, transform: Transform, *, invert: bool = False) -> Self:
        """Add a last transform. With `invert`, its call runs on write."""
        return self.insert_transform(len(self._transform), transform, invert=invert)

    def insert_transform(self, index: int, transform: Transform, *, invert: bool = False) -> Self:
        """Add a transform before position `index`. With `invert`, its call runs on write."""
        self._transform.insert(index, transform, invert=invert)
        if self._prefetcher is not None:
            self._prefetcher.refill((), ())
        return self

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


def as_ours(part: Any) -> Any:
    """Return `part`, or what a converter makes of it."""
    for convert in () if isinstance(part, Part) else CONVERTERS:
        part = convert(part)
    return part


def _made(part: Any, kind: type[T], default: Callable[[], Any]) -> T:
    """Return the part, calling it if it is a factory."""
    if part is None:
        part = default()
    elif not isinstance(part, kind) and callable(part):
        part = part()
    part = as_ours(part)
    if not isinstance(part, kind):
        name = kind.__name__
        raise TypeError(
            f"{name.lower()} must be a tensorreplay {name}, or a callable that returns one; "
            f"got {type(part).__module__}.{type(part).__name__}"
        )
    return part
