"""Calls that something refuses, in any one buffer of a composite. Nothing may change."""

import copy
import math
import os
import shutil

import torch

import tensorreplay as tr
from tests.machine import user_code
from tests.machine.manners import NotDone
from tests.machine.operations import checkpoints, edits, updates, writes
from tests.machine.operations.registry import operation
from tests.machine.rows import PRIORITY, arrays_of, as_tensordict, path
from tests.machine.twin.samplers import Prioritized, Uniform


def refuse_write(world, refuses, errors, changes=None, spoil=None):
    """Offer rows to a buffer that `refuses`, alone or with others' rows.

    One of its rows gets the `changes`. `spoil` takes the data, and the place of a key in it.
    """
    dice = world.dice
    buffer = world.pick(b for b in world.twin.buffers() if b.writer.writes and refuses(b))
    nodes = [node for node in world.twin.nodes() if node.writes and buffer in node.buffers()]
    node, single = dice.choice([nodes[0], *nodes]), dice.chance(0.2)
    single &= "routed_by_dim" not in node.words
    offer = node.draft(dice, 1 if single else dice.randint(3, 9))
    at = world.pick(at for at, (owner, _) in enumerate(offer) if owner is buffer)
    changes = changes or {}
    if PRIORITY in changes:
        offer = [(b, row | {PRIORITY: 1.0} if b.of_steps else row) for b, row in offer]
    # The row is due at once, and no writer that ranks would turn it down unread.
    due = {key: True for key in offer[at][1] if key == "next.done"}
    offer[at] = buffer, offer[at][1] | due | {"score": 99.0} | changes
    data = node.as_data(offer, single)
    if spoil is not None:
        spoil(data, lambda key: path(node.key_in_data(buffer, key)))
    run = writes.call_of(node, writes.in_form(world, node, data, single), single)
    if not buffer.writer.ring and _turned_down(world, run, buffer, offer[at][1]):
        raise NotDone
    world.attempt(run, refused_with=errors)


def _turned_down(world, run, buffer, row):
    """Tell whether a selective writer drops the bad row, which it then need not check."""
    bench = copy.deepcopy(world.bench)
    try:
        with torch.random.fork_rng(devices=[]):
            run(bench)
    except Exception:
        return False
    return row["serial"] not in arrays_of(buffer.find(bench.root).storage[:])["serial"]


def _has_schema(buffer):
    return buffer.store.has_schema and buffer.store.rows


@operation("refusals")
def refuse_by_schema(world, dice):
    def drop(data, key):
        del data[key("version")]

    def reshape(data, key):
        data[key("state")] = data[key("state")][..., :2]

    def reshape_beside_a_new_key(data, key):
        reshape(data, key)
        data[key("new")] = data[key("version")]

    spoil = dice.choice([drop, reshape, reshape_beside_a_new_key, None])
    changes = {"action": 0.5} if spoil is None else None
    refuse_write(world, _has_schema, (tr.SchemaError,), changes, spoil)


@operation("refusals")
def refuse_by_room(world, dice):
    def lengthen(data, key):
        rows = [torch.ones(3000, dtype=torch.int64)] * data.numel()
        long = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        data[key("tokens")] = long if data.ndim else rows[0]

    refuse_write(world, lambda buffer: buffer.store.room, (tr.SchemaError,), spoil=lengthen)


@operation("refusals")
def refuse_by_writer(world, dice):
    refuse_write(world, lambda buffer: buffer.writer.ranks, (ValueError,), {"score": math.nan})


@operation("refusals")
def refuse_by_dtype(world, dice):
    refuse_write(world, lambda b: "dtypes" in b.store.words, (tr.SchemaError,), {"action": 300})


@operation("refusals")
def refuse_by_overlap(world, dice):
    changes = {"next.pixels": (1, 2)}
    refuse_write(world, lambda b: "deduplicate" in b.store.words, (tr.OverlapError,), changes)


@operation("refusals")
def refuse_by_transform(world, dice):
    errors, changes = (user_code.PoisonError,), {"action": user_code.POISON}
    refuse_write(world, lambda buffer: "transform" in buffer.words, errors, changes)


@operation("refusals")
def refuse_by_priority(world, dice):
    def refuses(buffer):
        return buffer.priorities and buffer.of_steps and "lockstep" not in world.twin.words

    refuse_write(world, refuses, (tr.PriorityError,), {PRIORITY: dice.choice([math.nan, math.inf])})


@operation("refusals")
def refuse_by_dataset(world, dice):
    buffer = world.pick(buffer for buffer in world.twin.buffers() if not buffer.writer.writes)
    data = buffer.as_data(buffer.draft(dice, 2), False)
    world.attempt(writes.call_of(buffer, data, False), refused_with=(RuntimeError,))


