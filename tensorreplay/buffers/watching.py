"""What a buffer notes of its draws, and the figures that `stats` and `diagnostics` show."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorreplay.indexes.draws import DrawCounts
from tensorreplay.indexes.episodes import flat_slots
from tensorreplay.journal import CLOCK, CURSOR, LENGTH
from tensorreplay.samplers import Sampler
from tensorreplay.samplers.base import traits_of
from tensorreplay.storages import Storage

RECENT = 32
"""How many of a process's latest draws the ages are those of."""

_QUANTILES = {"min": 0.0, "p10": 0.1, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


class Watch:
    """Keeps each draw's index as it is, so that ages cost nothing until they are asked for."""

    def __init__(self, storage: Storage, counts: DrawCounts | None) -> None:
        self.storage, self.counts = storage, counts
        self._recent: collections.deque[tuple[Any, int, int, int]] = collections.deque(
            maxlen=RECENT
        )

    def see(self, index: Any) -> None:
        """Note the rows of a batch. To count them, the caller holds the lock."""
        header = self.storage.journal.header
        self._recent.append((index, header[CURSOR], header[LENGTH], header[CLOCK]))
        if self.counts is not None:
            self.counts.add(self._slots(index))

    def _slots(self, index: Any) -> np.ndarray:
        return index if type(index) is np.ndarray else flat_slots(self.storage, index)

    def ticks_of(self, slots: np.ndarray, origin: np.ndarray) -> list[int]:
        """Return the ticks at which a sample may have been drawn. -1 stands for long ago.

        It is known by `origin`, if that lies in a draw's own index, or else by all its `slots`.
        """
        draws = [(self._slots(index), tick) for index, _, _, tick in list(self._recent)]
        own = next((drawn for drawn, _ in draws if np.may_share_memory(drawn, origin)), None)
        wanted, ticks = slots if own is None else own, []
        for first in range(len(draws)):  # An ensemble may draw from a member several times.
            at = 0
            for last, (drawn, _) in enumerate(draws[first:], first):
                if not np.array_equal(drawn, wanted[at : (at := at + len(drawn))]):
                    break
                if at == len(wanted):
                    ticks += [draws[first][1], draws[last][1]]
                    break
        return ticks + [-1] * bool(ticks and own is None and len(draws) == RECENT)

    def ages(self, in_ring: bool) -> np.ndarray:
        """Return how many stored rows were newer than each of the rows that were drawn lately."""
        storage, found = self.storage, [np.zeros(0, np.int64)]
        width, stamps = storage.grid.width, storage.journal.stamps[: storage.journal.header[LENGTH]]
        ranked = None if in_ring else np.sort(stamps)
        for index, cursor, length, _ in list(self._recent) if len(stamps) else ():
            slots = self._slots(index)
            if ranked is None:
                found.append((cursor - width - slots // width * width) % max(1, length))
            else:
                found.append(
                    len(ranked) - ranked.searchsorted(stamps.take(slots, mode="wrap"), "right")
                )
        return np.concatenate(found)


class Tallies(NamedTuple):
    """What `stats` shows, under TorchRL's names."""

    size: int = 0
    storage_size: int = 0
    sampleable_size: int = 0
    write_count: int = 0
    sample_calls: int = 0
    samples_returned: int = 0
    prefetch_queue_size: int = 0

    def flat(self, capacity: int | None, initialized: bool) -> dict[str, int | float | bool]:
        """Return them with the capacity, if that is known."""
        found = {**self._asdict(), "initialized": initialized}
        if capacity is not None:
            found.update(capacity=capacity, utilization=self.storage_size / capacity)
        return found


class Figures(NamedTuple):
    """What is known of one buffer or of several. Arrays are of the rows that may be drawn."""

    size: int
    stored: int
    written: int
    sampled: int
    ages: np.ndarray
    draws: np.ndarray | None
    priorities: np.ndarray | None
    effective_size: float | None

    @classmethod
    def of(
        cls, watch: Watch, sampler: Sampler, in_ring: bool, written: int, sampled: int
    ) -> Figures:
        """Look at one buffer, whose lock is held."""
        storage, index = watch.storage, sampler.priority_index
        drawable, size = sampler.drawable(storage), sampler.drawable_count(storage)
        rows = slice(None) if drawable is None else drawable.slots()
        draws = None if watch.counts is None else watch.counts.counts()[rows].copy()
        priorities, effective = None, float(size) if traits_of(sampler).shuffles else None
        if index is not None:
            priorities = index.values().numpy(force=True)[rows]
            masses = index.masses_of(priorities)
            masses /= masses.max(initial=0) or 1
            effective = float(masses.sum() ** 2 / ((masses**2).sum() or 1))
        written, ages = max(written, len(storage)), watch.ages(in_ring)
        return cls(size, len(storage), written, sampled, ages, draws, priorities, effective)

    @classmethod
    def mixed(cls, parts: Sequence[Figures], shares: Sequence[float], sampled: int) -> Figures:
        """Put the figures of an ensemble's members together."""

        def joined(arrays: list[np.ndarray | None]) -> np.ndarray | None:
            known = [array for array in arrays if array is not None]
            return np.concatenate(known) if known else None

        drawn = [(share, each.effective_size) for share, each in zip(shares, parts, strict=True)]
        overlaps = [share**2 / size if size else None for share, size in drawn if share]
        known = [overlap for overlap in overlaps if overlap is not None]
        return cls(
            sum(each.size for each in parts),
            sum(each.stored for each in parts),
            sum(each.written for each in parts),
            sampled,
            np.concatenate([each.ages for each in parts]),
            joined([each.draws for each in parts]),
            joined([each.priorities for each in parts]),
            float(1 / sum(known)) if known and len(known) == len(overlaps) else None,
        )

    def flat(self) -> dict[str, int | float]:
        """Return them as numbers, leaving out those that have no value."""
        found: dict[str, int | float] = {
            "size": self.size,
            "storage_size": self.stored,
            "rows_written": self.written,
            "rows_sampled": self.sampled,
        }
        if self.written:
            found["replay_ratio"] = self.sampled / self.written
        if self.effective_size is not None:
            found["effective_sample_size"] = self.effective_size
        spreads = {"age": self.ages, "draws": self.draws, "priority": self.priorities}
        for name, values in spreads.items():
            if values is not None and len(values):
                found[f"{name}/mean"] = float(values.mean())
                quantiles = np.quantile(values, list(_QUANTILES.values())).tolist()
                found |= {f"{name}/{at}": q for at, q in zip(_QUANTILES, quantiles, strict=True)}
        if self.draws is not None and len(self.draws):
            found["never_drawn"] = float((self.draws == 0).mean())
        return found
