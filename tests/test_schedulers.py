"""Schedules for alpha and beta."""

import pytest
import torch

from tensorreplay.replay_buffers.scheduler import (
    LambdaScheduler,
    LinearScheduler,
    SchedulerList,
    StepScheduler,
)
from tests.helpers import assert_frequencies, buffer, prioritized


@pytest.fixture
def rb():
    return prioritized(fill=2, alpha=0.5, beta=0.4)


def trace(scheduler, rb, name, steps):
    values = []
    for _ in range(steps):
        scheduler.step()
        values.append(getattr(rb.sampler, name))
    return pytest.approx(values)


@pytest.mark.parametrize("through_sampler", [False, True])
def test_linear(rb, through_sampler):
    scheduler = LinearScheduler(rb.sampler if through_sampler else rb, "beta", 1.0, num_steps=3)
    assert rb.sampler.beta == 0.4
    assert trace(scheduler, rb, "beta", 3) == [0.6, 0.8, 1.0]


@pytest.mark.parametrize(("name", "final"), [("beta", 1.0), ("alpha", 0.0)])
def test_linear_ends_exactly_on_its_final_value_and_stays(rb, name, final):
    scheduler = LinearScheduler(rb, name, final_value=final, num_steps=49)
    for step in range(1, 100):
        scheduler.step()
        assert (getattr(rb.sampler, name) == final) == (step >= 49)


def test_multiplicative_steps_down_to_a_floor(rb):
    scheduler = StepScheduler(rb, "beta", gamma=0.5, n_steps=2, min_value=0.08)
    assert trace(scheduler, rb, "beta", 7) == [0.4, 0.2, 0.2, 0.1, 0.1, 0.08, 0.08]


def test_additive_steps_up_to_a_ceiling(rb):
    scheduler = StepScheduler(rb, "beta", gamma=0.25, mode="additive", max_value=1)
    assert trace(scheduler, rb, "beta", 4) == [0.65, 0.9, 1.0, 1.0]


def test_a_floor_of_zero_is_a_floor(rb):
    scheduler = StepScheduler(rb, "beta", gamma=-0.25, mode="additive", min_value=0)
    assert trace(scheduler, rb, "beta", 3) == [0.15, 0, 0]


def test_lambda_scales_the_initial_value(rb):
    scheduler = LambdaScheduler(rb, "alpha", lambda step: 1 / (step + 1), min_value=0.11)
    assert trace(scheduler, rb, "alpha", 4) == [0.25, 0.5 / 3, 0.125, 0.11]


def test_a_list_steps_each_and_the_samples_follow(rb):
    rb.update_priority(torch.arange(2), torch.tensor([1.0, 4.0]))
    rb.sample(1)
    SchedulerList(
        [LinearScheduler(rb, "alpha", 1.0, 1), LinearScheduler(rb, "beta", 1.0, 1)]
    ).step()
    sample = rb.sample(2000)
    assert_frequencies(sample["index"], [1, 4])
    torch.testing.assert_close(sample["priority_weight"], torch.tensor([1, 0.25])[sample["index"]])


def test_a_schedule_resumes_from_its_state(rb):
    scheduler = LinearScheduler(rb, "beta", 1.0, num_steps=6)
    scheduler.step()
    scheduler.step()
    other = prioritized(beta=0.6)
    resumed = LinearScheduler(other, "beta", 1.0, num_steps=6)
    resumed.load_state_dict(scheduler.state_dict())
    assert trace(resumed, other, "beta", 2) == [0.7, 0.8]


def test_bad_arguments_are_refused(rb):
    with pytest.raises(ValueError, match="gamma"):
        LinearScheduler(rb, "gamma", 1.0, 3)
    with pytest.raises(ValueError, match="beta"):
        LinearScheduler(buffer(), "beta", 1.0, 3)
    with pytest.raises(TypeError):
        LinearScheduler(3, "beta", 1.0, 3)
    with pytest.raises(ValueError, match="mode"):
        StepScheduler(rb, "beta", mode="geometric")
