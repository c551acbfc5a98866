"""The view that brings keys to a common scale, and takes a policy's outputs back."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from tensorreplay.arena import Part
from tensorreplay.checkpoint.persistent import Persistent
from tensorreplay.errors import SchemaError, warn
from tensorreplay.indexes.boundaries import MissingKeyError
from tensorreplay.samplers.base import Info
from tensorreplay.schema import NestedKey, Path
from tensorreplay.schema.private_api import get_entry
from tensorreplay.schema.transfers import send
from tensorreplay.storages import Storage
from tensorreplay.storages.picking import as_keys, listed_paths, paths_in
from tensorreplay.views.base import Neighbours, View
from tensorreplay.views.names import by_name, dotted, nearest
from tensorreplay.views.statistics import Statistics, is_in_bytes

Mode = str | tuple[float, float]
Exempt = Mapping[Any, Iterable[int]]
Given = Statistics | Mapping[Any, Mapping[str, Any]]
_MODES: dict[str, Mode] = {"mean_std": "mean_std", "range": (0.0, 1.0), "quantiles": (0.01, 0.99)}
_EPSILON = 1e-8
"""LeRobot adds it to a deviation. A dimension that varies by no more is a constant."""


class Normalize(View, Persistent):
    """Brings keys to a common scale by LeRobot's formulas, in float32 unless they are float64.

    A constant dimension is only shifted, so a new value in it stays small. A key under `"next"`
    goes by the statistics of the same key beside it, if there are any.

    Args:
        keys: Leaves or branches, or a dict that gives each a mode: "mean_std", the default; "range"
            or "quantiles", which map the extremes, or the 1st and 99th percentiles, to -1 and 1;
            or a pair of other quantiles.
        statistics: A `Statistics`, which may go on changing, or a dict for its `from_dict`. By
            default those of the imported dataset, and in an ensemble those of each member.
        exempt: For some keys, the places in their last dimension that stay as they are.

    >>> stats = {"action": {"min": [0.0, 0.0], "max": [10.0, 1.0]}}
    >>> view = Normalize({"action": "range"}, stats, exempt={"action": [-1]})
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4), views=[view])
    >>> _ = rb.extend(TensorDict(action=[[7.5, 1.0]], batch_size=[1]))
    >>> rb.sample(1)["action"], view.invert("action", torch.tensor([0.5, 1.0]))
    (tensor([[0.5000, 1.0000]]), tensor([7.5000, 1.0000]))
    """

    _caches = ("_terms",)
    strict = True
    """Whether rows must have every key. An ensemble's members need not."""
    aliases: Mapping[Path, Path] = MappingProxyType({})
    """The paths that an ensemble gives to a member's stored keys; empty for those it drops."""
    sources: Mapping[str, str] = MappingProxyType({})
    """The way back from those, if the statistics are the member's."""

    def __init__(
        self,
        keys: Iterable[NestedKey] | Mapping[Any, Mode],
        statistics: Given | None = None,
        *,
        exempt: Exempt | None = None,
    ) -> None:
        modes = keys if isinstance(keys, Mapping) else dict.fromkeys(as_keys(keys), "mean_std")
        self.modes = {
            name: _mode(name, mode) for name, mode in sorted(by_name("keys", modes).items())
        }
        self.exempt = checked_exempt(exempt)
        for name in self.exempt:
            if nearest(self.modes, name) is None:
                raise ValueError(f"exempt names {name!r}, which is not among {list(self.modes)}")
        self.has_own = statistics is not None
        """Whether it was given statistics. Otherwise it takes those of the rows that it serves."""
        self.statistics = Statistics() if statistics is None else as_statistics(statistics)
        own = self.statistics if self.has_own else None
        self._arguments = (self.modes, own), {"exempt": self.exempt}
        self._bind()

    def _bind(self) -> None:
        self._terms: dict[tuple[str, torch.dtype, torch.device], tuple[int, torch.Tensor]] = {}

    def _parts(self) -> dict[str, Part]:
        return {"statistics": self.statistics}

    def needed_keys(self) -> Iterable[NestedKey]:
        return ()

    def join_buffer(self, parts: Neighbours) -> None:
        for view in self._views_around(parts)[1]:
            pairs = itertools.product(self.modes, map(dotted, view.own_keys))
            overlap = any(nearest([a], b) or nearest([b], a) for a, b in pairs)
            if overlap or view.reads_stored:
                raise ValueError(
                    f"list Normalize after {type(view).__name__}, which reads stored values. If "
                    "that is an ensemble's view, give Normalize to the ensemble too."
                )
        given = None if self.has_own else parts.storage.about.get("stats")
        if given and not self.statistics.keys():
            self.statistics.take(given)
        elif given and self.statistics.to_dict() != Statistics.from_dict(given).to_dict():
            raise ValueError(
                "this Normalize has taken the statistics of another dataset: make one for each"
            )

    def for_member(
        self, aliases: Mapping[Path, Path], statistics: Statistics | None, exempt: Exempt
    ) -> Normalize:
        """Return this view of an ensemble's for one member, which may declare its own of both."""
        common = self.statistics if self.has_own and statistics is None else None
        twin = Normalize(self.modes, common or statistics)
        twin.strict, twin.aliases = False, aliases
        twin.exempt = self.exempt | checked_exempt(exempt)
        if common is None:
            twin.sources = {dotted(new): dotted(path) for path, new in aliases.items()}
        return twin

    def name_of(self, path: Path) -> Path:
        """Return what the other methods call a stored key."""
        return self.aliases.get(path, path)

    def covers(self, key: NestedKey, dtype: torch.dtype | None) -> bool:
        """Tell whether a leaf is normalised. A branch's flags and text are not."""
        listed = nearest(self.modes, key)
        return listed == dotted(key) or (listed is not None and dtype not in (None, torch.bool))

    def apply(self, batch: Any, index: Any, info: Info, storage: Storage) -> Any:
        paths = dict.fromkeys(paths_in(batch))
        found = [path for path in paths if nearest(self.modes, self.name_of(path))]
        if self.strict:
            self._require_keys(found, storage)
        if found and not self.has_own and not self.statistics.keys():
            self.statistics.take(storage.about.get("stats") or {})
        for path in found:
            holder, name = functools.reduce(get_entry, path[:-1], batch), self.name_of(path)
            value = get_entry(holder, path[-1])
            if self.covers(name, value.dtype if isinstance(value, torch.Tensor) else None):
                holder[path[-1]] = self._scaled(name, value, getattr(batch, "ndim", 1))
        return batch

    def _require_keys(self, found: list[Path], storage: Storage) -> None:
        """Refuse a key that is neither in the batch, nor stored and left out of it."""
        for name in self.modes:
            if not any(nearest([name], path) for path in found):
                stored = listed_paths(storage)
                if not any(nearest([name], path) for path in stored):
                    names = list(map(dotted, stored))
                    raise MissingKeyError(f"Normalize finds no key {name!r} among {names}")

    def normalize(self, key: NestedKey, value: torch.Tensor) -> torch.Tensor:
        """Return values of one key, such as a live observation, as a sample would have them."""
        return self._scaled(key, torch.as_tensor(value), 0)

    def invert(self, key: NestedKey, value: torch.Tensor) -> torch.Tensor:
        """Return normalised values on their own scale again, less any padding of their width."""
        value = torch.as_tensor(value)
        low, gain, shift = terms = self.terms(key, float_of(value.dtype), value.device)
        if low.ndim == 1 and value.ndim and len(low) > 1:
            value = value[..., : len(low)]
        _require_fit(dotted(key), terms, value, 0)
        return ((value.to(low.dtype) - shift) / gain + low).reshape(value.shape)

    def _scaled(self, key: NestedKey, value: torch.Tensor, dims: int) -> torch.Tensor:
        name = dotted(key)
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"key {name!r} holds no numbers, so it cannot be normalised")
        low, gain, shift = terms = self.terms(key, value.dtype, value.device)
        _require_fit(name, terms, value, dims)
        return (value.to(low.dtype) - low).mul_(gain).add_(shift).reshape(value.shape)

    def terms(self, key: NestedKey, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return `low`, `gain` and `shift`, where values become `(x - low) * gain + shift`."""
        name, version = dotted(key), self.statistics.version
        known = self._terms.get((name, dtype, device))
        if known is None or known[0] != version:
            with torch.inference_mode(False):
                terms = send(self._worked_out(key, dtype).to(float_of(dtype)), device)
            known = self._terms[name, dtype, device] = version, terms
        return known[1]

    def _worked_out(self, key: NestedKey, dtype: torch.dtype) -> torch.Tensor:
        name = dotted(key)
        if (listed := nearest(self.modes, key)) is None:
            raise MissingKeyError(f"key {name!r} is not normalised; only {list(self.modes)} are")
        mode, statistics, known = self.modes[listed], self.statistics, self.statistics.keys()
        own = self.sources.get(name, name)
        source = next((each for each in (own.removeprefix("next."), own) if each in known), None)
        if source is None:
            raise MissingKeyError(
                f"Normalize has no statistics of {own!r}, only of {known}. Give it "
                "statistics=Statistics.of(buffer), or update running ones before the first sample."
            )
        summary = statistics[source]
        if isinstance(mode, str):
            low, width, shift = summary.mean, summary.std, 0.0
            if ((width == 0) & (summary.max > summary.min)).any():
                warn(
                    f"The statistics of {source!r} have a deviation of 0 where it varies, so it is "
                    "only shifted there. Statistics.of(buffer) gives the right ones."
                )
        else:
            low, high = (statistics.quantile(source, q) for q in mode)
            width, shift = (high - low) / 2, -1.0
        constant = (width <= _EPSILON) | (summary.min == summary.max)
        gain = torch.where(constant, 1.0, 1 / (width + _EPSILON * isinstance(mode, str)))
        terms = torch.stack([low, gain, torch.full_like(low, shift)])
        for place in self.exempt.get(nearest(self.exempt, key) or "", ()):
            places = terms.view(3, -1, terms.shape[-1] if low.ndim else 1)
            if not -places.shape[-1] <= place < places.shape[-1]:
                raise IndexError(f"{name!r} of {list(low.shape)} has no place {place} to exempt")
            places[..., place] = terms.new_tensor([[0], [1], [0]])
        if not terms.isfinite().all():
            needed = "mean and std" if isinstance(mode, str) else f"quantiles {mode}"
            needed = "min and max" if mode == _MODES["range"] else needed
            raise ValueError(f"the {needed} of {source!r} are missing, or hold NaN or infinity")
        if is_in_bytes(dtype, low.shape):
            terms[0] *= 255
            terms[1] /= 255
        return terms

    def __repr__(self) -> str:
        return f"Normalize({list(self.modes)})"


def as_statistics(given: Given) -> Statistics:
    """Return statistics as they are, or from their dict."""
    return given if isinstance(given, Statistics) else Statistics.from_dict(given)


def checked_exempt(exempt: Exempt | None) -> dict[str, list[int]]:
    """Return a user's `exempt` by name."""
    found = {}
    for name, places in by_name("exempt", exempt).items():
        listed = list(places) if isinstance(places, Iterable) else [places]
        if any(torch.as_tensor(place).dtype is torch.bool for place in listed):
            raise TypeError(f"exempt takes the places in {name!r}, such as [-1], and not a mask")
        found[name] = list(map(operator.index, listed))
    return found


def float_of(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that normalising gives."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def _mode(name: str, mode: Any) -> Mode:
    if isinstance(mode, str) and mode in _MODES:
        return _MODES[mode]
    if isinstance(mode, tuple | list) and len(mode) == 2 and 0 <= mode[0] < mode[1] <= 1:
        return float(mode[0]), float(mode[1])
    raise ValueError(
        f"the mode of {name!r} must be one of {list(_MODES)} or two quantiles, got {mode!r}"
    )


def _require_fit(name: str, terms: torch.Tensor, value: torch.Tensor, dims: int) -> None:
    """Refuse statistics that would broadcast over rows, or not at all."""
    shape, row = terms.shape[1:], value.shape[dims:]
    pairs = itertools.zip_longest(reversed(shape), reversed(row), fillvalue=1)
    if (len(shape) > len(row) and shape.numel() > 1) or any(s not in (1, n) for s, n in pairs):
        raise SchemaError(
            f"key {name!r} has the shape {list(row)}, which its statistics of {list(shape)} do not "
            "fit"
        )
