"""What is known of each key's values: moments, range and quantiles."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.arena.locks import Mutex
from tensorreplay.arena.shared import Shared
from tensorreplay.checkpoint.persistent import Persistent
from tensorreplay.indexes.boundaries import MissingKeyError
from tensorreplay.samplers import Sampler
from tensorreplay.schema import NestedKey, Path
from tensorreplay.schema.batches import flatten_batch
from tensorreplay.schema.jagged import is_jagged, parts_of
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import RESERVED
from tensorreplay.storages.picking import Picker, as_keys, stored_paths
from tensorreplay.views.names import by_name, dotted, nearest
from tensorreplay.views.sketch import CAPACITY, LEVELS, Levels, Sketch, thinned
from tensorreplay.views.windows import pad_path

_FIELDS = ("mean", "std", "min", "max")
_USUAL_QUANTILES = (1, 10, 50, 90, 99)
_MOST_COLUMNS = 1024
"""Of a key that has quantiles, for each of which they take 64 KB."""
_NUMBERS_AT_ONCE = 1 << 21


class Summary(NamedTuple):
    """One key's statistics in float64, which broadcast against it. NaN stands for unknown."""

    rows: int
    mean: torch.Tensor
    std: torch.Tensor
    min: torch.Tensor
    max: torch.Tensor


class _Buffer(Protocol):
    @property
    def storage(self) -> Storage: ...
    @property
    def sampler(self) -> Sampler: ...


class _Seen(NamedTuple):
    """Some rows of one key."""

    rows: int
    moments: np.ndarray
    """The mean, the variance, the least and the greatest."""
    levels: Levels | None


