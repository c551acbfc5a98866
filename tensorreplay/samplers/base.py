"""The base class of samplers, and what they declare to buffers and ensembles."""

from __future__ import annotations

import contextlib
import sys
from abc import ABCMeta, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch

from tensorreplay.arena import Part, RandomStream
from tensorreplay.checkpoint import Persistent
from tensorreplay.checks import is_ours, is_overridden
from tensorreplay.errors import warn
from tensorreplay.indexes import Index, PriorityIndex, updates
from tensorreplay.indexes.consumption import ConsumptionIndex
from tensorreplay.indexes.drawable import Drawable, Sifted, drawable_of
from tensorreplay.indexes.episodes import EpisodeIndex
from tensorreplay.journal import LENGTH
from tensorreplay.storages import Storage
from tensorreplay.storages.foreign import HostStorage, as_storage
from tensorreplay.storages.labels import StandIn

Info = dict[Any, Any]
"""What a sampler says about each drawn row, by TensorDict key."""
WITHOUT_REPLACEMENT: dict[type, type] = {}
"""The class that `replacement=False` builds in place of each that has one."""


class DrawTraits(NamedTuple):
    """What a sampler promises of its draws. The defaults promise nothing."""

    trusted: bool = False
    """The index is in range, and it and the info are the caller's own."""
    independent: bool = False
    """Draws are with replacement, so a batch can be put together from smaller ones."""
    uniform: bool = False
    """Also, each row is as likely as any other, so anyone can draw in the sampler's place."""
    shuffles: bool = False
    """Rows come in a random order that favours none and leaves none out."""
    epochs: bool = False
    """Its state is a position in a pass over the rows, which follows from one seed."""
    runs_dry: bool = False
    """Drawing uses rows up, until a write brings more."""
    exact_info: bool = False
    """All info is tensors on the rows' device, with one entry for each drawn row."""
    flat_info: bool = False
    """Also, the index is as `Grid.index_of` gives it, and the only other key is the weight."""
    generations: bool = False
    """Samples must carry `index_generation`."""
    slices: bool = False
    """It draws runs of steps."""
    unit: int = 1
    """Batch sizes must be multiples of this."""
    fixed_count: bool = False
    """`unit` counts a batch's slices, and not the rows of one."""
    dims: int = 1
    """How many dimensions the drawn index has. Above 1 it is a tuple, and needs `shape_batch`."""
    keys: tuple[Any, ...] = ()
    """Keys that it adds to a sample, which is never refused for them on a write."""
    most_rows: int | None = None
    """Set if it sizes its own batches, to at most this. A batch size is then only a limit."""


class Mass(NamedTuple):
    """What a prioritized source says of itself: enough to weigh it against others."""

    total: float = 0.0
    least: float = 0.0
    """The least positive mass of a row, or 0 if there is none."""
    rows: int = 0
    """How many things a draw chooses among: rows, or the starts of slices."""
    beta: float = 0.0
    lightest: float = 0.0
    """The least positive mass of one of those, where that is not `least`."""

    def weight(self, mass: float) -> float:
        """Return (rows * chance) ** -beta. The source's own weights are divided by `least`'s."""
        return (self.rows * mass / self.total) ** -self.beta if self.total else 0.0


class SamplerMeta(ABCMeta):
    """Makes `SomeSampler(replacement=False)` build that sampler's without-replacement twin."""

    if not TYPE_CHECKING:  # Checkers go by the constructors.

        def __call__(cls, *args, **kwargs):
            if not kwargs.pop("replacement", True):
                twin = WITHOUT_REPLACEMENT.get(cls)
                if twin is None:
                    raise TypeError(f"{cls.__name__} has no without-replacement variant")
                return twin(*args, **kwargs)
            return super().__call__(*args, **kwargs)


def refuse_epochs(sampler: Sampler, replacement: bool, drop_last: bool, shuffle: bool) -> None:
    """Refuse the arguments of such a twin where they have reached the sampler itself."""
    if not replacement or drop_last or not shuffle:
        raise TypeError(
            f"{type(sampler).__name__}() draws with replacement. drop_last and shuffle go with "
            "replacement=False, which RandomSampler and SliceSampler take, but no subclass."
        )


