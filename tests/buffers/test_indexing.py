"""`rb[...]`, for reading and for writing."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import (
    buffer,
    every_storage,
    lazy_storages,
    numbered,
    row,
    rows,
    serials,
)

INDICES = [
    *(0, 4, -1, -5, np.int64(2), torch.tensor(3)),
    *(slice(None), slice(1, 3), slice(-2, None), slice(3, 99), slice(None, None, 2)),
    *([4, 0, 0], [-1, -5], range(1, 4), np.array([3, 1]), torch.tensor([-2, 2])),
    *(torch.tensor([3, 1], dtype=torch.int32), torch.arange(5)[::2]),
    torch.tensor([True, False, False, True, False]),
]
OUTSIDE = [5, 7, 8, -6, 2**40, -(2**40), [0, 5], [-6], torch.tensor([2**62]), np.array([7])]


@every_storage
@pytest.mark.parametrize("index", INDICES, ids=repr)
def test_a_read_picks_what_a_tensor_of_that_length_would(kind, index):
    read = buffer(8, fill=5, kind=kind)[index]
    assert serials(read) == read["index"].tolist() == torch.arange(5)[index].tolist()


@lazy_storages
@pytest.mark.parametrize("index", [..., slice(2, 2), torch.tensor([[0, 1], [4, 2]])], ids=repr)
def test_reads_of_other_shapes(kind, index):
    read = buffer(8, fill=5, kind=kind)[index]
    assert read.batch_size == torch.arange(5)[index].shape
    assert serials(read) == torch.arange(5)[index].tolist()


@every_storage
def test_a_read_outside_the_length_raises(kind):
    rb = buffer(8, fill=5, kind=kind)
    for index in OUTSIDE:
        with pytest.raises(IndexError):
            rb[index]


@every_storage
def test_rows_from_before_empty_cannot_be_read(kind):
    rb = buffer(8, fill=5, kind=kind)
    rb.empty()
    with pytest.raises(IndexError):
        rb[0]


@pytest.mark.parametrize("index", [1.5, torch.tensor([1.0]), torch.tensor([True, False])], ids=repr)
def test_a_meaningless_index_raises(index):
    with pytest.raises((IndexError, TypeError)):
        buffer(8, fill=5)[index]


@given(st.integers(1, 9), st.lists(st.integers(-12, 12) | st.integers(-(2**63), 2**63 - 1)))
def test_any_integers_are_read_or_refused(fill, index):
    rb = buffer(9, fill=fill)
    tensor = torch.tensor(index, dtype=torch.int64)
    if all(-fill <= i < fill for i in index):
        assert serials(rb[tensor]) == [i % fill for i in index]
    else:
        with pytest.raises(IndexError):
            rb[tensor]


@lazy_storages
def test_integer_and_slice_reads_are_live_contiguous_views(kind):
    rb = buffer(8, fill=5, kind=kind)
    single, several = rb[0], rb[1:3]
    assert all(leaf.is_contiguous() for leaf in several.values(True, True))
    rb[0:2] = rows(10, 12)
    assert (serials(single), serials(several)) == (10, [11, 2])
    single["obs"].fill_(-1)
    several["obs"].view(-1).fill_(-2)
    assert rb[[0, 1, 2, 3]]["obs"][:, 0].tolist() == [-1, -2, -2, 3]


@every_storage
@pytest.mark.parametrize(
    "index", [1, -1, slice(1, 3), slice(-2, None), [4, 0], torch.tensor([-1, 2])], ids=repr
)
def test_a_write_replaces_the_rows_that_a_read_returns(kind, index):
    rb = buffer(8, fill=5, kind=kind)
    expected = torch.arange(5)
    expected[index] += 10
    rb[index] = numbered(expected[index])
    assert serials(rb) == expected.tolist()
    assert rb.write_count == 5
    assert rb.add(row(5)) == 5


@lazy_storages
def test_a_write_through_a_mask(kind):
    rb = buffer(8, fill=4, kind=kind)
    rb[torch.tensor([True, False, False, True])] = rows(10, 12)
    assert serials(rb) == [10, 1, 2, 11]


@every_storage
@pytest.mark.parametrize("outside", [8, -6, 2**40])
def test_a_write_past_the_capacity_raises_and_changes_nothing(kind, outside):
    rb = buffer(8, fill=5, kind=kind)
    with pytest.raises(IndexError):
        rb[outside] = row(10)
    with pytest.raises(IndexError):
        rb[torch.tensor([0, outside])] = rows(10, 12)
    assert serials(rb) == [0, 1, 2, 3, 4]


@lazy_storages
def test_a_key_reads_its_column(kind):
    rb = buffer(8, fill=3, kind=kind)
    assert rb["serial"].tolist() == [0, 1, 2]
    assert rb["next", "obs"].shape == (3, 2, 2)
    with pytest.raises(KeyError):
        rb["absent"]


@lazy_storages
@pytest.mark.parametrize("key", ["obs", ("next", "obs")], ids=str)
def test_a_key_writes_its_column(kind, key):
    rb = buffer(8, fill=3, kind=kind)
    negated = -rb[key]
    rb[key] = negated
    sample = rb.sample(16)
    assert torch.equal(sample[key], negated[sample["serial"]])
    assert len(rb) == 3


def test_a_column_of_the_wrong_shape_is_refused():
    rb = buffer(8, fill=3)
    with pytest.raises(RuntimeError, match="obs"):
        rb["obs"] = torch.ones(3, 7)
    assert serials(rb) == [0, 1, 2]
