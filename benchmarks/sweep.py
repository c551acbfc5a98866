"""Time every form of input in several kinds of buffer, and list the slowest beside the tidy one."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorreplay as tr
from benchmarks.forms import BATCH_FORMS, ROW_FORMS, Form
from benchmarks.harness.ground import level_ground
from benchmarks.harness.tables import duration, number, table
from benchmarks.harness.timing import Contender
from benchmarks.usual import steps

ROWS, POOL, TURNS, TURN_SECONDS = 100_000, 20, 5, 0.004
BUFFERS: dict[str, Callable[[], Any]] = {
    "plain": lambda: tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(ROWS)),
    "prioritized memmap": lambda: tr.TensorDictPrioritizedReplayBuffer(
        alpha=0.7, beta=0.5, storage=tr.LazyMemmapStorage(ROWS)
    ),
    "shared": lambda: tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(ROWS), shared=True),
}


def seconds(buffer: Any, form: Form, batched: bool) -> float:
    tidy = [steps(32 + 3 * n) if batched else steps(1)[0].clone() for n in range(POOL)]
    pool, write = itertools.cycle(map(form, tidy)), buffer.extend if batched else buffer.add
    for _ in range(POOL):
        write(next(pool))
    contender = Contender(lambda: write(next(pool)), TURN_SECONDS)
    for _ in range(TURNS):
        contender.take_turn()
    return min(contender.turns)


def sweep() -> Iterator[tuple[float, str, str, str, float]]:
    for (kind, make), batched in itertools.product(BUFFERS.items(), (False, True)):
        forms = BATCH_FORMS if batched else ROW_FORMS
        for name, form in forms.items():
            buffer = make()
            buffer.extend(steps(ROWS))
            tidy, took = (seconds(buffer, each, batched) for each in (forms["tidy"], form))
            yield took / tidy, name, "extend" if batched else "add", kind, took


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--most", type=int, default=20, help="how many to list (default: 20)")
    most = parser.parse_args().most
    with level_ground():
        found = sorted(sweep(), reverse=True)[:most]
    lines = [[*names, duration(took), f"{number(ratio)}x"] for ratio, *names, took in found]
    print(table(["Form", "Call", "Buffer", "Time", "Over tidy"], lines, names=3))


if __name__ == "__main__":
    main()
