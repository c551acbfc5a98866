"""Subsets and splits are buffers over some of the same rows."""

import copy
import multiprocessing
import pickle

import pytest
import torch

import tensorreplay as tr
from tests.curation.data import SAMPLERS, drawn, episodes, every_sampler, every_storage, made
from tests.helpers import assert_frequencies, prioritized, serials

pytestmark = pytest.mark.filterwarnings("ignore:.*a short flat batch")


def is_odd_episode(rows):
    return rows["episode"] % 2 == 1


@every_sampler
@every_storage
def test_a_predicate_judges_later_rows_too(sampler, storage):
    rb = made(20, 10, storage=storage)
    odd = rb.subset(is_odd_episode, sampler=SAMPLERS[sampler]())
    rb.extend(episodes(range(10, 27)))
    expected, found = {7, 8, 9, 15, 16, 17, 18, 19, 25, 26}, drawn(odd)
    assert found <= expected and found & {25, 26} and found & {7, 8, 9}
    assert len(rb) == 20 and odd.storage is rb.storage


def test_an_edit_is_judged_again_and_a_listed_row_goes_when_overwritten():
    rb = made(10, 10)
    odd, listed = rb.subset(is_odd_episode), rb.subset([0, 1, 8])
    rb.set_at_("episode", torch.tensor([1, 0]), torch.tensor([1, 9]))
    rb.add(episodes(10))
    assert (serials(odd), serials(listed)) == ([1, 5, 6, 7, 8], [1, 8])
    assert serials(odd.subset(lambda rows: rows["serial"] > 6)) == [7, 8]
    listed.remove([8])
    assert serials(odd) == [1, 5, 6, 7]


def test_a_subset_has_its_own_priorities_which_start_as_its_buffers():
    rb, priorities = prioritized(5, 5, eps=0.0), torch.tensor([1e-3, 2, 4, 8, 900])
    rb.update_priority(torch.arange(5), priorities)
    subset = rb.subset([1, 2, 3])
    sample = subset.sample(20_000)
    assert_frequencies(sample["serial"], [0, 2, 4, 8, 0])
    assert torch.allclose(sample["priority_weight"], 2 / priorities[sample["serial"]])
    subset.update_priority(sample, torch.ones(20_000))
    assert rb.sampler.priorities.tolist() == pytest.approx(priorities.tolist())


@pytest.mark.parametrize(
    "call, error, cause",
    [
        (lambda rb: rb.subset(lambda rows: rows["serial"]), TypeError, "one bool for each"),
        (lambda rb: rb.subset([0], storage=None), TypeError, "argument 'storage'"),
        (lambda rb: rb.subset([0], sampler=rb.sampler), ValueError, "sampler of its own"),
        (lambda rb: rb.subset([0]).empty(), RuntimeError, "subset"),
        (lambda rb: rb.subset([0]).resize(3), RuntimeError, "subset"),
        (lambda rb: rb.split_episodes([0.5, 0.4]), ValueError, "sum to 1"),
        (lambda rb: rb.split_episodes(0.9), TypeError, "a list"),
    ],
)
def test_refusals_change_nothing(call, error, cause):
    rb = made(10, 10)
    with pytest.raises(error, match=cause):
        call(rb)
    rb.add(episodes(10))
    assert drawn(rb) == set(range(1, 11))


@every_sampler
def test_sides_share_no_episode_and_keep_theirs_through_wraparound(sampler):
    rb = made(103, 50, sampler)
    sides, seen = rb.split_episodes([0.8, 0.2], seed=3), [set(), set()]
    for start in range(50, 500, 9):
        rb.extend(episodes(range(start, start + 9)))
        for side, own in zip(sides, seen, strict=True):
            own.update((rb.storage[side.drawable_index()]["episode"]).tolist())
    assert not seen[0] & seen[1] and list(map(len, seen)) == [80, 20]
    assert {serial // 5 for serial in drawn(sides[1], 20)} <= seen[1]


def test_the_seed_chooses_the_split():
    def valid(seed):
        return serials(made(500, 500).split_episodes([0.9, 0.1], seed=seed)[1])

    assert valid(0) == valid(0) != valid(1) and len(valid(1)) == 50


def test_lanes_are_split_by_their_end_flags():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(300, ndim=2))
    steps = episodes(torch.arange(300).reshape(3, 100)).exclude("episode")
    sides = rb.split_episodes([0.5, 0.5])
    for piece in steps.split(7, 1):
        rb.extend(piece)
    first, second = ({serial // 5 for serial in serials(side)} for side in sides)
    assert not first & second and list(map(len, sides)) == [150, 150]


@pytest.mark.parametrize("again", [copy.deepcopy, lambda rb: pickle.loads(pickle.dumps(rb))])
def test_a_copy_of_a_side_goes_on_like_the_original(again):
    valid = made(200, 100).split_episodes([0.7, 0.3])[1]
    twin = again(valid)
    for rb in (valid, twin):
        rb.extend(episodes(range(100, 200)))
    assert serials(twin) == serials(valid) and len(twin) == 60


def test_a_shared_split_hears_of_another_processs_episodes():
    rb = made(100, 50, shared=True)
    train, valid = rb.split_episodes([0.8, 0.2])

    def work():
        train.extend(episodes(range(50, 100)))
        assert len(train) == 80

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start(), worker.join()
    assert worker.exitcode == 0 and len(valid) == 20
    assert sorted(serials(train) + serials(valid)) == list(range(100))
