"""How importers and exporters report trouble."""

from __future__ import annotations

import importlib
import inspect
import warnings
from typing import Any

_PASSING = ("tensorreplay", "contextlib")


class DatasetError(ValueError):
    """A dataset is damaged, or cannot be read without an option that the message names.

    >>> import_dataset({"observations": torch.zeros(3), "rewards": torch.zeros(3)})
    Traceback (most recent call last):
    tensorreplay.datasets.errors.DatasetError: no array is named as the action...
    """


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
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSING:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DatasetWarning, stacklevel=level)


def optional_module(name: str, purpose: str, extra: str = "datasets") -> Any:
    """Import a package that only some formats need."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {name}: pip install 'tensorreplay[{extra}]'") from error
