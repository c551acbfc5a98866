"""A removed row is in no later batch, and the others are drawn as if it had never been there."""

import multiprocessing

import numpy as np
import pytest
import torch

import tensorreplay as tr
from tests.curation.data import drawn, episodes, every_sampler, every_storage, made
from tests.helpers import assert_frequencies, prioritized, rows, serials


@every_sampler
@every_storage
def test_no_sampler_draws_a_removed_row(sampler, storage):
    rb = made(20, 20, sampler, storage)
    assert rb.remove([0, 7, 15, 16, 17, 18, 19, 7]) == 7
    assert len(rb) == 13
    found = drawn(rb)
    assert len(found) >= 8 and found <= {1, 2, 3, 4, 5, 6, 8, 9, 10, 11, 12, 13, 14}


@pytest.mark.parametrize(
    "index",
    [
        [2, 3],
        {2, 3},
        np.array([3, 2], np.int32),
        torch.tensor([[2], [3]]),
        slice(2, 4),
        [False, False, True, True, False],
        torch.tensor([0, 0, 1, 1, 0], dtype=torch.bool)[:, None],
    ],
    ids=str,
)
def test_ways_to_name_rows(index):
    rb = made(5, 5)
    assert rb.remove(index) == 2
    assert serials(rb) == rb.drawable_index().tolist() == [0, 1, 4]
    with pytest.raises(IndexError, match="row 2 is removed"):
        rb[2]


@pytest.mark.parametrize("index", [[1, 5], [1, -1], [True, False], [0.5]], ids=str)
def test_a_bad_index_removes_nothing(index):
    rb = made(8, 5)
    with pytest.raises((IndexError, TypeError)):
        rb.remove(index)
    assert serials(rb) == [0, 1, 2, 3, 4]


def test_a_sample_names_only_rows_that_are_still_there():
    rb = prioritized(4, 4)
    sample = rb.sample(200)
    rb.extend(rows(4, 6))
    assert rb.remove(sample) == 2
    assert serials(rb) == [4, 5]


def test_a_slot_serves_again_once_overwritten():
    rb = made(10, 10, "prioritized")
    rb.remove(slice(None))
    assert len(rb) == 0 and not rb.can_sample(1)
    with pytest.raises(RuntimeError):
        rb.sample(1)
    rb.extend(episodes([10, 11]))
    assert drawn(rb) == {10, 11}


@pytest.mark.parametrize("share", [0.1, 0.995])
def test_draws_stay_uniform(share):
    rb, gone = made(6000, 6000), torch.rand(6000) < share
    rb.remove(gone)
    assert_frequencies(rb.sample(60_000)["serial"], (~gone).double())


def test_draws_and_weights_are_those_of_a_buffer_without_the_rows():
    rb, priorities = prioritized(6, 6, eps=0.0), torch.tensor([1e-4, 2, 1, 500, 4, 8])
    rb.update_priority(torch.arange(6), priorities)
    late = rb.sample(300)
    rb.remove([0, 3])
    rb.update_priority(late, priorities[late["serial"]])
    rb.update_priority(torch.tensor([0, 3]), torch.tensor([1e-9, 1e3]))
    sample = rb.sample(20_000)
    assert_frequencies(sample["serial"], [0, 2, 1, 0, 4, 8])
    assert torch.allclose(sample["priority_weight"], 1 / priorities[sample["serial"]])


def test_a_removed_row_ends_returns_and_sequences():
    rb = made(10, 10, views=[tr.NStep(3, 1.0)])
    rb.remove([2])
    sample = rb.sample(400)
    sums = dict(
        zip(sample["serial"].tolist(), sample["next", "reward"][:, 0].tolist(), strict=True)
    )
    assert sums == {0: 1, 1: 1, 3: 7, 4: 4, 5: 18, 6: 21, 7: 24, 8: 17, 9: 9}
    sequences = tr.TensorDictReplayBuffer(storage=rb.storage, sample_unit=tr.Sequence(3))
    assert 2 not in drawn(sequences)


def test_a_removed_row_is_no_hindsight_goal():
    steps = episodes(range(10), 10)
    steps["goal"] = torch.full((10, 1), -1.0)
    steps["reached"] = steps["next", "reached"] = steps["serial"][:, None].float()
    keys = {"goal_key": "goal", "achieved_goal_key": "reached"}
    rb = tr.HERReplayBuffer(lambda td: td["goal"], storage=tr.LazyTensorStorage(10), **keys)
    rb.extend(steps)
    rb.remove([6])
    sample = rb.sample(500)
    assert 6 not in sample["goal"] and sample["goal"][sample["serial"] < 6].max() == 5


def test_episodes_are_removed_whole():
    rb = made(20, 20)
    listed = tr.Episodes(rb)
    assert listed.remove(tr.traj.reward.sum() > 80) + listed.remove([0]) == 10
    assert [episode["serial"][0].item() for episode in listed] == [5, 10]
    assert len(rb.query()) == 2


def test_removal_on_lanes_keeps_slices_in_their_environment():
    storage, sampler = tr.LazyTensorStorage(20, ndim=2), tr.SliceSampler(slice_len=2)
    rb = tr.TensorDictReplayBuffer(storage=storage, sampler=sampler)
    rb.extend(episodes(torch.arange(20).reshape(2, 10)))
    rb.remove(rb["serial"] % 10 == 2)
    pairs = set(map(tuple, rb.sample(800)["serial"].reshape(-1, 2).tolist()))
    assert pairs == {(n + lane, n + lane + 1) for n in (0, 3, 5, 6, 7, 8) for lane in (0, 10)}


def test_an_epoch_goes_on_without_the_row():
    rb = made(12, 12, "epochs", batch_size=2)
    first = rb.sample()["serial"].tolist()
    gone = min(set(range(12)) - set(first))
    rb.remove([gone])
    assert sorted([*first, gone, *(n for b in rb for n in b["serial"].tolist())]) == [*range(12)]


def test_a_prefetched_batch_does_not_bring_the_row_back():
    rb = made(4, 4, batch_size=32, prefetch=3)
    rb.sample(), rb.synchronize(), rb.remove([1])
    assert drawn(rb, 8, 32) == {0, 2, 3}


def test_a_users_sampler_that_draws_a_removed_row_is_told():
    class First(tr.Sampler):
        def sample(self, storage, batch_size):
            return torch.zeros(batch_size, dtype=torch.int64), {}

    rb = made(4, 4)
    rb.set_sampler(First()), rb.remove([0])
    with pytest.raises(IndexError, match="removed"):
        rb.sample(1)


@pytest.mark.parametrize("sampler", ["uniform", "prioritized", "slices"])
def test_another_process_removes_for_all(sampler):
    rb = made(10, 10, sampler, shared=True)
    rb.sample(2)
    worker = multiprocessing.get_context("fork").Process(target=rb.remove, args=([0, 1, 2, 3, 4],))
    worker.start(), worker.join()
    assert drawn(rb) == {5, 6, 7, 8, 9}


def test_nor_does_it_once_the_slot_is_overwritten():
    rb = made(4, 4, batch_size=32, prefetch=3, transform=lambda batch: batch)
    rb.sample(), rb.synchronize(), rb.remove([0]), rb.add(episodes(4))
    assert drawn(rb, 8, 32) == {1, 2, 3, 4}
