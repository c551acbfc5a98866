"""Find episodes, places within them, and slices of them."""

from __future__ import annotations

from tensorreplay.kernels.episodes.table import (
    ADJACENT,
    ARRIVAL,
    BLOCK,
    EPISODES,
    FIRST,
    LAST,
    MODE,
    ROWS,
    SIZE,
    WIDTH,
    Array,
    Table,
    as_int,
    hop,
    rows_before,
)

REAL, OPENS, CLOSES = range(3)
"""The lines of the flags that `lay_out` writes."""
_MASK = 2**64 - 1


def noise(seed: int, position: int) -> int:
    """Return 63 random bits: the top of the SplitMix64 number at `position` after `seed`."""
    bits = (seed + (position + 1) * 0x9E3779B97F4A7C15) & _MASK
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK
    return (bits ^ (bits >> 31)) >> 1


def _check(t: Table, slot: int) -> None:
    if not 0 <= slot < t.head[ROWS]:
        raise IndexError("an index is out of range for the stored rows")


def locate(t: Table, slots: Array, out: Array) -> None:
    """Write how many rows of its episode come before each slot, and how many after."""
    for entry in range(len(slots)):
        slot = slots[entry]
        _check(t, slot)
        out[0, entry] = rows_before(t, slot)
        out[1, entry] = t.records[t.owner[slot], SIZE] - 1 - out[0, entry]


def shift(t: Table, slots: Array, offsets: Array, out: Array, held: Array) -> None:
    """Write the slots at `offsets` from each slot, and whether its episode held them back.

    `offsets` has a row for each slot, or one for all.
    """
    width = t.head[WIDTH]
    in_order = t.head[MODE] == ADJACENT or (t.head[MODE] == ARRIVAL and width == 1)
    for entry in range(len(slots)):
        slot, line = slots[entry], min(entry, len(offsets) - 1)
        _check(t, slot)
        before = rows_before(t, slot)
        after = t.records[t.owner[slot], SIZE] - 1 - before
        for column in range(out.shape[1]):
            by = max(-before, min(offsets[line, column], after))
            out[entry, column], held[entry, column] = by, by != offsets[line, column]
        first, last = t.records[t.owner[slot], FIRST], t.records[t.owner[slot], LAST]
        if in_order and last - first == (before + after) * width:  # No other row lies between.
            for column in range(out.shape[1]):
                out[entry, column] = slot + out[entry, column] * width
        else:
            for column in range(out.shape[1]):
                out[entry, column] = hop(t, slot, out[entry, column])


def _select(t: Table, tier: int, out: Array) -> None:
    nodes, width, top = t.counts.shape[1], t.head[WIDTH], 1
    while top * 2 < nodes:
        top *= 2
    for entry in range(out.shape[1]):
        out[0, entry], out[1, entry] = 0, out[0, entry] % t.tiers[tier, EPISODES]
    while top:  # Level by level and without branches, so that cache misses overlap.
        for entry in range(out.shape[1]):
            node = out[0, entry] + top
            below = t.counts[tier, min(node, nodes - 1)]
            passed = as_int((node < nodes) & (below <= out[1, entry]))
            out[0, entry] += top * passed
            out[1, entry] -= below * passed
        top //= 2
    for entry in range(out.shape[1]):
        place, rank = out[0, entry] * BLOCK - 1, out[1, entry]
        while rank >= 0:
            place += 1
            rank -= (int(t.marks[place]) >> tier) & 1
        steps = len(t.marks) // width
        out[0, entry] = place if width == 1 else place % steps * width + place // steps
    for entry in range(out.shape[1]):
        record = t.owner[out[0, entry]]
        out[0, entry], out[1, entry] = t.records[record, FIRST], t.records[record, SIZE]


def select(t: Table, tier: int, runs: Array) -> None:
    """Turn the ranks in `runs[0]`, modulo the tier's size, into [first slots, lengths]."""
    _select(t, tier, runs)


def draw(
    t: Table, tier: int, seed: int, ranked: bool, length: int, early: int, least: int, runs: Array
) -> None:
    """Write a random slice of each of some episodes: those `ranked` in `runs[0]`, or random ones.

    A slice may begin `early` steps before its episode, and so late that `least` rows are left.
    """
    for entry in range(0 if ranked else runs.shape[1]):
        runs[0, entry] = noise(seed, 2 * entry)
    _select(t, tier, runs)
    for entry in range(runs.shape[1]):
        size = runs[1, entry]
        full = min(length, size)
        low = -min(early, full - 1)
        start = low + noise(seed, 2 * entry + 1) % (size - min(least, full) + 1 - low)
        runs[0, entry] = hop(t, runs[0, entry], max(start, 0))
        runs[1, entry] = min(start + full, size) - max(start, 0)


def runs_from(t: Table, slots: Array, length: int, runs: Array) -> None:
    """Write the run of up to `length` rows that begins at each slot."""
    for entry in range(len(slots)):
        slot = slots[entry]
        _check(t, slot)
        left = t.records[t.owner[slot], SIZE] - rows_before(t, slot)
        runs[0, entry], runs[1, entry] = slot, min(left, length)


def lay_out(t: Table, runs: Array, padded: int, slots: Array, flags: Array) -> int:
    """Write runs end to end, each padded to `padded` rows with its last. Return the row count.

    `flags` tells which rows are real, which begin a run, and which end one.
    """
    at, width, rows, adjacent = 0, t.head[WIDTH], t.head[ROWS], t.head[MODE] == ADJACENT
    for entry in range(runs.shape[1]):
        slot, size = runs[0, entry], runs[1, entry]
        if at + max(size, padded) > len(slots):
            raise IndexError("a run is longer than its padding")
        for step in range(max(size, padded)):
            if 0 < step < size:
                plain = adjacent and slot + width < rows
                slot = slot + width if plain else hop(t, slot, as_int(1))
            slots[at] = slot
            flags[REAL, at] = step < size
            flags[OPENS, at], flags[CLOSES, at] = step == 0, step == size - 1
            at += 1
    return at


def read_flag(column: Array, slots: Array, flags: Array, which: int, out: Array) -> None:
    """Copy a flag, False if its `column` is empty, and set it where `flags[which]` is, if any."""
    for entry in range(len(slots)):
        stored = len(column) > 0 and column[slots[entry]]
        out.flat[entry] = stored or (which >= 0 and flags[which, entry])


def mark_starts(
    t: Table, slots: Array, reach: int, least: int, heads: bool, starts: Array, changed: Array
) -> int:
    """Set `starts` for `slots` and the `reach` rows before each. List those that changed.

    A start has `least` rows left in its episode or, with `heads`, is its episode's first row.
    """
    count = 0
    for entry in range(len(slots)):
        slot = slots[entry]
        before = rows_before(t, slot)
        left = t.records[t.owner[slot], SIZE] - before
        for back in range(min(before, reach) + 1):
            row = hop(t, slot, -back)
            if back and entry and row == slots[entry - 1]:
                break  # That one has reached further.
            allowed = left + back >= least or (heads and back == before)
            if starts[row] != allowed:
                starts[row], changed[count] = allowed, row
                count += 1
    return count


def weigh_starts(masses: Array, starts: Array, slots: Array, out: Array) -> None:
    """Write each slot's mass if it is a start, else 0. A slot may be out of range."""
    for entry in range(len(slots)):
        slot = slots[entry]
        out[entry] = masses[slot] if 0 <= slot < len(starts) and starts[slot] else 0.0
