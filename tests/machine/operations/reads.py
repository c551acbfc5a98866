"""Samples, every row of which is checked, and other reads."""

import copy

from tests.machine.manners import NotDone, state
from tests.machine.operations.edits import index_of, some_slots
from tests.machine.operations.registry import UNDISTURBED, operation
from tests.machine.pictures import assert_alike
from tests.machine.rows import arrays_of, assert_rows


def reader(world, condition=lambda node: True):
    """Return something that has a batch, and the batch size: mostly the whole, if it samples."""
    twin, dice = world.twin, world.dice
    nodes = [node for node in twin.nodes() if node.samples and condition(node)]
    node = twin if twin in nodes and dice.chance(0.7) else world.pick(nodes)
    size = node.draw_size(dice)
    can, wanted = node.find(world.root).can_sample(size), node.ready(size)
    assert wanted in (can, None) or "prefetch" in node.words, f"can_sample({size}) says {can}"
    if not can:
        raise NotDone
    return node, size


def draw(world, node, size, **options):
    node.before_sampling()
    batch = world.attempt(lambda bench: node.find(bench.root).sample(size, **options))
    node.check_sample(batch, size)
    return batch


def _has_outputs(node):
    return node.steady and not node.words & {"independent", "lockstep", "limited"}


@operation("samples", weight=6)
def sample(world, dice):
    draw(world, *reader(world))


@operation("samples")
def sample_into(world, dice):
    node, size = reader(world, _has_outputs)
    with world.plainly():
        earlier = draw(world, node, size)

    def run(bench):
        out = earlier.clone()
        assert node.find(bench.root).sample(size, out=out) is out, "out was not returned"
        return out

    if node.find(world.root).can_sample(size):
        node.before_sampling()
        node.check_sample(world.attempt(run), size)


@operation("samples", UNDISTURBED)
def sample_many(world, dice):
    node, size = reader(world, lambda node: _has_outputs(node) and node.ready(0))
    batches = world.attempt(lambda bench: node.find(bench.root).sample_many(3, size))
    assert len(batches) == 3
    for batch in batches:
        node.before_sampling()
        node.check_sample(batch, size)


@operation("samples")
def evaluate(world, dice):
    node = world.pick(
        n for n in world.twin.nodes() if n.samples and not n.words & {"independent", "lockstep"}
    )
    aside, size = copy.deepcopy(node), node.draw_size(dice)
    aside.for_evaluation()
    if not aside.ready(size):
        raise NotDone
    before = state(world, world.bench)
    batch = world.attempt(lambda b: node.find(b.root).evaluation_sample(size), repeatable=True)
    aside.check_batch(batch, size)
    assert_alike(state(world, world.bench), before, "an evaluation draw has changed")


@operation("samples", UNDISTURBED)
def read_rows(world, dice):
    buffer = world.pick(buffer for buffer in world.twin.buffers() if buffer.store.rows)
    store, slots = buffer.store, some_slots(buffer, dice, readable=True)
    index = index_of(store, slots)
    if store.lanes == 1 and dice.chance(0.5):
        index = slice(dice.randrange(len(buffer.visible.drawable())), None, 2)
        slots = buffer.visible.drawable()[index]
    data = world.attempt(lambda bench: buffer.find(bench.root)[index])
    assert_rows(arrays_of(data), [buffer.shown(store.rows[slot]) for slot in slots], store.side)


@operation("samples", UNDISTURBED)
def audit(world, dice):
    """A rule and not an invariant, so that several writes can pile up before an index reads."""
    buffers = world.twin.buffers()
    world.attempt(lambda bench: [buffer.audit(buffer.find(bench.root)) for buffer in buffers])
