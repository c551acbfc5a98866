"""Diagnostics tell what was drawn, and an evaluation draw leaves no trace."""

import json

import numpy as np
import pytest
import torch

from tests.curation.data import episodes, every_sampler, made
from tests.helpers import prioritized


def test_the_figures_are_those_of_the_batches():
    rb = made(50, 80, count_draws=True)
    rb.remove([0, 1])
    sampled = torch.cat([rb.sample(8)["serial"] for _ in range(5)])
    found = json.loads(json.dumps(rb.diagnostics()))
    assert found["age/mean"] == pytest.approx((79 - sampled).double().mean())
    assert found["age/max"] == 79 - sampled.min()
    assert found["never_drawn"] == pytest.approx(1 - len(sampled.unique()) / 48)
    assert found["draws/mean"] == pytest.approx(40 / 48)
    assert (found["size"], found["storage_size"], found["replay_ratio"]) == (48, 50, 0.5)
    assert torch.equal(rb.draw_counts(), (sampled % 50).bincount(minlength=50))


def test_a_new_row_has_not_been_drawn():
    rb = made(2, 2, count_draws=True)
    rb.sample(99), rb.add(episodes(2))
    assert rb.draw_counts()[0] == 0 < rb.draw_counts()[1]


def test_priority_figures():
    rb, priorities = prioritized(5, 5, alpha=0.5, eps=0.0), np.array([1.0, 4, 9, 16, 1e6])
    rb.update_priority(torch.arange(5), torch.from_numpy(priorities))
    rb.remove([4])
    found = rb.diagnostics()
    assert found["effective_sample_size"] == pytest.approx(10**2 / 30)
    assert (found["priority/p50"], found["priority/max"]) == (6.5, 16)


def test_what_is_not_known_is_left_out():
    rb = made(fill=0)
    assert not any(rb.diagnostics().values())
    with pytest.raises(RuntimeError, match="count_draws=True"):
        rb.draw_counts()


@every_sampler
def test_an_evaluation_draw_leaves_no_trace(sampler):
    def run(evaluate):
        torch.manual_seed(0)
        rb, batches = made(sampler=sampler, count_draws=True), []
        for _ in range(6):
            if evaluate:
                assert len(rb.evaluation_sample(6)) == 6
            batches.append(rb.sample(4)["serial"].tolist())
        return batches, rb.diagnostics(), rb.stats(), torch.rand(1)

    assert run(True) == run(False)
