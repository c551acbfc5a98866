"""Subsets that share no episode.

An episode's side follows from the seed and from how many were dealt before it. It is then a mark
on its rows, so the storage carries it through sharing, checkpoints and the loss of its first rows.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tensorreplay import kernels
from tensorreplay.arena import CPU
from tensorreplay.indexes.boundaries import Boundaries, Reader
from tensorreplay.indexes.drawable import Drawable
from tensorreplay.indexes.numbering import EpisodeNumbers
from tensorreplay.journal import CLOCK, ENDED, LENGTH
from tensorreplay.kernels.episodes.table import BEGIN, END, FENCE, NUMBERED
from tensorreplay.storages import Storage, indexing
from tensorreplay.storages.lookup import Lookup

MAX_SIDES, LEAST_FRACTION = 255, 1e-6
_PIECE, _ODD = 1 << 16, 0x2545F4914F6CDD1D

Candidates = Callable[[np.ndarray], np.ndarray]
"""Tells which of some stored slots are to be split."""


def checked_fractions(given: Sequence[float]) -> list[float]:
    """Return the sides' shares of the episodes."""
    try:
        fractions = [float(each) for each in given]
    except (TypeError, ValueError):
        raise TypeError(f"fractions must be a list such as [0.9, 0.1], got {given!r}") from None
    if not 2 <= len(fractions) <= MAX_SIDES:
        raise ValueError(f"a split has 2 to {MAX_SIDES} sides, got {len(fractions)}")
    if not (min(fractions) >= LEAST_FRACTION and math.isclose(sum(fractions), 1, abs_tol=1e-6)):
        raise ValueError(
            f"fractions must sum to 1, and each be at least {LEAST_FRACTION}, got {fractions}"
        )
    return fractions


