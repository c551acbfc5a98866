"""Input plans: the checks and the copies for one form of written data, as straight-line code.

A form is the containers and their keys, and each leaf's type, dtype and strides, but not its
length. A plan only ever says "not mine", so refusals and their messages stay with the full check.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict, is_tensorclass

from tensorreplay.arena import CPU
from tensorreplay.arena.dtypes import carrier
from tensorreplay.kernels.contract import LARGEST_FLOAT32, Feed
from tensorreplay.schema import Leaf, Path, tree
from tensorreplay.schema.flatten import keyed_items
from tensorreplay.schema.leaves import as_leaf, from_numpy
from tensorreplay.schema.private_api import (
    Guard,
    entries,
    is_zero_tensor,
    make_guard,
    one_level,
    tensorclass_fields,
)
from tensorreplay.schema.schema import generated
from tensorreplay.schema.transfers import fetch_all
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.target import Target

Lead = tuple[int, ...]
_MOST_LENGTHS = 256
_MISFITS = (KeyError, ValueError, TypeError, RuntimeError)
"""What reading data of another form may raise."""
_ALWAYS = "True"
_BOOLS = frozenset({bool, np.bool_})
_WHOLE = frozenset({bool, int, *(np.dtype(code).type for code in "bhilqBHILQ")})
_REAL = frozenset({float, np.float64, np.float32})


class InputPlan(NamedTuple):
    """What one form of input needs. The storage's lock is held throughout."""

    check: Callable[[Any, Lead], list[Any] | None]
    """Returns a value for each leaf if the data has this form, and its values fit."""
    leaves: Callable[[list[Any], Lead], list[Any]]
    """Turns those values into what `Columns` take."""
    put: Callable[[list[Any], int, int], bool]
    """`put(values, start, count)` copies them straight into the ring, and may be repeated.

    It returns False, having changed nothing, where they have to go through `leaves`.
    """


class _Lengths:
    """Checks tensors of any length. Each length gets a guard, which is faster than asking."""

    def __init__(self, any_length: Guard, time: int) -> None:
        self._any_length, self._time = any_length, time
        self.guards: dict[Lead, Guard] = {}

    def check(self, tensors: list[torch.Tensor], lead: Lead) -> bool:
        if not (
            self._any_length(tensors)
            and set(map(torch.Tensor.size, tensors, repeat(self._time))) == {lead[0]}
        ):
            return False
        if lead not in self.guards and len(self.guards) < _MOST_LENGTHS:
            self.guards[lead] = make_guard(tensors)
        return True


class _Unplanned(Exception):
    """The data is of a kind that has no plan."""


def plan_for(
    target: Target, data: Any, lead: Lead, optional: Collection[Path], turned: bool = False
) -> InputPlan | None:
    """Return the plan for data that has just passed the full check, if there can be one.

    Data that is `turned` has environments before time, though `lead` does not. It need not have
    been checked, and only gets a plan that can `put` every leaf as it lies.
    """
    try:
        plan = _Planner(target, lead, optional, turned).plan(data)
    except _Unplanned:
        return None
    return plan if plan.check(data, lead) is not None else None