@operation("refusals")
def refuse_assignment(world, dice):
    buffer = edits.editable(world, by_key=True)
    store, slots = buffer.store, edits.some_slots(buffer, dice)
    rows = [store.environments.stray(dice) | buffer.labels for _ in slots]
    rows[-1] |= {"action": 300 if "dtypes" in store.words else 0.5}
    index, data = edits.index_of(store, slots), as_tensordict(rows, store.side)
    index, data = world.sent(buffer, index), world.sent(buffer, data)
    world.attempt(
        lambda bench: buffer.find(bench.root).__setitem__(index, data),
        refused_with=(tr.SchemaError,),
    )


@operation("refusals")
def refuse_update(world, dice):
    node, held = updates.held_sample(world, updates.is_prioritized)
    bad = world.pick(d for d in held.drawn if d.target and world.twin.named(d.buffer).priorities)
    signed = world.twin.words & {"independent", "lockstep"}
    value = dice.choice([math.nan, math.inf] + [-1.0] * (not signed))
    values = [value if each == bad else 7.0 for each in held.drawn]
    update = updates.update_call(world, node, held, values, dice.chance(0.5))

    def run(bench):
        update(bench)
        for buffer in node.buffers():  # A device reports later: at the latest when it is read.
            if buffer.priorities and "on_device" in buffer.words:
                buffer.find(bench.root).sampler.priorities.tolist()

    world.attempt(run, refused_with=(tr.PriorityError,))


@operation("refusals")
def refuse_patch(world, dice):
    """One row's new action does not fit its buffer's narrow dtype."""
    node, held = updates.held_sample(world, updates.takes_patches)
    stores = [world.twin.named(each.buffer).store for each in held.drawn]
    bad = world.pick(
        each
        for each, store in zip(held.drawn, stores, strict=True)
        if "dtypes" in store.words and each.stay in store.slots
    )
    actions = torch.tensor([300 if each[:2] == bad[:2] else 5 for each in held.drawn])
    run = updates.patch_call(world, node, held.batch, {"action": actions})
    world.attempt(run, refused_with=(tr.SchemaError,))


def damage(folder, dice, kinds):
    """Spoil one file as a bad disk would, which changes no time stamp."""
    files = [file for file in folder.iterdir() if file.stat().st_size]
    file = dice.choice(sorted(files, key=lambda file: file.name.partition("-")[2]))
    status, content, kind = file.stat(), bytearray(file.read_bytes()), dice.choice(kinds)
    at = dice.randrange(len(content) - 1)
    content[at] ^= 0x10
    if kind == "delete":
        return file.unlink()
    file.write_bytes(content if kind == "flip" else content[:at])
    return os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@operation("refusals")
def refuse_damaged(world, dice):
    name, folder = checkpoints.checkpoint(world), world.bench.folder
    shutil.rmtree(folder / "other", ignore_errors=True)
    damage(shutil.copytree(folder / name, folder / "other"), dice, ["flip", "cut", "delete"])
    read = dice.choice(["loads", "loads", user_code.load, tr.checkpoint.verify])

    def run(bench):
        (checkpoints.saver(world, bench.root).loads if read == "loads" else read)(
            bench.folder / "other"
        )

    world.attempt(run, refused_with=(tr.CheckpointError,))


@operation("refusals")
def refuse_misfit(world, dice):
    """Load a sound checkpoint in which one uniform buffer has priorities."""
    other = checkpoints.new_twin(world, world.twin)
    saved = other.saved([None])[0]
    if "epochs" in saved.words:
        raise NotDone
    world.pick(b for b in saved.buffers() if type(b.sampler) is Uniform).sampler = Prioritized()
    root = other.build(world.workshop())
    for node, real in other.beside(root):
        if node.writes and not node.children:
            offer = node.draft(dice, 2)
            real.extend(node.as_data(offer, False))
            node.store.environments.advance([row for _, row in offer])
    shutil.rmtree(world.bench.folder / "other", ignore_errors=True)
    checkpoints.saver(world, root).dumps(world.bench.folder / "other")
    world.attempt(
        lambda bench: checkpoints.saver(world, bench.root).loads(bench.folder / "other"),
        refused_with=(tr.CheckpointError,),
    )


@operation("healing", ("plain",))
def save_over_damage(world, dice):
    """Once damage has been found, the next save must not build on it."""
    checkpoints.save_to(world, "first")
    folder = world.bench.folder / "first"
    damage(folder, dice, ["flip"])
    find = dice.choice([user_code.load, tr.checkpoint.verify])
    world.attempt(lambda bench: find(folder), refused_with=(tr.CheckpointError,))
    checkpoints.save_to(world, "first")
    checkpoints.rebuild(world, "first")
