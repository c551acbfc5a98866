"""Priorities per policy, annealing, `learning_starts` and statistics."""

import math

import pytest
import torch

from tensorreplay import PriorityError
from tests.helpers import assert_frequencies, assert_priorities
from tests.multi_agent.steps import agent, episode, independent, joint, lockstep

ERRORS = torch.tensor([1.0, -2.0, 3.0, 4.0])
FOUR = joint(a=[0, 1, 2, 3], b=[0, 1, 2, 3])


def weights(batch):
    found = dict(zip(batch["index"].tolist(), batch["priority_weight"].tolist(), strict=True))
    return [found[slot] for slot in range(4)]


@pytest.mark.parametrize("make", [independent, lockstep])
@pytest.mark.parametrize(
    ("beta", "expected"), [(None, [1, 0.8467, 0.7682, 0.7170]), (1, [1, 0.6598, 0.5173, 0.4353])]
)
def test_the_worked_example(make, beta, expected):
    rb = make(prioritized=True, beta=beta)
    rb.extend(FOUR)
    batch = rb.sample(100, "a")
    rb.update_priority(batch, ERRORS[batch["index"]], "a")
    batch, sampler = rb.sample(4_000, "a"), rb["a"].sampler
    assert (sampler.alpha, sampler.eps) == (0.6, 1e-6)
    assert_frequencies(batch["index"], [0.1482, 0.2247, 0.2866, 0.3405])
    assert weights(batch) == pytest.approx(expected, abs=1e-4)


def test_alpha_0_draws_uniformly():
    rb = independent(prioritized=True, alpha=0)
    rb.extend(FOUR)
    rb["a"].update_priority(torch.arange(4), ERRORS - 1)
    assert_priorities(rb["a"], [0, 3, 2, 3])
    batch = rb.sample(1_000, "a")
    assert_frequencies(batch["index"], [1] * 4)
    assert weights(batch) == [1] * 4


def test_policies_are_updated_together_or_not_at_all():
    rb = independent(prioritized=True)
    rb.add(joint(a=0, b=0))
    batch = rb.sample(1)
    for name, error in (("a", -2.0), ("b", 3.0)):
        batch[name, "td_error"] = torch.tensor([error])
    rb.update_priority(batch)
    with pytest.raises(PriorityError):
        rb.update_priority(batch, {"a": [5.0], "b": [math.inf]})
    with pytest.raises(TypeError, match="name it with policy="):
        rb.update_priority(batch["a"], [5.0])
    assert_priorities(rb["a"], [2])
    assert_priorities(rb["b"], [3])


def test_an_update_for_an_overwritten_row_is_dropped():
    rb = independent("a", 1, prioritized=True)
    rb.add(joint(a=0))
    batch = rb.sample(1)
    rb.add(joint(a=agent(1, td_error=-4.0)))
    rb.update_priority(batch, {"a": [9.0]})
    assert_priorities(rb["a"], [4])


@pytest.mark.parametrize("burn_in_included", [False, True])
@pytest.mark.parametrize(
    ("reduction", "expected"), [(None, 4), ("mean", 3), ("sum", 6), (0.9, 0.9 * 4 + 0.1 * 3)]
)
def test_a_sequences_priority_is_over_its_learned_steps(reduction, expected, burn_in_included):
    settings = {"unit": "sequences", "length": 5, "burn_in": 2, "reduction": reduction}
    rb = independent("a", 1, prioritized=True, **settings)
    rb.extend(joint(a=episode(1, 5)))  # The row that stays is [2, 3, 4, 5, 0].
    errors = torch.tensor([[50, 50, 2, -4, math.nan]])[:, 0 if burn_in_included else 2 :]
    rb.update_priority(rb.sample(1), {"a": errors})
    assert_priorities(rb["a"], [expected])


def test_in_lockstep_only_present_agents_errors_count():
    rb = lockstep(prioritized=True, reduction="mean")
    rb.extend([joint(a=1, b=11), joint(a=2)])
    batch = rb.sample(30)
    batch["a", "td_error"], batch["b", "td_error"] = torch.full((30,), -1.0), torch.full((30,), 5.0)
    rb.update_priority(batch)
    assert_priorities(rb["joint"], [3, 1])


def test_beta_anneals_linearly_then_holds():
    rb, betas = independent(prioritized=True, anneal_steps=12), []
    for _ in range(5):
        betas.append(rb["a"].sampler.beta)
        rb.extend(FOUR)
    assert betas == pytest.approx([0.4, 0.6, 0.8, 1, 1])


@pytest.mark.parametrize("make", [independent, lockstep])
@pytest.mark.parametrize("unit", [{}, {"unit": "sequences", "length": 3, "burn_in": 1}])
def test_no_sample_before_learning_starts(make, unit):
    rb = make("a", 2, learning_starts=6, **unit)
    for step in range(6):
        assert not rb.can_sample(1)
        with pytest.raises(RuntimeError, match="learning_starts"):
            rb.sample(1)
        rb.add(joint(a=step))
    assert rb.can_sample(1) and len(rb.sample(3, "a")) == 3


def test_one_policy_may_start_before_another():
    rb = independent(learning_starts=2)
    rb.extend([joint(a=1, b=11), joint(a=2)])
    assert [rb.can_sample(1, policy) for policy in ("a", "b", None)] == [True, False, False]


def test_rows_and_bytes_are_counted_per_policy():
    rb, row_bytes = independent(capacity=3), 8 + 8 + 1
    rb.extend(FOUR)
    rb.add(joint(a=4))
    rb.sample(2), rb.sample(5, "b")
    for policy, counts in (("a", (5, 2, 2, 3)), ("b", (4, 7, 1, 3))):
        stats = rb.stats()[policy]
        for name, rows in zip(("added", "sampled", "evicted", "stored"), counts, strict=True):
            assert (stats[f"{name}_rows"], stats[f"{name}_bytes"]) == (rows, rows * row_bytes)
