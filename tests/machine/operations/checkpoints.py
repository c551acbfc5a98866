"""Every way of saving, loading and copying. The program goes on with what was loaded."""

import contextlib
import copy
import io
import pickle

import torch

import tensorreplay as tr
from tests.machine import user_code
from tests.machine.manners import NotDone
from tests.machine.operations import writes
from tests.machine.operations.registry import ANY_MANNER, UNDISTURBED, operation
from tests.machine.pictures import assert_alike, picture
from tests.machine.twin.node import Kept


def saver(world, root):
    """Return the real buffer whose methods save and load."""
    return world.twin.saved(root)[1]


def moment(world):
    """Return the twin as it is now, and a picture of the buffer."""
    return Kept(twin=copy.deepcopy(world.twin), picture=picture(*world.twin.saved(world.root)))


def resume(world, saved, root, target):
    """Go on with `root`, which was like the twin `target` and has loaded the moment `saved`."""
    twin, moved = copy.deepcopy(saved.twin), False
    twin.loaded_into(target)
    for store, wanted in zip(twin.stores(), target.stores(), strict=True):
        if store.capacity != wanted.capacity:
            first, moved = store.buffers[0], True
            first.move_rows(wanted.capacity, first.find(root))
    twin.settled_in(target)
    for node in twin.nodes() if moved else ():
        node.held, node.earlier = [], []
    world.twin, world.bench.root = twin, root
    if not moved:
        assert_alike(picture(*twin.saved(root)), saved.picture, "a load has not restored")


def new_twin(world, twin):
    """Return the twin of a buffer that is made like `twin`'s, and has not been used."""
    fresh = world.new_twin()
    for store, model in zip(fresh.stores(), twin.stores(), strict=True):
        store.capacity = model.capacity
    return fresh


def checkpoint(world):
    """Return the name of a checkpoint, new or old."""
    if not world.checkpoints:
        with world.plainly():
            save_to(world, "first")
    return world.dice.choice(list(world.checkpoints))


def save_to(world, name):
    now = moment(world)
    world.attempt(
        lambda bench: saver(world, bench.root).dumps(bench.folder / name),
        saves_to=name,
        repeatable=True,
    )
    world.checkpoints[name] = now


@operation("checkpoints", ANY_MANNER, weight=2)
def save(world, dice):
    """Most saves go where an earlier one is, and build on its files."""
    save_to(world, dice.choice(["first", "first", "first", "second", "third"]))


@operation("checkpoints", ("plain", "full_disk"))
def save_on_a_thread(world, dice):
    name, now = dice.choice(["first", "second"]), moment(world)
    world.attempt(lambda b: saver(world, b.root).dumps(b.folder / name, background=True).result())
    world.checkpoints[name] = now


@operation("checkpoints", UNDISTURBED)
def save_while_writing(world, dice):
    name, now = dice.choice(["first", "second"]), moment(world)
    saving = world.attempt(lambda b: saver(world, b.root).dumps(b.folder / name, background=True))
    try:
        writes.extend(world, dice)
    finally:
        saving.result()
        world.checkpoints[name] = now


@operation("checkpoints", ANY_MANNER, weight=2)
def load_into_live(world, dice):
    name = checkpoint(world)
    world.attempt(lambda bench: saver(world, bench.root).loads(bench.folder / name))
    resume(world, world.checkpoints[name], world.root, world.twin)


@operation("checkpoints", UNDISTURBED)
def load_into_fresh(world, dice):
    name = checkpoint(world)
    target = new_twin(world, world.checkpoints[name].twin)
    root = target.build(world.workshop())
    world.attempt(lambda bench: saver(world, root).loads(bench.folder / name))
    resume(world, world.checkpoints[name], root, target)


def rebuild(world, name, **options):
    saved = world.checkpoints[name]
    loaded = world.attempt(lambda b: user_code.load(b.folder / name, **options), repeatable=True)
    target = new_twin(world, saved.twin)
    for store in target.stores():
        store.capacity = options.get("max_size", store.capacity)
    resume(world, saved, target.around(loaded, world.workshop()), target)


@operation("checkpoints")
def load(world, dice):
    rebuild(world, checkpoint(world))


@operation("checkpoints", UNDISTURBED)
def load_resized(world, dice):
    stores = world.twin.stores()
    if any("tensor" in store.words for store in stores):
        raise NotDone
    capacity = min(store.first_capacity for store in stores)
    rebuild(world, checkpoint(world), max_size=3 * dice.randint(1, max(2, capacity // 2)))


@operation("checkpoints", UNDISTURBED)
def load_mapped(world, dice):
    """A mapped buffer reads and samples, and refuses writes. The program goes on without it."""
    if any("on_device" in store.words for store in world.twin.stores()):
        raise NotDone
    name = checkpoint(world)
    loaded = world.attempt(lambda bench: user_code.load(bench.folder / name, mmap=True))
    twin = copy.deepcopy(world.checkpoints[name].twin)
    node = twin.saved([None])[0]
    for buffer, real in node.beside(loaded):
        if not buffer.children:
            if buffer.writes and buffer.writer.ring:
                with contextlib.suppress(tr.CheckpointError):
                    real.extend(buffer.as_data(buffer.draft(dice, 2), False))
                    raise AssertionError("a mapped buffer took a write")
            buffer.check_rows(real)
            buffer.audit(real)
    size = node.draw_size(dice)
    if loaded.can_sample(size):
        node.before_sampling()
        node.check_sample(loaded.sample(size), size)


@operation("checkpoints", UNDISTURBED)
def verify(world, dice):
    name = checkpoint(world)
    world.attempt(lambda bench: tr.checkpoint.verify(bench.folder / name))


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@operation("checkpoints")
def state_dict_into_fresh(world, dice):
    now, target = moment(world), new_twin(world, world.twin)
    state = world.attempt(lambda bench: saver(world, bench.root).state_dict(), repeatable=True)
    root = target.build(world.workshop())
    saver(world, root).load_state_dict(through_a_file(state))
    resume(world, now, root, target)


@operation("checkpoints", ANY_MANNER)
def state_dict_into_live(world, dice):
    """The write in between must reach neither the state nor the buffer that loads it."""
    now, state = moment(world), saver(world, world.root).state_dict()
    with world.plainly():
        writes.extend(world, dice)
    world.attempt(lambda bench: saver(world, bench.root).load_state_dict(state))
    resume(world, now, world.root, world.twin)


@operation("resumes", ("plain",))
def resume_often(world, dice):
    """What grows with each load outgrows any integer in as many loads as that has bits."""
    if sum(store.capacity * store.side**2 for store in world.twin.stores()) > 10_000:
        raise NotDone
    now, real = moment(world), saver(world, world.root)
    for _ in range(70):
        real.load_state_dict(real.state_dict())
    resume(world, now, world.root, world.twin)


def go_on_with(world, make_copy):
    before = picture(world.twin, world.root)
    world.bench.root = world.attempt(lambda bench: make_copy(bench.root))
    assert_alike(picture(world.twin, world.root), before, "a copy differs")


@operation("copies", UNDISTURBED)
def pickled(world, dice):
    go_on_with(world, lambda root: pickle.loads(pickle.dumps(root)))


@operation("copies", UNDISTURBED)
def deepcopied(world, dice):
    go_on_with(world, copy.deepcopy)
