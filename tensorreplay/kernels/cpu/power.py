"""Raise many numbers to one power, in a loop that LLVM vectorizes. libm's pow is 10x slower."""

from __future__ import annotations

import math

import numpy as np

from tensorreplay.kernels.cpu.jit import kernel

_LOG_TERMS = 2 / np.arange(21.0, 0, -2)
_EXP_TERMS = np.array([1 / math.factorial(order) for order in range(13, -1, -1)])
_LN2 = math.log(2)
_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))
_ROUNDER = 1.5 * 2**52
"""Adding this leaves a float's nearest integer in the low bits."""
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))


@kernel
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
