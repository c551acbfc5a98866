"""How importers and exporters report trouble."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorreplay import errors


class DatasetError(ValueError):
    """A dataset is damaged, or cannot be read without an option that the message names.

    >>> import_dataset({"observations": torch.zeros(3), "rewards": torch.zeros(3)})
    Traceback (most recent call last):
    tensorreplay.datasets.errors.DatasetError: no array is named as the action...
    """

    def __str__(self) -> str:
        return errors.plain(super().__str__())


class DatasetWarning(UserWarning):
    """An import left something out or chose a reading. The message names the option for it.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", DatasetWarning)
    ...     import_dataset(dict.fromkeys(["obs", "action", "reward", "dones"], torch.ones(3)))
    Traceback (most recent call last):
    tensorreplay.datasets.errors.DatasetWarning: 'dones' does not tell terminations from...
    """


def warn(message: str) -> None:
    """Issue a `DatasetWarning` at the user's own line."""
    errors.warn(message, DatasetWarning)


@contextlib.contextmanager
def blaming(origin: object) -> Iterator[None]:
    """Report a failure to parse `origin` as its damage. Parsers raise errors of every kind."""
    try:
        yield
    except (DatasetError, ImportError, MemoryError, PermissionError, Warning):
        raise
    except Exception as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        # A traceback would print the cause's own message unescaped.
        cause = error if str(error).isprintable() else None
        detail = " ".join(detail[:500].splitlines())
        raise DatasetError(f"{origin} is damaged or unreadable: {detail}") from cause


def has_gaps(value: object) -> bool:
    """Tell whether an array, or a list of rows, has masked or null values, which NumPy fills in."""
    if isinstance(value, (list, tuple)):
        return any(has_gaps(row) for row in value if not isinstance(row, (int, float, str)))
    if isinstance(value, np.ma.MaskedArray):
        return bool(np.ascontiguousarray(np.ma.getmask(value)).view(bool).any())
    return bool(getattr(value, "null_count", 0))


def optional_module(name: str, purpose: str, extra: str) -> Any:
    """Import a package that only some formats need."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {name}: pip install 'tensorreplay[{extra}]'") from error
