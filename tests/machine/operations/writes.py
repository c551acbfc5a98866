"""Writes that go through the writer, to a composite or to one of its buffers."""

import random

from tests.machine import forms
from tests.machine.operations.registry import ANY_MANNER, NO_DISK, operation
from tests.machine.rows import PRIORITY
from tests.machine.twin.agents import Independent, Lockstep
from tests.machine.twin.ensembles import OfflineToOnline


def writer(world):
    """Return something to write to: half of the time the whole, if that takes writes."""
    nodes = [node for node in world.twin.nodes() if node.writes]
    return world.twin if world.twin.writes and world.dice.chance(0.5) else world.pick(nodes)


def draft(node, dice, count):
    """Return an offer whose rows sometimes bring their priorities."""
    offer = node.draft(dice, count)
    joint = isinstance(node, (Independent, Lockstep)) or isinstance(node.parent, Lockstep)
    if joint or dice.chance(0.7) or not all(store.has_schema for store in node.stores()):
        return offer
    if any("split" in b.words for s in node.stores() if len(s.buffers) > 1 for b in s.buffers):
        return offer  # The twin would have to learn a row's side between two members' writes.
    # Whether a row that was never stored counts as the highest ever seen is left open.
    all_stay = all(b.writer.ring and len(offer) <= b.store.capacity for b in node.buffers())
    values = [2**-10, 0.25, 1.0, 6.0] if all_stay else [2**-10, 0.25]
    return [(buffer, row | {PRIORITY: dice.choice(values)}) for buffer, row in offer]


def call_of(node, data, single):
    return lambda bench: (node.find(bench.root).add if single else node.find(bench.root).extend)(
        data
    )


def in_form(world, node, data, single):
    """Return a write's data in the form that the world is using."""
    stores = node.stores()
    data = forms.in_form(
        data,
        world.form,
        recast=all(s.has_schema and (s.rows or "declared" in s.words) for s in stores),
        defaults=all("declared" in store.words for store in stores),
        listed=isinstance(node, (Independent, Lockstep)) and not single,
    )
    return world.sent(node, data)


def write(world, node, count, single=False, again=False):
    """With `again`, the form is that of the last write."""
    aside = random.Random(world.steps[-1].seed)
    if not again and aside.random() < 0.5:
        world.form = aside.randrange(10**6)
    offer = draft(node, world.dice, count)
    single &= "routed_by_dim" not in node.words
    data, first_pieces, kept = node.as_data(offer, single), None, [offer]
    if not node.children and "shared" in node.words and data.bytes() > 2**22 and not single:

        def first_pieces(bench):
            count = (node.find(bench.root).write_count - node.writer.written) * node.store.lanes
            kept.append(offer[:count] or offer)
            return call_of(node, node.as_data(kept[-1], False), False)

    data = in_form(world, node, data, single)
    receipt = world.attempt(call_of(node, data, single), first_pieces=first_pieces, warm=again)
    node.wrote(kept[-1], receipt, node.find(world.root))
    forms.spoil(data)


def _capacity(node):
    return max(store.capacity // store.lanes for store in node.stores())


@operation("writes", ANY_MANNER, weight=2)
def add(world, dice):
    write(world, writer(world), 1, single=True)


@operation("writes", ANY_MANNER, weight=5)
def extend(world, dice):
    node = writer(world)
    write(world, node, dice.randint(1, _capacity(node)))


@operation("writes", NO_DISK, weight=2)
def write_in_a_loop(world, dice):
    """Write one form several times, so that the last write finds a plan for it."""
    node, single = writer(world), dice.chance(0.6)
    counts = [1 if single else dice.randint(1, min(4, _capacity(node))) for _ in range(4)]
    with world.plainly():
        for turn, count in enumerate(counts[:-1]):
            write(world, node, count, single, again=turn > 0)
    write(world, node, counts[-1], single, again=True)


@operation("writes", ANY_MANNER)
def extend_oversized(world, dice):
    node = writer(world)
    write(world, node, _capacity(node) + dice.randint(1, min(40, 2 * _capacity(node))))


@operation("writes", ("plain",))
def fill(world, dice):
    """Write to every buffer, so that all of a composite can be sampled."""
    whole = world.twin
    by_whole = isinstance(whole, Independent)
    for node in [whole] if by_whole else [buffer for buffer in whole.buffers() if buffer.writes]:
        write(world, node, dice.randint((_capacity(node) + 1) // 2, _capacity(node)))


@operation("empty", ("plain", "inference"))
def empty(world, dice):
    def emptied(node):
        return [node.online] if isinstance(node, OfflineToOnline) else node.buffers()

    node = world.pick(
        node
        for node in world.twin.nodes()
        if node.samples and all(b.writer.writes and not b.choice for b in emptied(node))
    )
    world.attempt(lambda bench: node.find(bench.root).empty())
    node.empty()
