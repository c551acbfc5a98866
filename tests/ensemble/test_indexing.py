"""Reaching members and their rows."""

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict

from tensorreplay import ReplayBufferEnsemble
from tests.ensemble.members import assert_traceable, member, members
from tests.helpers import row, rows, serials


def test_an_integer_gives_the_member():
    parts = members(3)
    rb = ReplayBufferEnsemble(*parts)
    assert len(rb) == 3
    assert rb[0] is parts[0]
    assert rb[-1] is parts[2]
    with pytest.raises(IndexError):
        rb[3]


def test_writes_go_through_a_member():
    rb = ReplayBufferEnsemble(member(0, size=1), member(1, size=1), sample_from_all=True)
    rb.sample(2)
    assert rb[1].extend(rows(101, 103)).tolist() == [1, 2]
    assert [set(part) for part in serials(rb.sample(128))] == [{0}, {100, 101, 102}]


def test_a_write_to_the_ensemble_is_refused():
    rb = ReplayBufferEnsemble(*members(2))
    with pytest.raises(RuntimeError):
        rb.extend(rows(0, 2))
    with pytest.raises(RuntimeError):
        rb.add(row(0))
    assert len(rb[0]) == len(rb[1]) == 5


@pytest.mark.parametrize(
    ("index", "chosen"),
    [(slice(1, None), [1, 2]), ([2, 0], [2, 0]), (torch.tensor([1]), [1]), (np.array([2]), [2])],
    ids=repr,
)
def test_slices_and_lists_give_a_smaller_ensemble(index, chosen):
    smaller = ReplayBufferEnsemble(*members(3), sample_from_all=True)[index]
    assert isinstance(smaller, ReplayBufferEnsemble)
    assert len(smaller) == len(chosen)
    sample = smaller.sample(2 * len(chosen))
    assert (sample["serial"][:, 0] // 100).tolist() == chosen
    assert sample["index", "buffer_ids"][:, 0].tolist() == list(range(len(chosen)))


def test_a_smaller_ensemble_keeps_p_and_the_transforms():
    rb = ReplayBufferEnsemble(
        *members(3),
        p=[1, 0, 1],
        transforms=[lambda td, i=i: td.set("tag", torch.full(td.shape, i)) for i in range(3)],
        transform=lambda td: td.set("tag", -td["tag"]),
        num_buffer_sampled=8,
    )
    sample = rb[1:].sample(24)
    assert (sample["serial"] // 100 == 2).all()
    assert (sample["tag"] == -2).all()


def test_one_member_and_its_rows():
    rb = ReplayBufferEnsemble(*members(2))
    assert serials(rb[1, 2]) == 102
    assert serials(rb[1, :2]) == [100, 101]


@pytest.mark.parametrize("as_index", [list, torch.tensor, np.array])
def test_one_dimensional_arguments_are_an_outer_product(as_index):
    rb = ReplayBufferEnsemble(*members(3))
    assert serials(rb[as_index([2, 0]), as_index([1, 4])]) == [[201, 204], [1, 4]]


def test_slices_of_members_and_rows():
    assert serials(ReplayBufferEnsemble(*members(2))[:, :2]) == [[0, 1], [100, 101]]


@pytest.mark.parametrize("extra", [None, {"a": (2,)}], ids=["dense", "lazy"])
def test_a_samples_own_metadata_reads_its_rows_again(extra):
    rb = ReplayBufferEnsemble(member(0), member(1, extra=extra), num_buffer_sampled=12)
    sample = rb.sample(36)
    assert_traceable(sample)
    again = rb[sample["index", "buffer_ids"], sample["index", "index"]]
    assert isinstance(again, LazyStackedTensorDict) == bool(extra)
    assert serials(again) == serials(sample)


def test_two_dimensional_arguments_are_read_pair_by_pair():
    rb = ReplayBufferEnsemble(*members(2))
    ids, index = torch.tensor([[0, 1], [1, 0]]), torch.tensor([[4, 3], [2, 1]])
    assert serials(rb[ids, index]) == [[4, 103], [102, 1]]


@pytest.mark.parametrize(("ids", "index"), [([0, 2], [0]), ([0, 1], [5]), ([[1]], [[5]])], ids=str)
def test_a_member_or_row_that_is_not_there_raises(ids, index):
    with pytest.raises(IndexError):
        ReplayBufferEnsemble(*members(2))[torch.tensor(ids), torch.tensor(index)]
