"""Both versions of the score kernels, beside plain answers."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorreplay.kernels import scores
from tensorreplay.kernels.cpu import scores as compiled
from tests.helpers import assert_frequencies

both = pytest.mark.parametrize(
    "kernels", [scores.KERNELS, compiled.KERNELS], ids=["numpy", "numba"]
)


@both
@given(st.integers(1, 700), st.integers(1, 300), st.integers(0, 99))
def test_lowest_orders_by_score_then_slot(kernels, size, count, seed):
    random, starts = np.random.default_rng(seed), scores.level_starts(size)
    tree, values = np.full(starts[-1], np.nan), np.full(size, np.nan)
    for _ in range(3):
        slots = random.permutation(size)[: random.integers(1, size + 1)]
        values[slots] = random.choice([-np.inf, 0, 1, 2, 3, np.inf], len(slots))
        kernels.set_minima(tree, starts, slots, values[slots])
    expected = values.argsort(kind="stable")[: min(count, (values == values).sum())]
    found, places = kernels.lowest(tree, starts, count)
    assert (places.tolist(), found.tolist()) == (expected.tolist(), values[expected].tolist())


@both
@given(st.lists(st.integers(0, 5), max_size=40), st.lists(st.integers(0, 7)), st.integers(0, 3))
def test_admit_evicts_the_lowest_score_in_the_lowest_slot(kernels, stored, offered, room):
    size = max(1, len(stored) + room)
    starts = scores.level_starts(size)
    tree = np.full(starts[-1], np.nan)
    kernels.set_minima(tree, starts, np.arange(len(stored)), np.array(stored, float))
    slots, admitted = kernels.admit(tree, starts, np.array(offered, float), len(stored), size)
    held, holders = stored + [-1] * (size - len(stored)), {}
    for row, score in enumerate(offered):
        if score > min(held):
            slot = held.index(min(held))
            held[slot], holders[slot] = score, row
            admitted -= 1
    assert {slot: row for row, slot in enumerate(slots.tolist()) if slot >= 0} == holders
    assert (admitted, np.count_nonzero(slots >= 0)) == (0, len(holders))


@both
def test_changed_scores_reads_writes_and_edits_of_stored_rows(kernels):
    column = np.array([1, np.nan, 3, 4], np.float32)
    slots, found = kernels.changed_scores(column, np.array([2, ~1, 3, 0]), 3)
    assert (slots.tolist(), found.tolist()) == ([2, 1, 0], [3, -np.inf, 1])


@both
def test_softmax_draws_through_several_levels(kernels):
    starts, slots = scores.level_starts(300), np.array([0, 17, 18, 299])
    tree, weights = np.full((3, starts[-1]), np.nan), np.zeros(300)
    kernels.set_softmax(tree, starts, slots, np.full(4, 1e300), 2.0)
    kernels.set_softmax(tree, starts, slots, np.array([0, 2, -np.inf, 4]) - 1e4, 2.0)
    weights[slots] = 1, math.e, 0, math.e**2
    assert_frequencies(kernels.draw_softmax(tree, starts, 0, 2_000), weights)


@both
@pytest.mark.parametrize("power", [0.0, 0.5, 1.0, 2.0, 3.0, math.inf])
@pytest.mark.parametrize("cutoff", [0.0, 2.5])
def test_within_agrees_with_cdist(kernels, power, cutoff):
    points, others = torch.randint(4, (5, 3)).double(), torch.randint(4, (300, 3))
    expected = torch.cdist(points, others.double(), power, "donot_use_mm_for_euclid_dist") <= cutoff
    assert (kernels.within(points.numpy(), others.numpy(), power, cutoff) == expected.numpy()).all()
