"""End the unfinished episodes of a storage, by a mark on the newest rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorreplay import interrupts
from tensorreplay.arena.locks import Held
from tensorreplay.indexes.boundaries import has_streams, one_per_row
from tensorreplay.journal import ENDS_ALL, ENDS_OWN, LENGTH
from tensorreplay.schema import show_key
from tensorreplay.storages import Storage, indexing
from tensorreplay.storages.labels import ENV_IDS

_FIRST_PIECE, _LARGEST_PIECE = 256, 1 << 18


def end_episodes(storages: Sequence[Storage], env_ids: Any = None, lenient: bool = False) -> None:
    """End them in each storage, or in none.

    With `lenient`, and in an ensemble, a storage need not have all of the environments.
    """
    wanted = None if env_ids is None else checked_ids(env_ids)
    lenient = lenient or any(storage.member_storages for storage in storages)
    with Held(storages):
        found = [(each, *_newest(each, wanted, lenient)) for each in _with_rows(storages)]
        with interrupts.atomic:
            for storage, slots, how in found:
                storage.journal.end(slots, how)


def _with_rows(storages: Iterable[Storage]) -> list[Storage]:
    found: list[Storage] = []
    for storage in storages:
        if storage.member_storages:
            found += _with_rows(storage.member_storages)
        elif storage.journal.header[LENGTH]:
            found.append(storage)
    return found


def checked_ids(env_ids: Any) -> np.ndarray:
    """Return the distinct environments that a number, several or a mask names."""
    ids = indexing.as_array(list(env_ids) if isinstance(env_ids, set | tuple | range) else env_ids)
    if ids.size and ids.dtype.kind not in "iub":
        raise TypeError(f"env_ids must be integers or a mask, got {env_ids!r}")
    return np.flatnonzero(ids) if ids.dtype.kind == "b" else np.unique(ids).astype(np.int64)


def _newest(storage: Storage, wanted: np.ndarray | None, lenient: bool) -> tuple[np.ndarray, int]:
    """Return the last row of each lane or environment, and the mark to put on it."""
    rows, width = storage.journal.header[LENGTH], storage.grid.width
    end = storage.oldest_slot() or rows
    if wanted is None:
        return np.arange(end - width, end), ENDS_ALL
    if has_streams(storage):
        return _last_rows(storage, wanted, end, rows), ENDS_OWN
    inside = (wanted >= 0) & (wanted < width)
    if len(outside := wanted[~inside]) and not lenient:
        raise IndexError(
            f"there is no environment {outside[0]}: the storage has {width} "
            f"lane{'s' * (width > 1)}, and is not followed by {show_key(ENV_IDS)}"
        )
    return end - width + wanted[inside], ENDS_ALL


def _last_rows(storage: Storage, wanted: np.ndarray, end: int, rows: int) -> np.ndarray:
    """Search back from `end`, only as far as it takes. An id without rows has nothing to end."""
    read, found = one_per_row(storage, ENV_IDS), [np.zeros(0, np.int64)]
    seen, piece = 0, _FIRST_PIECE
    while len(wanted) and seen < rows:
        slots = (end - 1 - np.arange(seen, min(seen + piece, rows))) % rows
        ids = read(slots)
        hits = np.flatnonzero(np.isin(ids, wanted))
        met, first = np.unique(ids[hits], return_index=True)
        found.append(slots[hits[first]])
        wanted = wanted[~np.isin(wanted, met)]
        seen, piece = seen + piece, min(4 * piece, _LARGEST_PIECE)
    return np.concatenate(found)
