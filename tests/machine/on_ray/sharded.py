"""Shards that are killed, paused and restarted, each beside the twin of a local buffer.

The twins learn from a write's receipt which shard took each row. Priorities stay at or below 1,
as it is left open when a shard hears of another's highest.
"""

import contextlib
import copy
import os
import pickle
import shutil
import warnings

import numpy as np
import pytest
import torch

import tensorreplay as tr
from tests.machine.drawing import CHOICES, OPTIONS, draw_buffer
from tests.machine.manners import NotDone
from tests.machine.operations.updates import for_each_target
from tests.machine.rows import arrays_of, as_tensordict, assert_rows
from tests.machine.twin.priorities import BETA
from tests.machine.world import Step, World
from tests.remote.cluster import impatient, local_copy, paused, process_of

SHARDS = 2
WORDS = {*OPTIONS, "memmap", "list", "lazy_stack", "prioritized", "top_k", "generations"}
WORDS |= {"transform", "n_step", "transition"}


class ShardedWorld(World):
    flags = " --ray"

    def __init__(self, configuration, tally=None):
        self.shards, self.faults, self.held = [], contextlib.ExitStack(), []
        self.paused, self.beta = None, BETA
        super().__init__(configuration, tally)
        self.shards = [self.new_twin() for _ in range(SHARDS)]
        self.saved = copy.deepcopy(self.shards)
        """What a restart brings back."""
        self.client, self.links = self.root, self.root._fleet.links

    def new_twin(self):
        twin = super().new_twin()
        twin.kind = lambda **arguments: tr.ShardedReplayBuffer(
            SHARDS, checkpoint_dir=self.bench.folder / "live", checkpoint_interval=None, **arguments
        )
        return twin

    def operate(self, name, dice):
        RULES[name][0](self, dice)

    def alive(self):
        dead = self.client.dead_shards
        return [shard for shard in range(SHARDS) if shard not in dead]

    def check_rows(self):
        for shard in self.alive() if self.shards else ():
            twin, real = self.shards[shard], local_copy(self.links[shard])
            twin.check_rows(real)
            if twin.priorities:
                assert real.sampler.beta == self.beta, f"beta is {real.sampler.beta}"
                twin.priorities.dropped = real.dropped_updates  # None count while it is away.
            twin.audit(real)

    def heal(self):
        self.faults.close()
        self.paused = None
        assert self.client.wait_for_shards(100), self.client.dead_shards

    def replaced(self, twins):
        self.shards, self.saved, self.held = copy.deepcopy(twins), copy.deepcopy(twins), []

    def finish(self):
        with self.explaining():
            self.heal()
            self.check_rows()

    def close(self):
        self.faults.close()
        self.root.close()
        super().close()

    @contextlib.contextmanager
    def explaining(self):
        with super().explaining():
            warnings.filterwarnings("ignore", r"shard \d+ (is left out|was restarted)|.*beta")
            yield


RULES = {}


def rule(weight):
    return lambda function: RULES.setdefault(function.__name__, (function, weight))[0]


def _write(world, dice, around=contextlib.nullcontext, rerouted=False):
    single = dice.chance(0.3)
    offer = world.twin.draft(dice, 1 if single else dice.randint(1, 12))
    rows, data = [row for _, row in offer], world.twin.as_data(offer, single)
    with around():
        where = (world.client.add if single else world.client.extend)(data).reshape(-1)
    world.twin.store.environments.advance(rows)
    assert len(where) == len(rows)
    for shard in where["buffer_ids"].unique().tolist():
        own, twin = np.flatnonzero(where["buffer_ids"] == shard), world.shards[shard]
        slots, store = where["index"].numpy(), twin.store
        if rerouted:  # A dead shard's part arrives second.
            own = own[np.argsort((slots[own] - store.cursor) % store.capacity)]
        twin.wrote([(twin, rows[at]) for at in own], slots[own], local_copy(world.links[shard]))


@rule(25)
def write(world, dice):
    _write(world, dice)


@rule(2)
def write_during_a_pause(world, dice):
    """The pause outlasts one try."""
    world.heal()
    process = process_of(dice.choice(world.links))

    @contextlib.contextmanager
    def around():
        with paused(process, 0.6), impatient(world.client, 0.5):
            yield

    _write(world, dice, around)
    world.tally["pauses"] += 1
    world.heal()


@rule(3)
def refuse_write(world, dice):
    world.pick(
        s for s in world.alive() if world.shards[s].store.rows and world.twin.store.has_schema
    )
    if world.twin.words & {"transform", "top_k"}:  # An empty shard is not vetted through those.
        raise NotDone
    data = world.twin.as_data(world.twin.draft(dice, 8), False)
    with pytest.raises(tr.SchemaError):
        world.client.extend(data.exclude("score"))


@rule(20)
def sample(world, dice):
    size, before = dice.choice([3, 12, 40]), world.alive()
    world.pick(shard for shard in before if world.shards[shard].store.rows)
    batch = world.client.sample(size)
    if world.alive() != before:  # One came back, and may have had a say in the weights.
        raise NotDone
    assert len(batch) == size
    twins = {s: world.shards[s] for s in before if world.shards[s].store.rows}
    least = {
        s: min(t.priorities.masses(t.store).values()) for s, t in twins.items() if t.priorities
    }
    ids, drawn = batch["index", "buffer_ids"], []
    for shard in ids.unique().tolist():
        part = batch[ids == shard].clone()  # The parts of a lazy stack share its rows.
        arrays = arrays_of(part.set("index", part["index", "index"]))
        if least:
            arrays["priority_weight"] = arrays["priority_weight"] ** (BETA / world.beta)
        scale = (least[shard] / min(least.values())) ** -BETA if least else 1.0
        drawn += [d._replace(buffer=shard) for d in twins[shard].check_arrays(arrays, None, scale)]
    world.held = [*world.held[-2:], (batch[ids.argsort(stable=True)], drawn)]


