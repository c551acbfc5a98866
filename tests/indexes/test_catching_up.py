"""Indexes stay right however far behind the journal they fall."""

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr


@pytest.mark.parametrize("storage", [tr.LazyTensorStorage, tr.ListStorage])
def test_priorities_survive_more_writes_than_the_journal_holds(storage):
    rb = tr.PrioritizedReplayBuffer(alpha=0.5, beta=1, storage=storage(5000))
    rb.update_priority(rb.extend(torch.zeros(100)), torch.arange(100) / 10)
    for _ in range(30):
        rb.extend(torch.zeros(100))
    expected = torch.cat([torch.arange(100) / 10, torch.full((3000,), 9.9)])
    assert torch.equal(rb.sampler.priorities, expected.double())
    rb.sampler.priority_index.check()


def test_ten_million_extreme_updates_leave_the_total_exact():
    torch.manual_seed(0)
    rb = tr.PrioritizedReplayBuffer(alpha=1, beta=1, storage=tr.LazyTensorStorage(1500))
    rb.extend(torch.zeros(1001))
    for _ in range(100):
        values = torch.where(torch.rand(100_000) < 0.5, 1e-8, 1e8)
        rb.update_priority(torch.randint(1001, (100_000,)), values)
    rb.update_priority(torch.arange(1001), 1e-8)
    rb.sampler.priority_index.check()
    assert rb.sample(10_000, return_info=True)[1]["index"].max() == 1000


def test_scores_follow_edits_and_large_writes():
    torch.manual_seed(0)
    writer = tr.TensorDictMaxValueWriter("score")
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(3000), writer=writer)
    scores = torch.randint(500, (5000,)).float()
    for part in scores.split(2500):
        rb.extend(TensorDict(score=part, batch_size=[2500]))
    assert torch.equal(rb["score"].sort().values, scores.sort().values[-3000:])
    rb.set_at_("score", -1.0, 17)
    assert rb.add(TensorDict(score=0.0)) == 17
    writer._scores.check()
