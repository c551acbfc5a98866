"""What goes wrong with checkpoints."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tensorreplay.errors import CapacityError, plain


class CheckpointError(RuntimeError, ValueError):
    """A checkpoint is damaged, does not fit the buffer, or needs something that was not given.

    >>> ReplayBuffer().load_state_dict({})
    Traceback (most recent call last):
    tensorreplay.checkpoint.errors.CheckpointError: the state dict is not from tensorreplay...
    """

    def __str__(self) -> str:
        return "\n".join(map(plain, super().__str__().split("\n")))


class MissingFileError(CheckpointError, FileNotFoundError):
    """A checkpoint, or one of its files, is not there."""


def require(condition: Any, problem: str) -> None:
    """Raise a ValueError, for `blaming` to attribute, unless `condition` holds."""
    if not condition:
        raise ValueError(problem)


@contextlib.contextmanager
def blaming(origin: Any) -> Iterator[None]:
    """Report any failure to make sense of untrusted content as a fault of `origin`."""
    try:
        yield
    except (CheckpointError, CapacityError, OSError):
        raise
    except Exception as error:
        detail = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise CheckpointError(f"{origin} cannot be loaded: {detail[:500]}") from error
