"""`add`, `extend`, `empty` and the ring."""

import pytest
import torch

from tests.helpers import (
    assert_same,
    buffer,
    every_storage,
    lazy_storages,
    prioritized,
    row,
    rows,
    serials,
)


@every_storage
def test_add_returns_an_int_and_extend_a_tensor(kind):
    rb = buffer(4, kind=kind)
    slot = rb.add(row(0))
    assert type(slot) is int
    assert slot == 0
    slots = rb.extend(rows(1, 3))
    assert slots.dtype == torch.int64
    assert slots.tolist() == [1, 2]
    assert len(rb) == rb.write_count == 3


@every_storage
def test_the_oldest_rows_are_overwritten(kind):
    rb = buffer(4, fill=3, kind=kind)
    assert rb.extend(rows(3, 6)).tolist() == [3, 0, 1]
    assert rb.add(row(6)) == 2
    assert serials(rb) == [4, 5, 6, 3]
    assert rb.write_count == 7


@every_storage
@pytest.mark.parametrize("fill", [0, 3])
def test_of_an_oversized_extend_the_last_rows_stay(kind, fill):
    rb = buffer(4, fill=fill, kind=kind)
    assert rb.extend(rows(fill, 14)).tolist() == [n % 4 for n in range(fill, 14)]
    assert serials(rb) == [12, 13, 10, 11]
    assert rb.write_count == 14
    assert rb.add(row(14)) == 2


@every_storage
@pytest.mark.parametrize("fill", [0, 3])
def test_an_empty_extend_changes_nothing(kind, fill):
    rb = prioritized(4, fill=fill, kind=kind)
    slots = rb.extend(rows(0, 0))
    assert (slots.numel(), slots.dtype) == (0, torch.int64)
    assert len(rb) == rb.write_count == fill
    assert rb.add(row(9)) == fill


@every_storage
@pytest.mark.parametrize("make", [buffer, prioritized])
def test_the_callers_data_is_not_modified(kind, make):
    rb = make(kind=kind)
    batch, single = rows(0, 3, td_error=torch.ones(3)), row(3, td_error=torch.tensor(1.0))
    rb.extend(batch)
    rb.add(single)
    rb[0] = single
    rb.sample(8)
    assert_same(batch, rows(0, 3, td_error=torch.ones(3)), ignore=())
    assert_same(single, row(3, td_error=torch.tensor(1.0)), ignore=())
    assert not batch.is_locked


@every_storage
def test_locked_input_is_accepted(kind):
    rb = buffer(kind=kind)
    rb.extend(rows(0, 2).lock_())
    rb.add(row(2).lock_())
    assert serials(rb) == [0, 1, 2]


@every_storage
def test_changing_the_input_afterwards_changes_nothing_stored(kind):
    rb = buffer(kind=kind)
    batch, single = rows(1, 4), row(4)
    rb.extend(batch)
    rb.add(single)
    batch.zero_()
    single.zero_()
    assert serials(rb) == [1, 2, 3, 4]


@every_storage
def test_changing_a_sample_changes_nothing_stored(kind):
    rb = buffer(fill=4, kind=kind)
    rb.sample(16).zero_().set("scratch", torch.ones(16))
    assert serials(rb) == [0, 1, 2, 3]
    assert rb[0].get("scratch", None) is None


@every_storage
def test_later_calls_leave_a_sample_alone(kind):
    rb = prioritized(4, fill=4, kind=kind)
    sample = rb.sample(8)
    before = sample.clone()
    rb.extend(rows(10, 14))
    rb[0] = row(20)
    rb.sample(8)
    assert_same(sample, before, ignore=())


@lazy_storages
@pytest.mark.parametrize("fill", [8, 9, 11, 12, 13, 15])
def test_extending_with_a_view_of_the_buffer(kind, fill):
    rb = buffer(8, fill=fill, kind=kind)
    expected = serials(rb)
    for offset, number in enumerate(expected[2:6]):
        expected[(fill + offset) % 8] = number
    rb.extend(rb[2:6])
    assert serials(rb) == expected


@lazy_storages
@pytest.mark.parametrize(
    ("target", "source", "expected"),
    [
        (slice(1, 4), slice(0, 3), [0, 0, 1, 2]),
        (slice(0, 3), slice(1, 4), [1, 2, 3, 3]),
        ([3, 2, 1, 0], slice(None), [3, 2, 1, 0]),
    ],
)
def test_assigning_a_view_of_the_buffer(kind, target, source, expected):
    rb = buffer(4, fill=4, kind=kind)
    rb[target] = rb[source]
    assert serials(rb) == expected


@lazy_storages
def test_swapping_two_columns_through_their_views(kind):
    rb = buffer(2, kind=kind)
    rb.extend(rows(0, 2, a=torch.zeros(2), b=torch.ones(2)))
    view = rb[:]
    rb.extend(rows(0, 2, a=view["b"], b=view["a"]))
    assert (rb[:]["a"].tolist(), rb[:]["b"].tolist()) == ([1, 1], [0, 0])


@every_storage
@pytest.mark.parametrize("make", [buffer, prioritized])
@pytest.mark.filterwarnings("error:.*(index|priority_weight)")
def test_a_sample_can_be_written_back(kind, make):
    rb = make(16, fill=4, kind=kind)
    sample = rb.sample(3)
    rb.extend(sample)
    rb[sample["index"]] = sample
    rb.extend(rows(7, 9))
    assert serials(rb) == [0, 1, 2, 3, *serials(sample), 7, 8]
    assert rb[:]["index"].tolist() == list(range(9))
    assert rb[:].get("priority_weight", None) is None


@lazy_storages
@pytest.mark.parametrize("first_has_it", [False, True])
@pytest.mark.filterwarnings("ignore:.*td_error")
def test_the_priority_key_may_come_and_go(kind, first_has_it):
    rb = prioritized(kind=kind)
    for number in range(4):
        has_it = first_has_it != bool(number % 2)
        rb.extend(rows(number, number + 1, **({"td_error": torch.ones(1)} if has_it else {})))
    assert serials(rb) == [0, 1, 2, 3]


def test_metadata_in_the_first_write_is_not_stored():
    rb = buffer()
    rb.extend(prioritized(fill=4).sample(3))
    rb.extend(rows(0, 1))
    assert set(rb.sample(2).keys()) == {"serial", "obs", "next", "index"}
    assert rb[:]["index"].tolist() == [0, 1, 2, 3]


@every_storage
def test_empty_starts_over(kind):
    rb = buffer(4, fill=6, kind=kind)
    rb.empty()
    assert len(rb) == rb.write_count == 0
    with pytest.raises(RuntimeError, match="empty"):
        rb.sample(1)
    assert rb.extend(rows(10, 12)).tolist() == [0, 1]
    assert set(serials(rb.sample(64))) == {10, 11}


def test_empty_can_keep_the_write_count():
    rb = buffer(4, fill=6)
    rb.empty(empty_write_count=False)
    assert (len(rb), rb.write_count) == (0, 6)
    assert rb.add(row(0)) == 0
    assert rb.write_count == 7
