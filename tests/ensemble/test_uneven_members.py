"""Members that are empty, or whose rows run out."""

import random

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr


def member(sampler, count):
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(100), sampler=sampler)
    if count:
        rb.extend(TensorDict(x=torch.arange(count), batch_size=[count]))
    return rb


def test_an_empty_member_hears_of_the_highest_priority():
    members = [member(tr.PrioritizedSampler(100, 1.0, 1.0), count) for count in (2, 0)]
    rb = tr.ReplayBufferEnsemble(*members, mix="priority", on_short="skip")
    rb.update_priority(rb.sample(4), 7.0)
    members[1].extend(TensorDict(x=torch.arange(90), batch_size=[90]))
    assert members[1].sampler.priority_index.values().tolist() == [7] * 90


@pytest.mark.parametrize("outer", [{}, {"sample_from_all": True}, {"on_short": "skip"}])
def test_can_sample_counts_each_draw_from_a_mix_in(outer):
    for seed in range(30):
        pick = random.Random(seed)
        torch.manual_seed(seed)
        leaves = [
            member(tr.MixInSampler(pick.choice([0.25, 0.5, 0.75])), pick.randint(1, 10))
            for _ in range(3)
        ]
        inner = tr.ReplayBufferEnsemble(*leaves[:2], sample_from_all=True)
        rb = tr.ReplayBufferEnsemble(inner, leaves[2], **outer)
        for size in pick.choices([4, 6, 8, 12], k=4):
            if rb.can_sample(size):
                assert rb.sample(size).numel() == size
