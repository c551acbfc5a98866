"""TorchRL's two ways to start online training from a dataset."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, overload

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay import registry
from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.options import Int, StorageLike
from tensorreplay.buffers.parts import known_to_any
from tensorreplay.buffers.transforms import Transform
from tensorreplay.checkpoint.reading import PathLike
from tensorreplay.checks import positive_int
from tensorreplay.ensemble import ReplayBufferEnsemble
from tensorreplay.ensemble.mixes import Exact
from tensorreplay.ensemble.options import Sampled
from tensorreplay.ensemble.weights import Sources
from tensorreplay.samplers.base import traits_of
from tensorreplay.schema.flatten import as_tensordict
from tensorreplay.storages import LazyTensorStorage
from tensorreplay.storages.labels import RESERVED
from tensorreplay.views import View

Buffer = TypeVar("Buffer")
Dataset: TypeAlias = Sampled | PathLike


class OnlineOptions(TypedDict, total=False):
    """The arguments of `OfflineToOnlineReplayBuffer`, less those for reading a dataset."""

    online_storage: StorageLike | None
    online_capacity: Int | None
    offline_fraction: float
    batch_size: Int | None
    transform: Transform | None
    online_buffer: ReplayBuffer | None
    dense: bool | str
    fill: Mapping[Any, Any] | None
    views: Sequence[View]
    count_draws: bool


class StrayArgumentError(TypeError, ValueError):
    """An argument that nothing takes: a type error, and a ValueError as in TorchRL."""


class OfflineShare(Exact):
    """Rounds the first member's share the same way in every batch, and falls back on it."""

    def shares(self, sources: Sources, size: int) -> np.ndarray:
        shares = super().shares(sources, size)
        return shares if shares.any() or not len(sources.storages[0]) else np.array([1.0, 0.0])

    def _split(self, shares: np.ndarray, count: int) -> tuple[list[int], list[float] | None]:
        if not shares.any():
            return super()._split(shares, count)
        offline = round(float(shares[0]) * count)
        return [offline, count - offline], None


