"""Exact mixtures, their weights, short members, and epochs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay import (
    LazyTensorStorage,
    NStep,
    ReplayBuffer,
    ReplayBufferEnsemble,
    SamplerEnsemble,
    SamplerWithoutReplacement,
    SliceSampler,
    StorageEnsemble,
)
from tests.ensemble.members import (
    assert_rows_named,
    counts_of,
    episodic,
    ids_of,
    member,
    members,
    stepping,
    transitions,
    weighted,
)
from tests.helpers import buffer, every_storage, rows, serials


def exact(*rbs, **options):
    return ReplayBufferEnsemble(*rbs, mix="exact", **options)


@every_storage
def test_every_batch_has_the_exact_shares(kind):
    rb = exact(member(0, kind=kind), member(1, kind=kind), p=[0.25, 0.75], batch_size=256)
    for _ in range(3):
        sample, info = rb.sample(return_info=True)
        assert type(sample) is TensorDict
        assert sample.batch_size == info.batch_size == (256,)
        assert ids_of(sample).tolist() == ids_of(info).tolist() == [0] * 64 + [1] * 192
        assert_rows_named(sample)
        serials(sample)


FIVE = members(5)


@given(
    weights=st.lists(st.floats(0, 100) | st.integers(0, 3), min_size=5, max_size=5).filter(any),
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=3),
)
def test_remainders_never_add_up(weights, sizes):
    rb, total = exact(*FIVE, p=weights), np.zeros(5)
    shares = np.divide(weights, max(weights))
    shares /= shares.sum()
    for size in sizes * 8:
        counts = np.array(counts_of(rb.sample(size), 5))
        assert counts.sum() == size
        assert (abs(counts - shares * size) < 1 + 1e-6).all()
        assert not counts[shares == 0].any()
        total += counts
        assert (abs(total - shares * total.sum()) < 2).all()


def test_weights_can_be_set_while_running():
    rb = exact(*members(2), names=["old", "new"])
    assert rb.p is None
    assert counts_of(rb.sample(8), 2) == [4, 4]
    rb.p = {"new": 3, "old": 1}
    assert rb.p.tolist() == [0.25, 0.75]
    assert counts_of(rb.sample(8), 2) == [2, 6]
    rb.sampler.p = torch.tensor([1.0, 0.0])
    assert counts_of(rb.sample(8), 2) == [8, 0]


def test_weights_follow_the_sizes_as_they_grow():
    rb = exact(member(0, size=1), member(1, size=1), p="size", temperature=2)
    assert counts_of(rb.sample(12), 2) == [6, 6]
    rb[1].extend(rows(101, 104))
    assert counts_of(rb.sample(12), 2) == [4, 8]
    rb.sampler.temperature = 1
    assert counts_of(rb.sample(10), 2) == [2, 8]


def test_a_schedule_moves_in_a_line_and_then_stays():
    rb = exact(*members(2), schedule={1: [1, 0], 5: [0, 7]})
    assert [counts_of(rb.sample(4), 2)[1] for _ in range(7)] == [0, 0, 1, 2, 3, 4, 4]
    rb.sampler.schedule_step = 3
    assert rb.p.tolist() == [0.5, 0.5]
    rb.p = [1, 3]
    assert [counts_of(rb.sample(4), 2) for _ in range(3)] == [[1, 3]] * 3


BAD_WEIGHTS = [
    ([1, -1], "negative for member 'b'"),
    ([float("nan"), 1], "NaN for member 'a'"),
    ([1, float("inf")], "infinite for member 'b'"),
    ([0, 0], "all zero"),
    ([1, 1, 1], "wrong length"),
    ([[1, 1]], "wrong length"),
    ({"a": 1, "c": 1}, "unknown member 'c'"),
    (["x", "y"], "one number for each member"),
]


@pytest.mark.parametrize("mix", ["parts", "exact"])
@pytest.mark.parametrize(("p", "message"), BAD_WEIGHTS, ids=str)
def test_bad_weights_say_what_is_wrong_and_change_nothing(mix, p, message):
    with pytest.raises(ValueError, match=message):
        ReplayBufferEnsemble(*FIVE[:2], names=["a", "b"], mix=mix, p=p)
    rb = ReplayBufferEnsemble(*FIVE[:2], names=["a", "b"], mix=mix, p=[1, 3])
    with pytest.raises(ValueError, match=message):
        rb.p = p
    with pytest.raises(ValueError, match=message):
        rb.sampler.set_schedule([(0, [1, 1]), (5, p)])
    assert rb.p.tolist() == [0.25, 0.75]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mix": "fair"}, "mix must be"),
        ({"temperature": 0}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"on_short": "wait"}, "on_short"),
        ({"schedule": [(3, [1, 1]), (1, [1, 1])]}, "rise"),
        ({"schedule": []}, "pairs"),
        ({"p": [1, 1], "schedule": [(0, [1, 1])]}, "not both"),
        ({"mix": "exact", "sample_from_all": True}, "sample_from_all"),
        ({"mix": "exact", "lazy": True}, "lazy"),
        ({"mix": "epoch", "p": [1, 2]}, "takes no p"),
        ({"mix": "priority"}, "member 0 has a RandomSampler"),
        ({"comparable_weights": "yes"}, "comparable_weights"),
        ({"dense": "all"}, "dense must be"),
        ({"names": ["a", "a"]}, "two members are named 'a'"),
        ({"names": ["a"]}, "expected 2 names"),
    ],
    ids=str,
)
def test_options_that_cannot_be_honoured_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ReplayBufferEnsemble(*FIVE[:2], **options)


@pytest.mark.parametrize("options", [{"mix": "exact"}, {"sample_from_all": True}], ids=str)
def test_a_short_member_raises_by_name_before_any_other_draws(options):
    ordered = member(0, sampler=SamplerWithoutReplacement(shuffle=False))
    rb = ReplayBufferEnsemble(ordered, buffer(), names=["old", "new"], min_rows=2, **options)
    for written, message in enumerate(["'new' is empty", "'new' has 1 rows, and min_rows is 2"]):
        assert not rb.can_sample(4)
        with pytest.raises(RuntimeError, match=message):
            rb.sample(4)
        rb["new"].extend(rows(100 + written, 101 + written))
    assert rb.can_sample(4)
    assert rb.sample(4)["serial"].flatten()[:2].tolist() == [0, 1]


@pytest.mark.parametrize("options", [{"mix": "exact"}, {"sample_from_all": True}], ids=str)
def test_a_skipped_member_gives_its_rows_to_the_others_until_it_is_ready(options):
    rb = ReplayBufferEnsemble(member(0), buffer(), on_short="skip", min_rows=2, **options)
    rb[1].extend(rows(100, 101))
    assert counts_of(rb.sample(6), 2) == [6, 0]
    rb[1].extend(rows(101, 102))
    assert counts_of(rb.sample(6), 2) == [3, 3]
    rb.empty()
    assert not rb.can_sample(6)
    with pytest.raises(RuntimeError, match="no member"):
        rb.sample(6)


def test_a_member_that_was_emptied_is_never_read():
    rb = exact(*members(2))
    rb.sample(2)
    rb[1].empty()
    with pytest.raises(RuntimeError, match="member 1 is empty"):
        rb.sample(2)


def test_a_member_without_weight_may_be_empty():
    assert counts_of(exact(member(0), buffer(), p=[1, 0]).sample(3), 2) == [3, 0]


@pytest.mark.parametrize("views", [(), [NStep(2, gamma=1.0)]], ids=["plain", "n-step"])
def test_shares_stay_exact_across_the_end_of_a_members_epoch(views):
    ordered = buffer(sampler=SamplerWithoutReplacement(shuffle=False), views=views)
    ordered.extend(transitions(0, [4]))
    rb = exact(ordered, stepping(1, [4]))
    drawn = [rb.sample(6)["serial"][:3].tolist() for _ in range(3)]
    assert drawn == [[0, 1, 2], [3, 0, 1], [2, 3, 0]]


def test_slices_stay_whole():
    rb = exact(*(episodic(i, SliceSampler(slice_len=3)) for i in range(2)), p=[1, 2])
    for _ in range(6):
        sample = rb.sample(12)
        assert_rows_named(sample)
        assert (sample["serial"].view(4, 3).diff() == 1).all()
        assert sample["next", "truncated"].view(4, 3).tolist() == [[False, False, True]] * 4
    with pytest.raises(ValueError, match="divisible by 3"):
        rb.sample(10)


@pytest.mark.parametrize(
    ("options", "shape"), [({"mix": "exact"}, (4, 3)), ({"sample_from_all": True}, (2, 2, 3))]
)
def test_slices_keep_a_layout_of_batch_and_time(options, shape):
    parts = [episodic(i, SliceSampler(slice_len=3, output_layout="batch_time")) for i in range(2)]
    sample = ReplayBufferEnsemble(*parts, **options).sample(12)
    assert sample.batch_size == shape
    assert_rows_named(sample)
    assert (sample["serial"].diff() == 1).all()


def test_members_of_plain_tensors():
    parts = [ReplayBuffer(storage=LazyTensorStorage(4)) for _ in range(2)]
    for number, part in enumerate(parts):
        part.extend(torch.full((4, 2), number))
    sample, info = exact(*parts, p=[1, 2]).sample(3, return_info=True)
    assert sample.tolist() == [[0, 0], [1, 1], [1, 1]]
    assert ids_of(info).tolist() == [0, 1, 1]


@pytest.mark.parametrize("prefetch", [None, 2])
def test_an_epoch_serves_every_row_of_the_union_once(prefetch):
    inner = ReplayBufferEnsemble(member(1, size=2), buffer(), member(2, size=4), mix="epoch")
    rb = ReplayBufferEnsemble(member(0), inner, mix="epoch", batch_size=4, prefetch=prefetch)
    epochs = [[serials(batch) for batch in rb] for _ in range(2)]
    for epoch in epochs:
        assert list(map(len, epoch)) == [4, 4, 3]
        drawn = sorted(number for batch in epoch for number in batch)
        assert drawn == [0, 1, 2, 3, 4, 100, 101, 200, 201, 202, 203]
    assert epochs[0] != epochs[1]


def test_an_epoch_resumes_after_a_break_and_restarts_on_growth():
    rb = ReplayBufferEnsemble(*members(2), mix="epoch", batch_size=4)
    first = next(iter(rb))
    assert len({*serials(first), *(number for batch in rb for number in serials(batch))}) == 10
    next(iter(rb))
    rb[0].extend(rows(5, 6))
    assert sum(len(batch) for batch in rb) == 11


def test_a_nested_epoch_fills_its_share():
    rb = exact(member(0), ReplayBufferEnsemble(member(1, size=2), member(2, size=2), mix="epoch"))
    drawn = torch.cat([rb.sample(6)["serial"][3:] for _ in range(4)])
    assert sorted(drawn.tolist()) == [100] * 3 + [101] * 3 + [200] * 3 + [201] * 3


def test_an_epoch_refuses_a_sampler_that_it_would_ignore():
    with pytest.raises(ValueError, match="member 1"):
        ReplayBufferEnsemble(member(0), weighted(1, [1.0]), mix="epoch")


def test_a_subclass_of_the_sampler_chooses_the_rows():
    class FirstRows(SamplerEnsemble):
        def sample(self, storage, batch_size):
            index, info = super().sample(storage, batch_size)
            return index.set("index", torch.zeros_like(index["index"])), info

    parts = members(2)
    rb = ReplayBufferEnsemble(
        storages=StorageEnsemble(*(part.storage for part in parts)),
        samplers=FirstRows(*(part.sampler for part in parts), sample_from_all=True),
    )
    assert serials(rb.sample(4)) == [[0, 0], [100, 100]]


@pytest.mark.parametrize(
    ("sampler", "supply"),
    [(tr.FIFOSampler(), 3), (tr.ConsumingSampler(2), 6), (tr.MixInSampler(0.5), 6)],
)
def test_a_member_that_would_run_dry_is_short_and_loses_no_rows(sampler, supply):
    dry, other = (
        tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8), sampler=each)
        for each in (sampler, tr.RandomSampler())
    )
    for each in (dry, other):
        each.extend(TensorDict(x=torch.arange(3), batch_size=[3]))
    strict = tr.ReplayBufferEnsemble(dry, other, mix="exact")
    twice = tr.ReplayBufferEnsemble(dry, other, p=[1, 0], num_buffer_sampled=2)
    for rb, size in ((strict, 2 * supply + 2), (twice, 2 * supply)):
        with pytest.raises(RuntimeError, match="member 0 cannot serve"):
            rb.sample(size)
    skipping = tr.ReplayBufferEnsemble(dry, other, mix="exact", on_short="skip")
    assert skipping.sample(2 * supply + 2)["index", "buffer_ids"].all()
    assert strict.can_sample(2 * supply) and not strict.can_sample(2 * supply + 2)
    assert set(strict.sample(2 * supply)["x"][:supply].tolist()) == {0, 1, 2}
