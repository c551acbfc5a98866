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


class Stopped(Exception):
    """Holds, for each side, why it cannot go on with a row, or None."""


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

    def ask(self, request: str | int) -> None:
        """Ask for a row to be set up, or for a turn of so many calls of that row."""
        self._pipe.send(request)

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
    try:
        trial = run_trial(name, sides)
    except Stopped as stop:
        outcome.at_base, outcome.at_head = stop.args
        return
    outcome.trials.append(trial)
    outcome.verdict = verdict(outcome.trials, tolerance)
    vote = trial.vote(tolerance).value
    print(f"{name}: {slowdown([trial]):.2f}x the time, {vote}", file=sys.stderr)


def run_trial(name: str, sides: Sequence[Side]) -> Trial:
    for side in sides:  # Both fill their buffers at once.
        side.ask(name)
    # A turn starts with cold caches, so both sides must spread that over as many calls.
    calls = min(checked([side.answer() for side in sides]))
    rounds, seconds = [], 0.0
    while len(rounds) < (ROUNDS if seconds < TRIAL_SECONDS else LEAST_ROUNDS):
        order = 1 if len(rounds) % 2 else -1  # Neither side always goes first.
        rounds.append(checked([take_turn(side, calls) for side in sides[::order]][::order]))
        seconds += sum(turn.wall for turn in rounds[-1])
    return Trial.of(rounds)


def checked(answers: list[Any]) -> list[Any]:
    reasons = [answer if isinstance(answer, Unmeasured) else None for answer in answers]
    if any(reasons):
        raise Stopped(*reasons)
    return answers


def take_turn(side: Side, calls: int) -> Any:
    side.ask(calls)
    return side.answer()
