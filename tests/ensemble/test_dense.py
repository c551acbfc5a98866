"""One dense batch from unlike members, and the way back to their parts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from tensorreplay import ReplayBufferEnsemble, SchemaError, dense_batch
from tests.ensemble.members import assert_rows_named, member
from tests.helpers import assert_same, buffer, rows

pytestmark = pytest.mark.filterwarnings("ignore:The batch is padded")


def holding(position, **leaves):
    """A member of one row."""
    rb = buffer(1)
    rb.extend(rows(100 * position, 100 * position + 1, **leaves))
    return rb


def robots():
    return [
        holding(0, joints=torch.ones(1, 2), grip=torch.full((1, 2), 7.0)),
        holding(1, joints=torch.full((1, 3), 2.0)),
    ]


def test_the_union_pads_with_zeros_and_masks():
    sample = ReplayBufferEnsemble(*robots(), sample_from_all=True, dense=True).sample(2)
    assert type(sample) is TensorDict
    assert_rows_named(sample)
    assert sample["joints"].tolist() == [[[1, 1, 0]], [[2, 2, 2]]]
    assert sample["grip"].tolist() == [[[7, 7]], [[0, 0]]]
    assert sample["present", "joints"].tolist() == [[[True, True, False]], [[True, True, True]]]
    assert sample["present", "grip"].tolist() == [[[True]], [[False]]]
    assert set(sample["present"].keys()) == {"joints", "grip"}


@pytest.mark.parametrize("options", [{"mix": "exact"}, {"sample_from_all": True}], ids=str)
def test_the_intersection_keeps_the_keys_of_all(options):
    sample = ReplayBufferEnsemble(*robots(), dense="intersection", **options).sample(2)
    assert "grip" not in sample
    assert list(sample["present"].keys()) == ["joints"]


@pytest.mark.parametrize("keys", ["union", "intersection"])
def test_dense_batch_gives_afterwards_what_the_option_gives(keys):
    lazy = ReplayBufferEnsemble(*robots(), sample_from_all=True).sample(4)
    dense = ReplayBufferEnsemble(*robots(), sample_from_all=True, dense=keys).sample(4)
    assert_same(dense_batch(lazy, keys), dense, ignore=())
    assert_same(dense_batch(lazy.transpose(0, 1), keys), dense.transpose(0, 1), ignore=())


@pytest.mark.parametrize("options", [{"mix": "exact"}, {"dense": True}], ids=str)
def test_keys_and_shapes_do_not_depend_on_who_is_drawn(options):
    rb = ReplayBufferEnsemble(*robots(), buffer(), p=[0, 1, 0], **options)
    sample = rb.sample(3)
    assert sample["grip"].shape[-1] == 2
    assert not sample["present", "grip"].any()
    rb[2].extend(rows(200, 201, joints=torch.ones(1, 5)))
    assert rb.sample(3)["joints"].shape[-1] == 5


def test_like_members_need_no_masks_whatever_the_order_of_their_keys():
    first = holding(0, a=torch.ones(1), b=torch.full((1,), 2.0))
    second = holding(1, b=torch.full((1,), 4.0), a=torch.full((1,), 3.0))
    for sampler_draws in (False, True):
        second.set_rng(torch.Generator() if sampler_draws else None)
        sample = ReplayBufferEnsemble(first, second, mix="exact").sample(2)
        assert "present" not in sample
        assert (sample["a"].tolist(), sample["b"].tolist()) == ([1, 3], [2, 4])


def test_dtypes_are_promoted_and_strings_padded_with_none():
    first = holding(0, a=torch.tensor([3], dtype=torch.uint8))
    second = buffer(1)
    second.add(rows(100, 101, a=torch.tensor([0.5]))[0].set_non_tensor("task", "lift"))
    sample = ReplayBufferEnsemble(first, second, mix="exact").sample(2)
    assert sample["a"].tolist() == [3, 0.5]
    assert list(sample["task"]) == [None, "lift"]


@pytest.mark.parametrize("agents", [(2, 2), (2, 3)], ids=str)
def test_nested_batch_dimensions_are_kept(agents):
    parts = [
        holding(i, agents=TensorDict(x=torch.ones(1, n, 4), batch_size=[1, n]))
        for i, n in enumerate(agents)
    ]
    rb = ReplayBufferEnsemble(*parts, mix="exact", transforms=[lambda td: td] * 2)
    assert rb.sample(4)["agents"].batch_size == (4, max(agents))


def test_a_key_that_is_a_leaf_in_one_member_and_nested_in_another_is_refused():
    parts = [holding(0, a=torch.ones(1)), holding(1, a={"b": torch.ones(1)})]
    with pytest.raises(SchemaError, match="'a'"):
        ReplayBufferEnsemble(*parts, mix="exact").sample(2)


def test_masks_of_a_nested_ensemble_carry_over():
    inner = ReplayBufferEnsemble(*robots(), mix="exact")
    rb = ReplayBufferEnsemble(inner, holding(2, joints=torch.ones(1, 4)), mix="exact", p=[2, 1])
    sample = rb.sample(3)
    assert sample["present", "joints"].sum(1).tolist() == [2, 3, 4]
    assert sample["present", "grip"].flatten().tolist() == [True, False, False]


def test_sample_parts_pads_nothing():
    rb = ReplayBufferEnsemble(*robots(), mix="exact", p=[1, 3], names=["arm", "legs"])
    parts = rb.sample_parts(8)
    assert {name: part["joints"].shape for name, part in parts.items()} == {
        "arm": (2, 2),
        "legs": (6, 3),
    }
    assert "grip" not in parts["legs"]
    assert_rows_named(parts["legs"])
    assert rb.stats()["samples_returned"] == 8


def test_sample_parts_joins_the_parts_of_a_member_drawn_twice():
    parts = ReplayBufferEnsemble(member(0), num_buffer_sampled=3).sample_parts(6)
    assert parts[0].batch_size == (6,)


SHAPES = st.lists(st.integers(1, 3), min_size=2, max_size=2)
KEYS = st.sampled_from(["a", "b", ("c", "d"), ("c", "e")])


@given(
    schemas=st.lists(st.dictionaries(KEYS, SHAPES), min_size=1, max_size=3),
    layout=st.sampled_from([{"mix": "exact"}, {"dense": True}, {"lazy": True}]),
)
def test_split_gives_each_member_its_own_rows_back(schemas, layout):
    parts = []
    for position, schema in enumerate(schemas):
        data = rows(100 * position, 100 * position + 3)
        for key, shape in schema.items():
            data[key] = torch.rand(3, *shape) + 1
        parts.append(buffer(3))
        parts[-1].extend(data)
    rb = ReplayBufferEnsemble(*parts, **layout)
    sample = rb.sample(6)
    split = rb.split(sample)
    assert sum(map(len, split.values())) == 6
    for position, own in split.items():
        assert_same(own, parts[position][own["index", "index"]])
    for key, mask in dense_batch(sample).get("present", TensorDict()).items(True, True):
        padded = dense_batch(sample)[key]
        assert torch.equal(padded != 0, mask.expand_as(padded))
