"""The comparison's statistics, on simulated machines. No clock is read."""

import math
import random
from collections import Counter

import pytest
from scipy import stats

from benchmarks.harness.trials import LEAST_ROUNDS, ROUNDS
from benchmarks.harness.verdicts import (
    MOST_TRIALS,
    RISK,
    Trial,
    Turn,
    Verdict,
    median_interval,
    slowdown,
    verdict,
)

TOLERANCE = 0.1
ROWS = 500


def noisy_trial(rng, factor, rounds):
    """The speed drifts by 2x and more, a turn in ten is hit, and each process has its own luck."""
    sides, drift = ([], []), 0.0
    luck = [rng.gauss(0, 0.04), rng.gauss(0, 0.04) + math.log(factor)]
    for _ in range(rounds):
        drift += rng.gauss(0, 0.15)
        for side, level in zip(sides, luck, strict=True):
            hit = rng.uniform(1, 6) if rng.random() < 0.1 else 1
            side.append(math.exp(drift + level + rng.gauss(0, 0.08)) * hit)
    return Trial(*sides)


def verdicts(factor, rounds=ROUNDS):
    rng, found = random.Random(0), Counter()
    for _ in range(ROWS):
        trials = []
        while (result := verdict(trials, TOLERANCE)) is None:
            trials.append(noisy_trial(rng, factor, rounds))
        found[result] += 1
    return found


def steady(*factors):
    return [Trial([1.0] * ROUNDS, [factor] * ROUNDS) for factor in factors]


@pytest.mark.parametrize("rounds", [ROUNDS, LEAST_ROUNDS])
def test_unchanged_rows_never_regress(rounds):
    assert verdicts(1.0, rounds)[Verdict.SLOWER] == 0


def test_unchanged_rows_are_rarely_marked():
    assert verdicts(1.0)[Verdict.SAME] >= 0.98 * ROWS


def test_a_30_percent_slowdown_is_confirmed():
    assert verdicts(1.3)[Verdict.SLOWER] >= 0.99 * ROWS


def test_a_30_percent_gain_is_marked():
    assert verdicts(1 / 1.3)[Verdict.FASTER] >= 0.98 * ROWS


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([1.05], Verdict.SAME),
        ([1.3] * 3, None),
        ([1.3] * 4, Verdict.SLOWER),
        ([2.0, 1.0], None),
        ([2.0, 1.0, 1.0], Verdict.SAME),
        ([1.3, 1.3, 1.0, 1.3, 1.3, 1.3], Verdict.SLOWER),
        ([1.3, 0.7] * (MOST_TRIALS // 2), Verdict.UNCLEAR),
    ],
)
def test_one_unlucky_process_decides_nothing(factors, expected):
    assert verdict(steady(*factors), TOLERANCE) is expected


def test_rounds_that_could_hide_a_slowdown_do_not_pass_a_row():
    scattered = Trial([1.0] * 21, [0.5, 1.0, 2.0] * 7)
    assert scattered.vote(TOLERANCE) is Verdict.UNCLEAR


def test_the_change_is_the_median_trial():
    assert slowdown(steady(1.3, 5.0, 1.25)) == 1.3


@pytest.mark.parametrize("count", [8, 11, 41, 100])
def test_the_interval_is_the_narrowest_within_the_risk(count):
    low, high = median_interval(range(count))
    assert low + high == count - 1
    assert stats.binom.cdf(low, count, 0.5) <= RISK / 2 < stats.binom.cdf(low + 1, count, 0.5)


def test_too_few_rounds_bound_nothing():
    assert median_interval([2.0] * 7) == (-math.inf, math.inf)


def test_losing_the_core_is_not_counted_but_waiting_is():
    base = Turn(wall=2, processor=1, waited=False, calls=1)
    preempted = Turn(wall=12, processor=2, waited=False, calls=2)
    sleeping = preempted._replace(waited=True)
    assert Trial.of([(base, preempted), (base, sleeping)]) == Trial([1, 2], [1, 6])