class _Planner:
    """Writes the three functions. Leaf number n is in their variable `vn`."""

    def __init__(
        self, target: Target, lead: Lead, optional: Collection[Path], turned: bool
    ) -> None:
        assert target.columns is not None
        self._target, self._columns, self._lead = target, target.columns, lead
        self._optional, self._places = optional, {p: n for n, p in enumerate(target.schema.paths)}
        self._time = int(turned)
        """The data's dimension of time steps."""
        self._known: dict[str, object] = {}
        self._checks: list[str] = []
        self._leaves: dict[int, str] = {}
        """How each value becomes a leaf."""
        self._tensors: dict[int, tuple[str, torch.Tensor]] = {}
        """What the guard checks, by id."""
        self._feeds: dict[Path, Feed] = {}
        self._lookups: list[str] = []
        self._stores: list[str] = []
        self._away: dict[Path, torch.Tensor] = {}
        """The leaves on a device whose columns are on the host."""
        self._direct = type(target.columns) is Columns and len(lead) <= 2
        """Whether `put` can ever do the whole write."""

    def plan(self, data: Any) -> InputPlan:
        if len(self._lead) > 1:
            self._require(f"lead[1:] == {self._name(self._lead[1:])}")
        self._checks.append("v = data")
        self._visit("v", data, (), self._target.reading.keyed and isinstance(data, dict))
        self._fetch()
        for path, place in self._places.items():
            if place not in self._leaves:
                self._any(f"v{place}", path, missing=True)
        self._guard()
        values = f"[{', '.join(f'v{place}' for place in self._places.values())}]"
        leaves = f"[{', '.join(self._leaves[place] for place in self._places.values())}]"
        misfit = f"except {self._name(_MISFITS)}: return None"
        check = ["try:", *(f" {line}" for line in self._checks), misfit]
        convert = (
            ["return values"] if leaves == values else [f"{values} = values", f"return {leaves}"]
        )
        return InputPlan(
            self._function("data, lead", [*check, f"return {values}"]),
            self._function("values, lead", convert),
            self._function("values, start, count", self._put(values, leaves)),
        )

    def _function(self, arguments: str, body: list[str]) -> Any:
        return generated([f"def made({arguments}):", *(f" {line}" for line in body)], self._known)

    def _name(self, value: object) -> str:
        name = f"c{len(self._known)}"
        self._known[name] = value
        return name

    def _require(self, test: str) -> None:
        self._checks.append(f"if not ({test}): return None")

    # Containers.

    def _visit(self, name: str, data: Any, path: Path, keyed: bool) -> None:
        if path in self._places:
            self._checks.append(f"v{self._places[path]} = {name}")
            if self._target.has_to_fetch(path, data):
                self._away[path] = data
                return None
            return self._leaf(f"v{self._places[path]}", data, path)
        held = f"held{len(self._checks)}"
        self._checks.append(f"{held} = {name}")
        self._require(f"type({held}) is {self._name(type(data))}")
        if is_tensorclass(data):
            fields = f"{self._name(tensorclass_fields)}({held})"
            return self._visit(fields, tensorclass_fields(data), path, keyed)
        if type(data) is TensorDict:
            self._checks.append(f"{held} = {self._name(entries)}({held})")
            data = entries(data)
        elif (keyed and not isinstance(data, dict | tuple)) or (
            type(data) is list and self._lead and not path
        ):
            raise _Unplanned
        elif not (keyed or type(data) in (dict, list) or isinstance(data, tuple)):
            data, spec = one_level(data)
            if not data or hasattr(spec.type, "batch_size"):
                raise _Unplanned
            self._checks.append(f"{held}, spec = {self._name(one_level)}({held})")
            self._require(f"spec == {self._name(spec)}")
        self._require(f"len({held}) == {len(data)}")
        keys = list(data) if isinstance(data, dict) else range(len(data))
        paths = [at for at, _ in keyed_items(data, path)] if keyed else [(key,) for key in keys]
        for key, at in zip(keys, paths, strict=True):
            if path or at[0] not in self._target.skip:
                self._visit(f"{held}[{self._name(key)}]", data[key], (*path, *at), keyed)
            else:
                self._require(f"{self._name(key)} in {held}")

    # Leaves.

    def _fetch(self) -> None:
        """Bring leaves to the host in one wait, and go on as if they had been there."""
        if not self._away:
            return
        names = [f"v{self._places[path]}" for path in self._away]
        for name, value in zip(names, self._away.values(), strict=True):
            self._require_dense(name, value)
            self._require(f"{name}.device == {self._name(value.device)}")
            self._require(f"{name}.ndim == {value.ndim}")
        listed = f"[{', '.join(names)}]"
        self._checks.append(f"{listed} = {self._name(fetch_all)}({listed})")
        for name, (path, value) in zip(
            names, self._target.fetched(self._away).items(), strict=True
        ):
            self._leaf(name, value, path)

    def _leaf(self, name: str, value: Any, path: Path) -> None:
        leaf = self._target.reading.leaves[path]
        if leaf.is_ragged:
            return self._any(name, path)
        if leaf.dtype is None:
            planned = self._text(name, value, path, leaf)
        else:
            planned = type(value) is torch.Tensor and self._tensor(name, value, path, leaf)
            in_numpy = carrier(leaf.dtype)[1] is leaf.dtype
            planned = planned or (in_numpy and self._as_numbers(name, value, path, leaf))
        if not planned and self._time:
            raise _Unplanned
        if not planned:
            self._require(f"type({name}) is {self._name(type(value))}")
            if isinstance(value, torch.Tensor | np.ndarray):
                self._require(f"{name}.dtype == {self._name(value.dtype)}")
            self._any(name, path)

    def _any(self, name: str, path: Path, missing: bool = False) -> None:
        """Put one leaf through the full check, or make one that is missing."""
        target, optional, dims = self._target, path in self._optional, len(self._lead)
        leaf, conformed = target.reading.leaves[path], target.conformed
        self._leaves[self._places[path]] = name
        if self._time and not (optional or target.has_default(path)):
            raise _Unplanned
        if missing and not dims and leaf.dtype is not None:
            self._checks.append(f"{name} = {self._name(conformed(None, path, leaf, (), optional))}")
        else:
            given = f"{self._name(as_leaf)}({name}, {self._name(path)}, {dims}, {self._name(leaf)})"
            self._checks.append(f"{name} = {self._conformed('None' if missing else given, path)}")
        if leaf.dtype is None or leaf.is_ragged:
            self._direct = False
        else:
            if self._time:
                self._checks.append(f"{name} = {name}.transpose(0, 1)")
            self._feeds[path] = Feed(
                math.prod((*self._lead[1:], *leaf.shape)) * leaf.dtype.itemsize, False
            )

    def _conformed(self, given: str, path: Path) -> str:
        target = self._target
        rest = f"{self._name(path)}, {self._name(target.reading.leaves[path])}, lead"
        return f"{self._name(target.conformed)}({given}, {rest}, {path in self._optional})"

    def _tensor(self, name: str, value: torch.Tensor, path: Path, leaf: Leaf) -> bool:
        """Take a tensor as it lies if each of its rows is contiguous, or else a copy of it."""
        assert leaf.dtype is not None
        dims, place = len(self._lead), self._places[path]
        wide = value.dtype is torch.float64 and leaf.dtype is torch.float32
        if (
            dims > 2
            or value.shape != (*(self._lead[::-1] if self._time else self._lead), *leaf.shape)
            or not (wide or _always_fits(value.dtype, leaf.dtype))
            or not (value.is_cpu or value.device == self._target.device_of(path))
            or value.is_conj()
            or value.is_neg()
            or is_zero_tensor(value)
        ):
            return False
        dtype = value.dtype if wide else leaf.dtype
        if value.dtype is not dtype or not value[(0,) * dims].is_contiguous():
            self._require_dense(name, value)
            self._checks.append(f"{name} = {name}.to({self._name(dtype)}).contiguous()")
            value = value.to(dtype).contiguous()
        if id(value) in self._tensors:
            self._require(f"{name} is {self._tensors[id(value)][0]}")
        else:
            self._tensors[id(value)] = name, value
        step = value.stride(self._time) if dims else 0
        self._feeds[path] = Feed(step * dtype.itemsize, wide)
        tidy = not dims or (dims == 1 and step == math.prod(leaf.shape))
        rows = f"{name}.transpose(0, 1)" if self._time else name
        made = rows if tidy or self._time else f"{name}.contiguous()"
        self._leaves[place] = self._conformed(rows, path) if wide else made
        return True

    def _require_dense(self, name: str, value: torch.Tensor) -> None:
        """Check what it takes to convert a tensor that the guard will not see."""
        self._require(f"type({name}) is {self._name(torch.Tensor)} and not {name}.is_nested")
        self._require(f"{name}.dtype is {self._name(value.dtype)}")
        self._require(f"{name}.untyped_storage().nbytes() or not {name}.numel()")

    def _guard(self) -> None:
        if self._tensors:
            names, tensors = zip(*self._tensors.values(), strict=True)
            guard = make_guard(tensors, len(self._lead), self._time)
            self._checks.append(f"tensors = [{', '.join(names)}]")
            if not self._lead:
                return self._require(f"{self._name(guard)}(tensors)")
            lengths = _Lengths(guard, self._time)
            exact, other = self._name(lengths.guards), self._name(lengths.check)
            self._require(f"lead in {exact} and {exact}[lead](tensors) or {other}(tensors, lead)")

    def _as_numbers(self, name: str, value: Any, path: Path, leaf: Leaf) -> bool:
        """Take a list, or a tensor whose values must be looked at, as an array."""
        checks = len(self._checks)
        with contextlib.suppress(*_MISFITS):
            if type(value) is list:
                self._require(f"type({name}) is list")
                self._checks.append(f"{name} = {self._name(np.asarray)}({name})")
                value = np.asarray(value)
            elif type(value) is torch.Tensor:
                self._require_dense(name, value)
                self._checks.append(f"{name} = {name}.numpy()")
                value = value.numpy()
            if self._numbers(name, value, path, leaf):
                return True
        del self._checks[checks:]
        return False

    def _numbers(self, name: str, value: Any, path: Path, leaf: Leaf) -> bool:
        """Take a NumPy array or a number, which NumPy itself casts and copies."""
        assert leaf.dtype is not None
        dtype, lead = carrier(leaf.dtype)[0], self._lead
        shape = leaf.shape if np.ndim(value) > len(lead) or leaf.shape != (1,) else ()
        if type(value) is np.ndarray:
            if self._time and value.ndim > 1:
                self._require(f"type({name}) is {self._name(np.ndarray)} and {name}.ndim > 1")
                self._checks.append(f"{name} = {name}.swapaxes(0, 1)")
                value = value.swapaxes(0, 1)
            fits = _fits_array(name, value.dtype, dtype, self._name)
            if fits is None or value.shape != (*lead, *shape):
                return False
            whole = f"lead + {self._name(shape)}" if lead else self._name(shape)
            kind, given = self._name(np.ndarray), self._name(value.dtype)
            self._require(
                f"type({name}) is {kind} and {name}.dtype == {given} and {name}.shape == {whole}"
            )
            self._require(fits)
            # Only memory that NumPy does not own can be a live view of stored rows.
            self._checks.append(
                f"if {name}.base is not None and getattr({name}.base, 'base', 0) is not None: "
                f"{name} = {name}.copy()"
            )
        elif lead or shape or (fits := _fits_number(name, type(value), dtype, self._name)) is None:
            return False
        else:
            self._require(fits)
        array = f"{self._name(np.asarray)}({name}, {self._name(dtype)}).view({self._name(dtype)})"
        made = f"{self._name(from_numpy)}({array}.reshape(lead + {self._name(leaf.shape)}))"
        self._leaves[self._places[path]] = made
        self._direct &= self._target.device_of(path) == CPU
        if self._direct:
            column = self._columns.column(path).numpy()
            self._store(column if shape == leaf.shape else column[:, 0], name)
        return True

    def _text(self, name: str, value: Any, path: Path, leaf: Leaf) -> bool:
        """Take one string for all rows. `put` can if it has been written before."""
        wrapped = type(value) is NonTensorData
        if type(value.data if wrapped else value) is not str or leaf.shape:
            return False
        if wrapped:
            self._require(f"type({name}) is {self._name(NonTensorData)}")
            self._checks.append(f"{name} = {name}.data")
        self._require(f"type({name}) is str")
        self._leaves[self._places[path]] = f"{self._name(tree.filled)}(lead, {name})"
        if (coded := self._columns.coded(path)) is None:
            self._direct = False
        else:
            self._lookups += [
                f"{name} = {self._name(coded[1])}.get({name})",
                f"if {name} is None: return False",
            ]
            rows = "start:start + count" if self._lead else "start"
            self._stores.append(f"{self._name(coded[0])}[{rows}] = {name}")
        return True

    # The copy.

    def _store(self, column: np.ndarray, name: str) -> None:
        rows = f"{self._name(column)}[{'start:start + count' if self._lead else 'start'}]"
        self._stores.append(
            f"{rows}.reshape({name}.shape)[...] = {name}" if self._lead[1:] else f"{rows} = {name}"
        )

    def _put(self, values: str, leaves: str) -> list[str]:
        """Whatever can say no comes before the first copy."""
        columns, lines = self._columns, [f"{values} = values", *self._lookups]
        plain = type(columns) is Columns and columns.form is not None
        if plain and columns.layout.device != CPU:
            lanes = self._lead[1:]
            lead = f"(count // {math.prod(lanes)}, *{self._name(lanes)})" if self._lead else "()"
            write = f"{self._name(columns.mover.write_ring)}(start, count, {leaves})"
            return [*lines, f"lead = {lead}", write, "return True"]
        if self._stores and self._lead:
            lines.append(f"if start + count > {columns.capacity}: return False")
        if self._feeds and self._direct:
            paths = [path for path in self._places if columns.holds(path)]
            feeder = columns.mover.feeder([self._feeds.get(path) for path in paths], 1 - self._time)
            fed = ", ".join(f"v{self._places[path]}" for path in paths if path in self._feeds)
            width = math.prod(self._lead[1:])
            lines.append(
                f"if not {self._name(feeder)}(start, count, {width}, [{fed}]): return False"
            )
            self._direct = feeder is not None
        return [*lines, *self._stores, "return True"] if self._direct else ["return False"]


