"""Vector code for the priority tree, which LLVM fits to the processor."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from tensorreplay.kernels.contract import FAN_OUT
from tensorreplay.kernels.cpu.jit import kernel, primitive

_FLOAT, _BITS = ir.DoubleType(), ir.IntType(FAN_OUT)
_NODE = ir.VectorType(_FLOAT, FAN_OUT)
_STEPS = [1 << power for power in range(FAN_OUT.bit_length() - 1)]
_LOG_TERMS = 2 / np.arange(21.0, 0, -2)
_EXP_TERMS = np.array([1 / math.factorial(order) for order in range(13, -1, -1)])
_LN2 = math.log(2)
_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))
_ROUNDER = 1.5 * 2**52
"""Adding this leaves a float's nearest integer in the low bits."""
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))


def _all(value: float) -> Any:
    return ir.Constant(_NODE, [value] * FAN_OUT)


def _load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _NODE.as_pointer()), align=8)


def _lanes(builder: Any, vector: Any, places: Iterable[int]) -> Any:
    """Pick lanes of `vector`. A negative place gives 0."""
    picks = [place if place >= 0 else FAN_OUT for place in places]
    mask = ir.Constant(ir.VectorType(ir.IntType(32), FAN_OUT), picks)
    return builder.shuffle_vector(vector, _all(0.0), mask)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for step in reversed(_STEPS):
        vector = combine(vector, _lanes(builder, vector, (lane ^ step for lane in range(FAN_OUT))))
    return builder.extract_element(vector, ir.IntType(32)(0))


def _pick(builder: Any, relation: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: builder.select(builder.fcmp_ordered(relation, a, b), a, b)


def _children(address: int) -> list[float]:
    return list((ctypes.c_double * FAN_OUT).from_address(int(address)))


def _reduction(in_python: Callable[[list[float]], float]) -> Any:
    def define(fold: Callable[[Any, Any], Any]) -> Any:
        @primitive(lambda address: in_python(_children(address)))
        def reduce(typing: Any, address: Any) -> Any:
            def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                return fold(builder, _load(builder, args[0]))

            return types.float64(types.int64), build

        return reduce

    return define


def _sum_in_python(children: list[float]) -> float:
    """Add in the order of `_fold`, so as to round alike."""
    for step in reversed(_STEPS):
        children = list(map(operator.add, children[:step], children[step:]))
    return children[0]


@_reduction(_sum_in_python)
def total(builder: Any, children: Any) -> Any:
    """The sum of the children at an address."""
    return _fold(builder, children, builder.fadd)


@_reduction(max)
def greatest(builder: Any, children: Any) -> Any:
    """The greatest of the children at an address."""
    return _fold(builder, children, _pick(builder, ">"))


@_reduction(lambda children: min((child for child in children if child > 0), default=0.0))
def least_positive(builder: Any, children: Any) -> Any:
    """The least positive one of the children at an address, or 0."""
    positive = builder.fcmp_ordered(">", children, _all(0.0))
    least = _fold(builder, builder.select(positive, children, _all(math.inf)), _pick(builder, "<"))
    return builder.select(builder.fcmp_ordered("<", least, _FLOAT(math.inf)), least, _FLOAT(0.0))


def _descend_in_python(address: int, left: float) -> tuple[int, float]:
    children = _children(address)
    before = [0.0, *children[:-1]]
    for step in _STEPS:
        before = list(map(operator.add, before, [0.0] * step + before))
    reached = (lane for lane in range(FAN_OUT) if left - before[lane] >= 0 and children[lane] > 0)
    child = max(reached, default=0)
    return child, left - before[child]


@primitive(_descend_in_python)
def descend(typing: Any, address: Any, left: Any) -> Any:
    """Return the child that holds the point `left` of a node's mass, and the point within it.

    Rounding never leads to a child without mass: past the end, the last one with any is taken.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        children, zero = _load(builder, args[0]), ir.IntType(32)(0)
        point = _lanes(builder, builder.insert_element(_all(0.0), args[1], zero), [0] * FAN_OUT)
        before = _lanes(builder, children, range(-1, FAN_OUT - 1))
        for step in _STEPS:
            before = builder.fadd(before, _lanes(builder, before, range(-step, FAN_OUT - step)))
        rests = builder.fsub(point, before)
        reached = builder.and_(
            builder.fcmp_ordered(">=", rests, _all(0.0)),
            builder.fcmp_ordered(">", children, _all(0.0)),
        )
        # The first child with mass is always reached, as only zeros come before it.
        bits = builder.zext(builder.or_(builder.bitcast(reached, _BITS), _BITS(1)), ir.IntType(64))
        child = builder.xor(builder.ctlz(bits, ir.IntType(1)(1)), ir.IntType(64)(63))
        found = child, builder.extract_element(rests, child)
        return context.make_tuple(builder, signature.return_type, found)

    return types.Tuple((types.int64, types.float64))(types.int64, types.float64), build


@kernel(rows="count")
def power(out: np.ndarray, bases: np.ndarray, count: int, exponent: float) -> None:
    """Set `out[i] = bases[i] ** exponent`, to 1e-13. A result depends on its own base alone."""
    for entry in range(count):
        bits = np.float64(bases[entry]).view(np.int64)
        shift = (bits - _ROOT_HALF) >> 52
        mantissa = np.int64(bits - (shift << 52)).view(np.float64)
        ratio = (mantissa - 1) / (mantissa + 1)
        series = 0.0
        for order in range(len(_LOG_TERMS)):
            series = series * (ratio * ratio) + _LOG_TERMS[order]
        twos = np.int64(shift + _ROUNDER_BITS).view(np.float64) - _ROUNDER
        log2 = exponent * (twos + ratio * series * (1 / _LN2))
        rounded = np.float64(log2 + _ROUNDER)
        rest, series = (log2 - (rounded - _ROUNDER)) * _LN2, 0.0
        for order in range(len(_EXP_TERMS)):
            series = series * rest + _EXP_TERMS[order]
        out[entry] = series * np.int64((rounded.view(np.int64) + 1023) << 52).view(np.float64)
    for entry in range(count):
        base = bases[entry]
        if exponent == 1 or not (1e-30 < base < 1e30 and abs(exponent) <= 2):
            out[entry] = base if exponent == 1 else base**exponent
