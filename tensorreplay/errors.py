"""The errors that tensorreplay raises, and the limits behind `LimitError`."""

import contextlib
import errno
import inspect
import warnings
from collections.abc import Iterator

_ULIMIT = "ulimit -n"
_PASSING = ("tensorreplay", "contextlib", "torch")
MAX_DEPTH = 32
MAX_LEAVES = 4096
MAX_ROWS = 2**40


class SchemaError(RuntimeError):
    """A write does not fit the keys, shapes or dtypes that the storage holds.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(4))
    >>> rb.add(TensorDict(x=torch.zeros(2)))
    0
    >>> rb.add(TensorDict(x=torch.zeros(3)))
    Traceback (most recent call last):
    tensorreplay.errors.SchemaError: key 'x': expected shape [2], got [3]
    """


class PriorityError(ValueError, RuntimeError):
    """Priorities are not one finite, non-negative number for each row.

    >>> rb = PrioritizedReplayBuffer(alpha=1, beta=1)
    >>> rb.update_priority(rb.add(torch.zeros(2)), -1.0)
    Traceback (most recent call last):
    tensorreplay.errors.PriorityError: a priority must be finite and not negative, got -1.0
    """


class CapacityError(RuntimeError, MemoryError):
    """Memory or disk cannot hold a storage's capacity.

    >>> ReplayBuffer(storage=LazyTensorStorage(2**40)).add(torch.zeros(1024))
    Traceback (most recent call last):
    tensorreplay.errors.CapacityError: ... bytes are needed in RAM, but only ... are free...
    """


class LimitError(ValueError):
    """An input is past one of the documented limits.

    >>> LazyTensorStorage(2**41)
    Traceback (most recent call last):
    tensorreplay.errors.LimitError: max_size is 2199023255552, past the limit of 2^40 rows
    """


def plain(text: object) -> str:
    """Return text with each control or invisible character spelled as its escape.

    Keys and file names come from other people's files, and must not act on a terminal.
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however deep in the library this is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSING:
        frame, level = frame.f_back, level + 1
    warnings.warn(plain(message), category, stacklevel=level)


@contextlib.contextmanager
def explaining_descriptors() -> Iterator[None]:
    """Say what to do about running out of file descriptors. The error stays an OSError."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE) or _ULIMIT in str(error):
            raise
        reason = f"Too many open files. Raise the limit, as with `{_ULIMIT} 65536`, or close some"
        raise OSError(error.errno, reason, error.filename) from None


class UnshareableError(TypeError):
    """Memory that processes share cannot hold this."""
