"""Load rows into a storage of another capacity or kind, by writing the newest ones anew."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorreplay import interrupts
from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checkpoint.sources import PIECE
from tensorreplay.journal import CURSOR

Spans = list[tuple[int, int]]
"""The starts and stops of runs of saved slots, in the order of their new slots."""


def newest(saved: Any, target: Any, ring: bool, writer: Any = None) -> Spans:
    """Return the slots of the newest rows of `saved` that fit `target`, oldest first.

    Without a `ring`, a writer chose the slots, and their stamps tell the rows' ages.
    If the target's `writer` ranks the rows, that decides in place of age which rows stay.
    """
    if saved.ndim != target.ndim:
        raise CheckpointError(
            f"the checkpoint's storage has ndim={saved.ndim}, and this one ndim={target.ndim}"
        )
    width, length = saved.grid.width, len(saved)
    count = min(length, -(-target.max_size // width) * width)
    ranks = writer.rank_saved(saved) if count < length and writer is not None else None
    if (ranks is not None or not ring) and width == 1 and count:
        stamps = saved.journal.stamps[:length]
        slots = np.argsort(stamps if ranks is None else ranks, kind="stable")[-count:]
        slots = slots[np.argsort(stamps[slots], kind="stable")]
        runs = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
        return [(int(run[0]), int(run[-1]) + 1) for run in runs]
    end = saved.journal.header[CURSOR]
    spans = [(end - count + length, length), (0, end)] if count > end else [(end - count, end)]
    return [(start, stop) for start, stop in spans if start < stop]


def move_rows(saved: Any, target: Any, spans: Spans) -> None:
    """Append rows of `saved` to `target`, a few at a time."""
    width = saved.grid.width
    size = sum(spec.nbytes // max(1, spec.shape[0]) for spec in saved._arena.specs.values())
    step = max(1, min(1 << 16, PIECE // max(1, size * width)))
    for start, stop in spans:
        for first in range(start // width, stop // width, step):
            interrupts.poll()
            target.append_rows(saved.get(slice(first, min(first + step, stop // width))), True)
