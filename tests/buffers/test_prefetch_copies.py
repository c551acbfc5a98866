"""A copy of a prefetching buffer goes on as the original does."""

import copy

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr


def make(nested):
    options = {"prefetch": 2, "batch_size": 4, "generator": torch.Generator().manual_seed(0)}
    if not nested:
        return tr.TensorDictReplayBuffer(storage=tr.ListStorage(50), **options), lambda x: x
    rb = tr.TensorDictReplayBuffer(storage=tr.ListStorage(50))
    return tr.ReplayBufferEnsemble(rb, mix="exact", **options), lambda x: x[0]


@pytest.mark.parametrize("nested", [False, True])
def test_a_removal_drops_the_same_batches(nested, tmp_path):
    rb, rows = make(nested)
    rows(rb).extend(TensorDict(x=torch.arange(50), batch_size=[50]))
    rb.sample()
    rows(rb).extend(TensorDict(x=torch.arange(50, 90), batch_size=[40]))
    rb.dumps(tmp_path)
    (loaded := make(nested)[0]).loads(tmp_path)
    drawn = []
    for each in (copy.deepcopy(rb), loaded, rb):
        rows(each).remove([49])
        drawn.append([each.sample()["x"].tolist() for _ in range(3)])
    assert drawn[0] == drawn[1] == drawn[2]
