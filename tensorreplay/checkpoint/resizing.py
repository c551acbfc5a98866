"""Move a storage's rows into another capacity, in the way that a load does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorreplay import interrupts
from tensorreplay.arena import Part, Role
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.checkpoint import arenas, journal
from tensorreplay.checkpoint.capture import standing_still
from tensorreplay.checkpoint.frozen import wait_for_saves
from tensorreplay.checkpoint.sources import Held
from tensorreplay.journal import APPENDED


class _Several(Part):
    def __init__(self, parts: Sequence[Part]) -> None:
        self._each = parts

    def _parts(self) -> dict[str, Part]:
        return {str(number): part for number, part in enumerate(self._each)}


def resize(storage: Any, buffers: Sequence[Part], size: int, ring: bool, writer: Any) -> None:
    """Keep the newest rows that fit, with what `buffers` know of them. All of that, or nothing."""
    backup, root = arenas.Backup(), _Several(buffers)
    with interrupts.deferred, for_keeps():
        wait_for_saves(list(root._walk()))
        with standing_still(root) as parts:
            wait_for_saves(parts)
            storage.begin_write()
            if storage.is_shared and not len(storage):
                raise RuntimeError(
                    "other processes learn the capacity from the rows: write one first"
                )
            indexes = [part for _, part in parts if journal.is_index(part)]
            for index in indexes:
                arenas.prepare(index)
            known, old = [_state_of(index) for index in indexes], storage.hand_over()
            try:
                for index in indexes:
                    arenas.start_afresh(backup, index)
                spans = _move(backup, old, storage, size, ring, writer)
                for index, saved in zip(indexes, known, strict=True):
                    arenas.carry(backup, index, saved, spans)
            except BaseException:
                with interrupts.atomic:
                    backup.roll_back()
                    for _, part in parts:
                        part._bind()
                    storage._restored()
                raise
            with interrupts.atomic:
                backup.finish()
                for _, part in parts:
                    if part is not storage:
                        part._restored()
                for _, part in parts:
                    part._after_load(exact=False)


def _state_of(index: Any) -> arenas.Saved:
    arena = index._arena.lent()
    kept = (name for name, spec in arena.specs.items() if spec.role is not Role.DERIVED)
    return {n: (arena.specs[n], Held(arena.arrays[n])) for n in kept if n != arenas.SEEN}


def _move(
    backup: arenas.Backup, old: Any, storage: Any, size: int, ring: bool, writer: Any
) -> arenas.Spans:
    backup.reset(storage, journal.settings_in(storage._arena.notes))
    storage.lay_out_for(size)
    spans = arenas.newest(old, storage, ring, writer)
    arenas.move_rows(old, storage, spans)
    # No new generation may equal that of a sample from before, even in a slot that an earlier
    # resize took away. No more slots were ever used than rows were appended.
    used, new = journal.extents(old)[1], storage.journal
    reach = min(storage.max_size, max(used, new.header[APPENDED])) if new.size else 0
    new.reserve(reach, storage.max_size)
    new.writes[:reach] += 1 + np.max(old.journal.writes[:used], initial=0)
    return spans