class Statistics(Persistent):
    """The mean, deviation, range and quantiles of some keys, over all rows that were given.

    Each number of a row has its own, but an image has them for each channel, and if it is uint8
    on a scale from 0 to 1.

    Args:
        keys: The leaves or branches to follow. By default, all numbers but for flags.
        shapes: For some keys, another shape of their statistics, which pool where it has size 1.
        quantiles: Whether to keep them, for keys of up to 1,024 numbers or channels.

    >>> stats = Statistics(["x"]).update(TensorDict(x=[[1.0, 10.0], [3.0, 30.0]], batch_size=[2]))
    >>> stats["x"].mean.tolist(), stats["x"].std.tolist(), stats.quantile("x", 0.75).tolist()
    ([2.0, 20.0], [1.0, 10.0], [2.5, 25.0])
    """

    _caches = ("_clock", "_mutex")

    def __init__(
        self,
        keys: Iterable[NestedKey] | None = None,
        *,
        shapes: Mapping[Any, Sequence[int]] | None = None,
        quantiles: bool = True,
    ) -> None:
        self._wanted = None if keys is None else sorted(map(dotted, as_keys(keys)))
        self._shapes = {name: tuple(shape) for name, shape in by_name("shapes", shapes).items()}
        self._quantiles = bool(quantiles)
        self._arguments = (self._wanted,), {"shapes": self._shapes, "quantiles": self._quantiles}
        self._bind()

    def _bind(self) -> None:
        self._clock = self._arena.counters("clock", 1, role=Role.DERIVED)
        self._mutex: Mutex = vars(self).get("_mutex") or Mutex()

    def _restored(self) -> None:
        self._clock[0] += 1

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        memory = self._arena.memory
        return memory.space if isinstance(memory, Shared) else self._mutex

    @property
    def version(self) -> int:
        """A number that rises with every change, in any process."""
        return self._clock[0]

    @classmethod
    def of(
        cls,
        buffer: _Buffer,
        keys: Iterable[NestedKey] | None = None,
        *,
        shapes: Mapping[Any, Sequence[int]] | None = None,
        quantiles: bool = True,
    ) -> Self:
        """Return those of a buffer's drawable rows as they are stored, read a few at a time."""
        self, storage = cls(keys, shapes=shapes, quantiles=quantiles), buffer.storage
        if storage.member_storages:
            raise TypeError("an ensemble has no rows of its own: merge its members' statistics")
        with storage.mutex:
            drawable = buffer.sampler.drawable(storage)
            slots = range(len(storage)) if drawable is None else drawable.slots()
            if not len(slots):
                raise ValueError("the buffer has no rows to take statistics of")
            paths = None
            if self._wanted is not None and storage.current_columns() is not None:
                paths = self._chosen(list(stored_paths(storage)))
        picker, start, count = Picker(storage, paths), 0, 1
        while start < len(slots):
            some = np.array(slots[start : (start := start + count)])
            with storage.mutex:
                leaves = flatten_batch(picker.gather_shaped(some), 1, RESERVED)[1]
            self._take_in(leaves, 1, some)
            numbers = sum(math.prod(_plain(leaf).shape) for leaf in leaves.values()) // len(some)
            count = max(1, _NUMBERS_AT_ONCE // max(numbers, 32))
        return self

    @classmethod
    def from_dict(cls, given: Mapping[Any, Mapping[str, Any]]) -> Self:
        """Return those that LeRobot keeps, as `{key: {"mean": [...], "q01": [...], ...}}`."""
        self = cls()
        for name, fields in by_name("statistics", given).items():
            known = {
                field: np.asarray(value, np.float64)
                for field, value in by_name(f"the statistics of {name!r}", fields).items()
                if field in _FIELDS or re.fullmatch(r"q\d\d", field)
            }
            shapes = {value.shape for value in known.values()}
            if len(shapes) != 1:
                raise ValueError(
                    f"the statistics of {name!r} need some of {', '.join(_FIELDS)} and q01 to q99, "
                    f"all of one shape. They have {list(fields)}, of the shapes {sorted(shapes)}."
                )
            unknown = np.full(shapes.pop(), np.nan)
            moments = np.stack([known.pop(field, unknown) for field in _FIELDS])
            moments[1] **= 2
            rows = int(np.asarray(fields.get("count", 0)).max())
            self._add({name: _Seen(rows, moments, None)})
            arrays = {f"{field}[{name}]": value[None] for field, value in known.items()}
            self._arena.allocate({n: ArraySpec(a.shape, torch.float64) for n, a in arrays.items()})
            for array, value in arrays.items():
                self._arena.array(array)[:] = value
        return self

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Return what is known as plain numbers and lists, in the form that `from_dict` takes."""
        found = {}
        with self._locked():
            for name in self.keys():
                rows, *moments = self[name]
                fields = dict(zip(_FIELDS, moments, strict=True))
                for percent in _USUAL_QUANTILES:
                    with contextlib.suppress(ValueError):
                        fields[f"q{percent:02}"] = self.quantile(name, percent / 100)
                known = {
                    k: value.tolist() for k, value in fields.items() if not value.isnan().all()
                }
                found[name] = {**known, "count": [rows]}
        return found

    def update(self, batch: Any) -> Self:
        """Take in a batch, less the padded steps of its windows. NaN refuses the whole of it.

        A dict has one batch dimension. The values must be as stored, not yet normalised.
        """
        dims = batch.ndim if isinstance(batch, TensorDictBase) else 1
        self._take_in(flatten_batch(batch, dims, RESERVED)[1], dims, None)
        return self

    def merge(self, other: Statistics) -> Self:
        """Take in all that `other` has seen. Quantiles that were given as numbers are lost."""
        with other._locked():
            seen = {name: other._seen(name) for name in other.keys()}  # noqa: SIM118
        self._add(seen)
        return self

    def take(self, given: Mapping[Any, Mapping[str, Any]]) -> None:
        """Become what `from_dict` returns, unless there are statistics here already."""
        source = self.from_dict(given)._arena
        with self._locked():
            if not self.keys():
                specs = {name: spec for name, spec in source.specs.items() if name != "clock"}
                self._arena.allocate(specs)
                for name in specs:
                    self._arena.array(name)[:] = source.array(name)
                self._clock[0] += 1

    def keys(self) -> list[str]:
        """Return the dotted names of the keys that have statistics."""
        with self._locked():
            return [name[6:-1] for name in self._arena.specs if name.startswith("count[")]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: NestedKey) -> Summary:
        name = dotted(key)
        with self._locked():
            if f"count[{name}]" not in self._arena:
                raise MissingKeyError(f"there are no statistics of {name!r}, only of {self.keys()}")
            mean, variance, least, most = self._arena.tensor(f"moments[{name}]").clone()
            rows = self._arena.array(f"count[{name}]").item()
        return Summary(rows, mean, variance.sqrt(), least, most)

    def quantile(self, key: NestedKey, q: float) -> torch.Tensor:
        """Return a quantile: exact up to 8,192 values, and then within about 0.002 of `q`."""
        name, arena = dotted(key), self._arena
        if not 0 <= q <= 1:
            raise ValueError(f"a quantile lies between 0 and 1, got {q}")
        with self._locked():
            summary, given = self[name], f"q{round(q * 100):02}[{name}]"
            if q in (0, 1):
                return summary.max if q else summary.min
            if (sketch := self._sketch(name)) is not None:
                return torch.from_numpy(sketch.quantile(q).reshape(summary.mean.shape))
            if given in arena and math.isclose(q * 100, round(q * 100)):
                return arena.tensor(given)[0].clone()
        raise ValueError(
            f"these statistics lack the quantile {q} of {name!r}. Statistics.of(buffer) has all, "
            f"for keys of up to {_MOST_COLUMNS} numbers."
        )

    def _chosen(self, paths: list[Path]) -> list[Path]:
        """Return the wanted leaves, or refuse a wanted key that is not among them."""
        for name in (*(self._wanted or ()), *self._shapes):
            if not any(nearest([name], path) for path in paths):
                raise MissingKeyError(f"there is no key {name!r} among {list(map(dotted, paths))}")
        return [p for p in paths if self._wanted is None or nearest(self._wanted, p)]

    def _take_in(self, leaves: dict[Path, Any], dims: int, slots: np.ndarray | None) -> None:
        seen = {}
        for path in self._chosen(list(leaves)):
            name, value = dotted(path), leaves[path]
            named = name in (self._wanted or ())
            if not isinstance(value, torch.Tensor) or value.is_complex():
                if named:
                    raise TypeError(f"key {name!r} holds no real numbers, so it has no statistics")
            elif named or value.dtype is not torch.bool:
                if is_jagged(value):  # Each element counts as a row.
                    if len(rows := _plain(value).detach().cpu()):
                        seen[name] = self._measured(name, rows, None)
                    continue
                if (mask := leaves.get(("present", *path))) is not None and not mask.all():
                    raise ValueError(f"key {name!r} is padded: take statistics of each member")
                pads = (leaves.get(pad_path(path[:end])) for end in range(1, len(path) + 1))
                pad = next((each for each in pads if each is not None), None)
                rows = value[None].flatten(0, dims) if pad is None else value[~pad]
                if rows.numel():
                    seen[name] = self._measured(name, rows.detach().cpu(), slots)
        self._add(seen)

    def _measured(self, name: str, rows: torch.Tensor, slots: np.ndarray | None) -> _Seen:
        row = tuple(rows.shape[1:])
        shape = self._shapes.get(name, _pooled(rows.dtype, row))
        ranked = (*(1,) * (len(row) - len(shape)), *shape)
        if len(shape) > len(row) or any(s not in (1, n) for s, n in zip(ranked, row, strict=True)):
            raise ValueError(f"the shape {list(shape)} does not fit key {name!r} of {list(row)}")
        kept = [1 + dim for dim, size in enumerate(ranked) if size > 1]
        values = rows.numpy() if rows.dtype is torch.uint8 else rows.double().numpy()
        values = np.moveaxis(values, kept, range(len(kept))).astype(np.float64, order="C")
        columns = values.reshape(math.prod(shape), -1)
        if is_in_bytes(rows.dtype, shape):
            columns /= 255
        least, most = columns.min(1), columns.max(1)
        if not np.isfinite([least, most]).all():
            at = int((~rows.double().isfinite()).reshape(len(rows), -1).any(1).nonzero()[0])
            where = f"row {at} of the batch" if slots is None else f"slot {slots[at % len(slots)]}"
            raise ValueError(f"key {name!r} has NaN or infinity in {where}. Remove or mend it.")
        above = columns - least[:, None]  # Exact for a constant, and for a large offset.
        moments = np.stack([least + above.mean(1), above.var(1), least, most]).reshape(4, *shape)
        sketched = self._quantiles and len(columns) <= _MOST_COLUMNS
        return _Seen(len(rows), moments, thinned(columns) if sketched else None)

    def _sketch(self, name: str) -> Sketch | None:
        arrays = f"sketch[{name}]", f"levels[{name}]"
        return Sketch(*map(self._arena.array, arrays)) if arrays[0] in self._arena else None

    def _seen(self, name: str) -> _Seen:
        rows, moments = (self._arena.array(f"{each}[{name}]") for each in ("count", "moments"))
        sketch = self._sketch(name)
        return _Seen(rows.item(), moments.copy(), sketch.levels() if sketch else None)

    def _add(self, seen: Mapping[str, _Seen]) -> None:
        arena, specs = self._arena, {}
        with self._locked():
            for name, (rows, moments, levels) in seen.items():
                if f"count[{name}]" not in arena:
                    specs[f"count[{name}]"] = ArraySpec((1,), torch.int64)
                    specs[f"moments[{name}]"] = ArraySpec(moments.shape, torch.float64)
                    if levels is not None:
                        shape = moments[0].size, CAPACITY
                        specs[f"sketch[{name}]"] = ArraySpec(shape, torch.float64)
                        specs[f"levels[{name}]"] = ArraySpec((LEVELS + 1,), torch.int64)
                elif (old := arena.array(f"moments[{name}]")).size != moments.size or (
                    old.size > 4 and old.shape != moments.shape
                ):
                    raise ValueError(
                        f"key {name!r} has statistics of shape {list(old.shape[1:])}, and new ones "
                        f"of {list(moments.shape[1:])}"
                    )
                elif not (rows and arena.array(f"count[{name}]").item()):
                    raise ValueError(f"statistics of {name!r} without a count cannot be combined")
            if specs:
                arena.allocate(specs)
            for name, new in seen.items():
                self._combine(name, new, f"count[{name}]" in specs)
            self._clock[0] += 1

    def _combine(self, name: str, new: _Seen, first: bool) -> None:
        """Chan's formulas, which subtract no two large sums."""
        arena = self._arena
        rows, moments = arena.array(f"count[{name}]"), arena.array(f"moments[{name}]")
        rows += new.rows
        if first:
            moments[:] = new.moments
        else:
            mean, variance, least, most = new.moments.reshape(moments.shape)
            share, shift = new.rows / rows.item(), mean - moments[0]
            moments[0] += share * shift
            moments[1] = (1 - share) * (moments[1] + share * shift**2) + share * variance
            moments[2:] = np.minimum(moments[2], least), np.maximum(moments[3], most)
        sketch = self._sketch(name)
        if sketch and new.levels is not None:
            sketch.add(new.levels)
        else:  # What was known of the quantiles holds no longer.
            stale = re.compile(rf"(q\d\d|sketch|levels)\[{re.escape(name)}\]")
            for array in list(filter(stale.fullmatch, arena.specs)):
                arena.put(array, None)

    def __repr__(self) -> str:
        return f"Statistics({self.keys()})"


def is_in_bytes(dtype: torch.dtype, shape: Sequence[int]) -> bool:
    """Tell whether statistics of this shape are those of the values divided by 255."""
    return dtype is torch.uint8 and len(shape) >= 3


def channel_dim(shape: Sequence[int]) -> int:
    """Return where an image of three or more dimensions has its channels."""
    return -1 if shape[-1] <= 4 < shape[-3] else -3


def looks_like_image(dtype: torch.dtype, row: Sequence[int]) -> bool:
    """Tell an image from a few small matrices, such as poses."""
    return len(row) >= 3 and (dtype is torch.uint8 or sorted(row[-3:])[1] > 4)


def _pooled(dtype: torch.dtype, row: tuple[int, ...]) -> tuple[int, ...]:
    if not looks_like_image(dtype, row):
        return row
    return (1, 1, row[-1]) if channel_dim(row) == -1 else (row[-3], 1, 1)


def _plain(leaf: Any) -> Any:
    return parts_of(leaf)[0] if is_jagged(leaf) else leaf
