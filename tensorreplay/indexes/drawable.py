"""Which stored rows may be drawn: those that are not removed, and that a subset has chosen."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Part, Role
from tensorreplay.indexes.base import Index
from tensorreplay.journal import LENGTH, REMOVED
from tensorreplay.kernels import drawable_kernels
from tensorreplay.kernels.drawable import counted
from tensorreplay.kernels.episodes.table import BLOCK
from tensorreplay.storages import Storage


class Drawable(Index):
    """The rows that are not removed. A subclass narrows them, or those of the subset `within`.

    A row's flag only changes along with an entry in the journal, so other indexes see that too.
    """

    _caches: ClassVar[tuple[str, ...]] = ("flags", "_counts", "tables")

    def __init__(self, within: Drawable | None = None) -> None:
        self.within = within
        super().__init__()

    def _bind(self) -> None:
        super()._bind()
        self.flags = self._array("flags", np.bool_)
        """By slot."""
        self._counts = (
            self._arena.array("counts") if "counts" in self._arena else np.zeros(1, np.int64)
        )
        self.tables: dict[object, Index] = {}
        """Indexes of these rows that this process's readers share, by what defines each."""

    def _parts(self) -> dict[str, Part]:
        return {} if self.within is None else {"within": self.within}

    def _restored(self) -> None:
        self.tables = {}
        self.storage.journal.edit_all()

    @property
    def lineage(self) -> str:
        """What tells this subset from others in the name of a mark, in any run."""
        return "" if self.within is None else self.within.lineage

    def follow(self, storage: Storage) -> None:
        if self.within is not None:
            self.within.follow(storage)
        super().follow(storage)

    def count(self) -> int:
        """Return how many rows may be drawn."""
        self.catch_up()
        return self._counts.item(0)

    def slots(self) -> np.ndarray:
        """Return their slots, in ascending order."""
        self.catch_up()
        return np.flatnonzero(self.flags)

    def draw(self, seed: int, count: int) -> np.ndarray:
        """Return `count` of them with replacement, once `count()` has said that there are any."""
        slots, length = np.empty(count, np.int64), self.storage.journal.header[LENGTH]
        drawable_kernels().draw(self.flags, self._counts, length, seed, slots)
        return slots

    def _candidates(self, slots: np.ndarray) -> np.ndarray:
        """Tell which of some stored rows this index has to choose among."""
        if self.within is not None:
            self.within.catch_up()
            return self.within.flags[slots]
        removed = self.storage.journal.removed
        return np.ones(len(slots), np.bool_) if removed is None else removed[slots] == 0

    def _verdicts(self, slots: np.ndarray) -> np.ndarray:
        """Tell which of some stored rows, that may have changed, can be drawn."""
        return self._candidates(slots)

    def apply(self, entries: np.ndarray) -> bool:
        if len(self.flags) < self.storage.journal.size:
            return False
        for slots in self._changed(entries):
            drawable_kernels().put(self.flags, self._counts, slots, self._verdicts(slots))
        return True

    def rebuild(self) -> None:
        blocks = -(-self.storage.journal.size // BLOCK)
        if len(self.flags) != blocks * BLOCK:
            flags = ArraySpec((blocks * BLOCK,), torch.bool, Role.DERIVED)
            counts = ArraySpec((blocks + 1,), torch.int64, Role.DERIVED)
            self._arena.allocate({"flags": flags, "counts": counts})
            self._bind()
        for slots in self._changed(None):
            self.flags[slots] = self._verdicts(slots)
        unused = self.flags[self.storage.journal.header[LENGTH] :]
        unused[unused.nonzero()] = False  # Which leaves the pages of a large capacity untouched.
        self._counts[:] = counted(self.flags)

    def check(self) -> None:
        stored = np.arange(self.storage.journal.header[LENGTH])
        assert np.array_equal(self.slots(), stored[self._verdicts(stored)])
        assert np.array_equal(self._counts, counted(self.flags))


def is_restricted(storage: Storage, subset: Drawable | None) -> bool:
    """Tell, without the lock, whether any row may be barred."""
    return subset is not None or storage.journal.removed is not None


def drawable_of(storage: Storage, subset: Drawable | None) -> Drawable | None:
    """Return the rows that a buffer may draw, caught up, or None if nothing bars any."""
    if subset is None:
        journal = storage.journal
        if journal.removed is None:
            return None
        if REMOVED not in journal.derived:
            journal.derived[REMOVED] = Drawable()
            journal.derived[REMOVED].follow(storage)
        subset = journal.derived[REMOVED]
    subset.catch_up()
    return subset


class Sifted(Index):
    """An index that leaves out the rows that may not be drawn."""

    subset: Drawable | None = None

    def narrow(self, subset: Drawable | None) -> None:
        """Go by this subset from now on. It follows a storage already."""
        if subset is not self.subset:
            self.subset = subset
            if self.seen[0] >= 0:
                self._after_load(True)

    def allowed(self) -> np.ndarray | None:
        drawable = drawable_of(self.storage, self.subset)
        return None if drawable is None else drawable.flags

    def _after_load(self, exact: bool) -> None:
        """The state may come from a buffer that could draw other rows, so all are sifted again."""
        if not self.awaits_rows and is_restricted(self.storage, self.subset):
            self.storage.journal.edit_all()
