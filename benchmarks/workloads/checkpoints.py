"""Saves of 2 GB: beside a plain write, after a small change, in memory, and in the background.

Files go in the temporary folder, so set TMPDIR to the disk that is to be measured.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import tensorreplay
from benchmarks.harness.memory import MEGABYTE, peak_extra_anonymous_bytes
from benchmarks.harness.rows import Limit, Reading, Size
from benchmarks.usual import step_pool, steps, uniform_buffer

ROWS_IN_2_GB = 11_300_000
ROUNDS = 5
Probe = Callable[[Any, Path, int], Reading]


def on_2_gb(probe: Probe, size: Size) -> Reading:
    buffer = uniform_buffer(tensorreplay, size.rows(ROWS_IN_2_GB))
    with tempfile.TemporaryDirectory() as folder:
        return probe(buffer, Path(folder, "checkpoint"), size.pick(ROUNDS, small=1))


def seconds(call: Callable[..., object], *args: Any) -> float:
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def write_plainly(buffer: Any, folder: Path) -> None:
    """Write the rows' own bytes to one file, and sync it."""
    folder.mkdir()
    with open(folder / "rows", "wb", buffering=0) as file:
        for leaf in buffer.storage[:].exclude("index").values(True, True):
            file.write(leaf.numpy().data)
        os.fsync(file.fileno())


def full_save(buffer: Any, folder: Path, rounds: int) -> Reading:
    ours, plain = [], []
    for _ in range(rounds):
        for times, write in ((ours, buffer.dumps), (plain, partial(write_plainly, buffer))):
            times.append(seconds(write, folder))
            shutil.rmtree(folder)
    return Reading(median(ours) / median(plain), at_most=1.5, unit="x a plain write")


def repeated_save(buffer: Any, folder: Path, rounds: int) -> Reading:
    full, repeated = [], []
    for _ in range(rounds):
        full.append(seconds(buffer.dumps, folder))
        buffer.extend(steps(len(buffer) // 100))
        repeated.append(seconds(buffer.dumps, folder))
        shutil.rmtree(folder)
    return Reading(100 * median(repeated) / median(full), at_most=10, unit="% of a full save")


def extra_memory(buffer: Any, folder: Path, rounds: int) -> Reading:
    """A background save while a tenth of the rows is replaced, a load, and a mapped opening."""
    chunk = steps(len(buffer) // 1000)

    def work() -> None:
        saving = buffer.dumps(folder, background=True)
        for _ in range(100):
            buffer.extend(chunk)
        saving.result()
        buffer.dumps(folder)
        buffer.loads(folder)
        tensorreplay.load(folder, mmap=True).sample()

    buffer.sample()
    return Reading(peak_extra_anonymous_bytes(work) / MEGABYTE, at_most=256, unit="MB")


def longest_pause(buffer: Any, folder: Path, rounds: int) -> Reading:
    """The longest that the call which starts a save, or any `add` during it, takes."""
    pool, pauses = step_pool(), []
    buffer.add(next(pool))
    for _ in range(rounds):
        start = time.perf_counter()
        saving = buffer.dumps(folder, background=True)
        longest = time.perf_counter() - start
        while not saving.done():
            longest = max(longest, seconds(buffer.add, next(pool)))
            time.sleep(0.001)  # As an environment's step would.
        saving.result()
        pauses.append(longest)
        shutil.rmtree(folder)
    return Reading(1000 * median(pauses), at_most=100, unit="ms")


ROWS = [
    Limit("checkpoint_full_save", partial(on_2_gb, full_save)),
    Limit("checkpoint_after_1_percent", partial(on_2_gb, repeated_save)),
    Limit("checkpoint_peak_anonymous", partial(on_2_gb, extra_memory)),
    Limit("checkpoint_background_pause", partial(on_2_gb, longest_pause)),
]
