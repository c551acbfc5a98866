"""Twins of the writers. `write` stores rows, and returns their slots and how many count.

A selective writer may choose any slot for a row, so its twin says which rows must be there, and
reads from the real buffer where they are.
"""

import bisect
import math

import tensorreplay as tr
from tests.machine.rows import arrays_of


class RoundRobin:
    ring, writes, ranks, by_chance = True, True, False, False
    written = 0

    def build(self):
        return tr.TensorDictRoundRobinWriter(track_generations=True)

    def write(self, buffer, rows, real):
        store, spent = buffer.store, [] if buffer.choice else buffer.sampler.spent(buffer.store)
        spent = spent[: len(rows)]
        for slot, row in zip(spent, rows, strict=False):
            store.put(slot, row)
        slots, passed = list(spent), 0
        for row in rows[len(spent) :]:
            while store.cursor in spent and passed < store.capacity:
                store.cursor, passed = (store.cursor + 1) % store.capacity, passed + 1
            slots.append(store.append(row))
            passed += 1
        for slot in slots if spent else ():
            store.times[slot] = store.clock
        return slots, len(rows) // store.lanes

    def kept(self, store, capacity, real):
        """Return the slots that a load into another capacity keeps, in their new order."""
        if "consuming" not in store.buffers[0].words:
            return store.around_the_ring()[-capacity:]
        slots = _old_slots(store, real)
        store.assert_as_old(slots, list(store.slots.values())[-capacity:])
        return slots


class Default(RoundRobin):
    """The writer that a buffer makes for itself."""

    def build(self):
        return None


class Untracked(RoundRobin):
    def build(self):
        return tr.RoundRobinWriter()


class Immutable(RoundRobin):
    writes = False

    def build(self):
        return tr.ImmutableDatasetWriter()


def _serials(real):
    return arrays_of(real.storage[:])["serial"].tolist() if len(real.storage) else []


def _old_slots(store, real):
    places = {row["serial"]: slot for slot, row in enumerate(store.rows)}
    return [places[serial] for serial in _serials(real)]


def _ranking(store):
    """Return a row's rank. Removed rows are the worst, and go in the order of their slots."""
    removed = {store.rows[slot]["serial"]: (-math.inf, slot) for slot in store.barred_slots()}
    return lambda row: removed.get(row["serial"], (row["score"], 0))


class Selective(RoundRobin):
    ring, moves_rows = False, False

    def write(self, buffer, rows, real):
        store, found = buffer.store, _serials(real)
        wanted, count = self.admit(buffer, rows, found, real)
        assert sorted(found) == sorted(row["serial"] for row in wanted), "other rows were kept"
        places = {serial: slot for slot, serial in enumerate(found)}
        moved = [row for s, row in enumerate(store.rows) if places.get(row["serial"], s) != s]
        assert self.moves_rows or not moved, f"rows changed their slots: {moved}"
        time, removed = store.clock + 1, [store.rows[slot] for slot in store.barred_slots()]
        for row in [*rows, *moved]:
            if row["serial"] in places:
                store.put(places[row["serial"]], row, time)
                store.barred |= {store.clock} if row in removed else set()
        store.truncate(len(found))
        return [places.get(row["serial"], -1) for row in rows], count

    def kept(self, store, capacity, real):
        slots = _old_slots(store, real)
        store.assert_as_old(slots, sorted(slots, key=store.times.__getitem__))
        assert len(slots) == min(capacity, len(store.rows)), "wrong length"
        if self.ranks:
            best = sorted(store.rows, key=_ranking(store))[-capacity:]
            assert {*_serials(real)} == {row["serial"] for row in best}, "not the best rows"
        return slots


class TopK(Selective):
    ranks = True

    def build(self):
        return tr.TensorDictMaxValueWriter("score")

    def admit(self, buffer, rows, found, real):
        """Return the rows that must be stored after a write, and how many got in."""
        rank = _ranking(buffer.store)
        kept, count = sorted(buffer.store.rows, key=rank), 0
        for row in rows:
            if len(kept) < buffer.store.capacity or rank(row) > rank(kept[0]):
                bisect.insort(kept, row, key=rank)
                kept, count = kept[-buffer.store.capacity :], count + 1
        return kept, count


class Diversity(TopK):
    def build(self):
        """States that differ by one lie 2.5 apart, and are neighbours."""
        return tr.DiversityWriter("score", "state", cutoff=3, replace_neighbours=self.moves_rows)

    def admit(self, buffer, rows, found, real):
        rank = _ranking(buffer.store)
        kept, count = sorted(buffer.store.rows, key=rank), 0
        for row in sorted(rows, key=rank, reverse=True):
            near = [other for other in kept if abs(other["state"] - row["state"]) <= 1]
            near = [other for other in near if rank(other)[0] > -math.inf]
            if len(kept) == buffer.store.capacity and rank(row) < rank(kept[0]):
                continue
            if near and not (self.moves_rows and rank(row) > rank(near[-1])):
                continue
            kept = sorted([*(other for other in kept if other not in near), row], key=rank)
            kept, count = kept[-buffer.store.capacity :], count + 1
        return kept, count


class ReplacingDiversity(Diversity):
    moves_rows = True


class Reservoir(Selective):
    by_chance = True

    def build(self):
        return tr.ReservoirWriter()

    def admit(self, buffer, rows, found, real):
        store, count, found = buffer.store, real.write_count - self.written, set(found)
        assert len(found) == min(store.capacity, len(store.rows) + len(rows)), "wrong length"
        assert sum(row["serial"] in found for row in rows) <= count <= len(rows), "wrong count"
        return [row for row in [*store.rows, *rows] if row["serial"] in found], count


WRITERS = {
    "default_writer": Default,
    "generations": RoundRobin,
    "round_robin": Untracked,
    "immutable": Immutable,
    "top_k": TopK,
    "diversity": Diversity,
    "replacing_diversity": ReplacingDiversity,
    "reservoir": Reservoir,
}
