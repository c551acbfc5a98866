"""Named members, members that come and go, nesting, statistics and errors."""

import gc
import threading
import weakref

import pytest
import torch
from tensordict import TensorDict

from tensorreplay import (
    LazyTensorStorage,
    RateLimiter,
    ReplayBufferEnsemble,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
    TensorStorage,
)
from tests.ensemble.members import assert_rows_named, counts_of, ids_of, member, members, weighted
from tests.helpers import assert_priorities, assert_same, buffer, rows, serials, steps


def named(**options):
    return ReplayBufferEnsemble(*members(3), names=["a", "b", "c"], mix="exact", **options)


def test_names_reach_members_and_their_rows():
    rb = named(p=[1, 1, 3])
    assert rb["b"] is rb[1] is rb.members["b"]
    assert rb.id_of("c") == 2
    assert serials(rb["c", :2]) == [200, 201]
    smaller = rb[["c", "a"]]
    assert list(smaller.members) == ["c", "a"]
    assert counts_of(smaller.sample(4), 2) == [3, 1]
    with pytest.raises(KeyError, match="no member 'd'"):
        rb["d"]


def test_a_member_joins_while_running():
    rb = named(p=[1, 1, 2])
    rb.sample(4)
    assert rb.add_member(member(3), name="d", weight=4, transform=lambda td: td.exclude("obs")) == 3
    sample = rb.sample(8)
    assert counts_of(sample, 4) == [1, 1, 2, 4]
    assert sample["present", "obs"].flatten().tolist() == [True] * 4 + [False] * 4
    assert len(rb) == len(rb.storage) == len(rb.sampler) == len(rb.writer) == 4


def test_ids_stay_when_a_member_leaves_and_are_never_used_again():
    rb = named(p=[1, 5, 3])
    gone = rb["b"]
    assert rb.remove_member("b") is gone
    assert rb.add_member(member(3)) == 3
    sample = rb.sample(6)
    assert counts_of(sample, 4) == [1, 0, 3, 2]
    assert_rows_named(sample)
    assert serials(rb[sample["index"]]) == serials(sample)
    with pytest.raises(IndexError):
        rb[1]


def test_updates_for_a_member_that_left_are_dropped_and_counted():
    rb = ReplayBufferEnsemble(weighted(0, [1.0]), weighted(1, [1.0]), sample_from_all=True)
    sample, gone = rb.sample(4), rb.remove_member(0)
    rb.update_priority(sample, 5.0)
    assert_priorities(gone, [1])
    assert_priorities(rb[1], [5])
    assert rb.dropped_updates == 2


def test_a_member_that_left_is_freed_and_its_prefetched_rows_are_not_served():
    rb = named(batch_size=3, prefetch=2)
    rb.sample()
    rb.synchronize()
    storage = weakref.ref(rb.remove_member("a").storage)
    assert all(0 not in ids_of(rb.sample()) for _ in range(3))
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda rb: rb.add_member(member(3), name="a"), ValueError, "named 'a'"),
        (lambda rb: rb.add_member(member(3), weight=-1), ValueError, "negative"),
        (lambda rb: rb.add_member(member(3), transform=3), TypeError, "callable"),
        (lambda rb: rb.add_member("data"), TypeError, "ReplayBuffer"),
        (lambda rb: rb.add_member(ReplayBufferEnsemble(rb)), ValueError, "itself"),
        (lambda rb: rb.remove_member("z"), KeyError, "no member"),
        (lambda rb: rb.remove_member("c"), ValueError, "all zero"),
    ],
)
def test_a_refused_change_of_members_changes_nothing(change, error, message):
    rb = named(p=[0, 0, 1])
    with pytest.raises(error, match=message):
        change(rb)
    assert list(rb.members) == ["a", "b", "c"]
    assert counts_of(rb.sample(2), 3) == [0, 0, 2]


def test_rate_limits_are_refused_as_they_would_be_bypassed():
    with pytest.raises(ValueError, match="rate-limited"):
        ReplayBufferEnsemble(buffer(rate_limiter=RateLimiter(1.0, 1, 8.0)))
    with pytest.raises(ValueError, match="rate-limited"):
        ReplayBufferEnsemble(buffer(), rate_limiter=RateLimiter(1.0, 1, 8.0))


def test_a_member_that_swaps_a_part_is_followed():
    rb = named(p=[1, 0, 0])
    rb.sample(2)
    rb["a"].set_storage(TensorStorage(rows(50, 53)))
    assert set(serials(rb.sample(64))) == {50, 51, 52}
    rb["a"].set_sampler(SamplerWithoutReplacement(shuffle=False))
    assert serials(rb.sample(3)) == [50, 51, 52]


def test_a_leaf_that_the_owner_of_the_data_replaced_is_followed():
    data = TensorDict(x=torch.zeros(2), batch_size=[2])
    rb = ReplayBufferEnsemble(TensorDictReplayBuffer(storage=TensorStorage(data)))
    rb.sample(1)
    data["x"] = torch.ones(2)
    assert rb.sample(1)["x"].item() == 1


