"""`latest(n)` gives copies of the newest rows, oldest first."""

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr


def rows(values):
    values = torch.as_tensor(values)
    return TensorDict(x=values, batch_size=values.shape)


def newest(rb, count):
    return rb.latest(count)["x"].tolist()


@pytest.mark.parametrize("written", [3, 5, 7, 10, 13])
@pytest.mark.parametrize(
    "make",
    [
        lambda: {"storage": tr.LazyTensorStorage(5)},
        lambda: {"storage": tr.LazyTensorStorage(5), "shared": True},
        lambda: {"storage": tr.LazyTensorStorage(5, dtypes={"x": torch.uint8})},
        lambda: {"storage": tr.ListStorage(5)},
        lambda: {"storage": tr.ListStorage(5), "collate_fn": lambda rows: torch.stack(rows)},
        lambda: {"storage": tr.LazyStackStorage(5)},
    ],
)
def test_the_newest_rows_are_the_callers_own(make, written):
    rb = tr.TensorDictReplayBuffer(**make())
    rb.extend(rows(range(written)))
    for count in (1, 4, 5, 100):
        rb.latest(count).zero_()
        assert newest(rb, count) == list(range(written))[-min(count, 5) :]
    assert rb.latest(1)["index"].tolist() == [(written - 1) % 5]
    assert not rb.stats()["sample_calls"]


def test_they_are_transformed():
    rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(4), transform=lambda x: x.neg_())
    rb.extend(torch.arange(6))
    assert rb.latest(2).tolist() == rb.latest(2).tolist() == [-4, -5]


def test_lanes_come_as_they_were_written():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8, ndim=2))
    rb.extend(rows(torch.arange(12).view(2, 6)))
    assert newest(rb, 3) == [[3, 4, 5], [9, 10, 11]]
    rb.remove(rb["x"] == 5)
    assert newest(rb, 2) == [3, 4, 10, 11]


def test_removed_rows_and_those_outside_a_subset_are_passed_over():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(200))
    rare = rb.subset(lambda rows: rows["x"] % 90 == 0)
    rb.extend(rows(range(300)))
    rb.remove(rb["x"] == 298)
    assert newest(rb, 2) == [297, 299]
    assert newest(rare, 2) == newest(rare, 9) == [180, 270]
    rb.remove(slice(None))
    assert newest(rb, 2) == []


def test_a_selective_writers_rows_come_by_age():
    writer = tr.TensorDictMaxValueWriter(rank_key="x")
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(3), writer=writer)
    for value in (9, 1, 8, 5, 0, 7):
        rb.add(rows(value))
    assert (newest(rb, 2), newest(rb, 4)) == ([8, 7], [9, 8, 7])


def test_an_emptied_buffer_has_none():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(3))
    rb.extend(rows(range(4)))
    rb.empty()
    assert newest(rb, 2) == []


def test_refusals():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(3))
    with pytest.raises(ValueError, match="n must"):
        rb.latest(0)
    with pytest.raises(NotImplementedError, match=r"rb\[i\].latest"):
        tr.ReplayBufferEnsemble(rb).latest(1)
