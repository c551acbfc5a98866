"""A real buffer, its twin and its folder, through one program of operations."""

import contextlib
import itertools
import random
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tests.machine import placing
from tests.machine.building import Workshop, twin_of
from tests.machine.environments import Dice
from tests.machine.interrupting import hang_guard
from tests.machine.manners import MANNERS, Call, NotDone
from tests.machine.operations import OPERATIONS

EXPECTED_WARNINGS = "There are too few|.*short flat batch|.*td_error|Stored steps do not|.*env_ids"


class Step(NamedTuple):
    """An operation, the seed of all its choices, and what befalls its call."""

    operation: str
    seed: int = 0
    manner: str = "plain"

    def __str__(self):
        return ":".join(map(str, self)).removesuffix(":plain")

    @classmethod
    def parse(cls, text):
        operation, seed, *manner = text.split(":")
        return cls(operation, int(seed), *manner)


@dataclass
class Bench:
    """What a call works on: the real buffer and a folder. A rehearsal gets copies of both."""

    root: Any
    folder: Path


class World:
    flags = ""
    """What the long run needs to replay its programs."""

    def __init__(self, configuration, tally=None):
        torch.manual_seed(0)
        self.configuration, self.steps = configuration, []
        self.tally = Counter() if tally is None else tally
        self.temporary = tempfile.TemporaryDirectory(prefix="machine")
        self.serials = itertools.count(1)
        self.twin = self.new_twin()
        self.bench = Bench(None, Path(self.temporary.name))
        self.bench.root = self.twin.build(self.workshop())
        self.form = 0
        """The seed of the form that writes come in. It lasts for several, as in a program."""
        self.checkpoints = {}
        """What each folder holds, by name."""
        self.check_rows()
        self.tally["programs"] += 1

    @property
    def root(self):
        return self.bench.root

    def new_twin(self):
        return twin_of(self.configuration.removeprefix("sharded "), Dice(0, self.serials))

    def workshop(self):
        return Workshop(self.bench.folder)

    def run(self, step):
        """Carry out a step, and compare the rows with the twin's."""
        self.steps.append(step)
        self.manner, self.dice = step.manner, Dice(step.seed, self.serials)
        self.aside = random.Random(step.seed)
        with self.explaining(), placing.safely():
            with contextlib.suppress(NotDone):
                self.operate(step.operation, self.dice)
                self.tally["operations", step.operation] += 1
            self.check_rows()

    def operate(self, name, dice):
        OPERATIONS[name].function(self, dice)

    def check_rows(self):
        for buffer in self.twin.buffers():
            buffer.check_rows(buffer.find(self.root))

    def attempt(self, run, **details):
        """Make the step's main call, in its manner. `NotDone` says that it left no trace."""
        manner, self.manner = self.manner, "plain"
        return MANNERS[manner](self, Call(run, **details))

    @contextlib.contextmanager
    def plainly(self):
        """Keep the step's manner for a later call."""
        manner, self.manner = self.manner, "plain"
        yield
        self.manner = manner

    def sent(self, node, value):
        """Return an argument for `node`, perhaps on the accelerator. A list would keep it there."""
        moved = all(store.has_schema or "on_device" in store.words for store in node.stores())
        return placing.sent(value, self.aside) if moved else value

    def pick(self, choices):
        """Return one of `choices`. If there is none, the operation does not apply."""
        if not (choices := list(choices)):
            raise NotDone
        return self.dice.choice(choices)

    def finish(self):
        with self.explaining():
            for buffer in self.twin.buffers():
                buffer.audit(buffer.find(self.root))

    def close(self):
        self.bench.root = None
        self.temporary.cleanup()

    @contextlib.contextmanager
    def explaining(self):
        try:
            with warnings.catch_warnings(), hang_guard():
                warnings.filterwarnings("ignore", EXPECTED_WARNINGS)
                yield
        except Exception as error:
            error.steps = list(self.steps) or [Step("audit")]
            error.add_note(
                f"To replay: {replay_command(self.configuration, self.steps)}{self.flags}"
            )
            raise


def play(configuration, steps, tally=None, kind=World):
    """Run a whole program."""
    with contextlib.closing(kind(configuration, tally)) as world:
        for step in steps:
            world.run(step)
        world.finish()


def replay_command(configuration, steps):
    words = " ".join(map(str, steps))
    return f"python -m tests.machine --replay '{configuration}' {words}{placing.flags()}"
