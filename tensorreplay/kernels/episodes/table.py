"""Episodes as chains of slots, which are cut and joined as rows change.

Each slot names the record of its episode, which holds the first slot, the last and the length.
Record numbers depend on history, and no result depends on them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

Array = Any
"""A NumPy array, whose elements the loops use as plain numbers."""
as_int: Any = np.int64
as_bool: Any = np.bool_
"""Widen a narrow integer or a constant, for each of which Numba would compile a callee again."""

ADJACENT, ARRIVAL, NUMBERED = range(3)
"""What follows a row: its lane's next slot, its id's next row, or its id's next step number."""
MODE, WIDTH, ROWS, SEAM, OTHER_SEAM, USED, FREE, TIERS, TICK = range(9)
"""Positions in `Table.head`. No episode runs into the slots of a seam's time step."""
ORIGIN, KEYS, FLOOR, EVICTIONS, STRIDE, WARY, FENCES = range(9, 16)
"""More of them: the oldest slot, a checksum of the keys in use, the tick before which the log says
nothing, how many tiers have given way to another, what `labels` grow by within an episode, whether
steps out of order are reported, and from `FENCES` on each lane's latest `FENCE`: slot + 1, or 0."""
END, BEGIN, FENCE, FENCED = 1, 2, 4, 8
"""Bits of `Table.ends`. The row ends its episode; begins one; ends all in its lane; or is the
first of its id after such a row. The table works the last one out, if `ARRIVAL`."""
FIRST, LAST, SIZE = range(3)
"""Columns of `Table.records`."""
LEAST, EPISODES, WINDOWS = range(3)
"""Columns of `Table.tiers`."""
BLOCK = 64
MAX_TIERS = 8
_PRIME = 2**31 - 1


class Table(NamedTuple):
    """A tier is the set of episodes with at least some length, ordered by lane and last slot."""

    head: Array
    ids: Array
    """A copy of the rows' ids. If `ADJACENT`, it may be the storage's column, or a single 0."""
    labels: Array
    """If `ARRIVAL`, the rows' episode ids or step numbers, copied or lent. Else a single 0."""
    ends: Array
    barred: Array
    """The rows that may not be drawn. They form chains of their own, which are in no tier."""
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


def _home(t: Table, name: int, lane: int, step: int) -> int:
    mixed = ((name % _PRIME) * 506952113 + (step % _PRIME) * 668265263 + lane * 40503) % _PRIME
    mixed = (mixed * mixed + mixed * 374761393) % _PRIME
    return mixed * (len(t.cells) // _PRIME + 1) % len(t.cells)


def probe(t: Table, like: int, step: int, newest: bool) -> int:
    """Return the cell that holds a row with the id and lane of slot `like`, or would."""
    name, width = int(t.ids[like]), t.head[WIDTH]
    cell = _home(t, name, like % width, -1 if newest else step)
    while t.cells[cell]:
        held = as_int(t.cells[cell])
        slot = ~held if held < 0 else held - 1
        alike = (held < 0) == newest and t.ids[slot] == name and (slot - like) % width == 0
        if alike and (newest or t.steps[slot] == step):
            break
        cell = (cell + 1) % len(t.cells)
    return cell


def vacate(t: Table, hole: int) -> None:
    """Empty a cell, and move up those that were probed past it."""
    size = len(t.cells)
    cell = (hole + 1) % size
    while t.cells[cell]:
        held = as_int(t.cells[cell])
        slot = ~held if held < 0 else held - 1
        home = _home(t, t.ids[slot], slot % t.head[WIDTH], -1 if held < 0 else t.steps[slot])
        if (cell - home) % size >= (cell - hole) % size:
            t.cells[hole], hole = held, cell
        cell = (cell + 1) % size
    t.cells[hole] = 0


def hop(t: Table, slot: int, by: int) -> int:
    """Return the slot `by` steps on, where `by` is at most a lap, or -1 if there is none."""
    near, rows = slot + by * t.head[WIDTH], t.head[ROWS]
    near += rows if near < 0 else -rows if near >= rows else 0
    if t.head[MODE] == ADJACENT:
        return near
    step = t.steps[slot] + by
    if t.owner[near] and t.ids[near] == t.ids[slot] and t.steps[near] == step:
        return near
    return as_int(t.cells[probe(t, slot, step, as_bool(False))]) - 1


def rows_before(t: Table, slot: int) -> int:
    """Return how many rows of its episode precede `slot`."""
    first = t.records[t.owner[slot], FIRST]
    if t.head[MODE] == ADJACENT:
        return (slot - first + (t.head[ROWS] if slot < first else 0)) // t.head[WIDTH]
    return t.steps[slot] - t.steps[first]


def place_of(t: Table, slot: int) -> int:
    """Return a slot's position in `marks`, which go lane by lane."""
    width = t.head[WIDTH]
    return slot if width == 1 else slot % width * (len(t.marks) // width) + slot // width
