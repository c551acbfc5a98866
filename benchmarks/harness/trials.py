"""Time the rows on two trees in turns, again and again until each has its verdict."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness.discovery import select
from benchmarks.harness.results import Unmeasured
from benchmarks.harness.verdicts import Trial, Verdict, slowdown, verdict

ROUNDS = 41
LEAST_ROUNDS = 11
TRIAL_SECONDS = 4


@dataclass
class Outcome:
    """A row's trials, and either their verdict or why a side could not go on."""

    trials: list[Trial] = field(default_factory=list)
    verdict: Verdict | None = None
    at_base: Unmeasured | None = None
    at_head: Unmeasured | None = None

    @property
    def settled(self) -> bool:
        return bool(self.verdict or self.at_base or self.at_head)

    @property
    def failed(self) -> bool:
        return self.verdict is Verdict.SLOWER or bool(self.at_head and self.at_head.failed)


class Side:
    """A new interpreter in `tree`, which `benchmarks.harness.side` serves."""

    def __init__(self, tree: Path, timeout: float) -> None:
        self._tree = tree
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = [str(theirs.fileno()), str(timeout)]
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.harness.side", *arguments],
                cwd=tree,
                env={**os.environ, "PYTHONPATH": str(tree)},
                stdout=2,  # Only the table goes to standard output.
                pass_fds=[theirs.fileno()],
            )

    def ask(self, row: str | None = None) -> None:
        self._pipe.send(row)

    def answer(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError(f"The benchmarks do not run in {self._tree}.") from None

    def close(self) -> None:
        self._pipe.close()
        self._process.wait()


def compare_trees(
    base: Path, head: Path, patterns: Sequence[str], tolerance: float, timeout: float
) -> dict[str, Outcome]:
    """Try every chosen row, then only the unsettled ones, each time in new interpreters."""
    outcomes: dict[str, Outcome] = {}
    while not outcomes or not all(outcome.settled for outcome in outcomes.values()):
        with contextlib.ExitStack() as stack:
            sides = [
                stack.enter_context(contextlib.closing(Side(tree, timeout)))
                for tree in (base, head)
            ]
            _, rows = (side.answer() for side in sides)
            outcomes = outcomes or {name: Outcome() for name in select(rows, patterns)}
            for name, outcome in outcomes.items():
                if not outcome.settled:
                    add_trial(outcome, name, sides, tolerance)
    return outcomes


def add_trial(outcome: Outcome, name: str, sides: Sequence[Side], tolerance: float) -> None:
    for side in sides:  # Both fill their buffers at once, so this first turn does not count.
        side.ask(name)
    rounds = [[side.answer() for side in sides]]
    seconds = 0.0
    while not any(isinstance(answer, Unmeasured) for answer in rounds[-1]):
        seconds += sum(turn.wall for turn in rounds[-1])
        if len(rounds) > (ROUNDS if seconds < TRIAL_SECONDS else LEAST_ROUNDS):
            trial = Trial.of(rounds[1:])
            outcome.trials.append(trial)
            outcome.verdict = verdict(outcome.trials, tolerance)
            vote = trial.vote(tolerance).value
            print(f"{name}: {slowdown([trial]):.2f}x the time, {vote}", file=sys.stderr)
            return
        order = 1 if len(rounds) % 2 else -1  # Neither side always goes first.
        rounds.append([take_turn(side) for side in sides[::order]][::order])
    outcome.at_base, outcome.at_head = (
        answer if isinstance(answer, Unmeasured) else None for answer in rounds[-1]
    )


def take_turn(side: Side) -> Any:
    side.ask()
    return side.answer()
