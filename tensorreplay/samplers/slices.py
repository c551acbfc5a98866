"""Samplers of runs of consecutive steps."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, SupportsInt, TypedDict, Unpack

import numpy as np
import torch
from tensordict import is_tensor_collection

from tensorreplay.arena import CPU, Part
from tensorreplay.arena.signatures import takes_options
from tensorreplay.checks import is_ours, positive_int
from tensorreplay.errors import warn
from tensorreplay.indexes.arrays import Array, placed
from tensorreplay.indexes.boundaries import Boundaries, MissingKeyError, first_of, holds
from tensorreplay.indexes.episodes import EpisodeIndex
from tensorreplay.indexes.lanes import MOST_SCANNED, Lanes
from tensorreplay.kernels import episode_kernels
from tensorreplay.kernels.episodes.reading import CLOSES, OPENS, REAL
from tensorreplay.kernels.episodes.table import EPISODES
from tensorreplay.samplers.base import WITHOUT_REPLACEMENT, DrawTraits, Info, Sampler, refuse_epochs
from tensorreplay.samplers.uniform import SamplerWithoutReplacement
from tensorreplay.schema import NestedKey, Path, as_key, as_path
from tensorreplay.schema.batches import jagged_in, map_tensors
from tensorreplay.schema.ragged import flat_only
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import DONE, END_NAMES, StandIn
from tensorreplay.storages.lookup import Lookup, live_numbers, on_device

MASK = ("collector", "mask")
_UNMARKED = -1
Span = bool | int | Sequence[bool | int]


class StreamOptions(TypedDict, total=False):
    """The arguments of `SliceSampler` that all its kinds take."""

    end_key: NestedKey | None
    end_keys: Sequence[NestedKey] | None
    traj_key: NestedKey | None
    cache_values: bool
    truncated_key: NestedKey | None
    init_key: NestedKey | None
    strict_length: bool
    pad_output: bool
    compile: bool | dict[str, Any]
    span: Span
    use_gpu: torch.device | bool


class SliceOptions(StreamOptions, total=False):
    """Those, and the ones that a streaming sampler lacks."""

    num_slices: SupportsInt | None
    slice_len: SupportsInt | None
    step_key: NestedKey | None
    fragmented: bool
    ends: torch.Tensor | None
    trajectories: torch.Tensor | None
    output_layout: Literal["flat", "batch_time"]
    slice_end_key: NestedKey
    time_dim_name: str | None


class SliceInfo(dict[Any, Any]):
    """A slice sampler's metadata. It also tells views which rows belong together."""

    slots: Array
    flags: Array
    """The drawn rows, as `EpisodeIndex.lay_out` or `Scan.draw` returned them."""

    @property
    def firsts(self) -> np.ndarray:
        """True at the first row of each slice."""
        firsts = self.flags[OPENS]
        return firsts if type(firsts) is np.ndarray else firsts.numpy(force=True)


class SliceMarks(Part):
    """Makes the flags under `truncated_key`, its siblings and `init_key` from the stored ones."""

    _caches = ("_flags", "_added")

    def __init__(self, truncated_key: NestedKey | None, init_key: NestedKey | None) -> None:
        self._keys: dict[str, Any] = {}
        if truncated_key is not None:
            *parents, last = as_path(truncated_key)
            for role in ("truncated", *END_NAMES[:2]):
                self._keys[role] = as_key((*parents, last if role == "truncated" else role))
        self._init_key = init_key
        self._bind()

    def _bind(self) -> None:
        self._flags: Lookup[list[tuple[Any, Flag]]] = Lookup()
        self._added = self._arena.counters("added", 3)
        """Which flags samples have carried though rows did not."""

    def excuse(self, storage: Storage) -> None:
        """Let writes bring or lack the flags that only samples had. Stored ones stay required."""
        storage.optional_keys |= set(map(as_path, self.added()))

    def added(self) -> list[Any]:
        """Return the keys of those flags."""
        return [key for key, added in zip(self._keys.values(), self._added, strict=False) if added]

    def _find(self, storage: Storage) -> list[tuple[Any, Flag]]:
        found = []
        for place, (role, key) in enumerate(self._keys.items()):
            stored = holds(storage, as_path(key))
            self._added[place] |= not stored
            path = as_path(key) if stored and role != "truncated" else None
            found.append((key, Flag(storage, path, _UNMARKED if role == "terminated" else CLOSES)))
        if self._init_key is not None and holds(storage, as_path(self._init_key)):
            found.append((self._init_key, Flag(storage, as_path(self._init_key), OPENS)))
        self.excuse(storage)
        return found

    def write(self, info: SliceInfo, storage: Storage) -> None:
        """Add the flags of its rows to `info`."""
        for key, flag in self._flags.get(storage, self._find):
            info[key] = flag.read(info.slots, info.flags)