def dealt(fractions: Sequence[float], seed: int, first: int, count: int) -> np.ndarray:
    """Return the sides of `count` episodes, from the one numbered `first` on.

    They are dealt in shuffled rounds, each just long enough for the smallest side to get one. So
    a few episodes are split as evenly as many, and later ones never move an earlier one.
    """
    size, bounds = math.ceil(1 / min(fractions) - 1e-6), np.cumsum(fractions)[:-1]
    shuffled, sides = kernels.backend_for(CPU).shuffled, [np.zeros(0, np.int64)]
    for turn in range(first // size, -(-(first + count) // size)):
        key = xxh3_64_intdigest(f"{seed} {turn}".encode()) >> 1
        start, end = max(0, first - turn * size), min(size, first + count - turn * size)
        before, after = (np.floor(bounds * size * at + 0.5) for at in (turn, turn + 1))
        places = shuffled(key, size, start, end, CPU).numpy()
        sides.append((after - before).searchsorted(places, "right"))
    return np.concatenate(sides)


class Dealer:
    """Marks each row with 1 + its episode's side. Each process has one for a storage's split."""

    _ended = 0
    """The tally of `end_episodes` that has been taken in."""

    def __init__(
        self, name: str, fractions: Sequence[float], seed: int, boundaries: Boundaries
    ) -> None:
        self._name, self._fractions, self._seed = name, fractions, seed
        self._boundaries, self._reader = boundaries, Lookup[Reader]()
        self._numbers, self._sides = EpisodeNumbers(1), np.zeros(0, np.uint8)
        """`_sides` has the mark of each episode that has been numbered."""
        self._seen, self._next, self._most_open = -1, 0, 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": Lookup()}

    def catch_up(self, storage: Storage, candidates: Candidates, afresh: bool = False) -> None:
        """Mark the new rows, which are found by a scan unless they follow the last ones."""
        journal, numbers = storage.journal, self._numbers
        if self._seen == journal.header[CLOCK] and not afresh:
            return
        seen, self._seen = self._seen, -1
        ended, self._ended = self._ended, journal.tally(ENDED)
        entries = None if afresh or ended != self._ended else journal.since(seen)
        crowded = len(numbers.under_way) > self._most_open or numbers.count > 2 * journal.size
        slots = None if entries is None or crowded else self._following(storage, entries)
        if slots is None:
            self._scan(storage, candidates)
        elif len(slots):
            self._mark(storage, slots, candidates)
        self._seen = journal.header[CLOCK]

    def _following(self, storage: Storage, entries: np.ndarray) -> np.ndarray | None:
        slots = entries[entries >= 0]
        for kept in (slice(None), indexing.last_of_each(slots)):
            run = slots if kept is None else slots[kept]
            whole = not len(run) % storage.grid.width and len(run) <= storage.max_size
            if whole and np.array_equal(run, storage.grid.ring(self._next, len(run))):
                return run
        return None

    def _scan(self, storage: Storage, candidates: Candidates) -> None:
        """Learn the sides that episodes have, in any of their rows, and then deal the others."""
        self._sides = np.zeros(0, np.uint8)
        for known in (None, candidates) if self._name in storage.journal.marks else (candidates,):
            self._numbers = EpisodeNumbers(storage.grid.width)
            for slots in _in_time_order(storage):
                self._mark(storage, slots, known)
        self._most_open = 2 * len(self._numbers.under_way) + _PIECE

    def _mark(self, storage: Storage, slots: np.ndarray, candidates: Candidates | None) -> None:
        journal, name = storage.journal, self._name
        episodes = self._number(storage, slots)
        if len(self._sides) < self._numbers.count:
            self._sides = np.pad(self._sides, (0, self._numbers.count))
        sides, marks = self._sides, journal.mark(name)[slots]
        sides[episodes[marks > 0]] = marks[marks > 0]
        self._next = (int(slots[-1]) + 1) % storage.max_size
        if candidates is not None:
            new = np.unique(episodes[(sides[episodes] == 0) & candidates(slots)])
            if len(new):
                sides[new] = 1 + dealt(self._fractions, self._seed, journal.tally(name), len(new))
            journal.put_mark(name, slots[marks == 0], sides[episodes[marks == 0]], len(new))

    def _number(self, storage: Storage, slots: np.ndarray) -> np.ndarray:
        reader, width = self._reader.get(storage, self._find_keys), storage.grid.width
        ids, bits, labels = reader.read(slots)
        bits = bits if len(bits) else np.zeros(len(slots), np.uint8)
        if len(labels) and reader.mode != NUMBERED:  # A collision only puts two on the same side.
            ids = ids * _ODD + labels
        ends, begins = bits & (END | FENCE) > 0, bits & BEGIN > 0
        fences = np.flatnonzero(bits & FENCE) if len(ids) else np.zeros(0, np.int64)
        found, start = [], 0
        for stop in np.unique([*(fences // width + 1) * width, len(slots)]):
            part = slice(start, start := stop)
            found.append(self._numbers(ids[part] if len(ids) else None, ends[part], begins[part]))
            for lane in np.flatnonzero(bits[stop - width : stop] & FENCE):
                self._numbers.end_lane(int(lane))
        return np.concatenate(found)

    def _find_keys(self, storage: Storage) -> Reader:
        return Reader(self._boundaries.find(storage), storage)


def _in_time_order(storage: Storage) -> Iterator[np.ndarray]:
    length, width = storage.journal.header[LENGTH], storage.grid.width
    step, oldest = -(-_PIECE // width) * width, storage.oldest_slot()
    for start in range(0, length, step):
        yield (oldest + np.arange(start, min(start + step, length))) % length


class Side(Drawable):
    """The rows of the episodes that fell to the side of this `number`."""

    def __init__(
        self,
        number: int,
        fractions: Sequence[float],
        seed: int,
        boundaries: tuple[Any, ...],
        within: Drawable | None = None,
    ) -> None:
        super().__init__(within)
        self._number = operator.index(number)
        self._rule = checked_fractions(fractions), operator.index(seed), Boundaries(*boundaries)
        keys = self._rule[2].id_keys, self._rule[2].end_keys, self._rule[2].both
        described = repr((*self._rule[:2], *keys, super().lineage))
        self._name = f"split {xxh3_64_hexdigest(described.encode())}"
        """Of the mark. Checkpoints hold it, so the way to work it out must stay."""
        self._dealer = Dealer(self._name, *self._rule)
        """Held here too, so that a copy knows the sides of the episodes that are under way."""

    def _unlike(self, saved: Mapping[str, Any]) -> str | None:
        """Another split would validate on episodes that the saved run has trained on."""
        if "fractions" not in saved:
            return None
        theirs, own = (
            f"{list(fractions)} with seed {seed}"
            for fractions, seed in ((saved["fractions"], saved["seed"]), self._rule[:2])
        )
        change = f"the saved run split its episodes as {theirs}, and this one as {own}"
        return None if theirs == own else f"{change}, so episodes would change sides."

    def follow(self, storage: Storage) -> None:
        if self.storage is not None and self.storage is not storage:
            self._dealer = Dealer(self._name, *self._rule)
        super().follow(storage)

    @property
    def lineage(self) -> str:
        return f"{self._name}/{self._number}"

    def _verdicts(self, slots: np.ndarray) -> np.ndarray:
        storage, name, candidates = self.storage, self._name, self._candidates(slots)
        if not len(slots):
            return candidates
        dealer = self._dealer = storage.journal.derived.setdefault(name, self._dealer)
        dealer.catch_up(storage, self._candidates)
        marks = storage.journal.marks[name]
        if not marks[slots[candidates]].all():  # An edit has brought rows into the subset.
            dealer.catch_up(storage, self._candidates, afresh=True)
        return candidates & (marks[slots] == self._number + 1)
