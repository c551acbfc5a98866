"""Several buffers on one storage."""

import gc
import weakref

import pytest
import torch

from tensorreplay import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from tests.helpers import (
    assert_frequencies,
    assert_priorities,
    every_storage,
    prioritized,
    row,
    rows,
    serials,
)


def pair(capacity=8, fill=0, kind="LazyTensorStorage"):
    first = prioritized(capacity, kind=kind)
    second = prioritized(storage=first.storage)
    if fill:
        first.extend(rows(0, fill))
    return first, second


@every_storage
def test_buffers_share_the_cursor(kind):
    first, second = pair(4, kind=kind)
    assert first.extend(rows(0, 2)).tolist() == [0, 1]
    assert second.add(row(2)) == 2
    assert second.extend(rows(3, 5)).tolist() == [3, 0]
    assert first.add(row(5)) == 1
    assert serials(first) == serials(second) == [4, 5, 2, 3]


@every_storage
def test_rows_written_by_any_route_are_drawn_by_both(kind):
    first, second = pair(kind=kind)
    first.extend(rows(0, 2))
    first.sample(1)
    second.extend(rows(2, 4))
    first.storage.set(range(4, 6), rows(4, 6))
    for rb in (first, second):
        assert len(rb) == 6
        assert_frequencies(serials(rb.sample(300)), [1] * 6)


def test_each_buffer_has_its_own_priorities():
    first, second = pair(fill=3)
    first.update_priority(torch.arange(3), torch.tensor([1.0, 0, 0]))
    second.update_priority(torch.arange(3), torch.tensor([0, 0, 1.0]))
    assert set(serials(first.sample(32))) == {0}
    assert set(serials(second.sample(32))) == {2}


ROUTES = {
    "add": lambda rb: rb.add(row(9)),
    "extend": lambda rb: rb.extend(rows(9, 10)),
    "setitem": lambda rb: rb.__setitem__(0, row(9)),
    "storage_set": lambda rb: rb.storage.set(0, row(9)),
    "storage_setitem": lambda rb: rb.storage.__setitem__(0, row(9)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_an_overwrite_by_any_route_resets_the_priority_in_the_other_buffer(route):
    first, second = pair(2, fill=2)
    second.update_priority(torch.arange(2), torch.tensor([3.0, 5.0]))
    sample = second.sample(64)
    ROUTES[route](first)
    second.update_priority(sample, torch.full((64,), 2.0))
    assert_priorities(second, [5, 2])
    assert second.dropped_updates == serials(sample).count(0)
    assert first.dropped_updates == 0


def test_a_buffer_attached_late_sees_the_earlier_rows():
    first = prioritized(fill=3)
    second = prioritized(storage=first.storage)
    assert_frequencies(serials(second.sample(600)), [1] * 3)
    assert second.add(row(3)) == 3


def test_a_buffer_left_idle_catches_up_and_keeps_its_other_priorities():
    first, idle = pair(8, fill=4)
    idle.update_priority(torch.arange(4), torch.tensor([2.0, 3, 4, 5]))
    replacement = row(9)
    for _ in range(5000):
        first.storage.set(1, replacement)
    first.extend(rows(4, 6))
    assert_priorities(idle, [2, 5, 4, 5, 5, 5])


def test_emptying_one_buffer_empties_the_other():
    first, second = pair(fill=6)
    second.update_priority(torch.arange(6), torch.tensor([0, 0, 1.0, 1, 1, 1]))
    first.empty()
    assert len(second) == 0
    assert second.extend(rows(0, 2)).tolist() == [0, 1]
    for rb in (first, second):
        assert_frequencies(serials(rb.sample(300)), [1, 1])


def test_unlike_samplers_on_one_storage():
    writer = prioritized(fill=2)
    reader = TensorDictReplayBuffer(
        storage=writer.storage, sampler=SamplerWithoutReplacement(), batch_size=2
    )
    writer.extend(rows(2, 5))
    assert sorted(n for batch in reader for n in serials(batch)) == [0, 1, 2, 3, 4]


def test_attaching_twice_is_harmless():
    rb = prioritized(fill=2)
    rb.storage.attach(rb)
    rb.extend(rows(2, 3, td_error=torch.tensor([4.0])))
    assert_priorities(rb, [1, 1, 4])


def test_mark_update_gives_an_edited_row_the_highest_priority():
    rb = prioritized(fill=3)
    rb.update_priority(torch.arange(3), torch.tensor([2.0, 3, 5]))
    rb[0]["obs"].zero_()
    rb.mark_update(0)
    assert_priorities(rb, [5, 3, 5])


def test_a_storage_does_not_keep_its_buffers_alive():
    storage = LazyTensorStorage(4)
    gone = weakref.ref(prioritized(storage=storage, fill=2))
    gc.collect()
    assert gone() is None
    assert TensorDictReplayBuffer(storage=storage).add(row(2)) == 2