class Sampler(Persistent, metaclass=SamplerMeta):
    """The base class of samplers. A subclass defines `sample`.

    >>> class Newest(Sampler):
    ...     def sample(self, storage, batch_size):
    ...         return torch.arange(len(storage) - batch_size, len(storage)), {}
    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), sampler=Newest())
    >>> _ = rb.extend(torch.arange(5) * 10)
    >>> rb.sample(2)
    tensor([30, 40])
    """

    requires_shared_state = True
    """Whether drawing changes more than the random stream, so that copies would drift apart."""
    _part_kind = "sampler"
    _renamed: ClassVar[dict[str, str]] = {"_stream": "random_stream"}
    _source: Storage | None = None
    random_stream: RandomStream
    priority_index: PriorityIndex | None = None
    """The priorities, if rows are drawn by ours."""
    episode_index: EpisodeIndex | None = None
    """The episodes that draws stay within, if there are any. Views go by the same."""
    consumption_index: ConsumptionIndex | None = None
    """The rows that are used up, if any ever are. New rows take their slots first."""
    subset_index: Drawable | None = None
    """The rows of its buffer, if that is a subset."""
    _steady_kind: ClassVar[type[Sampler] | None] = None
    """For one whose draws change its state, the class that draws from the same rows without."""

    if not TYPE_CHECKING:

        def __new__(cls, *args, **kwargs):
            self = super().__new__(cls, *args, **kwargs)
            self.random_stream = RandomStream()
            return self

    def _parts(self) -> dict[str, Part]:
        return {"stream": self.random_stream}

    def _slot_owner(self) -> Storage | None:
        return self._source

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_source" not in state:  # Release 0.1.0 left the storage to the sampler's index.
            indexes = (part for part in state.values() if isinstance(part, Index))
            self._source = next((index.storage for index in indexes), None)

    @property
    def _rng(self) -> torch.Generator | None:
        """The buffer's `generator`, for subclasses to draw with."""
        return self.random_stream.generator

    @_rng.setter
    def _rng(self, generator: torch.Generator | None) -> None:
        self.random_stream.generator = generator

    @property
    def draw_traits(self) -> DrawTraits:
        """What this class promises. Others ask `traits_of`, which also knows of subclasses."""
        count, length = getattr(self, "num_slices", None), getattr(self, "slice_len", None)
        slices = hasattr(self, "slice_len")
        return DrawTraits(slices=slices, unit=length or count or 1, fixed_count=bool(count))

    @property
    def stand_ins(self) -> Mapping[Any, StandIn]:
        """What its keys are for the rows of an ensemble's other members. Any other is refused."""
        return {}

    def use_storage(self, storage: Storage) -> None:
        """Learn which storage a buffer will ask about. Refuse here one that cannot work."""
        for part in self._parts().values():
            if isinstance(part, Index):
                part.follow(storage)
                if isinstance(part, Sifted):
                    part.narrow(self.subset_index)
                self._source = storage

    def drawable(self, storage: Storage) -> Drawable | None:
        """Return the rows that may be drawn, or None if all stored ones may. Hold the lock."""
        found = drawable_of(storage, self.subset_index)
        return None if found is None or found.count() == storage.journal.header[LENGTH] else found

    def drawable_count(self, storage: Storage) -> int:
        """Return how many stored rows are not removed, and are in the buffer's subset."""
        if self.subset_index is None and storage.journal.removed is None and not storage.is_shared:
            return len(storage)
        with storage.mutex:  # Which also brings news of another process's first removal.
            drawable = self.drawable(storage)
            return len(storage) if drawable is None else drawable.count()

    def _require_rows(self, storage: Storage) -> int:
        """Return that count, or refuse to sample from nothing."""
        count = self.drawable_count(storage)
        if not count:
            if stored := len(storage):
                raise RuntimeError(
                    f"Cannot sample: each of the {stored} stored rows is removed, or is outside "
                    "this subset."
                )
            raise RuntimeError("Cannot sample from an empty storage.")
        return count

    def for_evaluation(self, stream: RandomStream) -> Sampler:
        """Return a sampler of the same rows, whose draws from `stream` change nothing here."""
        twin: Sampler = object.__new__(self._steady_kind or type(self))
        vars(twin).update(vars(self), random_stream=stream)
        return twin

    def _meet(self, storage: Any) -> Storage:
        """Return the storage that a public method was given, and follow it from now on."""
        if storage is not self._source:
            storage = as_storage(self, storage)
            if storage is not self._source:
                self.use_storage(storage)
        return storage

    def _meet_marked(self, index: Any, storage: Any) -> None:
        """Do the same for `mark_update`, which is how TorchRL's buffers tell of their writes."""
        if storage is not None and isinstance(storage := self._meet(storage), HostStorage):
            storage.hear(updates.as_slots(index, storage).reshape(-1).numpy(force=True))

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._source is None else self._source.mutex

    @abstractmethod
    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        """Return the drawn index, a tuple if `storage.ndim` is above 1, and metadata about it."""

    def undo_draws(self, slots: np.ndarray) -> None:
        """Take back the last rows that one which runs dry has drawn, under the same hold."""
        assert self.consumption_index is not None
        self.consumption_index.give_back(slots)

    def shape_batch(self, batch: Any, shape: torch.Size) -> Any:
        """Give a batch that was read flat the shape of the drawn index."""
        raise NotImplementedError

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        """Tell whether `sample` would succeed."""
        return self._sampleable_count(as_storage(self, storage), batch_size) > 0

    def can_fill(self, storage: Storage, rows: int) -> bool:
        """Tell whether one draw after another would give `rows` rows, as an ensemble needs."""
        return self.can_sample(storage, rows)

    def can_fill_each(self, storage: Storage, rows: int, times: int) -> bool:
        """Tell that of `times` requests in a row, for a sampler that runs dry."""
        return self.can_fill(storage, rows * times)

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        return self.drawable_count(storage)

    def live_length(self, storage: Storage) -> int:
        """Return the buffer's length."""
        return self.drawable_count(storage)

    def split_batch(self, batch_size: int) -> tuple[int, int]:
        """Return the rows that one draw gives, and the draws in a batch."""
        return 1, batch_size

    def population(self, storage: Storage, length: int) -> int:
        """Return how many things a draw of `length` rows chooses among, priorities aside."""
        return self.drawable_count(storage)

    @property
    def draws_by_priority(self) -> bool:
        """Whether `priority_mass` has an answer."""
        return self.priority_index is not None

    def priority_mass(self, storage: Storage, length: int | None = None) -> Mass | None:
        """Return the stored rows' mass, or None. With `length`, count the starts of such draws."""
        return None

    def add(self, index: int) -> None:
        """Hear of this buffer's `add`."""

    def extend(self, index: torch.Tensor) -> None:
        """Hear of this buffer's `extend`."""

    def mark_update(self, index: int | torch.Tensor, *, storage: Storage | None = None) -> None:
        """Hear of any write to the storage."""
        if storage is not None and not isinstance(storage, Storage):
            self._meet_marked(index, storage)

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> Any:
        """Set priorities. A sampler that has none ignores them, with a warning."""
        warn(f"update_priority() changes nothing: a {type(self).__name__} is not prioritized")

    @property
    def default_priority(self) -> float:
        """The priority that a new row gets."""
        return 1.0

    @property
    def ran_out(self) -> bool:
        """Whether the last batch ended an epoch."""
        return False

    def _empty(self) -> None:
        """Hear that the buffer was emptied."""
        for part in self._parts().values():
            if isinstance(part, Index) and part.awaits_rows:
                part.await_rows(-1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    # What TorchRL's own buffers ask of their sampler.

    _remaining_batches = sys.maxsize

    def _set_sample_names(self, data: Any) -> Any:
        flat = self.draw_traits.dims == 1
        return data if flat else self.shape_batch(data.flatten(0, 1), data.shape[:2])


def traits_of(sampler: Sampler) -> DrawTraits:
    """Return what can be relied on, which for a user's subclass is less than its base declares."""
    traits = sampler.draw_traits
    if is_overridden(sampler, "sample"):
        traits = traits._replace(trusted=False, exact_info=False)
    if not is_ours(type(sampler)):
        traits = traits._replace(uniform=False, shuffles=False, flat_info=False)
    return traits
