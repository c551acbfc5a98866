"""Episodes as chains of slots, which are cut and joined as rows change.

Each slot names the record of its episode, which holds the first slot, the last and the length.
A cut or a join renames the shorter side, so writing at the ring's cursor costs the same whatever
an episode's length. Record numbers depend on history, and no result depends on them.

This is one file because Numba's cache only notices changes to a kernel's own file.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

Array = np.ndarray
KERNELS = ("update", "recount", "locate", "shift", "select", "draw", "lay_out", "mark_starts")

ADJACENT, ARRIVAL, NUMBERED = range(3)
"""What follows a row: its lane's next slot, its id's next row, or its id's next step number."""
MODE, WIDTH, ROWS, SEAM, OTHER_SEAM, USED, FREE, TIERS, TICK = range(9)
"""Positions in `Table.head`. No episode runs into the slots of a seam's time step."""
FIRST, LAST, SIZE = range(3)
"""Columns of `Table.records`."""
LEAST, EPISODES, WINDOWS = range(3)
"""Columns of `Table.tiers`."""
BLOCK = 64
MAX_TIERS = 8
DONE, REORDERED = -1, -2
"""What `update` returns, unless it is the position of a row whose id and step are taken."""
_PRIME = 2**31 - 1


class Table(NamedTuple):
    """A tier is the set of episodes with at least some length, ordered by lane and last slot."""

    head: Array
    ids: Array
    ends: Array
    steps: Array
    """Empty if `ADJACENT`, like `cells`."""
    cells: Array
    """A hash table: slot + 1 under (id, lane, step), and ~slot for an id's newest row."""
    owner: Array
    """Each slot's record, or 0."""
    records: Array
    tiers: Array
    marks: Array
    """At each episode's last row, one bit for each tier that holds it."""
    counts: Array
    """For each tier, a Fenwick tree over blocks of `marks`."""
    log: Array
    """A ring of the slots whose row or links changed. `TICK` counts its entries."""


# The hash table, which is probed linearly.