@pytest.mark.parametrize("size", [3, 300, 6000])
@pytest.mark.parametrize("layout", [{"mix": "exact"}, {"lazy": True}, {}], ids=str)
def test_leaves_of_every_width_come_back_equal(layout, size):
    parts = []
    for count in (40, 70, 3):
        data = steps(count).update(
            {
                "half": torch.randn(count, 3).bfloat16(),
                "none": torch.zeros(count, 0),
                "strided": torch.randn(2 * count, 5)[::2],
            }
        )
        parts.append(TensorDictReplayBuffer(storage=TensorStorage(data)))
    rb = ReplayBufferEnsemble(*parts, **layout)
    for position, own in rb.split(rb.sample(size)).items():
        assert_same(own, parts[position][own["index", "index"]])


def test_a_nested_ensemble_says_where_each_row_is():
    inner = ReplayBufferEnsemble(member(1), member(2), mix="exact", p=[1, 2])
    rb = ReplayBufferEnsemble(member(0), inner, sample_from_all=True)
    sample = rb.sample(6)
    assert sample["index", "inner_ids"].squeeze(-1).tolist() == [[-1, -1, -1], [0, 1, 1]]
    assert (sample["serial"] // 100).tolist() == [[0, 0, 0], [1, 2, 2]]
    assert torch.equal(sample["serial"] % 100, sample["index", "index"])
    assert serials(rb[sample["index"]]) == serials(sample)


def test_a_nested_ensemble_runs_its_own_transforms_and_may_change():
    inner = ReplayBufferEnsemble(member(1), mix="exact", transform=lambda td: td[:2])
    rb = ReplayBufferEnsemble(member(0), inner, mix="exact")
    assert counts_of(rb.sample(8), 2) == [4, 2]
    inner.add_member(weighted(2, [1.0]))
    assert rb.sample(8)["priority_weight"].shape == (6,)


def test_statistics():
    rb = ReplayBufferEnsemble(
        member(0), weighted(1, [1.0, 2.0]), names=["a", None], mix="exact", p=[1, 3]
    )
    for _ in range(2):
        rb.sample(8)
    common = {"capacity": 8, "times_drawn": 2, "dropped_updates": 0}
    first = {"id": 0, "size": 5, "write_count": 5, "share": 0.25, "rows_sampled": 4}
    second = {"id": 1, "size": 2, "write_count": 2, "share": 0.75, "rows_sampled": 12}
    assert rb.member_stats() == {"a": first | common, 1: second | common | {"priority_mass": 3}}
    expected = {"size": 7, "capacity": 16, "num_buffers": 2, "samples_returned": 16}
    assert rb.stats().items() >= expected.items()


class DecodeError(Exception):
    def __str__(self):
        return "cannot decode"


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize("error", [KeyError, ValueError, DecodeError])
def test_a_failing_transform_is_reported_with_its_members_name(error, own, prefetch):
    def fail(td):
        raise error("pixels")

    rb = ReplayBufferEnsemble(
        member(0),
        member(1, transform=fail if own else None),
        transforms=[None, None if own else fail],
        names=["sim", "robot"],
        sample_from_all=True,
        batch_size=2,
        prefetch=prefetch,
    )
    with pytest.raises(error, match="member 'robot'"):
        rb.sample()


@pytest.mark.parametrize("mix", ["parts", "exact", "priority"])
def test_prefetch_gives_the_same_batches_and_none_from_before_an_empty(mix):
    def run(prefetch):
        torch.manual_seed(0)
        parts = [weighted(i, [1.0, 2.0, 3.0], transform=lambda td: td) for i in range(2)]
        rb = ReplayBufferEnsemble(*parts, mix=mix, batch_size=4, prefetch=prefetch)
        return rb, [serials(rb.sample()) for _ in range(5)]

    rb, batches = run(3)
    assert batches == run(None)[1]
    rb.empty()
    for position in range(2):
        rb[position].extend(rows(900, 901))
    assert (rb.sample()["serial"] == 900).all()


def test_reused_outputs_and_several_batches():
    rb = named(batch_size=6)
    first = rb.sample()
    assert rb.sample(out=first) is first
    for sample in (first, *rb.sample_many(2)):
        assert_rows_named(sample)


def test_threads_that_write_sample_and_save_see_no_torn_row():
    parts = [TensorDictReplayBuffer(storage=LazyTensorStorage(8)) for _ in range(3)]
    for part in parts:
        part.extend(rows(0, 8))
    forward = ReplayBufferEnsemble(*parts, mix="exact")
    backward = ReplayBufferEnsemble(*parts[::-1], forward, sample_from_all=True)
    jobs = [
        lambda step: parts[step % 3].extend(rows(step, step + 5)),
        lambda step: serials(forward.sample(3000)),
        lambda step: serials(backward.sample(3000)),
        lambda step: backward.state_dict(),
    ]
    done = []

    def run(job):
        for step in range(30):
            job(step)
        done.append(job)

    threads = [threading.Thread(target=run, args=(job,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(done) == len(jobs)


def test_the_weight_of_a_member_added_before_the_first_draw_is_a_setting():
    def built(weight):
        rb = ReplayBufferEnsemble(member(0), names=["a"], mix="exact")
        rb.add_member(member(1), name="b", weight=weight)
        return rb

    saved, rb = built(1).state_dict(), built(3)
    with pytest.warns(UserWarning, match="p of"):
        built(3).load_state_dict(saved)
    rb.load_state_dict(saved, keep_settings=["p"])
    assert rb.p.tolist() == [0.25, 0.75]