class Flag:
    """The flag under `path`, of any shape and dtype, or with None one that is never set.

    Reads also set it in the rows of the line `which` of a slice's flags.
    """

    def __init__(self, storage: Storage, path: Path | None, which: int) -> None:
        self._storage, self._path, self._which = storage, path, which
        self._column = np.zeros(0, np.bool_) if path is None else live_numbers(storage, path)
        self._device = storage.grid.device
        self._shape: tuple[int, ...] = (1,)
        if path is not None:
            first = first_of(storage, path)
            self._device, self._shape = first.device, tuple(first.shape[1:])
            self._column = self._column if first.dtype is torch.bool else None

    def read(self, slots: Array, flags: Array) -> torch.Tensor:
        """Return a copy of it for the rows in `slots`."""
        if self._column is not None and type(slots) is np.ndarray:
            out = np.empty((len(slots), *self._shape), np.bool_)
            episode_kernels().read_flag(self._column, slots, flags, self._which, out)
            return on_device(out, self._device)
        if self._path is None:
            stored = torch.zeros(len(slots), 1, dtype=torch.bool, device=self._device)
        else:
            stored = self._storage.read_column(self._path, placed(slots, self._storage.grid.device))
        if self._which != _UNMARKED:
            marks = flags[self._which].reshape(-1, *(1,) * len(self._shape))
            stored.logical_or_(placed(marks, self._device))
        return stored


