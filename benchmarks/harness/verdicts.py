"""Decide from noisy times whether a row changed. Nothing here reads a clock.

Noise comes on three scales, and each has its remedy:

- Other programs take the core. A turn that never waited for anything counts its processor time.
- The machine's speed drifts. Each round times both trees, and only their ratio is used.
- A process is lucky in its memory layout, for as long as it lives. So one pair of processes, a
  *trial*, is only a vote, and a change needs a lead of several votes.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from statistics import median
from typing import NamedTuple

RISK = 0.01
MOST_TRIALS = 8


class Turn(NamedTuple):
    """Seconds on two clocks, whether the process ever chose to wait, and the calls it made."""

    wall: float
    processor: float
    waited: bool
    calls: int


class Verdict(Enum):
    SAME = "same"
    FASTER = "faster"
    SLOWER = "slower"
    UNCLEAR = "unclear"


LEAD_NEEDED = {Verdict.SAME: 1, Verdict.FASTER: 2, Verdict.SLOWER: 4}


@dataclass(frozen=True)
class Trial:
    """Seconds per call in each round, for one process at the base and one in the working tree."""

    base: Sequence[float]
    head: Sequence[float]

    @classmethod
    def of(cls, rounds: Sequence[Sequence[Turn]]) -> "Trial":
        """Pair the turns, always on one clock for both."""
        base, head = [], []
        for pair in rounds:
            waited = any(turn.waited for turn in pair)
            for seconds, turn in zip((base, head), pair, strict=True):
                seconds.append((turn.wall if waited else turn.processor) / turn.calls)
        return cls(base, head)

    @property
    def slowdowns(self) -> list[float]:
        return [head / base for base, head in zip(self.base, self.head, strict=True)]

    def vote(self, tolerance: float) -> Verdict:
        """Abstain unless the rounds rule out no change, or else rule out twice the tolerance."""
        middle, (low, high) = median(self.slowdowns), median_interval(self.slowdowns)
        if middle > 1 + tolerance:
            return Verdict.SLOWER if low > 1 else Verdict.UNCLEAR
        if middle < 1 / (1 + tolerance):
            return Verdict.FASTER if high < 1 else Verdict.UNCLEAR
        return Verdict.SAME if high < 1 + 2 * tolerance else Verdict.UNCLEAR


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the sign test's bounds on the true median. They hold for any distribution."""
    ordered = [-math.inf, *sorted(values), math.inf]
    count, rank, tail = len(values), 0, 0
    while (tail := tail + math.comb(count, rank)) / 2**count <= RISK / 2:
        rank += 1
    return ordered[rank], ordered[-1 - rank]


def verdict(trials: Sequence[Trial], tolerance: float) -> Verdict | None:
    """Return what the trials so far establish, or None if another is needed."""
    votes = Counter(trial.vote(tolerance) for trial in trials)
    cast = votes.total() - votes[Verdict.UNCLEAR]
    for candidate, lead in LEAD_NEEDED.items():
        if votes[candidate] - (cast - votes[candidate]) >= lead:
            return candidate
    return Verdict.UNCLEAR if len(trials) >= MOST_TRIALS else None


def slowdown(trials: Sequence[Trial]) -> float:
    """Return the working tree's time as a multiple of the base's."""
    return median(median(trial.slowdowns) for trial in trials)
