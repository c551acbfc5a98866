"""Time a workload and its peers in turns, so that a busy spell slows all of them alike."""

import gc
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.harness.rows import Call, Size, Workload

ROUNDS = 21
TURN_SECONDS = 0.025
WARMUP_CALLS = 3


@dataclass(frozen=True)
class Comparison:
    """Median seconds per call on both sides, and the targets for their ratio."""

    peer: str
    seconds: float
    peer_seconds: float
    must_reach: float | None
    goal: float | None

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def missed(self) -> bool:
        return self.must_reach is not None and self.ratio < self.must_reach


class Contender:
    """A warmed-up call, and how many repeats of it fill a turn."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.turns: list[float] = []
        for _ in range(WARMUP_CALLS):  # Compilation and lazy allocation happen here.
            call()
        self.repeats = 0
        deadline = perf_counter() + TURN_SECONDS
        while perf_counter() < deadline:
            call()
            self.repeats += 1

    def take_turn(self) -> None:
        call = self.call
        start = perf_counter()
        for _ in range(self.repeats):
            call()
        self.turns.append((perf_counter() - start) / self.repeats)


def run_once(workload: Workload, benchmark: BenchmarkFixture) -> None:
    """Run every side once on small data, untimed."""
    small = Size(full=False)
    benchmark(workload.setup(small))
    for peer in workload.peers:
        peer.setup(small)()


def time_in_turns(workload: Workload, benchmark: BenchmarkFixture) -> list[Comparison]:
    """Time every side at full size. Only numbers are returned, so the buffers can be freed."""
    full = Size(full=True)
    ours = Contender(workload.setup(full))
    rivals = [Contender(peer.setup(full)) for peer in workload.peers]

    def rivals_take_turns() -> None:
        for rival in rivals:
            rival.take_turn()

    # The collector stays on, but no side pays for scanning the objects that another one stores.
    gc.freeze()
    try:
        benchmark.pedantic(
            ours.call, teardown=rivals_take_turns, rounds=ROUNDS, iterations=ours.repeats
        )
    finally:
        gc.unfreeze()

    seconds = benchmark.stats["median"]
    return [
        Comparison(peer.name, seconds, median(rival.turns), peer.must_reach, peer.goal)
        for peer, rival in zip(workload.peers, rivals, strict=True)
    ]
