"""What the twin of a buffer and the twin of a composite have in common."""

import copy
from typing import Any, NamedTuple

from tests.machine.user_code import unchanged

PREFETCH = 2


class Drawn(NamedTuple):
    """One element of a batch."""

    buffer: str
    stay: int
    target: int | None
    """The stay that its priority goes to."""

    def late(self):
        """Return it as of a stay that is over."""
        return self._replace(stay=-abs(self.stay), target=self.target and -abs(self.target))


class Kept:
    """Holds values that never change, so that copies of a twin can share them."""

    def __init__(self, **values: Any):
        vars(self).update(values)

    def __deepcopy__(self, memo):
        return self


class Node:
    """The twins form a tree like that of the real buffers, but hold no real one.

    So one twin serves for a buffer, its copies, and whatever is loaded from its checkpoints.
    """

    samples, writes = True, False
    sizes = (18, 36)
    """The batch sizes that it can serve."""

    def __init__(self, words, children=()):
        self.words, self.children, self.parent, self.place = words, list(children), None, 0
        for place, child in enumerate(self.children):
            child.parent, child.place = self, place
        self.held = []
        """Samples that wait for their updates."""
        self.served, self.earlier = 0, []
        """The batches served, and the states in which those that are prefetched may be drawn."""

    @property
    def name(self):
        return "root" if self.parent is None else f"{self.parent.name}/{self.place}"

    @property
    def steady(self):
        """Whether all batches of a size look alike."""
        return all(child.steady for child in self.children)

    def nodes(self):
        return [self, *(node for child in self.children for node in child.nodes())]

    def buffers(self):
        return [node for node in self.nodes() if not node.children]

    def stores(self):
        return list(dict.fromkeys(buffer.store for buffer in self.buffers()))

    def named(self, name):
        return next(node for node in self.nodes() if node.name == name)

    def find(self, root):
        """Return the real buffer that this node stands for."""
        return (
            root if self.parent is None else self.parent.child(self.parent.find(root), self.place)
        )

    def beside(self, real):
        """Yield each node from here down, with its real buffer."""
        yield self, real
        for place, child in enumerate(self.children):
            yield from child.beside(self.child(real, place))

    def options(self, workshop):
        """Return the arguments that buffers and ensembles both take."""
        options = {"generator": None if "global_seed" in self.words else workshop.generator()}
        if "prefetch" in self.words:
            options |= {"prefetch": PREFETCH, "batch_size": self.sizes[0], "transform": unchanged}
        return options | ({"shared": True} if "shared" in self.words else {})

    def draw_size(self, dice):
        return self.sizes[0] if "prefetch" in self.words else dice.choice(self.sizes)

    def before_sampling(self):
        """Remember the present, in which batches may be drawn ahead."""
        if "prefetch" in self.words:
            recent = [each for each in self.earlier if each.served >= self.served - PREFETCH]
            self.earlier = [*recent, Kept(served=self.served, node=copy.deepcopy(self), void=())]

    def check_sample(self, batch, asked):
        """Check a batch, now or as of when it was prefetched, and hold it for updates."""
        for earlier in self.earlier[:-1]:
            try:
                drawn = earlier.node.check_batch(batch, asked)
                assert not any(each.buffer in earlier.void for each in drawn)
                break
            except (AssertionError, LookupError):
                continue
        else:
            drawn = self.check_batch(batch, asked)
        stores = {buffer.name: buffer.store for buffer in self.buffers()}
        assert not any(d.stay in stores[d.buffer].barred for d in drawn), "a removed row came"
        self.served += 1
        self.held = [*self.held[-2:], Kept(batch=batch, drawn=drawn)]

    def forget_prefetched(self):
        """Hear that no batch with this buffer's rows is queued any more."""
        node = self
        while node is not None:
            node.earlier = [Kept(**vars(e) | {"void": (*e.void, self.name)}) for e in node.earlier]
            node = node.parent

    def send_priorities(self, real, batch, values, keyed):
        """Update with one value for each element of a batch, under its priority key if `keyed`."""
        values = values.reshape(batch.shape)
        if keyed:
            return real.update_tensordict_priority(batch.clone().set("td_error", values))
        return real.update_priority(batch, values)

    def reprioritize(self, drawn, values):
        for buffer in self.buffers():
            name = buffer.name
            own = [(d, value) for d, value in zip(drawn, values, strict=True) if d.buffer == name]
            buffer.take_priorities([(d.target, value) for d, value in own if d.target is not None])

    def empty(self):
        for child in self.children:
            child.empty()

    def for_evaluation(self):
        """Become the twin of the draws that change nothing. This is for a copy."""
        for child in self.children:
            child.for_evaluation()

    def saved(self, real):
        """Return the twin and the real buffer that a checkpoint is of."""
        return self, real

    def around(self, loaded, workshop):
        """Return the real root, given what `tensorreplay.load` made."""
        return loaded

    def loaded_into(self, target):
        """Hear that this twin's checkpoint was loaded into a buffer that was like `target`."""

    def settled_in(self, target):
        """Hear that the loaded rows are in their slots there."""