def _always_fits(given: torch.dtype, dtype: torch.dtype) -> bool:
    (source, same), (target, too) = carrier(given), carrier(dtype)
    in_numpy = same is given and too is dtype
    return given is dtype or (in_numpy and _fits_array("", source, target, str) == _ALWAYS)


def _exact_range(dtype: np.dtype) -> tuple[int, int]:
    """Return the integers between which `dtype` holds every one."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    most = 1 if dtype.kind == "b" else 2 ** (int(np.finfo(dtype).nmant) + 1)
    return (0 if dtype.kind == "b" else -most), most


def _fits_number(
    name: str, kind: type, dtype: np.dtype, named: Callable[[object], str]
) -> str | None:
    """Return a test that passes any kind of number that fits, as programs mix those freely."""
    low, high = _exact_range(dtype)
    tests = {_WHOLE: f" and {low} <= int({name}) <= {high}", _BOOLS: ""}
    if dtype == np.float64:
        tests[_REAL] = ""
    elif dtype == np.float32:
        tests[_REAL] = f" and (not abs({name}) > {LARGEST_FLOAT32!r} or abs({name}) == 1e999)"
    elif dtype.kind == "f":
        tests[frozenset({dtype.type})] = ""
    if not any(kind in kinds for kinds in tests):
        return None
    likely = sorted(tests, key=lambda kinds: (kind not in kinds, len(kinds)))
    return " or ".join(f"type({name}) in {named(kinds)}{tests[kinds]}" for kinds in likely)


def _fits_array(
    name: str, given: np.dtype, dtype: np.dtype, named: Callable[[object], str]
) -> str | None:
    """Return a test that no value changes in the cast, but for the rounding of a float64."""
    if given.kind in "iub" and dtype.kind in "iubf":
        (least, most), (low, high) = _exact_range(given), _exact_range(dtype)
        if low <= least and most <= high:
            return _ALWAYS
        return f"{named(_is_within)}({name}, {low}, {high})"
    if given.kind in "fc" and np.can_cast(given, dtype, "safe"):
        return _ALWAYS
    if given == np.float64 and dtype == np.float32:
        return f"{named(_is_single)}({name})"
    return None


def _is_within(array: np.ndarray, low: int, high: int) -> bool:
    ends = array.ravel().tolist() if array.size < 64 else [int(array.min()), int(array.max())]
    return not ends or (low <= min(ends) and max(ends) <= high)


def _is_single(array: np.ndarray) -> bool:
    """Tell whether no finite float64 overflows a float32. The first test is the cheap one."""
    if np.vdot(array, array) < LARGEST_FLOAT32**2:
        return True
    return not ((abs(array) > LARGEST_FLOAT32) & np.isfinite(array)).any()
