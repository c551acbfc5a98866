"""Time a workload and its peers in turns, so that a busy spell slows all of them alike."""

import gc
import math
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
WARMUP_SPELLS = 6
SLOW_CALL_SECONDS = 0.25


class Contender:
    """A warmed-up call, and how many repeats of it fill a turn."""

    def __init__(self, call: Call, turn_seconds: float = TURN_SECONDS) -> None:
        self.call = call
        self.turns: list[float] = []
        call()  # Compilation and lazy allocation happen in the first calls.
        # The best spell sizes the turn: one that lost the core would make it short, and so cold.
        best = math.inf
        for _ in range(WARMUP_SPELLS):
            best = min(best, self._seconds_per_call(turn_seconds / 3))
            if best > SLOW_CALL_SECONDS:
                break
        self.repeats = math.ceil(turn_seconds / best)
        self.turn_seconds = self.repeats * best

    def _seconds_per_call(self, spell_seconds: float) -> float:
        calls, seconds, start = 0, 0.0, perf_counter()
        while seconds < spell_seconds:
            self.call()
            calls, seconds = calls + 1, perf_counter() - start
        return seconds / calls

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
