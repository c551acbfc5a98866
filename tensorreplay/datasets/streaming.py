"""Work on any number of rows in pieces of a bounded size, and show how far it has come."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

CHUNK_BYTES = 16 << 20
CHUNK_ROWS = 1 << 17
OBJECT_BYTES = 4096
"""What one string or other object takes while it passes through a TensorDict."""


def spans(start: int, stop: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Cut a run of rows into pieces of about `CHUNK_BYTES`."""
    step = min(max(CHUNK_BYTES // max(row_bytes, 1), 1), CHUNK_ROWS)
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def progress_bar(total: int, task: str, progress: bool | None, unit: str = "row") -> Any:
    """Return a bar on stderr. With `progress=None`, only a terminal shows it."""
    from tqdm.auto import tqdm

    hidden = None if progress is None else not progress
    return tqdm(total=total, desc=task, unit=unit, unit_scale=True, disable=hidden)
