"""From a row to the others of its episode: by position, or through a linearly probed hash table."""

from __future__ import annotations

from tensorreplay.kernels.episodes.table import (
    ADJACENT,
    FIRST,
    MODE,
    ROWS,
    WIDTH,
    Table,
    as_bool,
    as_int,
)

_PRIME = 2**31 - 1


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
