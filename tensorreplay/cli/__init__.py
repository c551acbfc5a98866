"""The `tensorreplay` command."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence

from tensorreplay.cli.arguments import UsageError, parser
from tensorreplay.cli.text import in_flags, one_line
from tensorreplay.datasets import DatasetWarning

FAILED, MISUSED, INTERRUPTED = 1, 2, 130
_EXPECTED = (OSError, ValueError, RuntimeError, ImportError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure prints one line, and nothing else."""
    try:
        options = parser().parse_args(argv)
    except UsageError as error:
        return _fail(str(error), MISUSED)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DatasetWarning)
            output = options.run(options)
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            print(f"tensorreplay: warning: {one_line(in_flags(message))}", file=sys.stderr)
        encoding = sys.stdout.encoding or "utf-8"
        print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:  # Keeps Python from complaining as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Exception as error:
        if options.traceback:
            raise
        named = isinstance(error, _EXPECTED) and str(error)
        return _fail(in_flags(named or f"{type(error).__name__}: {error}"), FAILED)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"tensorreplay: error: {one_line(message)}", file=sys.stderr)
    return status