@rule(12)
def update_from_sample(world, dice):
    batch, drawn = world.pick(world.held if world.twin.priorities else ())
    values = for_each_target(drawn, lambda: dice.choice([2**-12, 0.125, 0.5, 1.0]))
    world.twin.send_priorities(world.client, batch, torch.tensor(values), dice.chance(0.5))
    for each, value in zip(drawn, values, strict=True):
        if each.buffer != world.paused:
            world.shards[each.buffer].take_priorities([(each.target, value)])


def _some_rows(world, dice):
    stored = [(s, slot) for s in world.alive() for slot in range(len(world.shards[s].store.rows))]
    world.pick(stored)
    places = dice.sample(stored, dice.randint(1, min(5, len(stored))))
    return places, dict(zip(("buffer_ids", "index"), torch.tensor(places).T, strict=True))


@rule(6)
def read_rows(world, dice):
    places, index = _some_rows(world, dice)
    rows = [world.twin.shown(world.shards[shard].store.rows[slot]) for shard, slot in places]
    assert_rows(arrays_of(world.client[index]), rows, world.twin.store.side)


@rule(5)
def assign_rows(world, dice):
    places, index = _some_rows(world, dice)
    rows = [world.twin.store.environments.stray(dice) for _ in places]
    world.client[index] = as_tensordict(rows, world.twin.store.side)
    for (shard, slot), row in zip(places, rows, strict=True):
        world.shards[shard].store.put(slot, world.twin.stored(row))


@rule(5)
def set_beta(world, dice):
    if not world.twin.priorities:
        raise NotDone
    world.client.sampler.beta = world.beta = dice.choice([0.25, 0.5, 0.75, 1.0])


@rule(3)
def new_client(world, dice):
    world.heal()
    world.client = pickle.loads(pickle.dumps(world.root))


@rule(4)
def checkpoint(world, dice):
    if world.paused is not None:
        with impatient(world.client, 0.2), pytest.raises(tr.ShardError):
            world.client.checkpoint()
    world.heal()
    world.client.checkpoint()
    world.saved = copy.deepcopy(world.shards)


@rule(2)
def save(world, dice):
    world.heal()
    name = dice.choice(["first", "second"])
    world.client.dumps(world.bench.folder / name)
    world.checkpoints[name] = copy.deepcopy(world.shards), world.beta, world.client.state_dict()


@rule(2)
def load(world, dice):
    name = world.pick(world.checkpoints)
    world.heal()
    twins, world.beta, state = world.checkpoints[name]
    if dice.chance(0.5):
        world.client.loads(world.bench.folder / name)
    else:
        world.client.load_state_dict(state)
    world.replaced(twins)


@rule(2)
def refuse_load(world, dice):
    name, damaged = world.pick(world.checkpoints), world.bench.folder / "damaged"
    world.heal()
    shutil.rmtree(damaged, ignore_errors=True)
    shutil.copytree(world.bench.folder / name, damaged)
    files = (damaged / f"shard-{dice.randrange(SHARDS)}-of-{SHARDS}").glob("*.npy")
    os.truncate(max(files, key=os.path.getsize), 10)
    with pytest.raises(tr.CheckpointError):
        world.client.loads(damaged)


@rule(1)
def empty(world, dice):
    world.heal()
    world.client.empty()
    for twin in world.shards:
        twin.empty()
    world.replaced(world.shards)


@rule(2)
def pause(world, dice):
    world.heal()
    shard = dice.randrange(SHARDS)
    world.faults.enter_context(paused(process_of(world.links[shard])))
    world.paused = shard
    with impatient(world.client, 0.3):
        assert shard in world.client.dead_shards
    while not world.client._fleet.alive():  # The other may have been slow.
        pass
    world.tally["pauses"] += 1


@rule(2)
def kill(world, dice):
    """The client first meets the death in a write, or else in the next check."""
    world.heal()
    shard = dice.randrange(SHARDS)
    process = process_of(world.links[shard])
    process.kill()
    process.wait()
    world.shards[shard] = copy.deepcopy(world.saved[shard])
    world.held = [
        (batch, [each.late() if each.buffer == shard else each for each in drawn])
        for batch, drawn in world.held
    ]
    world.tally["kills and restarts"] += 1
    if dice.chance(0.7) and world.twin.writer.ring:
        _write(world, dice, rerouted=True)


def draw(dice, selection, length=120):
    """Return a configuration and a program for it."""
    banned = {word for _, words in CHOICES for word in words} - WORDS
    given = {"prioritized"} if dice.random() < 0.7 else set()
    names = dice.choices(list(RULES), [weight for _, weight in RULES.values()], k=length)
    steps = [Step(name, dice.randrange(1000)) for name in names]
    return f"sharded {draw_buffer(dice, given, banned)}", steps