class OfflineToOnlineReplayBuffer(ReplayBufferEnsemble[TensorDict]):
    """An exact mixture of a fixed dataset, "offline", and a growing buffer, "online".

    A batch is flat: `round(offline_fraction * batch_size)` offline rows, then the online ones.
    Until the first write all rows are offline. Writes go to the online buffer.

    Args:
        offline_dataset: A buffer; or a path or `"minari:ID"` of a local dataset, which
            `import_dataset` reads with `dataset_kwargs`.
        online_storage: The storage of the online buffer.
        online_capacity: In its place, the size of a `LazyTensorStorage`.
        online_buffer: In its place, the online buffer itself, such as a prioritized one.
        transform: A callable for the whole batch, on read.
        dense, fill, views, count_draws: As for a `ReplayBufferEnsemble`.

    >>> offline = ReplayBuffer(storage=TensorStorage(TensorDict(x=torch.zeros(9), batch_size=[9])))
    >>> rb = OfflineToOnlineReplayBuffer(offline, online_capacity=9, offline_fraction=0.25)
    >>> _ = rb.extend(TensorDict(x=torch.ones(2), batch_size=[2]))
    >>> len(rb), rb.sample(4)["x"]
    (11, tensor([0., 1., 1., 1.]))
    """

    _caches = ("_first_fraction",)

    @overload
    def __init__(self, offline_dataset: Dataset, **options: Unpack[OnlineOptions]) -> None: ...

    @overload
    def __init__(self, offline_dataset: PathLike, **dataset_kwargs: Any) -> None: ...

    def __init__(
        self,
        offline_dataset: Dataset,
        *,
        online_storage: StorageLike | None = None,
        online_capacity: Int | None = None,
        offline_fraction: float = 0.5,
        batch_size: Int | None = None,
        transform: Transform | None = None,
        online_buffer: ReplayBuffer | None = None,
        dense: bool | str = False,
        fill: Mapping[Any, Any] | None = None,
        views: Sequence[View] = (),
        count_draws: bool = False,
        **dataset_kwargs: Any,
    ) -> None:
        if dataset_kwargs and not isinstance(offline_dataset, str | os.PathLike):
            raise StrayArgumentError(
                f"{type(self).__name__}() got an unexpected keyword argument "
                f"{next(iter(dataset_kwargs))!r}: dataset_kwargs are only forwarded when "
                "offline_dataset is a string or a path"
            )
        online = {
            "online_storage": online_storage,
            "online_capacity": online_capacity,
            "online_buffer": online_buffer,
        }
        given = [name for name, value in online.items() if value is not None]
        if not given:
            raise ValueError("Provide one of online_storage, online_capacity or online_buffer.")
        if len(given) > 1:
            raise ValueError(f"Provide {given[0]} or {given[1]}, not both.")
        if not 0 < offline_fraction < 1:
            raise ValueError(f"offline_fraction must be in (0, 1), got {offline_fraction}")
        if online_capacity is not None:
            online_storage = LazyTensorStorage(online_capacity)
        self._offline = _opened(offline_dataset, dataset_kwargs)
        super().__init__(
            self._offline,
            ReplayBuffer(storage=online_storage) if online_buffer is None else online_buffer,
            names=["offline", "online"],
            mix="exact",
            on_short="skip",
            batch_size=batch_size,
            transform=transform,
            dense=dense,
            fill=fill,
            views=views,
            count_draws=count_draws,
        )
        self._sampler.mixer = OfflineShare(2)
        self._given_settings = {"offline_fraction": float(offline_fraction)}
        self._apply_setting("offline_fraction", offline_fraction)

    def _apply_setting(self, name: str, value: Any) -> None:
        self._offline_fraction = self._base_offline_fraction = value

    def _bind(self) -> None:
        super()._bind()
        self._first_fraction = self._arena.counters("first_fraction", 1, torch.float64)

    def _recipe(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kept = {k: v for k, v in super()._recipe()[1].items() if k in self._shared_arguments()}
        offline, online = self._rbs
        return (offline,), {**kept, "online_buffer": online}

    def _of_buffers(
        self, buffers: Sequence[ReplayBuffer], options: dict[str, Any]
    ) -> ReplayBufferEnsemble:
        arguments = self._shared_arguments() | dict(self._given_settings) | options
        like = OfflineToOnlineReplayBuffer(buffers[0], online_buffer=buffers[1], **arguments)
        if "offline_fraction" not in options:
            like.p = [self.offline_fraction, 1 - self.offline_fraction]
        return like.share() if self.shared and not self._storage.is_lent else like

    def _check_changeable(self) -> None:
        raise RuntimeError("the two members are fixed: use a ReplayBufferEnsemble for more")

    @property
    def offline_buffer(self) -> Any:
        """The dataset, which is never written to."""
        return self._offline

    @property
    def online_buffer(self) -> ReplayBuffer:
        """The buffer that writes go to."""
        return self._members[1].buffer

    @property
    def offline_fraction(self) -> float:
        """The offline share of a batch now, after any annealing."""
        return self._offline_fraction

    # TorchRL's trainer saves and restores these two.

    @property
    def _offline_fraction(self) -> float:
        with self._storage.mutex:
            return float(self._sampler.member_weights.shares()[0])

    @_offline_fraction.setter
    def _offline_fraction(self, fraction: float) -> None:
        self.p = [fraction, 1 - fraction]

    @property
    def _base_offline_fraction(self) -> float:
        return self._first_fraction[0]

    @_base_offline_fraction.setter
    def _base_offline_fraction(self, fraction: float) -> None:
        self._first_fraction[0] = float(fraction)

    def anneal(self, step: int, total_steps: int) -> None:
        """Lower the offline share in a line from its first value, to 0 at `total_steps`."""
        if not (step >= 0 and total_steps > 0):
            raise ValueError(f"cannot anneal at step {step} of {total_steps}")
        self._offline_fraction = self._base_offline_fraction * max(0.0, 1 - step / total_steps)

    def add(self, data: Any) -> Any:
        """Write one row to the online buffer, and return its index there."""
        return self.online_buffer.add(self._like_offline(data, False))

    def extend(self, data: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        """Write rows to the online buffer, and return their indices there."""
        return self.online_buffer.extend(
            self._like_offline(data, True), update_priority=update_priority
        )

    def _like_offline(self, data: Any, batched: bool) -> Any:
        """Return a dict as a TensorDict, unless the online buffer sees to that or no row is one."""
        if not isinstance(data, dict):
            return data
        offline, online = (port.parts for port in self._roster.ports)
        with offline.storage.mutex:
            columns = offline.storage.current_columns()
        if online.labelled or not (columns is None or columns.schema.is_tensordict):
            return data
        lead = max(online.storage.ndim - 1 + batched, (online.dim_extend + 1) * batched)
        return as_tensordict(data, lead, known_to_any([online.storage]))

    def empty(self, empty_write_count: bool = True) -> None:
        """Forget the online rows."""
        self.online_buffer.empty(empty_write_count)

    def _size_of(self, batch_size: Int | None) -> int:
        if batch_size is None and self._batch_size is None:
            raise ValueError("batch_size must be provided, to the constructor or to sample()")
        return super()._size_of(batch_size)

    def _warn_of_batch_size(self, size: int) -> None:
        """The constructor's batch size is only a default."""

    def __len__(self) -> int:
        return sum(len(leaf.buffer) for leaf in self._roster.leaves())

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(offline={type(self._offline).__name__}, "
            f"offline_fraction={self.offline_fraction:.3f}, "
            f"online_size={len(self.online_buffer)}, batch_size={self._batch_size})"
        )


def prefill_replay_buffer(
    rb: Buffer, dataset: Dataset, n_samples: Int | None = None, chunk_size: Int = 1000
) -> Buffer:
    """Copy a dataset, or at most `n_samples` of its rows, into `rb`, and return `rb`.

    `dataset` is given as to `OfflineToOnlineReplayBuffer`, and its transforms run. One that is
    sampled uniformly gives no row twice, and keeps its order. Any other chooses rows by itself.
    One of several environments gives each step once, whatever its sampler: environment by
    environment, or side by side if `rb` has several too.

    >>> dataset = ReplayBuffer(storage=TensorStorage(torch.arange(3)))
    >>> prefill_replay_buffer(ReplayBuffer(storage=LazyTensorStorage(9)), dataset)[:]
    tensor([0, 1, 2])
    """
    size, source = positive_int("chunk_size", chunk_size), _opened(dataset, {})
    total = int(source.stats()["size"]) if isinstance(source, ReplayBufferEnsemble) else len(source)
    if n_samples is not None:
        total = min(total, positive_int("n_samples", n_samples) if n_samples else 0)
    target: Any = rb.online_buffer if isinstance(rb, OfflineToOnlineReplayBuffer) else rb
    lanes = isinstance(source, ReplayBuffer) and source.storage.ndim > 1
    if lanes and isinstance(target, ReplayBuffer) and target.storage.ndim > 1:
        chunks = _time_steps(source, total, size, target.dim_extend)
    else:
        chunks = _chunks(source, total, size)
    for rows in chunks:
        target.extend(rows.exclude(*RESERVED) if isinstance(rows, TensorDictBase) else rows)
    return rb


def _in_time_order(dataset: ReplayBuffer) -> np.ndarray:
    """Return the slots that may be drawn as [lanes, time], with -1 for the others."""
    storage = dataset.storage
    with storage.mutex:
        slots = np.roll(np.arange(len(storage)), -storage.oldest_slot())
        if (drawable := dataset.sampler.drawable(storage)) is not None:
            slots[~drawable.flags[slots]] = -1
        return slots.reshape(-1, storage.grid.width).T


def _read(dataset: ReplayBuffer, slots: np.ndarray) -> Any:
    """Return rows in the shape of `slots`, as `dataset[index]` does."""
    index = dataset.storage.grid.index_of(torch.from_numpy(np.ascontiguousarray(slots)))
    if isinstance(index, tuple):
        order = list(range(len(index)))
        order[0], order[dataset.dim_extend] = dataset.dim_extend, 0
        index = tuple(index[dim] for dim in order)
    return dataset[index]


def _time_steps(dataset: ReplayBuffer, total: int, size: int, dim: int) -> Iterator[Any]:
    """Yield the newest whole time steps among `total` rows, with time along `dim`."""
    slots, inner = _in_time_order(dataset).T, dataset.storage.grid.shape[1:]
    if (slots < 0).any():
        raise ValueError(
            "with rows left out, environments do not stay side by side: fill a flat buffer"
        )
    steps, step = total // slots.shape[1], max(1, size // slots.shape[1])
    for start in range(len(slots) - steps, len(slots), step):
        yield _read(dataset, slots[start : start + step].reshape(-1, *inner).swapaxes(0, dim))


def _chunks(dataset: Any, total: int, size: int) -> Iterator[Any]:
    own = isinstance(dataset, ReplayBuffer) and not dataset.storage.member_storages
    uniform = own and traits_of(dataset.sampler).uniform and not dataset._own_port.parts.views
    if total and (uniform or (own and dataset.storage.ndim > 1)):
        slots = (lanes := _in_time_order(dataset))[lanes >= 0]
        rng = dataset.sampler.random_stream.numpy_generator()
        slots = slots[np.sort(rng.choice(len(slots), total, replace=False))]
        yield from (_read(dataset, slots[at : at + size]) for at in range(0, total, size))
        return
    stacks = isinstance(dataset, ReplayBuffer) and getattr(dataset.sampler, "mix", None) == "parts"
    for start in range(0, total, size):
        count = min(size, total - start)
        if stacks:
            parts = dataset.sampler.num_buffer_sampled
            yield dataset.sample(-(-count // parts) * parts).transpose(0, 1).flatten(0, 1)[:count]
        else:
            yield dataset.sample(count)


def _opened(dataset: Any, options: dict[str, Any]) -> Any:
    """Return the buffer that `dataset` is or names."""
    named = isinstance(dataset, str | os.PathLike)
    return registry.open_dataset(os.fspath(dataset), **options) if named else dataset
