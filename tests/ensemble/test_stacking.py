"""How the members' sub-batches become one sample."""

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict

from tensorreplay import ReplayBufferEnsemble, TensorDictReplayBuffer, TensorStorage
from tests.ensemble.members import assert_traceable, member, members
from tests.helpers import assert_frequencies, assert_same, buffer, prioritized, rows, serials


def ensemble(*rbs, **options):
    return ReplayBufferEnsemble(*rbs, sample_from_all=True, **options)


def append_digit(digit):
    return lambda td: td.set("trace", td.get("trace", torch.zeros(td.shape)) * 10 + digit)


def test_members_that_agree_give_a_dense_sample():
    assert type(ensemble(*members(2)).sample(4)) is TensorDict


@pytest.mark.parametrize("transform", [None, lambda td: td])
def test_members_agree_whatever_holds_their_rows(transform):
    given = TensorDictReplayBuffer(storage=TensorStorage(rows(100, 105)), transform=transform)
    sample = ensemble(member(0), given, member(2, kind="LazyMemmapStorage")).sample(6)
    assert type(sample) is TensorDict
    assert_traceable(sample)


def test_lazy_forces_a_lazy_stack():
    sample = ensemble(*members(2), lazy=True).sample(4)
    assert isinstance(sample, LazyStackedTensorDict)
    assert_traceable(sample)


def test_members_with_unlike_keys_keep_their_own():
    sample = ensemble(member(0, extra={"a": ()}), member(1, extra={"b": ()})).sample(6)
    assert isinstance(sample, LazyStackedTensorDict)
    assert set(sample[0].keys()) - set(sample[1].keys()) == {"a"}
    assert set(sample[1].keys()) - set(sample[0].keys()) == {"b"}
    assert_traceable(sample)


def test_members_with_unlike_shapes_keep_their_own():
    sample = ensemble(member(0, extra={"a": (2,)}), member(1, extra={"a": (5, 5)})).sample(6)
    assert isinstance(sample, LazyStackedTensorDict)
    assert [part["a"].shape for part in sample.unbind(0)] == [(3, 2), (3, 5, 5)]
    assert_traceable(sample)


def test_members_with_unlike_dtypes_keep_their_values():
    first, second = buffer(), buffer()
    first.extend(rows(0, 1, a=torch.tensor([3])))
    second.extend(rows(100, 101, a=torch.tensor([0.5])))
    sample = ensemble(first, second).sample(2)
    assert [part["a"].item() for part in sample.unbind(0)] == [3, 0.5]


def test_only_the_drawn_members_need_to_agree():
    rb = ReplayBufferEnsemble(*members(2), member(2, extra={"a": ()}), p=[1, 1, 0])
    assert type(rb.sample(6)) is TensorDict


@pytest.mark.filterwarnings("ignore:.*bonus")
def test_a_member_that_gains_a_key_makes_the_sample_lazy():
    rb = ensemble(*members(2))
    rb.sample(4)
    rb[1].extend(rows(105, 106, bonus=torch.ones(1)))
    sample = rb.sample(4)
    assert isinstance(sample, LazyStackedTensorDict)
    assert sample[1]["bonus"].shape == (2,)


def test_members_that_agree_after_their_transforms_give_a_dense_sample():
    renamed = member(1, extra={"b": ()}, transform=lambda td: td.rename_key_("b", "a"))
    sample = ensemble(member(0, extra={"a": ()}), renamed).sample(4)
    assert type(sample) is TensorDict
    assert sample["a"].shape == (2, 2)


def test_transforms_run_own_then_per_member_then_whole():
    first, second = member(0, transform=append_digit(1)), member(1, transform=append_digit(2))
    rb = ensemble(
        first, second, transforms=[append_digit(3), append_digit(4)], transform=append_digit(5)
    )
    assert rb.sample(4)["trace"].tolist() == [[135, 135], [245, 245]]
    assert rb[[[1], [0]], [[0], [0]]]["trace"].tolist() == [[245], [135]]
    assert "trace" not in rb[[1, 0], [0]]  # An outer product shows the rows as stored.
    assert first.sample(1)["trace"].tolist() == [1]


def test_a_transform_appended_to_a_member_later_is_used():
    rb = ensemble(*members(2))
    rb.sample(2)
    rb[1].append_transform(append_digit(1))
    assert rb.sample(2)[1]["trace"].tolist() == [1]


def test_the_whole_transform_sees_the_stacked_batch():
    shapes = []
    ensemble(*members(2)).append_transform(lambda td: shapes.append(td.shape) or td).sample(6)
    assert shapes == [(2, 3)]


def test_metadata_follows_a_whole_transform_that_flattens():
    sample = ensemble(*members(2), transform=lambda td: td.reshape(-1)).sample(6)
    assert sample.batch_size == (6,)
    assert (
        serials(sample) == (100 * sample["index", "buffer_ids"] + sample["index", "index"]).tolist()
    )


def test_there_must_be_one_transform_for_each_member():
    with pytest.raises((ValueError, TypeError)):
        ensemble(*members(2), transforms=[append_digit(1)])


@pytest.mark.parametrize("extra", [None, {"a": ()}], ids=["dense", "lazy"])
def test_prioritized_and_uniform_members_together(extra):
    weighted = member(0, size=2, make=prioritized)
    weighted.update_priority(torch.arange(2), torch.tensor([1.0, 4.0]))
    sample = ensemble(weighted, member(1, extra=extra)).sample(2000)
    assert isinstance(sample, LazyStackedTensorDict) == bool(extra)
    assert_traceable(sample)
    index = sample["index", "index"]
    assert_frequencies(index[0], [1, 4])
    expected = torch.stack([torch.tensor([1.0, 0.25])[index[0]], torch.ones(1000)])
    torch.testing.assert_close(sample["priority_weight"], expected)
    assert sample["index_generation"].shape == (2, 1000)


def test_weights_are_there_even_when_only_uniform_members_were_drawn():
    sample = ReplayBufferEnsemble(member(0), member(1, make=prioritized), p=[1, 0]).sample(4)
    assert sample["priority_weight"].tolist() == [[1, 1], [1, 1]]
    assert sample["index_generation"].shape == (2, 2)


@pytest.mark.parametrize("extra", [None, {"a": ()}], ids=["dense", "lazy"])
def test_a_sample_belongs_to_the_caller(extra):
    rb = ensemble(member(0), member(1, extra=extra))
    kept = rb.sample(8)
    before = kept.clone()
    rb.sample(8).zero_()
    for position in range(2):
        assert_same(kept[position], before[position], ignore=())
    assert serials(rb[1]) == [100, 101, 102, 103, 104]
