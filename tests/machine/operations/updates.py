"""The ways back from a sample to its rows, which may have been overwritten meanwhile."""

import itertools

import torch

from tests.machine.operations.edits import column
from tests.machine.operations.registry import operation

VALUES = [2**-12, 0.125, 0.5, 1.0, 3.0, 40.0]


def held_sample(world, condition=lambda node: True):
    """Return a node and one of the samples that it gave, early or late."""
    nodes = [node for node in world.twin.nodes() if condition(node)]
    return world.pick((node, held) for node in nodes for held in node.held)


def is_prioritized(node):
    return any(buffer.priorities for buffer in node.buffers())


def for_each_target(drawn, make):
    """Return a value for each element: the same for all that go to one row."""
    values = {key: make() for key in dict.fromkeys((d.buffer, d.target) for d in drawn)}
    return [values[d.buffer, d.target] for d in drawn]


def update_call(world, node, held, values, keyed):
    values = world.sent(node, torch.tensor(values))
    return lambda bench: node.send_priorities(node.find(bench.root), held.batch, values, keyed)


@operation("updates", weight=3)
def update_from_sample(world, dice):
    node, held = held_sample(world, is_prioritized)
    values = for_each_target(held.drawn, lambda: dice.choice(VALUES))
    world.attempt(update_call(world, node, held, values, dice.chance(0.5)))
    node.reprioritize(held.drawn, values)


@operation("updates")
def update_by_index(world, dice):
    """Values rise, so the last of a repeated index is also its highest."""
    buffer = world.pick(b for b in world.twin.buffers() if b.priorities and b.store.rows)
    store = buffer.visible
    slots = dice.choices(range(len(store.rows)), k=dice.randint(1, 8))
    values, index = sorted(dice.choices(VALUES, k=len(slots))), store.index_of(slots)
    given = [world.sent(buffer, each) for each in (index, torch.tensor(values))]
    world.attempt(lambda bench: buffer.find(bench.root).update_priority(*given))
    for slot, value in zip(slots, values, strict=True):
        buffer.priorities.update(store, store.stays[slot], value)


def takes_patches(node):
    """Tell whether a node's samples carry generations, and all its rows can be edited."""
    buffers = node.buffers()
    return not node.words & {"independent", "lockstep"} and all(
        b.writes
        and b.store.has_schema
        and b.store.rows
        and (b.priorities or "generations" in b.words)
        for b in buffers
    )


def patch_call(world, node, batch, patch):
    patch = world.sent(node, patch)
    patch = {key: value.reshape(*batch.shape, *value.shape[1:]) for key, value in patch.items()}
    where = {"index": batch["index"], "generation": batch["index_generation"]}
    return lambda bench: node.find(bench.root).update_if_present(**where, patch=patch)


@operation("updates")
def update_if_present(world, dice):
    node, held = held_sample(world, takes_patches)
    rows = [(world.twin.named(each.buffer).store, each.stay) for each in held.drawn]
    scores = {row: dice.score() for row in rows}
    patch = {"score": column(rows[0][0], "score", [scores[row] for row in rows])}
    result = world.attempt(patch_call(world, node, held.batch, patch))
    real = (held.batch["index_generation"] >= -1).flatten().tolist()
    if "validity_mask" in held.batch:
        assert real == held.batch["validity_mask"].flatten().tolist(), "other rows are padding"
    present = [ok and stay in store.slots for ok, (store, stay) in zip(real, rows, strict=True)]
    assert result.updated.flatten().tolist() == present, "other rows were patched"
    for store, stay in itertools.compress(rows, present):
        store.edit(store.slots[stay], {"score": scores[store, stay]})
