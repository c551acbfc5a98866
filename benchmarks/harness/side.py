"""One side of a comparison: an interpreter that times rows on one tree's tensorreplay."""

import contextlib
import gc
import resource
import sys
from collections.abc import Generator
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter, process_time

from benchmarks.harness.discovery import discover, peer_names
from benchmarks.harness.forking import Forked
from benchmarks.harness.ground import level_ground, prepare_to_fork
from benchmarks.harness.rows import Size, Workload
from benchmarks.harness.timing import Contender
from benchmarks.harness.verdicts import Turn

TURN_SECONDS = 0.01


def serve(pipe: Connection, timeout: float) -> None:
    """Send the rows' names. Then start each row that is named, and pass other requests to it."""
    package = Path(import_module("tensorreplay").__file__ or "").parent
    if not package.parent.samefile("."):
        raise ImportError(f"{Path.cwd()} holds no tensorreplay of its own; found {package}")
    rows = discover(Workload)
    prepare_to_fork()
    pipe.send(peer_names(rows))
    with contextlib.ExitStack() as current, contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = pipe.recv()
            if isinstance(request, str):
                current.close()
                current.enter_context(level_ground())
                row = Forked(partial(turns, rows, request), timeout)
                current.callback(row.close)
                request = None
            pipe.send(row.step(request))


def turns(rows: dict[str, Workload], name: str) -> Generator[int | Turn, int, None]:
    """Yield how many calls fill a turn. Then take a turn for each number of calls received."""
    if name not in rows:
        raise LookupError("its module does not import here")
    ours = Contender(rows[name].setup(Size(full=True)), TURN_SECONDS)
    gc.freeze()
    try:
        ours.repeats = yield ours.repeats
        while True:
            waits, wall, processor = wait_count(), perf_counter(), process_time()
            ours.take_turn()
            processor, wall = process_time() - processor, perf_counter() - wall
            ours.repeats = yield Turn(wall, processor, wait_count() > waits, ours.repeats)
    finally:
        gc.unfreeze()


def wait_count() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), timeout=float(sys.argv[2]))
