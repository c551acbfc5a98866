"""Checks of the arguments that many constructors share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorreplay.errors import MAX_ROWS, LimitError

Count = int | float | np.integer
"""A whole number, as `positive_int` takes it."""


def positive_int(name: str, value: Any) -> int:
    """Return `value` as an int of at least 1. Whole floats such as 1e6 count."""
    try:
        whole = not isinstance(value, (bool, str)) and int(value) == value
    except (TypeError, ValueError, OverflowError, RuntimeError):
        whole = False
    if not whole:
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value!r}")
    return int(value)


def row_count(name: str, value: Any) -> int:
    """Return `value` as a capacity within the limit on rows."""
    count = positive_int(name, value)
    if count > MAX_ROWS:
        raise LimitError(f"{name} is {count}, past the limit of 2^40 rows")
    return count


def non_negative(name: str, value: Any) -> float:
    """Return `value` as a finite float of at least 0."""
    number = float(value)
    if not (math.isfinite(number) and number >= 0):
        raise ValueError(f"{name} must be greater or equal to 0, and finite, got {value!r}")
    return number


def is_ours(kind: type) -> bool:
    """Tell whether tensorreplay defines this class."""
    return kind.__module__.partition(".")[0] == "tensorreplay"


def is_overridden(part: object, *methods: str) -> bool:
    """Tell whether a user's class supplies one of these methods, or one that wraps a user's object.

    Fast paths skip public methods, so they are only taken where this is false.
    """
    if is_ours(type(part)) and not hasattr(type(part), "_wraps_foreign"):
        return False
    for method in methods:
        owner = next((cls for cls in type(part).__mro__ if method in vars(cls)), None)
        if owner is not None and (not is_ours(owner) or "_wraps_foreign" in vars(owner)):
            return True
    return False
