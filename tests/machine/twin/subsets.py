"""Twins of the ways to choose a buffer's rows. `holds` says if a stored row is chosen."""

from tests.machine.placing import array_of
from tests.machine.user_code import prompted


class Predicate:
    def take(self, parent, store, options):
        """Return the real subset of `parent`."""
        return parent.subset(prompted, **options)

    def holds(self, stay, row):
        return prompted(row)

    def learn(self, buffer, real):
        """Read from the real subset what the twin cannot predict."""


class Listed(Predicate):
    def __init__(self):
        self.stays = set()

    def take(self, parent, store, options):
        slots = [store.slots[stay] for stay in self.stays]
        return parent.subset(store.index_of(slots) if slots else [], **options)

    def holds(self, stay, row):
        return stay in self.stays


class Side(Predicate):
    """An episode may fall to either side. Then all its rows go there, and stay there."""

    def __init__(self):
        self.inside = {}

    def take(self, parent, store, options):
        return parent.split_episodes([0.7, 0.3], seed=1, **options)[0]

    def holds(self, stay, row):
        return self.inside.get(stay, False)

    def learn(self, buffer, real):
        store, unknown = buffer.store, (buffer.base.visible if buffer.base else buffer.store).barred
        found = set(store.slots_of(array_of(real.drawable_index())))
        for run in store.episodes(apart=store.lanes == 1, flags=["next.done"], whole=True):
            before = None
            for slot in run:
                stay, inside = store.stays[slot], slot in found
                if stay not in unknown:
                    wanted = self.inside.get(stay, before)
                    assert wanted in (inside, None), f"slot {slot} of {run} is on the other side"
                    self.inside[stay] = inside
                before = self.inside.get(stay, before)


SUBSETS = {"predicate": Predicate, "listed": Listed, "split": Side}
