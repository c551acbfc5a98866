"""`resize` keeps the newest rows, in order, with what is known of them."""

import pytest
import torch

import tensorreplay as tr
from tests.curation.data import drawn, episodes, every_sampler, every_storage, made
from tests.helpers import assert_priorities, prioritized, rows, serials

pytestmark = pytest.mark.filterwarnings("ignore:.*a short flat batch")


@every_sampler
@every_storage
@pytest.mark.parametrize("size, first", [(7, 20), (50, 7)])
def test_the_newest_rows_stay_and_writing_goes_on(sampler, storage, size, first):
    rb = made(20, 27, sampler, storage)
    rb.resize(size)
    assert serials(rb) == list(range(first, 27)) and rb.storage.max_size == size
    rb.extend(episodes([27, 28]))
    assert sorted(serials(rb)) == list(range(first, 29))[-size:]
    assert {27, 28} & drawn(rb)


def test_priorities_move_with_their_rows_and_late_updates_are_dropped():
    rb = prioritized(4, 6)
    rb.update_priority(torch.arange(4), rb["serial"].float())
    late = rb.sample(50)
    rb.resize(3)
    rb.update_priority(late, torch.full((50,), 99.0))
    assert_priorities(rb, [3, 4, 5])


def test_removal_subsets_and_counts_move_too():
    rb = made(20, 30, count_draws=True)
    listed, sides = rb.subset([1, 9, 12]), rb.split_episodes([0.5, 0.5])
    rb.remove([8]), rb.sample(100)
    before, counts = [set(serials(side)) for side in sides], rb.draw_counts()
    rb.resize(10)
    assert serials(listed) == [21, 29] and 28 not in serials(rb)
    assert [set(serials(side)) for side in sides] == [own - set(range(20)) for own in before]
    assert torch.equal(rb.draw_counts(), counts[:10])


def test_lanes_keep_their_newest_steps():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8, ndim=2))
    rb.extend(episodes(torch.arange(12).reshape(2, 6)))
    rb.resize(6)
    assert serials(rb) == [[3, 4, 5], [9, 10, 11]]


def test_top_k_keeps_its_best():
    writer = tr.TensorDictMaxValueWriter(rank_key="score")
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(4), writer=writer)
    rb.extend(rows(0, 4, score=torch.tensor([9.0, 1, 8, 2])))
    rb.resize(2)
    assert sorted(serials(rb)) == [0, 2]


@pytest.mark.parametrize("size", [0, -1, 2.5, 2**39])
def test_a_refused_size_changes_nothing(size):
    rb = prioritized(4, 6)
    with pytest.raises((ValueError, TypeError, tr.CapacityError)):
        rb.resize(size)
    rb.add(rows(6, 7)[0])
    assert serials(rb) == [4, 5, 6, 3] and drawn(rb) == {3, 4, 5, 6}


def test_a_late_sample_of_lanes_is_dropped():
    rb = prioritized(storage=tr.LazyTensorStorage(8, ndim=2))
    rb.extend(episodes(torch.arange(8).reshape(2, 4)))
    late = rb.sample(50)
    rb.resize(4)
    rb.update_priority(late, torch.full((50,), 99.0))
    assert rb.remove(late) == 0 and rb.dropped_updates == 50


def test_a_shared_buffer_samples_the_rows_that_it_has_grown_by():
    rb = made(4, 4, shared=True)
    rb.sample(2), rb.resize(40), rb.extend(episodes(range(4, 40)))
    assert drawn(rb, 20, 64) == set(range(40))
