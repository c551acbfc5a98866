"""Cut and join episodes as rows change.

Either renames the shorter side, so a write at the ring's cursor costs the same whatever an
episode's length.
"""

from __future__ import annotations

from tensorreplay.kernels.episodes.table import (
    ADJACENT,
    ARRIVAL,
    BEGIN,
    BLOCK,
    END,
    EPISODES,
    FENCE,
    FENCED,
    FENCES,
    FIRST,
    FREE,
    LAST,
    LEAST,
    MODE,
    ORIGIN,
    OTHER_SEAM,
    ROWS,
    SEAM,
    SIZE,
    STRIDE,
    TICK,
    TIERS,
    USED,
    WARY,
    WIDTH,
    WINDOWS,
    Array,
    Table,
    as_bool,
    as_int,
    hop,
    place_of,
    probe,
    rows_before,
    vacate,
)

DONE, REORDERED = -1, -2
"""What `update` returns, unless it is the position of a row whose id and step are taken."""


def _count(t: Table, tier: int, place: int, change: int) -> None:
    node = place // BLOCK + 1
    while node < t.counts.shape[1]:
        t.counts[tier, node] += change
        node += node & -node


def _assign(t: Table, record: int, first: int, last: int, size: int) -> None:
    """Set a record and its tiers. A size of 0 frees it."""
    old, was, place = (
        t.records[record, SIZE],
        place_of(t, t.records[record, LAST]),
        place_of(t, last),
    )
    bits, held, counted = 0, as_int(t.marks[was]) if old else 0, 0 if t.barred[last] else size
    for tier in range(t.head[TIERS]):
        least = t.tiers[tier, LEAST]
        left, entered = (held >> tier) & 1 == 1, counted >= least
        t.tiers[tier, EPISODES] += int(entered) - int(left)
        t.tiers[tier, WINDOWS] += int(entered) * (size - least + 1) - int(left) * (old - least + 1)
        bits |= int(entered) << tier
        if not (left and entered and was // BLOCK == place // BLOCK):
            if left:
                _count(t, tier, was, as_int(-1))
            if entered:
                _count(t, tier, place, as_int(1))
    if old:
        t.marks[was] = 0
    if size:
        t.marks[place] = bits
    else:
        first, t.head[FREE] = t.head[FREE], record
    t.records[record, FIRST], t.records[record, LAST], t.records[record, SIZE] = first, last, size


def _rename(t: Table, record: int, first: int, size: int) -> None:
    for step in range(size):
        t.owner[hop(t, first, step) if step else first] = record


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
    record, left = as_int(t.owner[a]), rows_before(t, a) + 1
    first, last = t.records[record, FIRST], t.records[record, LAST]
    right = t.records[record, SIZE] - left
    if left < right:
        _assign(t, record, b, last, right)
        _open(t, first, a, left)
    else:
        _assign(t, record, first, a, left)
        _open(t, b, last, right)


def _join(t: Table, a: int, b: int) -> None:
    kept, gone = as_int(t.owner[a]), as_int(t.owner[b])
    first, last = t.records[kept, FIRST], t.records[gone, LAST]
    size = t.records[kept, SIZE] + t.records[gone, SIZE]
    if t.records[kept, SIZE] < t.records[gone, SIZE]:
        kept, gone = gone, kept
    _rename(t, kept, t.records[gone, FIRST], t.records[gone, SIZE])
    _assign(t, gone, first, last, as_int(0))
    _assign(t, kept, first, last, size)


def _belong_together(t: Table, a: int, b: int) -> bool:
    """Tell whether `b`, which is one step after `a`, continues its episode."""
    if t.ends[a] & (END | FENCE) or t.ends[b] & (BEGIN | FENCED) or t.barred[a] != t.barred[b]:
        return False
    if len(t.ids) > 1 and t.ids[a] != t.ids[b]:
        return False
    if len(t.labels) > 1 and t.labels[a] + t.head[STRIDE] != t.labels[b]:
        return False
    width = t.head[WIDTH]
    at_seam = 0 <= b - t.head[SEAM] < width or 0 <= b - t.head[OTHER_SEAM] < width
    return not (at_seam and t.head[MODE] == ADJACENT)


def _steps_back(t: Table, a: int, b: int) -> bool:
    """Tell whether `b`, its id's next row after `a`, has no later step and starts no episode."""
    if a < 0 or b < 0 or t.labels[a] < t.labels[b] or t.ends[b] & (BEGIN | FENCED):
        return False
    return not (t.ends[a] & END and t.labels[b] <= 1)


def _copy_row(t: Table, slot: int, entry: int, ids: Array, ends: Array, steps: Array) -> None:
    if len(ids):
        t.ids[slot] = ids[entry]
    if len(steps) and len(t.labels) > 1:
        t.labels[slot] = steps[entry]
    bits = as_int(ends[entry]) if len(ends) else 0
    if t.owner[slot]:
        bits |= as_int(t.ends[slot]) & FENCED
    if t.ends[slot] != bits:  # Pages without an end stay untouched.
        t.ends[slot] = bits


def _is_barred(slot: int, allowed: Array) -> bool:
    return len(allowed) > 0 and not allowed[slot]


def _continued(t: Table, slot: int) -> int:
    """Return the record of the episode that a new row continues, or 0."""
    last = hop(t, slot, as_int(-1))
    record = as_int(t.owner[last]) if last >= 0 else 0
    return record if record and _belong_together(t, last, slot) else 0


def _enter(t: Table, slot: int) -> None:
    """Put a row that has no record at the end of the episode that it continues, or in a new one."""
    record = _continued(t, slot)
    if record:
        t.owner[slot] = record
        _assign(t, record, t.records[record, FIRST], slot, t.records[record, SIZE] + 1)
    else:
        _open(t, slot, slot, as_int(1))


def _relink(t: Table, slot: int, joining: bool, isolate: bool) -> None:
    """Make the joins, or else the cuts, that the rows on both sides of `slot` call for."""
    for side in range(-1, 2, 2):
        other = hop(t, slot, side)
        a, b = (other, slot) if side < 0 else (slot, other)
        if other < 0 or not (t.owner[a] and t.owner[b]):
            continue
        wanted = not isolate and _belong_together(t, a, b)
        if wanted == joining and wanted == (t.records[t.owner[a], LAST] == a):
            if joining:
                _join(t, a, b)
            else:
                _cut(t, a, b)
            _note(t, other)
            _note(t, slot)


def _remove(t: Table, slot: int) -> None:
    _relink(t, slot, as_bool(False), as_bool(True))
    _assign(t, as_int(t.owner[slot]), slot, slot, as_int(0))
    t.owner[slot] = 0
    if t.head[FENCES + slot % t.head[WIDTH]] == slot + 1:
        t.head[FENCES + slot % t.head[WIDTH]] = 0
    vacate(t, probe(t, slot, t.steps[slot], as_bool(False)))
    cell = probe(t, slot, t.steps[slot], as_bool(True))
    if t.cells[cell] == ~slot:
        vacate(t, cell)


def _insert(t: Table, slot: int, step: int) -> bool:
    if t.head[MODE] == ARRIVAL:
        cell = probe(t, slot, step, as_bool(True))
        step, fence = 0, FENCES + slot % t.head[WIDTH]
        if t.cells[cell]:
            last, origin, rows = ~as_int(t.cells[cell]), t.head[ORIGIN], t.head[ROWS]
            step = t.steps[last] + 1
            if t.head[fence] and (last - origin) % rows <= (t.head[fence] - 1 - origin) % rows:
                t.ends[slot] |= FENCED
        if t.ends[slot] & FENCE:
            t.head[fence] = slot + 1
        t.cells[cell] = ~slot
    t.steps[slot] = step
    cell = probe(t, slot, step, as_bool(False))
    if t.cells[cell]:
        return False
    t.cells[cell] = slot + 1
    return True


def _turn(t: Table, slot: int) -> None:
    """Bar a row, or let it be drawn again. Its chain's last row decides the tiers."""
    t.barred[slot], record = not t.barred[slot], as_int(t.owner[slot])
    if record and t.records[record, LAST] == slot:
        _assign(t, record, t.records[record, FIRST], slot, t.records[record, SIZE])


def stored_slots(entries: Array, rows: int, out: Array) -> int:
    """Write the slots of a journal's entries that are below `rows`, and return how many."""
    count = 0
    for entry in entries:
        out[count] = max(entry, ~entry)
        count += out[count] < rows
    return count


def build(t: Table, slots: Array, ids: Array, ends: Array, steps: Array, allowed: Array) -> int:
    """Append rows, oldest first, to a table without tiers. The arguments are those of `update`.

    It needs no cuts or joins, and so compiles in a fraction of the time.
    """
    for entry in range(len(slots)):
        slot = slots[entry]
        _copy_row(t, slot, entry, ids, ends, steps)
        if t.barred[slot] != _is_barred(slot, allowed):
            t.barred[slot] = not t.barred[slot]
        if t.head[MODE] != ADJACENT and not _insert(t, slot, steps[entry] if len(steps) else 0):
            return entry
        record = _continued(t, slot)
        if not record:
            if t.head[WARY] and _steps_back(t, hop(t, slot, as_int(-1)), slot):
                return REORDERED
            record = t.head[USED] = t.head[USED] + 1
            t.records[record, FIRST] = slot
        t.owner[slot], t.records[record, LAST] = record, slot
        t.records[record, SIZE] += 1
    return DONE


def update(
    t: Table,
    slots: Array,
    ids: Array,
    ends: Array,
    steps: Array,
    allowed: Array,
    fresh: int,
    seams: tuple[int, int],
) -> int:
    """Take in changed rows, and two new `seams`. The first `fresh` rows are now the newest.

    `ids`, `ends` and `steps`, which are labels if `ARRIVAL`, are empty where there are none to
    copy. `allowed` is by slot, or empty if all rows are.
    """
    mode, width, no = t.head[MODE], t.head[WIDTH], as_bool(False)
    for entry in range(0 if mode == ADJACENT else len(slots)):
        slot = slots[entry]
        if mode == ARRIVAL:
            moved = entry < fresh
        else:
            moved = t.ids[slot] != ids[entry] or t.steps[slot] != steps[entry]
        if moved and t.owner[slot]:
            _remove(t, slot)
        elif mode == ARRIVAL and t.owner[slot] and len(ends):
            if t.ends[slot] & FENCE > ends[entry] & FENCE:
                return REORDERED
            if t.ends[slot] & FENCE < ends[entry] & FENCE:  # It was its lane's newest row.
                t.head[FENCES + slot % width] = slot + 1
    for entry in range(len(slots)):
        slot = slots[entry]
        if mode == ARRIVAL and fresh <= entry and t.ids[slot] != ids[entry]:
            return REORDERED
        _copy_row(t, slot, entry, ids, ends, steps)
        if t.barred[slot] != _is_barred(slot, allowed):
            _turn(t, slot)
        _note(t, slot)
        if not t.owner[slot]:
            if mode != ADJACENT and not _insert(t, slot, steps[entry] if len(steps) else 0):
                return entry
            _enter(t, slot)
    for entry in range(len(slots) if t.head[WARY] else 0):
        slot = slots[entry]
        before, after = hop(t, slot, as_int(-1)), hop(t, slot, as_int(1))
        if _steps_back(t, before, slot) or _steps_back(t, slot, after):
            return REORDERED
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
        size, place = t.records[record, SIZE], place_of(t, t.records[record, LAST])
        if size >= least and not t.barred[t.records[record, LAST]]:
            t.marks[place] |= 1 << tier
            t.tiers[tier, EPISODES] += 1
            t.tiers[tier, WINDOWS] += size - least + 1
            _count(t, tier, place, as_int(1))
        elif size:
            t.marks[place] &= 255 - (1 << tier)
