"""Samples, every row of which is checked, and other reads."""

import copy

from tests.machine.manners import NotDone, state
from tests.machine.operations.edits import index_of, some_slots
from tests.machine.operations.registry import UNDISTURBED, operation
from tests.machine.pictures import assert_alike
from tests.machine.rows import LEFT_OUT, arrays_of, assert_rows, path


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


@operation("samples", weight=2)
def sample_keys(world, dice):
    node, size = reader(world, lambda node: "independent" not in node.words)
    stored = {key for store in node.stores() for row in store.rows[:1] for key in row}
    spare = sorted(key for key in stored if path(key)[-1] in ("pixels", "state", "task", "tokens"))
    left_out = frozenset(key for key in spare if dice.chance(0.6))
    node.before_sampling()
    keys = [path(key) for key in sorted(stored - left_out)]
    batch = world.attempt(lambda bench: node.find(bench.root).sample(size, keys=keys))
    token = LEFT_OUT.set(left_out)
    try:
        node.check_sample(batch, size)
    finally:
        LEFT_OUT.reset(token)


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
    index = world.sent(buffer, index_of(store, slots))
    if store.lanes == 1 and dice.chance(0.5):
        index = slice(dice.randrange(len(buffer.visible.drawable())), None, 2)
        slots = buffer.visible.drawable()[index]
    data = world.attempt(lambda bench: buffer.find(bench.root)[index])
    assert_rows(arrays_of(data), [buffer.shown(store.rows[slot]) for slot in slots], store.side)


@operation("samples", UNDISTURBED)
def read_latest(world, dice):
    buffer = world.pick(buffer for buffer in world.twin.buffers() if buffer.visible.drawable())
    store, count = buffer.visible, dice.randint(1, buffer.store.capacity + 1)
    data = world.attempt(lambda bench: buffer.find(bench.root).latest(count))
    if data.ndim > 1 and store.lanes > 1:
        data = data.transpose(0, 1)
    arrays, shown = arrays_of(data), set(store.drawable())
    in_ring = buffer.writer.ring and "consuming" not in buffer.words
    order = [s for s in (store.around_the_ring() if in_ring else store.by_age()) if s in shown]
    lanes = [[slot for slot in order if slot % store.lanes == at] for at in range(store.lanes)]
    newest = {slot for lane in lanes for slot in lane[-count:]}
    slots, wanted = store.slots_of(arrays["index"]), [slot for slot in order if slot in newest]
    if in_ring:
        assert slots == wanted, f"the newest rows are said to be {slots}, not {wanted}"
    else:
        store.assert_as_old(slots, wanted)
    assert_rows(arrays, [buffer.shown(store.rows[slot]) for slot in slots], store.side)


@operation("samples", UNDISTURBED)
def audit(world, dice):
    """A rule and not an invariant, so that several writes can pile up before an index reads."""
    buffers = world.twin.buffers()
    world.attempt(lambda bench: [buffer.audit(buffer.find(bench.root)) for buffer in buffers])
