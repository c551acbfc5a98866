"""What may befall a call: nothing, inference mode, Ctrl-C or a full disk."""

import contextlib
import copy
import dataclasses
import logging
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import tensorreplay as tr
from tensorreplay.schema.streams import current_streams, run_on
from tests.machine import interrupting, user_code
from tests.machine.pictures import assert_alike, differences, digest, files, matches, picture


class NotDone(Exception):
    """An operation does not apply, or its call was stopped and has changed nothing."""


@dataclasses.dataclass
class Call:
    run: Callable
    """Takes a bench, and touches nothing else, so that it can be rehearsed on another."""
    refused_with: tuple = ()
    """The errors of which it must raise one."""
    repeatable: bool = False
    """Whether the twin may take it as not done, if that looks the same as done."""
    saves_to: str | None = None
    """The checkpoint that it replaces."""
    first_pieces: Callable | None = None
    """For a write in pieces: from the interrupted bench, the `run` that writes what was kept."""
    warm: bool = False
    """Whether it has a plan that a copy lacks, and so far fewer steps than its rehearsal."""


def plain(world, call):
    return _checked(world, call, call.run)


def inference(world, call):
    world.tally["calls in inference mode"] += 1
    return _checked(world, call, torch.inference_mode()(call.run))


def _checked(world, call, run):
    if not call.refused_with:
        return run(world.bench)
    before = _everything(world)
    assert isinstance(_refusal(run, call.refused_with)(world.bench), Exception), "it was accepted"
    assert_alike(_everything(world), before, "a refused call has changed")
    world.tally["refusals", world.steps[-1].operation] += 1
    return None


def full_disk(world, call):
    """The call may fit, or else it must fail and change nothing."""
    with _rehearsal(world) as bench:  # Kernels and modules are cached on disk at their first use.
        _refusal(call.run, call.refused_with)(bench)
    before, room = _everything(world), int(2 ** world.dice.uniform(0, 17))
    errors = (OSError, tr.CapacityError, tr.CheckpointError, *call.refused_with)
    with _file_size_limit(room):
        result = _refusal(call.run, errors)(world.bench)
    if not isinstance(result, Exception):
        assert not call.refused_with, "it was accepted"
        return result
    assert_alike(_everything(world), before, f"{result!r}, with room for {room} bytes, has changed")
    world.tally["refusals", "full disk"] += 1
    raise NotDone


def ctrl_c(world, call):
    """The buffer must end as before the call, or as a copy does that runs it undisturbed."""
    run, before = _refusal(call.run, call.refused_with), _seen(world, world.bench, call)
    with _rehearsal(world) as bench:
        rehearsed = interrupting.count_points(lambda: run(bench))
        after = _seen(world, bench, call)
    if before == after and not (call.refused_with or call.repeatable):
        return run(world.bench)  # The twin could not be told whether it had happened.
    untouched = call.first_pieces and dataclasses.replace(world.bench, root=_copy(world))
    reach = world.dice.choice([20, 60, 200]) if call.warm else rehearsed.points
    point = world.dice.randrange(min(reach, rehearsed.points))
    outcome = interrupting.at_point(lambda: run(world.bench), point)
    if not outcome.interrupted:
        return outcome.result
    world.tally["interrupts", world.steps[-1].operation] += 1
    streams = current_streams()
    interrupting.on_another_thread(lambda: run_on(streams, lambda: _take_every_lock(world)))
    found = _seen(world, world.bench, call)
    if matches(found, before, after):
        raise NotDone
    if matches(found, after, before):
        return rehearsed.result
    if call.first_pieces is not None:
        result = call.first_pieces(world.bench)(untouched)
        if found == _seen(world, untouched, call):
            world.tally["writes cut between pieces"] += 1
            return result
    raise AssertionError(
        f"after Ctrl-C at {outcome.where}, {differences(found, before)} are not as before the "
        f"call, and {differences(found, after)} not as after it"
    )


MANNERS = {"plain": plain, "inference": inference, "ctrl_c": ctrl_c, "full_disk": full_disk}


def _refusal(run, errors):
    """Return a `run` that returns these errors."""

    def catching(bench):
        try:
            return run(bench)
        except errors as error:
            return error

    return catching


def state(world, bench):
    stream = {("torch", "global generator"): digest(torch.get_rng_state())}
    return picture(world.twin, bench.root) | stream


def _everything(world):
    return state(world, world.bench) | files(world.bench.folder)


def _seen(world, bench, call):
    """Return the state, and what loads from the checkpoint that a call replaces."""
    found = state(world, bench)
    if call.saves_to is not None and (bench.folder / call.saves_to / "manifest.json").exists():
        saved, _ = world.twin.saved(bench.root)
        found["disk", call.saves_to] = picture(saved, user_code.load(bench.folder / call.saves_to))
    return found


def _take_every_lock(world):
    for _, real in world.twin.beside(world.root):
        if hasattr(real, "state_dict"):
            real.state_dict()


def _copy(world):
    root = copy.deepcopy(world.root)
    for node, real in world.twin.beside(root):
        if "shared" in node.words:
            real.share()
    return root


@contextlib.contextmanager
def _rehearsal(world):
    """Yield a bench with copies of the buffer and its checkpoints."""
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
        skip = shutil.ignore_patterns("scratch*")
        shutil.copytree(world.bench.folder, folder, ignore=skip, dirs_exist_ok=True)
        yield dataclasses.replace(world.bench, root=_copy(world), folder=Path(folder))


@contextlib.contextmanager
def _file_size_limit(size):
    """Python ignores SIGXFSZ, so a longer file is an OSError. It would cut bytecode files short."""
    limits, no_bytecode = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    logging.disable()
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        logging.disable(logging.NOTSET)
        sys.dont_write_bytecode = no_bytecode
