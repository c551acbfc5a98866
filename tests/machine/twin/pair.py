"""The twin of two buffers on one storage, with no ensemble around them."""

from tests.machine.twin.node import Node


class Pair(Node):
    """The real pair is a list. Only its first buffer is saved, so a load is news to the second."""

    samples = rebuilt = False

    def build(self, workshop):
        return [child.build(workshop) for child in self.children]

    def child(self, real, place):
        return real[place]

    def saved(self, real):
        return self.children[0], real[0]

    def around(self, loaded, workshop):
        workshop.storages[self.children[0].store] = loaded.storage
        workshop.buffers[self.children[0]], self.rebuilt = loaded, True
        return [loaded, self.children[1].build(workshop)]

    def loaded_into(self, target):
        ours, theirs = self.children[1], target.children[1]
        ours.start_afresh()
        ours.budget = theirs.budget
        if not ours.base:
            ours.writer.written = theirs.writer.written
        if "listed" in ours.words:
            ours.choice.stays = set()
        if hasattr(theirs.sampler, "epoch"):  # It counts slots, whatever rows they hold.
            ours.sampler.epoch = theirs.sampler.epoch
        if ours.priorities:
            ours.priorities.dropped = theirs.priorities.dropped

    def settled_in(self, target):
        if target.rebuilt and self.children[1].base:
            self.children[1].inherit_priorities()
