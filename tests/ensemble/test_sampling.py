"""Which members an ensemble draws from."""

import pytest
import torch

from tensorreplay import (
    ReplayBufferEnsemble,
    SamplerEnsemble,
    SamplerWithoutReplacement,
    StorageEnsemble,
    WriterEnsemble,
)
from tests.ensemble.members import assert_traceable, member, members
from tests.helpers import assert_frequencies, buffer, every_storage, rows, serials


@every_storage
def test_a_sample_has_one_sub_batch_for_each_member(kind):
    rb = ReplayBufferEnsemble(*(member(i, kind=kind) for i in range(3)), batch_size=12)
    sample, info = rb.sample(return_info=True)
    assert sample.batch_size == (3, 4)
    assert_traceable(sample)
    assert torch.equal(info["index"]["index"], sample["index", "index"])
    assert torch.equal(info["index"]["buffer_ids"], sample["index", "buffer_ids"])


def test_sample_from_all_takes_each_member_once():
    rb = ReplayBufferEnsemble(*members(3), sample_from_all=True)
    for _ in range(3):
        sample = rb.sample(6)
        assert sample["index", "buffer_ids"].tolist() == [[0, 0], [1, 1], [2, 2]]
        assert_traceable(sample)


@pytest.mark.parametrize("p", [None, [0.2, 0.5, 0.3], [1, 0, 3], torch.tensor([0.0, 0.1, 0.9])])
def test_p_picks_a_member_for_each_sub_batch(p):
    rb = ReplayBufferEnsemble(*members(3), p=p, num_buffer_sampled=50)
    samples = [rb.sample(100) for _ in range(10)]
    assert samples[0].batch_size == (50, 2)
    assert_traceable(samples[0])
    ids = torch.cat([sample["index", "buffer_ids"][:, 0] for sample in samples])
    assert_frequencies(ids, [1, 1, 1] if p is None else p)


def test_rows_are_uniform_within_members_of_unlike_sizes():
    rb = ReplayBufferEnsemble(member(0, size=2), member(1, size=7), sample_from_all=True)
    index = rb.sample(4000)["index", "index"]
    assert_frequencies(index[0], [1] * 2)
    assert_frequencies(index[1], [1] * 7)


def test_a_member_drawn_twice_gives_two_different_sub_batches():
    first, second = serials(ReplayBufferEnsemble(member(0), num_buffer_sampled=2).sample(64))
    assert first != second


def test_each_member_keeps_its_own_sampler():
    ordered = member(1, size=4, sampler=SamplerWithoutReplacement(shuffle=False))
    rb = ReplayBufferEnsemble(member(0), ordered, sample_from_all=True)
    assert [serials(rb.sample(4))[1] for _ in range(2)] == [[100, 101], [102, 103]]


def test_sampleable_skips_members_until_they_can_serve():
    rb = ReplayBufferEnsemble(member(0), buffer(), p="sampleable", num_buffer_sampled=20)
    assert rb.sample(20)["index", "buffer_ids"].unique().tolist() == [0]
    rb[1].extend(rows(100, 103))
    assert rb.sample(20)["index", "buffer_ids"].unique().tolist() == [0, 1]


@pytest.mark.parametrize("options", [{"sample_from_all": True}, {"p": "sampleable"}], ids=str)
def test_empty_members_cannot_be_sampled(options):
    with pytest.raises(RuntimeError):
        ReplayBufferEnsemble(buffer(), buffer(), **options).sample(2)


def test_a_batch_that_cannot_be_divided_is_refused():
    with pytest.raises(ValueError, match="divi"):
        ReplayBufferEnsemble(*members(2)).sample(5)


def test_p_and_sample_from_all_exclude_each_other():
    with pytest.raises(RuntimeError, match="sample_from_all"):
        ReplayBufferEnsemble(*members(2), p=[0.5, 0.5], sample_from_all=True)


@pytest.mark.parametrize(
    "p", [[1.0], [1, 1, 1], [-1, 2], [0, 0], [float("nan"), 1], "all"], ids=str
)
def test_a_meaningless_p_is_refused(p):
    with pytest.raises((ValueError, RuntimeError)):
        ReplayBufferEnsemble(*members(2), p=p).sample(2)


def test_manual_seed_repeats_a_run():
    def run(seed):
        torch.manual_seed(seed)
        return serials(ReplayBufferEnsemble(*members(3), num_buffer_sampled=8).sample(32))

    assert run(1) == run(1) != run(2)


def test_a_generator_repeats_both_members_and_rows():
    def run(seed):
        generator = torch.Generator().manual_seed(seed)
        rb = ReplayBufferEnsemble(*members(3), num_buffer_sampled=8, generator=generator)
        return serials(rb.sample(32))

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("prefetch", [None, 2])
def test_iteration(prefetch):
    batches = iter(ReplayBufferEnsemble(*members(2), batch_size=4, prefetch=prefetch))
    for _ in range(4):
        assert_traceable(next(batches))


def test_an_ensemble_built_from_parts():
    first, second = members(2)
    tags = [lambda td, tag=tag: td.set("tag", torch.full(td.shape, tag)) for tag in (7, 8)]
    rb = ReplayBufferEnsemble(
        storages=StorageEnsemble(first.storage, second.storage, transforms=tags),
        samplers=SamplerEnsemble(first.sampler, second.sampler, sample_from_all=True),
        writers=WriterEnsemble(first.writer, second.writer),
    )
    sample = rb.sample(4)
    assert_traceable(sample)
    assert sample["tag"].tolist() == [[7, 7], [8, 8]]
    assert len(rb) == 2