def _home(t: Table, name: int, lane: int, step: int) -> int:
    mixed = ((name % _PRIME) * 506952113 + (step % _PRIME) * 668265263 + lane * 40503) % _PRIME
    mixed = (mixed * mixed + mixed * 374761393) % _PRIME
    return mixed * (len(t.cells) // _PRIME + 1) % len(t.cells)


def _probe(t: Table, like: int, step: int, newest: bool) -> int:
    """Return the cell that holds a row with the id and lane of slot `like`, or would."""
    name, width = int(t.ids[like]), t.head[WIDTH]
    cell = _home(t, name, like % width, -1 if newest else step)
    while t.cells[cell]:
        held = np.int64(t.cells[cell])
        slot = ~held if held < 0 else held - 1
        alike = (held < 0) == newest and t.ids[slot] == name and (slot - like) % width == 0
        if alike and (newest or t.steps[slot] == step):
            break
        cell = (cell + 1) % len(t.cells)
    return cell


def _vacate(t: Table, hole: int) -> None:
    size = len(t.cells)
    cell = (hole + 1) % size
    while t.cells[cell]:
        held = np.int64(t.cells[cell])
        slot = ~held if held < 0 else held - 1
        home = _home(t, t.ids[slot], slot % t.head[WIDTH], -1 if held < 0 else t.steps[slot])
        if (cell - home) % size >= (cell - hole) % size:
            t.cells[hole], hole = held, cell
        cell = (cell + 1) % size
    t.cells[hole] = 0


# Moving along a chain.


def _hop(t: Table, slot: int, by: int) -> int:
    """Return the slot `by` steps on, where `by` is at most a lap, or -1 if there is none."""
    near, rows = slot + by * t.head[WIDTH], t.head[ROWS]
    near += rows if near < 0 else -rows if near >= rows else 0
    if t.head[MODE] == ADJACENT:
        return near
    step = t.steps[slot] + by
    if t.owner[near] and t.ids[near] == t.ids[slot] and t.steps[near] == step:
        return near
    return np.int64(t.cells[_probe(t, slot, step, np.bool_(False))]) - 1


def _before(t: Table, slot: int) -> int:
    first = t.records[t.owner[slot], FIRST]
    if t.head[MODE] == ADJACENT:
        return (slot - first + (t.head[ROWS] if slot < first else 0)) // t.head[WIDTH]
    return t.steps[slot] - t.steps[first]


# Changing records.


def _place(t: Table, slot: int) -> int:
    width = t.head[WIDTH]
    return slot if width == 1 else slot % width * (len(t.marks) // width) + slot // width


def _count(t: Table, tier: int, place: int, change: int) -> None:
    node = place // BLOCK + 1
    while node < t.counts.shape[1]:
        t.counts[tier, node] += change
        node += node & -node


def _assign(t: Table, record: int, first: int, last: int, size: int) -> None:
    """Set a record and its tiers. A size of 0 frees it."""
    old, was, place = t.records[record, SIZE], _place(t, t.records[record, LAST]), _place(t, last)
    bits = 0
    for tier in range(t.head[TIERS]):
        least = t.tiers[tier, LEAST]
        left, entered = old >= least, size >= least
        t.tiers[tier, EPISODES] += int(entered) - int(left)
        t.tiers[tier, WINDOWS] += max(size - least + 1, 0) - max(old - least + 1, 0)
        bits |= int(entered) << tier
        if not (left and entered and was // BLOCK == place // BLOCK):
            if left:
                _count(t, tier, was, np.int64(-1))
            if entered:
                _count(t, tier, place, np.int64(1))
    if old:
        t.marks[was] = 0
    if size:
        t.marks[place] = bits
    else:
        first, t.head[FREE] = t.head[FREE], record
    t.records[record, FIRST], t.records[record, LAST], t.records[record, SIZE] = first, last, size


def _rename(t: Table, record: int, first: int, size: int) -> None:
    for step in range(size):
        t.owner[_hop(t, first, step) if step else first] = record


def _open(t: Table, first: int, last: int, size: int) -> None:
    record = t.head[FREE]
    if record:
        t.head[FREE] = t.records[record, FIRST]
    else:
        record = t.head[USED] = t.head[USED] + 1
    _rename(t, record, first, size)
    _assign(t, record, first, last, size)


def _note(t: Table, slot: int) -> None:
    tick, room = t.head[TICK], len(t.log)
    t.log[tick % room], t.head[TICK] = slot, tick + 1


def _cut(t: Table, a: int, b: int) -> None:
    record, left = np.int64(t.owner[a]), _before(t, a) + 1
    first, last = t.records[record, FIRST], t.records[record, LAST]
    right = t.records[record, SIZE] - left
    if left < right:
        _assign(t, record, b, last, right)
        _open(t, first, a, left)
    else:
        _assign(t, record, first, a, left)
        _open(t, b, last, right)


def _join(t: Table, a: int, b: int) -> None:
    kept, gone = np.int64(t.owner[a]), np.int64(t.owner[b])
    first, last = t.records[kept, FIRST], t.records[gone, LAST]
    size = t.records[kept, SIZE] + t.records[gone, SIZE]
    if t.records[kept, SIZE] < t.records[gone, SIZE]:
        kept, gone = gone, kept
    _rename(t, kept, t.records[gone, FIRST], t.records[gone, SIZE])
    _assign(t, gone, first, last, np.int64(0))
    _assign(t, kept, first, last, size)


def _relink(t: Table, slot: int, joining: bool, isolate: bool) -> None:
    """Make the joins, or else the cuts, that the rows on both sides of `slot` call for."""
    for side in range(-1, 2, 2):
        other = _hop(t, slot, side)
        a, b = (other, slot) if side < 0 else (slot, other)
        if other < 0 or not (t.owner[a] and t.owner[b]):
            continue
        wanted = not (isolate or t.ends[a]) and t.ids[a] == t.ids[b]
        if t.head[MODE] == ADJACENT:
            width = t.head[WIDTH]
            wanted &= not (0 <= b - t.head[SEAM] < width or 0 <= b - t.head[OTHER_SEAM] < width)
        if wanted == joining and wanted == (t.records[t.owner[a], LAST] == a):
            if joining:
                _join(t, a, b)
            else:
                _cut(t, a, b)
            _note(t, other)
            _note(t, slot)


def _remove(t: Table, slot: int) -> None:
    _relink(t, slot, np.bool_(False), np.bool_(True))
    _assign(t, np.int64(t.owner[slot]), slot, slot, np.int64(0))
    t.owner[slot] = 0
    _vacate(t, _probe(t, slot, t.steps[slot], np.bool_(False)))
    cell = _probe(t, slot, t.steps[slot], np.bool_(True))
    if t.cells[cell] == ~slot:
        _vacate(t, cell)


def _insert(t: Table, slot: int, step: int) -> bool:
    if t.head[MODE] == ARRIVAL:
        cell = _probe(t, slot, step, np.bool_(True))
        step = t.steps[~t.cells[cell]] + 1 if t.cells[cell] else 0
        t.cells[cell] = ~slot
    t.steps[slot] = step
    cell = _probe(t, slot, step, np.bool_(False))
    if t.cells[cell]:
        return False
    t.cells[cell] = slot + 1
    return True


def update(
    t: Table, slots: Array, ids: Array, ends: Array, steps: Array, fresh: int, seams: Array
) -> int:
    """Take in changed rows, and two new `seams`. The first `fresh` rows are now the newest.

    A negative `fresh` says that the table is being rebuilt, oldest row first.
    """
    mode, width, no = t.head[MODE], t.head[WIDTH], np.bool_(False)
    for entry in range(0 if mode == ADJACENT else len(slots)):
        slot = slots[entry]
        renumbered = t.ids[slot] != ids[entry] or t.steps[slot] != steps[entry]
        if t.owner[slot] and (entry < fresh if mode == ARRIVAL else renumbered):
            _remove(t, slot)
    for entry in range(len(slots)):
        slot = slots[entry]
        if mode == ARRIVAL and 0 <= fresh <= entry and t.ids[slot] != ids[entry]:
            return REORDERED
        t.ids[slot], t.ends[slot] = ids[entry], ends[entry]
        _note(t, slot)
        if not t.owner[slot]:
            if mode != ADJACENT and not _insert(t, slot, steps[entry]):
                return entry
            _open(t, slot, slot, np.int64(1))
            if fresh < 0:  # Joining at once keeps few records in use.
                _relink(t, slot, not no, no)
    if fresh < 0:
        return DONE
    old, other = t.head[SEAM], t.head[OTHER_SEAM]
    t.head[SEAM], t.head[OTHER_SEAM] = seams[0], seams[1]
    for turn in range(2):  # Cuts first, or a join could close the ring.
        joining = turn == 1
        for slot in slots:
            _relink(t, slot, joining, no)
        for lane in range(width if mode == ADJACENT else 0):
            _relink(t, (old if joining else seams[0]) + lane, joining, no)
            _relink(t, (other if joining else seams[1]) + lane, joining, no)
    return DONE


def recount(t: Table, tier: int, least: int) -> None:
    """Make `tier` hold the episodes of at least `least` rows."""
    t.counts[tier] = 0
    t.tiers[tier, LEAST], t.tiers[tier, EPISODES], t.tiers[tier, WINDOWS] = least, 0, 0
    for record in range(1, t.head[USED] + 1):
        size, place = t.records[record, SIZE], _place(t, t.records[record, LAST])
        if size >= least:
            t.marks[place] |= 1 << tier
            t.tiers[tier, EPISODES] += 1
            t.tiers[tier, WINDOWS] += size - least + 1
            _count(t, tier, place, np.int64(1))
        elif size:
            t.marks[place] &= 255 - (1 << tier)


# Reading.


def _check(t: Table, slot: int) -> None:
    if not 0 <= slot < t.head[ROWS]:
        raise IndexError("an index is out of range for the stored rows")


def locate(t: Table, slots: Array, out: Array) -> None:
    """Write how many rows of its episode come before each slot, and how many after."""
    for entry in range(len(slots)):
        slot = slots[entry]
        _check(t, slot)
        out[0, entry] = _before(t, slot)
        out[1, entry] = t.records[t.owner[slot], SIZE] - 1 - out[0, entry]


def shift(t: Table, slots: Array, offsets: Array, out: Array) -> None:
    """Write the slots at each row of `offsets` from each slot, held within its episode."""
    for entry in range(len(slots)):
        slot = slots[entry]
        _check(t, slot)
        before = _before(t, slot)
        after = t.records[t.owner[slot], SIZE] - 1 - before
        for column in range(out.shape[1]):
            out[entry, column] = _hop(t, slot, max(-before, min(offsets[entry, column], after)))


def _select(t: Table, tier: int, ranks: Array, out: Array) -> None:
    nodes, width, top = t.counts.shape[1], t.head[WIDTH], 1
    while top * 2 < nodes:
        top *= 2
    for entry in range(len(ranks)):
        out[0, entry], out[1, entry] = 0, ranks[entry] % t.tiers[tier, EPISODES]
    while top:  # Level by level and without branches, so that cache misses overlap.
        for entry in range(len(ranks)):
            node = out[0, entry] + top
            below = t.counts[tier, min(node, nodes - 1)]
            passed = np.int64((node < nodes) & (below <= out[1, entry]))
            out[0, entry] += top * passed
            out[1, entry] -= below * passed
        top //= 2
    for entry in range(len(ranks)):
        place, rank = out[0, entry] * BLOCK - 1, out[1, entry]
        while rank >= 0:
            place += 1
            rank -= (int(t.marks[place]) >> tier) & 1
        steps = len(t.marks) // width
        out[0, entry] = place if width == 1 else place % steps * width + place // steps
    for entry in range(len(ranks)):
        record = t.owner[out[0, entry]]
        out[0, entry], out[1, entry] = t.records[record, FIRST], t.records[record, SIZE]


def select(t: Table, tier: int, ranks: Array, out: Array) -> None:
    """Write the first slot and the length of the episode at each rank, modulo the tier's size."""
    _select(t, tier, ranks, out)


def draw(
    t: Table,
    tier: int,
    ranks: Array,
    noise: Array,
    length: int,
    early: int,
    least: int,
    runs: Array,
) -> None:
    """Like `select`, but write one slice of each episode, which `noise` chooses.

    A slice may begin `early` steps before its episode, and so late that `least` rows are left.
    """
    _select(t, tier, ranks, runs)
    for entry in range(runs.shape[1]):
        size = runs[1, entry]
        full = min(length, size)
        low = -min(early, full - 1)
        start = low + noise[entry] % (size - min(least, full) + 1 - low)
        runs[0, entry] = _hop(t, runs[0, entry], max(start, 0))
        runs[1, entry] = min(start + full, size) - max(start, 0)


def lay_out(t: Table, runs: Array, padded: int, slots: Array, flags: Array) -> int:
    """Write runs end to end, each padded to `padded` rows with its last. Return the row count.

    `flags` tells which rows are real, which begin a run, and which end one.
    """
    at, width, rows, adjacent = 0, t.head[WIDTH], t.head[ROWS], t.head[MODE] == ADJACENT
    for entry in range(runs.shape[1]):
        slot, size = runs[0, entry], runs[1, entry]
        for step in range(max(size, padded)):
            if 0 < step < size:
                plain = adjacent and slot + width < rows
                slot = slot + width if plain else _hop(t, slot, np.int64(1))
            slots[at] = slot
            flags[0, at], flags[1, at], flags[2, at] = step < size, step == 0, step == size - 1
            at += 1
    return at


def mark_starts(
    t: Table, slots: Array, reach: int, least: int, heads: bool, starts: Array, changed: Array
) -> int:
    """Set `starts` for `slots` and the `reach` rows before each. List those that changed.

    A start has `least` rows left in its episode or, with `heads`, is its episode's first row.
    """
    count = 0
    for slot in slots:
        before = _before(t, slot)
        left = t.records[t.owner[slot], SIZE] - before
        for back in range(min(before, reach) + 1):
            row = _hop(t, slot, -back)
            allowed = left + back >= least or (heads and back == before)
            if starts[row] != allowed:
                starts[row], changed[count] = allowed, row
                count += 1
    return count
