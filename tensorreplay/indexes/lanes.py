"""Episodes of rows on a device, found there from their flags and ids without a wait.

This is the rule of `boundaries.py` once more, for tensors whose shapes do not depend on values.
Steps near a row are found from that row's neighbours in its lane. Slices, and streams that take
turns in a flat storage, need a `Scan` of all rows after each write.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np
import torch

from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.indexes.arrays import Array, DeviceArrays
from tensorreplay.indexes.boundaries import Reader
from tensorreplay.journal import APPENDED, CLOCK, CURSOR, ENDED, ENDS_ALL, LAST, LENGTH
from tensorreplay.kernels.episodes.reading import noise
from tensorreplay.kernels.episodes.table import ADJACENT, ARRIVAL
from tensorreplay.kernels.verdicts import Verdicts
from tensorreplay.schema.transfers import send
from tensorreplay.storages import Storage

MOST_STEPS = 1024
"""How far around a row a view may look, as every step between has to be read."""
MOST_SCANNED = 1 << 22
"""The capacity up to which a scan is taken to cost less than a wait for the host's table."""
Pair = tuple[torch.Tensor, torch.Tensor]


class Lanes:
    """The episodes of one definition in a storage on a device. The caller holds the lock."""

    def __init__(self, storage: Storage, reader: Reader) -> None:
        self.storage, self._reader = storage, reader
        self.xp = DeviceArrays(storage.grid.device)
        self._scan: tuple[tuple[int, ...], Scan] | None = None
        self._marks: tuple[int, torch.Tensor] | None = None
        self._lasting: dict[int, tuple[int, int]] = {}
        """By length: a count of edits, and up to which appended row such a run is sure to last."""
        self._reports = Verdicts()

    @classmethod
    def of(cls, storage: Storage, reader: Reader) -> Lanes | None:
        """Return them, or None if only the host's table can follow these rows."""
        columns, grid = storage.current_columns(), storage.grid
        if columns is None or set(columns.devices.values()) != {grid.device}:
            return None
        streams = reader.mode == ARRIVAL and grid.width == 1 and grid.capacity <= MOST_SCANNED
        return cls(storage, reader) if reader.mode == ADJACENT or streams else None

    def within(self, back: int, ahead: int) -> Nearby | None:
        """Return the episodes as far as so many steps around a row, or None if that is too far."""
        most = self.storage.journal.header[LENGTH] // self.storage.grid.width - 1
        back, ahead = min(back, most), min(ahead, most)
        if back + ahead > MOST_STEPS:
            return None
        if self._reader.mode == ARRIVAL:
            return Nearby((scan := self.scan()).locate, scan.move)
        return Nearby(functools.partial(self._locate, back, ahead), self._move)

    def _move(self, slots: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        moved = torch.add(slots[:, None], steps, alpha=self.storage.grid.width)
        return moved.remainder_(self.storage.journal.header[LENGTH])

    def _locate(self, back: int, ahead: int, slots: torch.Tensor) -> Pair:
        constant = self.xp.asarray
        cuts = self._cuts(self._move(slots, constant(np.arange(-back, ahead + 1))))

        def nearest(side: torch.Tensor, distances: np.ndarray) -> torch.Tensor:
            if not len(distances):
                return constant(0).expand(len(slots))
            return torch.where(side, constant(distances), constant(len(distances))).amin(1)

        before = nearest(cuts[:, :back], np.arange(back)[::-1])
        return before, nearest(cuts[:, back:], np.arange(ahead))

    def _cuts(self, lines: torch.Tensor) -> torch.Tensor:
        """Tell, for lines of slots that follow each other, where the next begins an episode."""
        keys, slots = self._reader.gather(lines), lines.reshape(-1)
        found = [flags[:, :-1] for flags in keys.ends]
        labels = [each for each in (keys.ids, keys.labels) if each is not None]
        if keys.inits is not None:
            found.append(keys.inits[:, 1:])
        if self._reader.reads_marks:
            marks = self._ended()
            found.append(marks.index_select(0, slots).view(lines.shape)[:, :-1] > 0)
            if self._reader.mode == ARRIVAL:  # One mark may end the episodes of all streams.
                fences = marks[: lines.shape[1]].roll(-(oldest := self.storage.oldest_slot()))
                fences = (fences == ENDS_ALL).long()
                labels.append((fences.cumsum(0) - fences).roll(oldest)[lines])
        found += [each[:, :-1] != each[:, 1:] for each in labels]
        if self._reader.mode == ADJACENT:
            width = self.storage.grid.width
            times = lines[:, 1:] if width == 1 else lines[:, 1:] // width
            found += [times == seam // width for seam in set(seams_of(self.storage)[:2])]
        return functools.reduce(operator.or_, found)

    def _ended(self) -> torch.Tensor:
        """Return the marks of `end_episodes`, from a copy that follows the journal."""
        journal, device = self.storage.journal, self.xp.device
        marks, clock = journal.marks[ENDED], journal.header[CLOCK]
        if self._marks is None or (entries := journal.since(self._marks[0])) is None:
            with for_keeps():
                copy = send(marks, device)
        else:
            copy = self._marks[1]
            if len(slots := np.maximum(entries, ~entries)):
                where, values = send(np.stack([slots, marks[slots]]), device)
                copy.index_copy_(0, where, values.to(copy.dtype))
        self._marks = clock, copy
        return copy

    def scan(self) -> Scan:
        """Return the episodes of all rows, as they are now."""
        storage = self.storage
        rows, width = storage.journal.header[LENGTH], storage.grid.width
        seams = seams_of(storage)
        state = storage.journal.header[CLOCK], rows, *seams
        if self._scan is None or self._scan[0] != state:
            self._scan = None  # Which frees its memory for the new one.
            slots = torch.arange(rows, device=self.xp.device)
            oldest = seams[0 if self._reader.mode == ADJACENT else 2]
            order = slots.view(-1, width).roll(-oldest // width, 0).t().reshape(-1)
            if self._reader.mode == ARRIVAL:
                order = order[self._reader.gather_ids(order).argsort(stable=True)]
            places = torch.empty_like(order).index_copy_(0, order, slots)
            self._scan = state, Scan(order, places, self._cuts(order[None])[0], width)
        return self._scan[1]

    def has_run(self, length: int) -> bool:
        """Tell whether an episode has `length` rows, without a wait while the ring moves on.

        The newest such run lasts until it is overwritten or a row is edited. Long before the
        ring gets there, the device is asked for a newer one, and answers in its own time.
        """
        self._reports.collect()
        header, capacity = self.storage.journal.header, self.storage.max_size
        edits, appended = header[CLOCK] - header[APPENDED], header[APPENDED]
        lasting = self._lasting

        def rows_left() -> int:
            then, until = lasting.get(length, (edits, -1))
            return until - appended if then == edits else -1

        def hear(room: np.ndarray) -> None:
            lasting[length] = edits, appended + room.item()

        if length > 1 and rows_left() < capacity // 2:
            scan = self.scan()
            if length not in scan.reported and length <= len(scan.order):
                firsts = scan.order[: len(scan.order) - length + 1]
                room = (firsts - header[CURSOR]) % capacity
                self._reports.post(hear, room.masked_fill_(~scan.fits(length), -1).amax(0, True))
                scan.reported.add(length)
            self._reports.collect(wait=rows_left() < 0)
        return length == 1 or rows_left() >= 0


class Nearby:
    """Answers as `EpisodeIndex` does, for the slots of one batch on a device.

    `locate` may stop counting at the distances that were given to `Lanes.within`.
    """

    def __init__(
        self,
        locate: Callable[[torch.Tensor], Pair],
        move: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    ) -> None:
        self._locate, self._move = locate, move
        self._known: tuple[torch.Tensor, Pair] | None = None

    def locate(self, slots: torch.Tensor) -> Pair:
        """Return how many rows of its episode precede and follow each slot."""
        if self._known is None or self._known[0] is not slots:
            self._known = slots, self._locate(slots)
        return self._known[1]

    def _held(self, slots: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        before, after = self.locate(slots)
        return offsets.clamp(-before[:, None], after[:, None])

    def shift(self, slots: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """Return the slots `offsets` steps away, which are [len(slots), K] or [1, K]."""
        return self._move(slots, self._held(slots, offsets))

    def window(self, slots: torch.Tensor, offsets: torch.Tensor) -> Pair:
        """Return what `shift` does, and where an episode's edge held an offset back."""
        steps = self._held(slots, offsets)
        return self._move(slots, steps), steps != offsets


class Scan:
    """All stored rows, stream after stream and each from its oldest row, numbered by episode."""

    def __init__(
        self, order: torch.Tensor, places: torch.Tensor, cuts: torch.Tensor, width: int
    ) -> None:
        self.order = order
        """The slot at each place."""
        self.reported: set[int] = set()
        """The lengths that `Lanes.has_run` has asked about."""
        self._places, self._width = places, width
        edges = torch.nn.functional.pad(cuts, (1, 1), value=True)
        self._numbers, self._lasts = edges[:-1].cumsum(0, dtype=torch.int32), edges[1:]
        self._counts: tuple[int, torch.Tensor, torch.Tensor] | None = None

    def _edge(self, places: torch.Tensor, right: bool = False) -> torch.Tensor:
        return torch.searchsorted(self._numbers, self._numbers[places], right=right)

    def locate(self, slots: torch.Tensor) -> Pair:
        """Return how many rows of its episode precede and follow each slot."""
        places = self._places[slots]
        return places - self._edge(places), self._edge(places, True) - places - 1

    def move(self, slots: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        """Return the slots at a line of steps from each slot, which stay in its episode."""
        return self.order[self._places[slots][:, None] + steps]

    def fits(self, length: int) -> torch.Tensor:
        """Tell at which places a run of `length` rows begins, less the last, where none can."""
        return self._numbers[: len(self.order) - length + 1] == self._numbers[length - 1 :]

    def _select(self, ranks: torch.Tensor, least: int) -> Pair:
        """Return the first places and lengths of episodes, ranked as by `EpisodeIndex.select`."""
        if self._counts is None or self._counts[0] != least:
            lasts = self._lasts
            if least > 1:
                lasts = lasts & torch.nn.functional.pad(self.fits(least), (least - 1, 0))
            ranked = self._places.view(-1, self._width).t().reshape(-1)
            self._counts = least, ranked, lasts[ranked].cumsum(0)
        _, ranked, counts = self._counts
        last = ranked[torch.searchsorted(counts, ranks % counts[-1], right=True)]
        first = self._edge(last)
        return first, last - first + 1

    def draw(
        self, seed: int, count: int, least: int, length: int, early: int, fewest: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return what the kernels `draw` and `lay_out` make of `seed`, padded to `length`.

        An episode must have `least` rows. Both use the same numbers, and so draw the same slices.
        """
        xp = DeviceArrays(self.order.device)
        positions: Array = np.arange(2 * count, dtype=np.uint64).reshape(count, 2).T
        ranks, starts = send(np.array(noise(seed, positions), np.int64, order="C"), xp.device)
        first, size = self._select(ranks, least)
        steps = xp.arange(length)
        if least == fewest == length and not early:
            first, last = first + starts % (size - (length - 1)), xp.asarray(length - 1)
        else:
            full = size.clamp_max(length)
            low = (1 - full).clamp_min(-early)
            start = low + starts % (size - full.clamp_max(fewest) + 1 - low)
            begin = start.clamp_min(0)
            first, last = first + begin, (size.minimum(start + full) - begin - 1)[:, None]
        flags = [(steps <= last), steps == 0, steps == last]
        slots = self.order[first[:, None] + steps.minimum(last)]
        return slots.view(-1), torch.stack([f.expand(count, length) for f in flags]).view(3, -1)


def seams_of(storage: Storage) -> tuple[int, int, int]:
    """Return the seams at the cursor and after the last write, and the oldest slot."""
    header, width = storage.journal.header, storage.grid.width
    rows, cursor = header[LENGTH], header[CURSOR]
    if rows < storage.max_size:
        return cursor % rows, 0, 0
    return cursor, -(-header[LAST] // width) * width % rows, storage.oldest_slot()
