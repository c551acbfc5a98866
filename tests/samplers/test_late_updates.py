"""An update that comes with its sample lands only on the row that was sampled."""

import pytest
import torch

from tests.helpers import assert_priorities, every_storage, prioritized, row, rows, serials

ROUTES = {
    "sample": lambda rb, sample, errors: rb.update_priority(sample.set("td_error", errors)),
    "sample_and_priority": lambda rb, sample, errors: rb.update_priority(sample, errors),
    "tensordict": lambda rb, sample, errors: rb.update_tensordict_priority(
        sample.set("td_error", errors)
    ),
}
every_route = pytest.mark.parametrize("send", ROUTES.values(), ids=list(ROUTES))


def each_row_once(rb):
    """A sample that holds every stored row, in slot order."""
    sample = rb.sample(32 * len(rb))
    return sample[[sample["index"].tolist().index(slot) for slot in range(len(rb))]]


@every_storage
@every_route
def test_only_overwritten_rows_are_dropped(kind, send):
    rb = prioritized(4, fill=4, kind=kind)
    sample = each_row_once(rb)
    rb.extend(rows(4, 6))
    send(rb, sample, torch.tensor([20.0, 30, 4, 5]))
    assert_priorities(rb, [1, 1, 4, 5])
    assert rb.dropped_updates == 2


@every_route
@pytest.mark.parametrize("written", [4, 8, 4 * 256, 4 * 65_536])
def test_whole_turns_of_the_ring_make_a_sample_stale(send, written):
    rb = prioritized(4, fill=4)
    sample = each_row_once(rb)
    rb.extend(rows(4, 4 + written))
    send(rb, sample, torch.full((4,), 9.0))
    assert_priorities(rb, [1] * 4)
    assert rb.dropped_updates == 4


def test_a_dropped_update_does_not_raise_the_default_priority():
    rb = prioritized(1, fill=1)
    sample = rb.sample(1)
    rb.add(row(1))
    rb.update_priority(sample, 9.0)
    rb.add(row(2))
    assert_priorities(rb, [1])


@pytest.mark.parametrize("refill", [2, 4])
def test_a_sample_from_before_empty_is_stale(refill):
    rb = prioritized(4, fill=4)
    sample = each_row_once(rb)
    rb.empty()
    rb.extend(rows(0, refill))
    rb.update_priority(sample, torch.full((4,), 9.0))
    assert_priorities(rb, [1] * refill)
    assert rb.dropped_updates == 4


def test_an_update_by_bare_index_is_not_checked():
    rb = prioritized(2, fill=2)
    sample = each_row_once(rb)
    rb.extend(rows(2, 4))
    rb.update_priority(sample["index"], torch.tensor([3.0, 4.0]))
    assert_priorities(rb, [3, 4])
    assert rb.dropped_updates == 0


def test_a_sample_can_update_twice():
    rb = prioritized(fill=2)
    sample = each_row_once(rb)
    rb.update_priority(sample, torch.tensor([3.0, 4.0]))
    rb.update_priority(sample, torch.tensor([[5.0], [6.0]]))
    assert_priorities(rb, [5, 6])


@every_storage
def test_assigning_another_row_starts_a_new_generation(kind):
    rb = prioritized(fill=3, kind=kind)
    rb.update_priority(torch.arange(3), torch.tensor([2.0, 3, 7]))
    sample = each_row_once(rb)
    rb[0] = row(10)
    rb[1] = sample[2]
    assert_priorities(rb, [7, 7, 7])
    rb.update_priority(sample, torch.full((3,), 4.0))
    assert_priorities(rb, [7, 7, 4])
    assert rb.dropped_updates == 2


@every_storage
def test_writing_a_sample_back_keeps_its_generation_and_priority(kind):
    rb = prioritized(fill=3, kind=kind)
    rb.update_priority(torch.arange(3), torch.tensor([2.0, 3, 7]))
    sample = each_row_once(rb)
    rb[sample["index"]] = sample.update(rows(10, 13))
    assert serials(rb) == [10, 11, 12]
    assert_priorities(rb, [2, 3, 7])
    rb.update_priority(sample, torch.full((3,), 4.0))
    assert_priorities(rb, [4, 4, 4])
    assert rb.dropped_updates == 0
