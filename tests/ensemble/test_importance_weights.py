"""Importance weights that mean the same in every member."""

import numpy as np
import pytest
import torch

from tensorreplay import LinearScheduler, ReplayBufferEnsemble
from tests.ensemble.members import member, weighted
from tests.helpers import assert_priorities, prioritized, rows

PRIORITIES = [[1.0, 3.0], [0.5, 7.0, 2.0], [4.0, 2.0, 2.0, 9.0]]
OPTIONS = {"alpha": 0.7, "beta": 0.6}


def weighted_members():
    return [weighted(position, each, **OPTIONS) for position, each in enumerate(PRIORITIES)]


def weights_by_row(rb):
    sample = rb.sample(1200)
    pairs = zip(*(sample[key].flatten().tolist() for key in ("serial", "priority_weight")))  # noqa: B905
    return [weight for _, weight in sorted(set(pairs))]


def expected_weights(shares, targets):
    """(chance of a row / the chance it should have) ** -beta, with the largest at 1."""
    ratios = []
    for own, share, target in zip(PRIORITIES, shares, targets, strict=True):
        masses = np.power(own, OPTIONS["alpha"])
        ratios += list(share * masses / masses.sum() / (target / len(own)))
    weights = np.power(ratios, -OPTIONS["beta"])
    return pytest.approx(list(weights / weights.max()), rel=1e-5)


@pytest.mark.parametrize("nested", [False, True])
def test_global_priorities_give_the_weights_of_one_big_buffer(nested):
    big = prioritized(16, fill=9, eps=0.0, **OPTIONS)
    big.update_priority(torch.arange(9), [each for own in PRIORITIES for each in own])
    first, *rest = weighted_members()
    rest = [ReplayBufferEnsemble(*rest, mix="priority")] if nested else rest
    rb = ReplayBufferEnsemble(first, *rest, mix="priority")
    assert weights_by_row(rb) == pytest.approx(weights_by_row(big), rel=1e-5)


def test_under_global_priorities_a_new_row_starts_at_the_highest_of_any_member():
    rb = ReplayBufferEnsemble(weighted(0, [1.0]), weighted(1, [1.0]), mix="priority")
    rb[1].extend(rows(101, 102))
    rb.update_priority(([0], [0]), [8.0])
    rb[1].extend(rows(102, 103))
    assert_priorities(rb[1], [1, 1, 8])


@pytest.mark.parametrize(
    "options", [{"mix": "exact"}, {"num_buffer_sampled": 40, "comparable_weights": True}], ids=str
)
def test_fixed_shares_correct_for_the_priorities_and_keep_the_mixture(options):
    rb = ReplayBufferEnsemble(*weighted_members(), p=[3, 2, 1], **options)
    assert weights_by_row(rb) == expected_weights([3, 2, 1], [3, 2, 1])


@pytest.mark.parametrize("target", [True, "union"])
@pytest.mark.parametrize("nested", [False, True])
def test_weights_against_the_mixture_or_the_union(nested, target):
    first, *rest = weighted_members()
    rest = [ReplayBufferEnsemble(*rest, mix="exact", p=[2, 1])] if nested else rest
    p = [3, 3] if nested else [3, 2, 1]
    rb = ReplayBufferEnsemble(first, *rest, mix="exact", p=p, comparable_weights=target)
    targets = [3, 2, 1] if target is True else list(map(len, PRIORITIES))
    assert weights_by_row(rb) == expected_weights([3, 2, 1], targets)


def test_a_uniform_member_weighs_as_one_of_equal_priorities():
    uniform = ReplayBufferEnsemble(weighted(0, [1.0, 3.0]), member(1, size=2), mix="exact")
    equal = ReplayBufferEnsemble(weighted(0, [1.0, 3.0]), weighted(1, [5.0, 5.0]), mix="exact")
    assert weights_by_row(uniform) == weights_by_row(equal) == pytest.approx([1, 1 / 3, 0.5, 0.5])


@pytest.mark.parametrize(
    "options", [{"sample_from_all": True}, {"mix": "exact", "comparable_weights": False}], ids=str
)
def test_otherwise_each_member_keeps_its_own_scale(options):
    rb = ReplayBufferEnsemble(weighted(0, [1.0, 2.0]), weighted(1, [10.0, 40.0]), **options)
    assert weights_by_row(rb) == [1, 0.5, 1, 0.25]


def test_a_scheduler_anneals_every_member():
    rb = ReplayBufferEnsemble(*weighted_members(), member(3))
    LinearScheduler(rb, "beta", final_value=1.0, num_steps=2).step()
    assert [rb[i].sampler.beta for i in range(3)] == pytest.approx([0.8] * 3)
