import pytest
import torch
import torch.distributed
from torch.utils.data import DataLoader

import tensorreplay as tr
from tests.processes import parts
from tests.processes.workers import FORK, run


def buffer(storage=tr.LazyTensorStorage, rows=50, **options):
    rb = tr.ReplayBuffer(storage=storage(1000), batch_size=4, **options)
    rb.extend(torch.arange(rows))
    return rb


def batches(dataset, workers=2, context="fork"):
    options = {"multiprocessing_context": context} if workers else {}
    return [batch.tolist() for batch in DataLoader(dataset, None, num_workers=workers, **options)]


def rows_of(found):
    return [row for batch in found for row in batch]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_workers_draw_different_streams_and_see_later_writes(prefetch):
    generator = torch.Generator().manual_seed(0)
    rb = buffer(rows=1, generator=generator, prefetch=prefetch, transform=torch.clone)
    rb.sample()
    dataset = rb.as_dataset(num_batches=7)
    rb.extend(torch.arange(1, 1000))
    assert len({tuple(batch) for batch in batches(dataset)}) == 7


@pytest.mark.parametrize("storage", [tr.LazyTensorStorage, tr.ListStorage])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_is_one_epoch_and_the_next_is_shuffled_anew(storage, workers):
    dataset = buffer(storage, sampler=tr.SamplerWithoutReplacement()).as_dataset()
    first, second = batches(dataset, workers), batches(dataset, workers)
    for epoch in first, second:
        assert sorted(rows_of(epoch)) == list(range(50))
    assert first != second
    dataset.set_epoch(0)
    assert batches(dataset, workers) == first


def test_workers_share_out_the_rows_of_a_queue():
    for sampler in (tr.FIFOSampler(), tr.ConsumingSampler()):
        assert sorted(rows_of(batches(buffer(sampler=sampler).as_dataset()))) == list(range(50))


def test_state_that_workers_cannot_share_is_refused():
    dataset = buffer(tr.ListStorage, sampler=tr.FIFOSampler()).as_dataset()
    with pytest.raises(RuntimeError, match="cannot be shared"):
        batches(dataset, 1)
    assert len(batches(dataset, 0)) == 13


def test_an_epoch_is_counted_and_leaves_the_buffers_own_alone():
    rb = buffer(sampler=tr.SamplerWithoutReplacement())
    first = rb.sample().tolist()
    batches(rb.as_dataset())
    assert rb.stats()["samples_returned"] == 54
    assert sorted(first + rows_of(batch.tolist() for batch in rb)) == list(range(50))


def test_an_ensembles_epoch_and_one_of_episodes_are_dealt_out_too():
    members = [parts.plain() for _ in range(2)]
    ensemble = parts.ensemble(*members, mix="epoch", batch_size=4)
    sliced = parts.plain(sampler=tr.SliceSamplerWithoutReplacement(slice_len=5), batch_size=5)
    for rb in (ensemble, sliced):
        rb.extend(parts.steps(0, 30))
        rb.append_transform(lambda batch: batch.select("serial"))
        datasets = [tr.ReplayBufferDataset(rb, rank=rank, world_size=2) for rank in range(2)]
        found = [[batch["serial"].tolist() for batch in dataset] for dataset in datasets]
        assert len(found[0]) == len(found[1])
        assert sorted(rows_of(found[0] + found[1])) == list(range(30))


@pytest.mark.parametrize(
    "options", [{"rank": 0}, {"rank": 2, "world_size": 2}, {"num_batches": -1}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tr.ReplayBufferDataset(buffer(), **options)


def as_rank(number, store, pipe):
    torch.manual_seed(number)
    early = buffer(rows=46, sampler=tr.SamplerWithoutReplacement()).as_dataset()
    torch.distributed.init_process_group("gloo", store, world_size=2, rank=number)
    even = buffer(rows=46, sampler=tr.SamplerWithoutReplacement(drop_last=True)).as_dataset()
    # A spawned worker is in no process group, so it has to be told its rank.
    found = [batches(early), batches(early, 1, "spawn" if number else "fork"), batches(even, 0)]
    torch.manual_seed(0)
    pipe.send([*found, batches(buffer().as_dataset(num_batches=3), 0)])
    torch.distributed.barrier()


def test_ranks_get_disjoint_epochs_and_different_streams(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pipes = [FORK.Pipe() for _ in range(2)]
    jobs = [(as_rank, rank, f"file://{tmp_path}/store", pipes[rank][1]) for rank in range(2)]
    assert run(FORK, *jobs) == [0, 0]
    forked, spawned, even, uniform = zip(*(pipe[0].recv() for pipe in pipes), strict=True)
    for first, second in (forked, spawned):
        assert sorted(rows_of(first + second)) == list(range(46))
    assert len(even[0]) == len(even[1]) == 5
    assert len(set(rows_of(even[0] + even[1]))) == 40
    assert uniform[0] != uniform[1]
