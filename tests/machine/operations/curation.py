"""Removing rows, choosing some, and changing the capacity."""

import copy

import torch

import tensorreplay as tr
from tests.machine.manners import NotDone
from tests.machine.operations import edits, updates
from tests.machine.operations.registry import ANY_MANNER, UNDISTURBED, operation
from tests.machine.twin.agents import Independent, Lockstep
from tests.machine.twin.node import Kept
from tests.machine.twin.pair import Pair
from tests.machine.twin.subsets import Predicate, Side
from tests.machine.twin.views import episodes_of


def named(buffer, dice):
    """Return some slots, and one of the ways to name them to a buffer."""
    store, drawable = buffer.store, buffer.visible.drawable()
    count = len(store.rows)
    slots = dice.sample(range(count), min(count, dice.choice([1, 2, count // 3])))
    way = dice.choice(["index", "index", "mask", "mask of the drawable", "slice"])
    if way == "slice":
        part = slice(dice.randrange(count), None, 4)
        return drawable[part], part
    if way == "index":
        return slots, store.index_of(slots)
    flat = way != "mask" and (store.lanes == 1 or len(drawable) < count)
    mask = torch.tensor([s in slots for s in (drawable if flat else range(count))], dtype=bool)
    mask = mask if flat or store.lanes == 1 else mask.reshape(-1, store.lanes).T
    return [slot for slot in slots if slot in drawable], mask


def remove(world, run, rows):
    """`rows` are pairs of a store and a stay."""
    new = {(store, s) for store, s in rows if s in store.slots and s not in store.barred}
    count = world.attempt(run)
    assert count == len(new), f"{count} rows were removed, not {len(new)}"
    for store in {store for store, _ in new}:
        store.barred |= {stay for owner, stay in new if owner is store}
        store.hear_of_removal()
        for buffer in store.buffers:
            if "consuming" in buffer.words:  # Slots are refilled in the order that it hears of.
                buffer.audit(buffer.find(world.root))


@operation("removal", ANY_MANNER, weight=2)
def remove_rows(world, dice):
    buffer = world.pick(buffer for buffer in world.twin.buffers() if buffer.store.rows)
    store, (slots, index) = buffer.store, named(buffer, dice)
    rows = [(store, store.stays[slot]) for slot in slots]
    index = world.sent(buffer, index)
    remove(world, lambda bench: buffer.find(bench.root).remove(index), rows)


@operation("removal")
def remove_sample(world, dice):
    """Rows that have taken the slots of sampled ones stay."""

    def has_generations(node):
        plain = not isinstance(node, (Independent, Lockstep))
        return plain and all(b.priorities or "generations" in b.words for b in node.buffers())

    node, held = updates.held_sample(world, has_generations)
    real = [each for each in held.drawn if each.target is not None]
    rows = [(world.twin.named(each.buffer).store, each.stay) for each in real]
    remove(world, lambda bench: node.find(bench.root).remove(held.batch), rows)


@operation("removal")
def remove_episode(world, dice):
    buffer = world.pick(
        b
        for b in world.twin.buffers()
        if b.of_steps and b.writer.ring and b.store.has_schema and "consuming" not in b.words
        if not isinstance(b.parent, Lockstep)
    )
    store, runs = buffer.store, episodes_of(buffer)
    place = world.pick(range(len(runs)))
    serials = {store.rows[slot]["serial"] for slot in runs[place]}
    which = dice.choice([[place], lambda found: set(found.serial.tolist()) == serials])
    rows = [(store, store.stays[slot]) for slot in runs[place]]
    remove(world, lambda bench: tr.Episodes(buffer.find(bench.root)).remove(which), rows)


@operation("edits", ANY_MANNER, weight=2)
def end_episodes(world, dice):
    """The environments go on, so only the mark tells that an episode has ended."""
    buffer = world.pick(
        b for b in world.twin.buffers() if b.writer.ring and "consuming" not in b.words
    )
    env = dice.choice([None, dice.randrange(3 if buffer.store.streams else buffer.store.lanes)])
    world.attempt(lambda bench: buffer.find(bench.root).end_episodes(env))
    buffer.store.end_episodes(env)


@operation("subsets", UNDISTURBED, weight=3)
def take_subset(world, dice):
    """The second of a pair is taken anew, from the rows and priorities that the first has now."""
    pair = world.twin
    buffer = world.pick(b for b in pair.children if isinstance(pair, Pair) and b.base)
    store, workshop = world.pick([buffer.store] * bool(buffer.store.rows)), world.workshop()
    if "listed" in buffer.words:
        slots, index = named(buffer.base, dice)
        buffer.choice.stays = {store.stays[slot] for slot in slots}
    workshop.buffers[buffer.base] = world.root[0]
    where = {"where": world.sent(buffer, index)} if "listed" in buffer.words else {}
    world.root[1] = world.attempt(lambda bench: buffer.build(workshop, **where))
    buffer.start_afresh()
    buffer.inherit_priorities()


@operation("subsets", UNDISTURBED)
def read_subset(world, dice):
    """A subset of a buffer or an ensemble inherits its parts. The program goes on without it."""
    agents = world.twin.words & {"independent", "lockstep"}
    node = copy.deepcopy(world.pick(n for n in world.twin.nodes() if n.samples and not agents))
    in_order = all(
        b.writer.ring and b.store.has_schema and "consuming" not in b.words for b in node.buffers()
    )
    kind = dice.choice([Predicate, Side] if in_order else [Predicate])
    subset = world.attempt(lambda bench: kind().take(node.find(bench.root), None, {}))
    for each, real in node.beside(subset):
        each.lengths = None  # An ensemble's epoch begins anew.
        if not each.children:
            each.narrow(kind(), real)
            each.audit(real)
    size = node.draw_size(dice)
    assert node.ready(size) in (subset.can_sample(size), None), f"can_sample({size}) is wrong"
    if subset.can_sample(size):
        node.check_batch(subset.sample(size), size)


def _resizable(buffer):
    fixed = buffer.choice or not buffer.writer.writes
    return not fixed and (buffer.store.rows or not _is_shared(buffer))


def _is_shared(buffer):
    nodes = [*buffer.store.buffers]
    for node in nodes:
        nodes += [node.parent] * bool(node.parent)
    return any("shared" in node.words for node in nodes)


@operation("resizing", ANY_MANNER)
def resize(world, dice):
    """A fresh `TensorStorage` could only be made in its first capacity, so it keeps that."""
    buffer = world.pick(
        b for b in world.twin.buffers() if _resizable(b) and "tensor" not in b.store.words
    )
    store = buffer.store
    capacity = 3 * dice.randint(1, max(2, store.first_capacity // 2))
    world.attempt(lambda bench: buffer.find(bench.root).resize(capacity))
    buffer.move_rows(capacity, buffer.find(world.root))
    names = {each.name for each in store.buffers}
    for node in world.twin.nodes():
        node.held = [
            Kept(batch=held.batch, drawn=[d.late() if d.buffer in names else d for d in held.drawn])
            for held in node.held
            if store.rows  # An empty storage has nowhere to keep its generations.
        ]


@operation("refusals")
def refuse_resize(world, dice):
    buffer = world.pick(buffer for buffer in world.twin.buffers() if not _resizable(buffer))
    if buffer.writer.writes and not (buffer.choice or buffer.find(world.root).shared):
        raise NotDone  # It is a copy of a shared buffer, and so private.
    errors = (RuntimeError, TypeError, ValueError)
    world.attempt(lambda bench: buffer.find(bench.root).resize(6), refused_with=errors)


@operation("refusals")
def refuse_emptying_a_subset(world, dice):
    nodes = (n for n in world.twin.nodes() if n.samples and "offline_to_online" not in n.words)
    node = world.pick(node for node in nodes if any(buffer.choice for buffer in node.buffers()))
    world.attempt(lambda bench: node.find(bench.root).empty(), refused_with=(RuntimeError,))


@operation("refusals")
def refuse_barred_row(world, dice):
    buffer, slot = world.pick(
        (buffer, slot)
        for buffer in world.twin.buffers()
        for slot in sorted({*range(len(buffer.store.rows))} - {*buffer.visible.drawable()})
    )
    index = edits.index_of(buffer.store, [slot])
    world.attempt(lambda bench: buffer.find(bench.root)[index], refused_with=(IndexError,))
