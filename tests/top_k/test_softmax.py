"""Drawing by the softmax of a score."""

import math

import pytest
import torch

from tensorreplay import SoftmaxSampler
from tests.helpers import assert_frequencies, every_storage
from tests.top_k import scored
from tests.top_k.scored import rows


def softmax(scores, capacity=None, temperature=1.0, **kwargs):
    sampler = SoftmaxSampler("score", temperature)
    return scored.buffer(capacity or len(scores), *enumerate(scores), sampler=sampler, **kwargs)


def assert_chances(rb, weights):
    expected = [weight / sum(weights) for weight in weights]
    assert rb.sampler.probabilities.tolist() == pytest.approx(expected, rel=1e-5)
    assert_frequencies(rb.sample(1_000)["index"], weights)


@every_storage
def test_the_worked_example(kind):
    assert_chances(softmax([math.log(reward) for reward in (1, 2, 7)], kind=kind), [1, 2, 7])


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_scores_of_any_size(offset):
    assert_chances(softmax([offset, offset + 1, -math.inf, -2e4]), [1, math.e, 0, 0])


def test_small_scores_count_again_once_a_huge_one_has_left():
    rb = softmax([1e4, -1e4, 1 - 1e4] + [-math.inf] * 300)
    assert rb.sample(50)["state"].tolist() == [0] * 50
    rb.extend(rows((0, -1e4)))
    assert_chances(rb, [1, 1, math.e] + [0] * 300)


def test_infinite_scores_share_all_draws_and_nan_gets_none():
    assert_chances(softmax([math.inf, 1e30, math.nan, math.inf]), [1, 0, 0, 1])


def test_without_any_chance_there_is_no_sample():
    rb = softmax([-math.inf], capacity=2)
    assert not rb.can_sample(1)
    with pytest.raises(RuntimeError, match="-inf"):
        rb.sample(1)
    rb.extend(rows((1, 0)))
    assert_chances(rb, [0, 1])


def test_the_temperature_may_change():
    rb = softmax([0, math.log(9)], temperature=2)
    assert_chances(rb, [1, 3])
    rb.sampler.temperature = 1
    assert_chances(rb, [1, 9])
    with pytest.raises(ValueError, match="temperature"):
        rb.sampler.temperature = 0


def test_chances_follow_every_kind_of_change():
    rb = softmax(torch.randn(500).tolist(), capacity=600)

    def check():
        assert torch.allclose(rb.sampler.probabilities, rb[:]["score"].double().softmax(0))
        rb.sampler._scores.check()

    check()
    rb.extend(rows(*enumerate((30 * torch.randn(300)).tolist())))
    check()
    rb[7] = rows((0, 200))[0]
    check()
    rb.storage[:]["score"][7] = 0
    rb.mark_update(7)
    check()
    rb.empty()
    rb.extend(rows((0, 1), (1, 2)))
    check()
