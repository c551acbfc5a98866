"""Ranking writers and softmax draws with priorities, ensembles, checkpoints and sharing."""

import pytest
import torch

import tensorreplay
from tensorreplay import PrioritizedSampler, ReplayBufferEnsemble, SoftmaxSampler
from tests.helpers import assert_priorities
from tests.processes.workers import FORK, run
from tests.resuming import every_resume, resume
from tests.top_k import scored
from tests.top_k.scored import diverse, held, rows


def offer(rb, start, count=30):
    """Write a fixed series of rows, and return where they went and what was sampled."""
    seen = []
    for number in range(start, start + count):
        slots = rb.extend(rows((number * 7 % 40, number * 13 % 50 / 10), (number % 9, number / 20)))
        seen += [slots.tolist(), rb.sample(3)["state"].tolist()]
    return seen


def softmax_and_diversity(capacity=6, **settings):
    rb = diverse(capacity, sampler=SoftmaxSampler("score"), cutoff=1, **settings)
    rb.set_rng(torch.Generator().manual_seed(0))
    return rb


@pytest.mark.parametrize("make", [scored.top_k, diverse])
def test_only_admitted_rows_bring_priorities_and_late_updates_are_dropped(make):
    rb = make(2, sampler=PrioritizedSampler(2, alpha=1, beta=1, eps=0))
    rb.extend(rows((0, 2), (1, 1)).set("td_error", torch.tensor([0.0, 4.0])))
    sample = rb.sample(1)
    rb.extend(rows((2, 0), (3, 5)).set("td_error", torch.tensor([7.0, 3.0])))
    rb.update_priority(sample, [9.0])
    assert_priorities(rb, [0, 3])
    assert rb.dropped_updates == 1


def test_each_member_of_an_ensemble_keeps_and_draws_in_its_own_way():
    pairs = (0, 1), (1, 100), (1, 50), (2, 3)
    best, varied = scored.top_k(2, *pairs), diverse(2, *pairs, sampler=SoftmaxSampler("score"))
    batch = ReplayBufferEnsemble(best, varied, sample_from_all=True).sample(80)
    assert set(batch[0]["score"].tolist()) == {50, 100}
    assert set(batch[1]["score"].tolist()) == {100}


@every_resume
@pytest.mark.parametrize("kind", ["LazyTensorStorage", "ListStorage"])
def test_a_resume_is_exact(route, kind, tmp_path):
    rb, resumed = (softmax_and_diversity(kind=kind, replace_neighbours=True) for _ in range(2))
    offer(rb, 0, 15), offer(resumed, 70, 5)
    rb.sampler.temperature = 0.5
    resumed = resume(route, rb, resumed, tmp_path)
    assert resumed.sampler.temperature == 0.5
    assert offer(resumed, 15, 15) == offer(rb, 15, 15)
    assert held(resumed) == held(rb)


def gaps(left, right):
    return (left[:, None] - right).abs()


def test_a_distance_function_is_given_again_on_load(tmp_path):
    rb = softmax_and_diversity(distance=gaps)
    offer(rb, 0, 5)
    rb.dumps(tmp_path)
    with pytest.raises(tensorreplay.CheckpointError, match="distance"):
        tensorreplay.load(tmp_path)
    assert offer(tensorreplay.load(tmp_path, distance=gaps), 5, 5) == offer(rb, 5, 5)


@pytest.mark.parametrize("make", [scored.top_k, diverse])
def test_a_smaller_buffer_loads_the_best_rows(make, tmp_path):
    rb = make(4)
    for row in rows((0, 9), (1, 1), (2, 8), (3, 2)):
        rb.add(row)
    rb.dumps(tmp_path)
    assert held(tensorreplay.load(tmp_path, max_size=2)) == [(2, 8), (0, 9)]


def test_processes_fill_one_top_k_buffer():
    shared, alone = scored.top_k(8, sampler=SoftmaxSampler("score")).share(), scored.top_k(8)
    offer(alone, 0, 60)
    assert run(FORK, (offer, shared, 0), (offer, shared, 30)) == [0, 0]
    assert [score for _, score in held(shared)] == [score for _, score in held(alone)]
    assert torch.allclose(shared.sampler.probabilities, shared[:]["score"].double().softmax(0))


def test_processes_keep_one_buffer_diverse():
    rb = softmax_and_diversity(replace_neighbours=True).share()
    assert run(FORK, (offer, rb, 0), (offer, rb, 30)) == [0, 0]
    assert len(rb) > 1 and (rb[:]["state"].sort().values.diff() > 1).all()
    rb.writer._scores.check()
