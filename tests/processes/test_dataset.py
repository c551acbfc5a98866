import pytest
import torch
import torch.distributed
from torch.utils.data import DataLoader

import tensorreplay as tr
from tests.processes.workers import FORK, run


def buffer(storage=tr.LazyTensorStorage, rows=50, **options):
    rb = tr.ReplayBuffer(storage=storage(1000), batch_size=4, **options)
    rb.extend(torch.arange(rows))
    return rb


def batches(dataset, workers=2, context="fork"):
    options = {"multiprocessing_context": context} if workers else {}
    return [batch.tolist() for batch in DataLoader(dataset, None, num_workers=workers, **options)]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_draw_different_streams_and_see_later_writes(context):
    rb = buffer(rows=1, generator=torch.Generator().manual_seed(0))
    dataset = rb.as_dataset(num_batches=7)
    rb.extend(torch.arange(1, 1000))
    assert len({tuple(batch) for batch in batches(dataset, 2, context)}) == 7


@pytest.mark.parametrize("storage", [tr.LazyTensorStorage, tr.ListStorage])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_is_one_epoch_and_the_next_is_shuffled_anew(storage, workers):
    dataset = buffer(storage, sampler=tr.SamplerWithoutReplacement()).as_dataset()
    first, second = batches(dataset, workers), batches(dataset, workers)
    for epoch in first, second:
        assert sorted(row for batch in epoch for row in batch) == list(range(50))
    assert first != second
    dataset.set_epoch(0)
    assert batches(dataset, workers) == first


def test_ranks_get_disjoint_epochs_and_different_streams(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pipes = [FORK.Pipe() for _ in range(2)]

    def rank(number):
        torch.distributed.init_process_group(
            "gloo", f"file://{tmp_path}/store", world_size=2, rank=number
        )
        torch.manual_seed(0)
        samplers = [tr.SamplerWithoutReplacement(drop_last=drop) for drop in (False, True)]
        found = [batches(buffer(rows=46, sampler=each).as_dataset(), 0) for each in samplers]
        pipes[number][1].send([*found, batches(buffer().as_dataset(num_batches=3), 0)])
        torch.distributed.barrier()

    assert run(FORK, (rank, 0), (rank, 1)) == [0, 0]
    (all0, even0, uniform0), (all1, even1, uniform1) = (pipe[0].recv() for pipe in pipes)
    assert sorted(row for batch in all0 + all1 for row in batch) == list(range(46))
    assert len(even0) == len(even1) == 5
    assert len({row for batch in even0 + even1 for row in batch}) == 40
    assert uniform0 != uniform1
