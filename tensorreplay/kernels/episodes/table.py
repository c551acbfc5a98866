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
FIRST, LAST, SIZE = range(3)
"""Columns of `Table.records`."""
LEAST, EPISODES, WINDOWS = range(3)
"""Columns of `Table.tiers`."""
BLOCK = 64
MAX_TIERS = 8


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
