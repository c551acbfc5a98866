"""Time a workload and its peers in turns, so that a busy spell slows all of them alike."""

import gc
from collections.abc import Callable
from statistics import median
from time import perf_counter

import pytest

from benchmarks.harness.results import Comparison, Timing
from benchmarks.harness.rows import Call, Peer, Size, Workload

ROUNDS = 21
LEAST_ROUNDS = 7
ROW_SECONDS = 4
TURN_SECONDS = 0.025
WARMUP_CALLS = 3
SLOW_CALL_SECONDS = 0.25


class Contender:
    """A warmed-up call, and how many repeats of it fill a turn."""

    def __init__(self, call: Call, turn_seconds: float = TURN_SECONDS) -> None:
        self.call = call
        self.turns: list[float] = []
        call()  # Compilation and lazy allocation happen in the first calls.
        for _ in range(WARMUP_CALLS):
            self._fill_turn(turn_seconds / WARMUP_CALLS)
            if self.turn_seconds > SLOW_CALL_SECONDS:
                break
        self._fill_turn(turn_seconds)

    def _fill_turn(self, seconds: float) -> None:
        self.repeats, self.turn_seconds, start = 0, 0.0, perf_counter()
        while self.turn_seconds < seconds:
            self.call()
            self.repeats += 1
            self.turn_seconds = perf_counter() - start

    def take_turn(self) -> None:
        call = self.call
        start = perf_counter()
        for _ in range(self.repeats):
            call()
        self.turns.append((perf_counter() - start) / self.repeats)


Play = Callable[[Contender, Callable[[], None], int], float]


def play(ours: Contender, rivals_take_turns: Callable[[], None], rounds: int) -> float:
    """Alternate the turns, and return our median seconds per call."""
    for _ in range(rounds):
        ours.take_turn()
        rivals_take_turns()
    return median(ours.turns)


def set_up_peers(workload: Workload, size: Size) -> tuple[list[tuple[Peer, Call]], dict[str, str]]:
    """Return the call of each peer that is installed, and why each other one is absent."""
    calls, absent = [], {}
    for peer in workload.peers:
        try:
            calls.append((peer, peer.setup(size)))
        except pytest.skip.Exception as skip:
            absent[peer.name] = str(skip)
    return calls, absent


def time_in_turns(workload: Workload, play: Play = play) -> Timing:
    """Time every side at full size. Only numbers are returned, so the buffers can be freed."""
    full = Size(full=True)
    ours = Contender(workload.setup(full))
    calls, absent = set_up_peers(workload, full)
    rivals = [(peer, Contender(call)) for peer, call in calls]
    round_seconds = ours.turn_seconds + sum(rival.turn_seconds for _, rival in rivals)
    rounds = max(LEAST_ROUNDS, min(ROUNDS, int(ROW_SECONDS / round_seconds)))

    def rivals_take_turns() -> None:
        for _, rival in rivals:
            rival.take_turn()

    # The collector stays on, but no side pays for scanning the objects that another one stores.
    gc.freeze()
    try:
        seconds = play(ours, rivals_take_turns, rounds)
    finally:
        gc.unfreeze()

    medians = [(peer, median(rival.turns)) for peer, rival in rivals]
    comparisons = [
        Comparison(peer.name, theirs, theirs / seconds, peer.must_reach, peer.goal)
        for peer, theirs in medians
    ]
    return Timing(seconds, comparisons, absent)
