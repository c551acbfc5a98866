"""The twin of two buffers on one storage, with no ensemble around them."""

from tests.machine.twin.node import Node


class Pair(Node):
    """The real pair is a list. Only its first buffer is saved, so a load is news to the second."""

    samples = False

    def build(self, workshop):
        return [child.build(workshop) for child in self.children]

    def child(self, real, place):
        return real[place]

    def saved(self, real):
        return self.children[0], real[0]

    def around(self, loaded, workshop):
        workshop.storages[self.children[0].store] = loaded.storage
        return [loaded, self.children[1].build(workshop)]

    def loaded_into(self, target):
        ours, theirs = self.children[1], target.children[1]
        ours.written, ours.budget, ours.held = theirs.written, theirs.budget, []
        ours.sampler = type(ours.sampler)()
        if hasattr(theirs.sampler, "epoch"):  # It counts slots, whatever rows they hold.
            ours.sampler.epoch = theirs.sampler.epoch
        if ours.priorities:
            ours.priorities.highest, ours.priorities.dropped = 1.0, theirs.priorities.dropped
            for stay in ours.store.stays:
                ours.hear_of(stay)
