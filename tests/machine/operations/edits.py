"""Writes by index and by key, which go round the writer."""

import math

import torch

from tests.machine.manners import NotDone
from tests.machine.operations.registry import operation
from tests.machine.rows import PRIORITY, as_tensordict, path


def editable(world, *, by_key=False):
    return world.pick(
        buffer
        for buffer in world.twin.buffers()
        if buffer.writes and buffer.store.rows and (buffer.store.has_schema or not by_key)
    )


def some_slots(buffer, dice, *, readable=False):
    slots = buffer.visible.drawable() if readable else range(len(buffer.store.rows))
    if not slots:
        raise NotDone
    return dice.sample(slots, min(len(slots), dice.choice([1, 2, len(slots)])))


def index_of(store, slots, *, as_stored=False):
    """A buffer's `[]` takes the environment first, and its storage the time."""
    slots = torch.tensor(slots)
    if store.lanes == 1:
        return slots
    return (slots // store.lanes, slots % store.lanes)[:: 1 if as_stored else -1]


def column(store, key, values):
    return as_tensordict([{key: value} for value in values], store.side)[path(key)]


@operation("edits")
def assign_rows(world, dice):
    """Rows that are assigned count as new."""
    buffer = editable(world)
    store, slots = buffer.store, some_slots(buffer, dice)
    rows = [store.environments.stray(dice) | buffer.labels for _ in slots]
    index, data = index_of(store, slots), as_tensordict(rows, store.side)
    if len(slots) == store.lanes == 1:
        index, data = slots[0] - dice.choice([0, len(store.rows)]), data[0]
    index, data = world.sent(buffer, index), world.sent(buffer, data)
    world.attempt(lambda bench: buffer.find(bench.root).__setitem__(index, data))
    for slot, row in zip(slots, rows, strict=True):
        store.put(slot, buffer.stored(row))
    buffer.make_room(buffer.find(world.root))


@operation("edits")
def write_back(world, dice):
    """Rows that return to their own index count as edited, and keep their priorities."""
    buffer = editable(world, by_key=True)
    store, slots = buffer.store, some_slots(buffer, dice, readable=True)
    index, scores = world.sent(buffer, index_of(store, slots)), [dice.score() for _ in slots]
    data = buffer.find(world.root)[index].exclude(PRIORITY)
    data["score"] = column(store, "score", scores)
    world.attempt(lambda bench: buffer.find(bench.root).__setitem__(index, data))
    for slot, score in zip(slots, scores, strict=True):
        store.edit(slot, {"score": score})


@operation("edits")
def set_key(world, dice):
    """Edit a key that some index follows, or one that is packed."""
    buffer = editable(world, by_key=True)
    store, slots = buffer.store, some_slots(buffer, dice)
    makers = {"score": dice.score, "prompt": lambda: dice.randrange(3), "next.done": lambda: True}
    key = dice.choice([key for key in makers if key in store.rows[0]])
    values = [makers[key]() for _ in slots]
    index, data = index_of(store, slots, as_stored=True), column(store, key, values)
    index, data = world.sent(buffer, index), world.sent(buffer, data)
    world.attempt(lambda bench: buffer.find(bench.root).set_at_(path(key), data, index))
    for slot, value in zip(slots, values, strict=True):
        store.edit(slot, {key: value})
    for each in store.buffers:  # A row keeps its priority if nobody sees that it left the subset.
        if each.choice and each.priorities:
            each.choice.learn(each, each.find(world.root))
            each.audit(each.find(world.root))


@operation("edits")
def set_ragged_key(world, dice):
    """A row of another length takes the room of the oldest, but never its own."""
    buffer = world.pick(b for b in world.twin.buffers() if b.writes and b.store.room)
    store, slot = buffer.store, some_slots(buffer, dice, readable=True)[0]
    value = dice.randrange(7), store.rows[slot]["serial"]
    index, data = index_of(store, [slot]), column(store, "tokens", [value])
    index, data = world.sent(buffer, index), world.sent(buffer, data)
    world.attempt(lambda bench: buffer.find(bench.root).set_at_("tokens", data, index))
    store.edit(slot, {"tokens": value})
    time, store.times[slot] = store.times[slot], math.inf
    buffer.make_room(buffer.find(world.root))
    store.times[slot] = time


@operation("edits")
def assign_key(world, dice):
    buffer = editable(world, by_key=True)
    store, slots = buffer.store, world.pick(filter(None, [buffer.visible.drawable()]))
    scores = [dice.score() for _ in slots]
    data = column(store, "score", scores)
    data = (
        data
        if store.lanes == 1 or len(slots) < len(store.rows)
        else data.reshape(-1, store.lanes).T
    )
    data = world.sent(buffer, data)
    world.attempt(lambda bench: buffer.find(bench.root).__setitem__("score", data))
    for slot, score in zip(slots, scores, strict=True):
        store.edit(slot, {"score": score})
