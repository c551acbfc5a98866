"""The long run: seeded programs on random configurations, each checked against a naive twin."""

import argparse
import contextlib
import faulthandler
import itertools
import os
import random
import re
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import torch

from tests.devices.accelerators import NAMES, accelerator_named
from tests.machine import placing
from tests.machine.configurations import BRIEF, ON_AN_ACCELERATOR
from tests.machine.drawing import draw_configuration
from tests.machine.programs import draw_program
from tests.machine.selection import FEATURES, Selection
from tests.machine.shortening import shorten
from tests.machine.world import Step, play, replay_command

ON_RAY = ["single", "sharded"]


def parser():
    features = "\n".join(f"{kind}: {' '.join(sorted(names))}" for kind, names in FEATURES.items())
    found = argparse.ArgumentParser(
        "python -m tests.machine",
        description=__doc__,
        epilog=f"Features. A+B leaves them out only where they meet.\n{features}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    found.add_argument("--minutes", type=float, default=10, help="how long to run")
    found.add_argument("--seed", type=int, default=0)
    found.add_argument("--without", nargs="+", default=[], metavar="FEATURE")
    found.add_argument("--verbose", action="store_true", help="print each program before it runs")
    found.add_argument("--replay", nargs="+", metavar="TEXT", help="a configuration, and steps")
    found.add_argument("--shorten", action="store_true", help="cut a replay to the steps it needs")
    found.add_argument(
        "--ray", nargs="*", choices=ON_RAY, help="run on a local Ray: these kinds, or both"
    )
    found.add_argument("--accelerator", choices=NAMES, help="put rows and arguments on it")
    found.add_argument("--no-float64", action="store_true", help="have it refuse float64")
    return found


def programs(seed, selection):
    brief, places = BRIEF, ()
    if placing.ACCELERATOR.get():
        brief, places = ON_AN_ACCELERATOR, ["on_device"] * 4 + ["to_device", ""]
    for number in itertools.count():
        dice = random.Random(f"{seed} {number}")
        configuration = (
            dice.choice(brief) if dice.random() < 0.15 else draw_configuration(dice, places)
        )
        if selection.allows(configuration):
            length = 12 if re.search("huge|giant|many", configuration) else 40
            yield configuration, draw_program(dice, configuration, selection, length)


def kind_of(error):
    """Return what failures with one cause tend to share: the error, its line and the manner."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = str(Path(__file__).parents[2])
    last = [f for f in frames if f.filename.startswith(ours) and "standin" not in f.filename]
    where = f"{os.path.relpath(last[-1].filename)}:{last[-1].lineno}"
    step = getattr(error, "steps", [Step("build")])[-1]
    return f"{type(error).__name__} at {where}, in {step.operation} ({step.manner})"


def explore(options, drawn, play):
    """Run programs until the time is up, and return the shortest failure of each kind."""
    deadline = time.monotonic() + 60 * options.minutes
    flags = "" if options.ray is None else " --ray"
    tally, counts, shortest = Counter(), Counter(), {}
    for configuration, steps in drawn:
        if options.verbose:
            print(replay_command(configuration, steps) + flags, flush=True)
        tally["sharded programs"] += configuration.startswith("sharded ")
        try:
            play(configuration, steps, tally)
        except Exception as error:
            kind, steps = kind_of(error), getattr(error, "steps", [])
            counts[kind] += 1
            if kind not in shortest:
                print("failed:", kind, flush=True)
            if kind not in shortest or len(steps) < shortest[kind][0]:
                message = " ".join(str(error).split())[:400]
                shortest[kind] = len(steps), message, replay_command(configuration, steps)
        if time.monotonic() > deadline:
            break
    for kind, (_, message, command) in sorted(shortest.items()):
        print(f"\n{counts[kind]} x {kind}\n  {message}\n  {command}{flags}")
    totals = Counter()
    for key, count in tally.items():
        totals[key if isinstance(key, str) else key[0]] += count
    print("\n" + ", ".join(f"{count} {name}" for name, count in totals.items() if count))
    print(f"{counts.total()} failures of {len(counts)} kinds")
    return shortest


def main(words=None):
    arguments = parser()
    options = arguments.parse_args(words)
    try:
        selection = Selection(options.without)
    except ValueError as error:
        arguments.error(str(error))
    player, drawn = contextlib.nullcontext(play), programs(options.seed, selection)
    if options.ray is not None:
        from tests.machine.on_ray import running

        if options.shorten:
            arguments.error("--shorten does not go with --ray")
        player = running.player()
        drawn = running.programs(options.ray or ON_RAY, options.seed, options.without)
    place = contextlib.nullcontext()
    if options.accelerator:
        place = placing.using(
            accelerator_named(options.accelerator), float64=not options.no_float64
        )
    with place, player as run:
        if options.replay:
            configuration, steps = options.replay[0], list(map(Step.parse, options.replay[1:]))
            run(configuration, shorten(configuration, steps) if options.shorten else steps)
            return print("passed")
        failures = explore(options, drawn, run)
    if failures:
        sys.stdout.flush()
        os._exit(1)  # A failure may have left a thread that an ordinary exit would wait for.


if __name__ == "__main__":
    faulthandler.enable()
    torch.set_num_threads(1)
    main()