class SliceSampler(Sampler):
    """Draws episodes uniformly, and a run of consecutive steps from each.

    Args:
        num_slices: Slices per batch. Give this or `slice_len`.
        slice_len: Rows per slice.
        traj_key: Holds episode ids. Without it or an end key, the first that is stored is used of
            `("collector", "traj_ids")`, `"episode"` and `("next", "done")`.
        end_key: Holds a flag on each episode's last row. `end_keys` names several. Beside
            `traj_key`, they count only if that is not stored.
        fragmented: Follows ids through interleaved rows, in the order of `step_key`. If that is
            None, or is the default and not stored, rows go in the order of writing.
        ends, trajectories: Fixed flags or ids, one for each slot, in place of stored keys.
        truncated_key: Set, with its sibling `done`, on each slice's last row. None for no flags.
        init_key: Set, if it is stored, on each slice's first row.
        strict_length: Skips short episodes. Otherwise they give short slices.
        pad_output: Pads short slices with their last row; `("collector", "mask")` is False there.
        output_layout: `"batch_time"` gives padded `[slices, time]` batches whose last dimension is
            called `time_dim_name`. Their ends are under `slice_end_key`; end flags stay as stored.
        span: Lets slices overhang an episode's (start, end), which shortens them. True leaves at
            least 1 row. A number leaves at least `slice_len - span` rows at the start, and
            `span + 1` at the end.
        cache_values, compile, use_gpu: Ask for a faster search for episodes. Any value gets the
            same: a compiled table that is kept current, with no search.
        replacement: False makes a `SliceSamplerWithoutReplacement`, with `drop_last` and `shuffle`.

    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(9), sampler=SliceSampler(slice_len=3))
    >>> _ = rb.extend(TensorDict(episode=torch.tensor([0, 0, 1, 1, 1]), batch_size=[5]))
    >>> batch = rb.sample(6)
    >>> batch["index"].flatten(), batch["next", "done"].flatten().int()
    (tensor([2, 3, 4, 2, 3, 4]), tensor([0, 0, 1, 0, 0, 1], dtype=torch.int32))
    """

    requires_shared_state = False
    _batch_size_multiplier: int | None = 1
    _warned_short_batch = False
    _renamed: ClassVar[dict[str, str]] = {
        "_episodes": "episode_index",
        "traj_key": "given_traj_key",
    }
    episode_index: EpisodeIndex

    def __init__(
        self,
        *,
        num_slices: SupportsInt | None = None,
        slice_len: SupportsInt | None = None,
        end_key: NestedKey | None = None,
        end_keys: Sequence[NestedKey] | None = None,
        traj_key: NestedKey | None = None,
        step_key: NestedKey | None = "step_count",
        fragmented: bool = False,
        ends: torch.Tensor | None = None,
        trajectories: torch.Tensor | None = None,
        cache_values: bool = False,
        truncated_key: NestedKey | None = ("next", "truncated"),
        init_key: NestedKey | None = "is_init",
        strict_length: bool = True,
        pad_output: bool = False,
        output_layout: Literal["flat", "batch_time"] = "flat",
        slice_end_key: NestedKey = ("collector", "slice_end"),
        time_dim_name: str | None = "time",
        compile: bool | dict[str, Any] = False,
        span: Span = False,
        use_gpu: torch.device | bool = False,
        replacement: bool = True,
        drop_last: bool = False,
        shuffle: bool = True,
    ) -> None:
        refuse_epochs(self, replacement, drop_last, shuffle)
        if (num_slices is None) == (slice_len is None):
            raise TypeError(
                "Either num_slices or slice_len must be given, and not both: "
                f"got {num_slices} and {slice_len}"
            )
        if output_layout not in ("flat", "batch_time"):
            raise ValueError(f"output_layout must be 'flat' or 'batch_time', got {output_layout!r}")
        if not isinstance(time_dim_name, str | None):
            raise TypeError(f"time_dim_name must be a string or None, got {time_dim_name!r}")
        if pad_output and strict_length:
            raise ValueError("pad_output=True is incompatible with strict_length=True")
        self.num_slices = None if num_slices is None else positive_int("num_slices", num_slices)
        self.slice_len = None if slice_len is None else positive_int("slice_len", slice_len)
        self.span = as_span(span, self.slice_len)
        traj_key, end_key, step_key = as_key(traj_key), as_key(end_key), as_key(step_key)
        truncated_key, init_key = as_key(truncated_key), as_key(init_key)
        if isinstance(end_keys, str):
            raise TypeError(f"end_keys takes a list of keys. For one key, use end_key={end_keys!r}")
        end_keys = None if end_keys is None else tuple(map(as_key, end_keys))
        self.episode_index = _table(
            traj_key, end_key, end_keys, fragmented, step_key, ends, trajectories
        )
        self.given_traj_key, self.step_key, self.fragmented = traj_key, step_key, fragmented
        self.end_key = DONE if end_key is None and end_keys is None else end_key
        self.end_keys, self.truncated_key, self.init_key = end_keys, truncated_key, init_key
        self.strict_length, self.pad_output = strict_length, pad_output
        self.output_layout, self.time_dim_name = output_layout, time_dim_name
        self.slice_end_key = as_key(slice_end_key)
        self.cache_values, self.compile, self.use_gpu = cache_values, bool(compile), bool(use_gpu)
        flat = output_layout == "flat"
        self._batch_dims = 1 if flat else 2
        self._marks = SliceMarks(truncated_key if flat else None, init_key)

    @property
    def traj_key(self) -> Any:
        """The key of episode ids: the given one, or after a draw the one that was found."""
        return self.given_traj_key or as_key(self.episode_index.id_key)

    @traj_key.setter
    def traj_key(self, key: NestedKey | None) -> None:
        key = as_key(key)
        if is_ours(type(self)):  # So that a load makes it with this key.
            self._arguments[1]["traj_key"] = key
        if self.episode_index is not None and key != self.given_traj_key:
            ends = self._arguments[1].get("end_key"), self.end_keys
            with self._locked():
                found = Boundaries.of_slices(key, *ends, self.fragmented, self.step_key)
                self.episode_index.redefine(found)
        self.given_traj_key = key

    @property
    def draw_traits(self) -> DrawTraits:
        return DrawTraits(
            trusted=True,
            independent=True,
            exact_info=True,
            generations=self.priority_index is not None,
            slices=True,
            unit=self.slice_len or self.num_slices or 1,
            fixed_count=bool(self.num_slices),
            dims=self._batch_dims,
            keys=(MASK,) * self._masked + (self.slice_end_key,) * (self._batch_dims > 1),
        )

    @property
    def stand_ins(self) -> Mapping[Any, StandIn]:
        """Another member's rows are real, and no slice ends in them."""
        return {**dict.fromkeys(self._marks.added(), False), MASK: True}

    @property
    def _masked(self) -> bool:
        if self.pad_output or self._batch_dims == 1:
            return self.pad_output
        return not self.strict_length or any(self.span)

    @property
    def _even(self) -> bool:
        """Whether all slices have as many rows, with their padding."""
        return (self.strict_length and not (self.span[0] or self.span[1])) or self._masked

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "episodes": self.episode_index, "marks": self._marks}

    def use_storage(self, storage: Storage) -> None:
        super().use_storage(storage)
        self._marks.excuse(storage)

    def split_batch(self, batch_size: int) -> tuple[int, int]:
        batch_size *= self._batch_size_multiplier or 1
        by_count = self.num_slices is not None
        given: Any = self.num_slices if by_count else self.slice_len
        other, rest = divmod(batch_size, given)
        if rest:
            name = "num_slices" if by_count else "slice_len"
            raise RuntimeError(f"the batch size {batch_size} must be divisible by {name}={given}")
        return (other, given) if by_count else (given, other)

    _adjusted_batch_size = split_batch

    def population(self, storage: Storage, length: int) -> int:
        self._meet(storage)
        return self.episode_index.count(length if self.strict_length else 1)

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        if not len(storage):
            return 0
        length = self.split_batch(batch_size)[0]
        with self._meet(storage).mutex:
            try:
                return self._count_slices(length)
            except MissingKeyError:
                return 0

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        if (storage := self._meet(storage)).grid.device != CPU:
            with storage.mutex, contextlib.suppress(MissingKeyError):
                if len(storage) and self._lanes(self.split_batch(batch_size)[0]) is not None:
                    return True
        return super().can_sample(storage, batch_size)

    def _count_slices(self, length: int) -> int:
        episodes = self.episode_index
        short = 0 if self.strict_length else episodes.count() - episodes.count(length)
        return episodes.windows(length) + short

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        length, count = self.split_batch(batch_size)
        with (storage := self._meet(storage)).mutex:
            self._require_rows(storage)
            info, device, even = SliceInfo(), storage.grid.device, self._even
            if device != CPU and (lanes := self._lanes(length)) is not None:
                lengths = length if self.strict_length else 1, length, *self._overhang(length)
                seed = self.random_stream.seed()
                info.slots, info.flags = lanes.scan().draw(seed, count, *lengths)
            else:
                runs, about = self._draw_runs(length, count)
                info.slots, info.flags = self.episode_index.lay_out(runs, length * even)
                for key, values in about.items():
                    info[key] = on_device(values.repeat(length if even else runs[1]), device)
            index = self._describe(storage, info, length)
        if len(info.slots) < length * count and self._batch_dims == 1:
            self._warn_of_short_batch(len(info.slots), length * count)
        return index, info

    def _lanes(self, length: int) -> Lanes | None:
        """Return the episodes on the rows' device, if slices can be drawn there and one fits."""
        stateless = self.draw_traits.independent and self.priority_index is None
        if not (stateless and self._even) or self.episode_index.storage.max_size > MOST_SCANNED:
            return None
        lanes = self.episode_index.lanes()
        return lanes if lanes and lanes.has_run(length if self.strict_length else 1) else None

    def _overhang(self, length: int) -> tuple[int, int]:
        """Return how early before its episode a slice may begin, and the fewest rows at its end."""
        if not (self.span[0] or self.span[1]):
            return 0, length
        left, right = as_span(self.span, length)
        early = length - 1 if left is True else int(left)
        return early, 1 if right is True else right + 1 if right else length

    def _draw_runs(self, length: int, count: int) -> tuple[np.ndarray, dict[Any, np.ndarray]]:
        """Return the slices' [first slots, lengths], and any metadata with one value for each."""
        tier = self.episode_index.tier(length if self.strict_length else 1)
        table = self.episode_index.table
        available = table.tiers.item(tier, EPISODES)
        if not available:
            raise self._too_short(length)
        early, fewest = self._overhang(length)
        ranks = self._next_episodes(available, count)
        runs = np.empty((2, count), np.int64) if ranks is None else np.stack([ranks, ranks])
        seed = self.random_stream.seed()
        episode_kernels().draw(table, tier, seed, ranks is not None, length, early, fewest, runs)
        return runs, {}

    def _next_episodes(self, available: int, count: int) -> np.ndarray | None:
        """Return the ranks of up to `count` of the `available` episodes, or None for any."""
        return None

    def _too_short(self, length: int) -> RuntimeError:
        return RuntimeError(
            "Did not find a single trajectory with sufficient length: slices need "
            f"{length} rows, and the longest stored has {self.episode_index.select()[1].max()}. "
            "Write more, or pass strict_length=False; for interleaved episodes, fragmented=True."
        )

    def _describe(self, storage: Storage, info: SliceInfo, length: int) -> tuple[torch.Tensor, ...]:
        """Complete the metadata of the drawn rows, and return their index."""
        device = storage.grid.device
        slots = placed(info.slots, device)
        self._marks.write(info, storage)
        if self._masked:
            info[MASK] = placed(info.flags[REAL], device)
        if self._batch_dims == 2:
            info[self.slice_end_key] = placed(info.flags[CLOSES].reshape(-1, 1), device)
            slots = slots.view(-1, length)
            info.update({key: value.unflatten(0, slots.shape) for key, value in info.items()})
        return (slots,) if storage.ndim == 1 else storage.grid.index_of(slots)

    def shape_batch(self, batch: Any, shape: torch.Size) -> Any:
        if self._source is not None and self._source.ragged:
            for path in jagged_in(batch):
                raise flat_only(path, tuple(shape))
        if not is_tensor_collection(batch):
            return map_tensors(lambda leaf: leaf.unflatten(0, shape), batch)
        batch = batch.reshape(*shape, *batch.shape[1:])
        if self.time_dim_name is not None:
            batch.names = [None, self.time_dim_name, *batch.names[2:]]
        return batch

    def _warn_of_short_batch(self, got: int, wanted: int) -> None:
        if not self._warned_short_batch:
            self._warned_short_batch = True
            warn(
                f"{type(self).__name__} returned a short flat batch, of {got} rows and not "
                f"{wanted}. With output_layout='batch_time', short slices are padded."
            )

    def __repr__(self) -> str:
        names = ("num_slices", "slice_len", "traj_key", "end_key", "strict_length", "output_layout")
        shown = (
            f"{name}={value!r}" for name in names if (value := getattr(self, name)) is not None
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def as_span(span: Any, length: int | None) -> tuple[bool | int, bool | int]:
    """Check a span, and return its two sides."""
    sides = (span, span) if isinstance(span, int) else tuple(span)
    if len(sides) != 2 or not all(isinstance(side, int) and side >= 0 for side in sides):
        raise ValueError(f"span must be a bool, a number from 0 up, or two of those; got {span!r}")
    if length is not None and any(side is not True and side >= length for side in sides):
        raise ValueError(f"span must be strictly lower than the slice length {length}, got {span}")
    return sides


def _table(
    traj_key: NestedKey | None,
    end_key: NestedKey | None,
    end_keys: Sequence[NestedKey] | None,
    fragmented: bool,
    step_key: NestedKey | None,
    ends: torch.Tensor | None,
    ids: torch.Tensor | None,
) -> EpisodeIndex:
    if end_key is not None and end_keys is not None:
        raise RuntimeError("end_key and end_keys are exclusive arguments")
    if ends is None and ids is None:
        return EpisodeIndex(Boundaries.of_slices(traj_key, end_key, end_keys, fragmented, step_key))
    if fragmented:
        raise ValueError("fragmented=True reads stored ids, so it takes no ends or trajectories")
    if sum(given is not None for given in (traj_key, end_key, end_keys, ends, ids)) > 1:
        raise RuntimeError("ends, trajectories and the keys of boundaries are exclusive arguments")
    if ends is None:
        return EpisodeIndex(Boundaries(), ids=torch.as_tensor(ids))
    return EpisodeIndex(Boundaries(), ends=torch.as_tensor(ends))


class SliceSamplerWithoutReplacement(SliceSampler, SamplerWithoutReplacement):
    """Serves one slice of every episode per epoch. A change in their number begins a new epoch.

    It takes the options of `SliceSampler`. With `shuffle=False` episodes come in storage order.

    >>> sampler = SliceSamplerWithoutReplacement(slice_len=2, shuffle=False)
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler, batch_size=2)
    >>> _ = rb.extend(TensorDict(episode=torch.tensor([7, 7, 8, 8]), batch_size=[4]))
    >>> [batch["episode"].tolist() for batch in rb]
    [[7, 7], [8, 8]]
    """

    requires_shared_state = True
    _steady_kind = SliceSampler

    @takes_options(SliceSampler.__init__)
    def __init__(
        self, *, drop_last: bool = False, shuffle: bool = True, **options: Unpack[SliceOptions]
    ) -> None:
        SliceSampler.__init__(self, **options)
        SamplerWithoutReplacement.__init__(self, drop_last=drop_last, shuffle=shuffle)

    @property
    def draw_traits(self) -> DrawTraits:
        return super().draw_traits._replace(independent=False, epochs=True)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        self._last_batch_size = batch_size
        return super().sample(storage, batch_size)

    def _next_episodes(self, available: int, count: int) -> np.ndarray:
        return self._epoch.take(
            self.random_stream,
            available,
            count,
            CPU,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
        ).numpy()

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        with (storage := self._meet(storage)).mutex:
            if not self._sampleable_count(storage, batch_size):
                return False
            length, count = self.split_batch(batch_size)
            least = length if self.strict_length else 1
            return not self.drop_last or self.episode_index.count(least) >= count


WITHOUT_REPLACEMENT.update(
    dict.fromkeys((SliceSampler, SliceSamplerWithoutReplacement), SliceSamplerWithoutReplacement)
)
