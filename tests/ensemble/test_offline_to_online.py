"""What the offline-to-online helpers do beyond TorchRL's."""

import numpy as np
import pytest
import torch

from tensorreplay import (
    DatasetError,
    LazyTensorStorage,
    OfflineToOnlineReplayBuffer,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    ReplayBufferEnsemble,
    SliceSampler,
    TensorDictReplayBuffer,
    prefill_replay_buffer,
)
from tests.ensemble.members import counts_of, episodic, member, members, weighted
from tests.helpers import assert_priorities, buffer, numbered, prioritized, row, rows, serials


def test_priorities_flow_back_to_both_sides():
    rb = OfflineToOnlineReplayBuffer(weighted(0, [1.0]), online_buffer=prioritized())
    assert rb.add(row(100)) == 0
    sample = rb.sample(2)
    rb.update_tensordict_priority(sample.set("td_error", torch.tensor([3.0, 4.0])))
    assert_priorities(rb.offline_buffer, [3])
    assert_priorities(rb.online_buffer, [4])


def test_the_transform_sees_the_whole_batch_and_iteration_works():
    rb = OfflineToOnlineReplayBuffer(
        member(0), online_capacity=4, batch_size=6, transform=lambda td: td[::2]
    )
    rb.extend(rows(100, 102))
    assert counts_of(next(iter(rb)), 2) == [2, 1]


def test_empty_leaves_the_dataset_alone():
    rb = OfflineToOnlineReplayBuffer(member(0), online_capacity=4)
    rb.extend(rows(100, 102))
    rb.empty()
    assert len(rb) == len(rb.offline_buffer) == 5


def test_nothing_to_sample():
    with pytest.raises(RuntimeError, match="no member"):
        OfflineToOnlineReplayBuffer(buffer(), online_capacity=4).sample(2)


@pytest.mark.parametrize(("step", "total"), [(-1, 10), (1, 0)])
def test_a_bad_step_leaves_the_fraction(step, total):
    rb = OfflineToOnlineReplayBuffer(member(0), online_capacity=4)
    with pytest.raises(ValueError, match="anneal"):
        rb.anneal(step, total)
    assert rb.offline_fraction == 0.5


def test_a_dataset_by_its_path(tmp_path):
    steps = np.arange(4.0)
    path = tmp_path / "steps.npz"
    np.savez(
        path,
        observations=steps,
        next_observations=steps + 1,
        actions=steps,
        rewards=steps,
        terminals=steps == 3,
    )
    rb = OfflineToOnlineReplayBuffer(str(path), online_capacity=4, dtype=torch.float32)
    assert rb.sample(3)["observation"].dtype == torch.float32
    assert prefill_replay_buffer(buffer(), path)["observation"].tolist() == [0, 1, 2, 3]


def test_nothing_is_downloaded():
    with pytest.raises(DatasetError, match="downloaded"):
        OfflineToOnlineReplayBuffer("d4rl:hopper-medium-v2", online_capacity=4)


def test_prefill_copies_every_row_once_oldest_first_without_metadata():
    rb = ReplayBuffer(storage=LazyTensorStorage(16))
    prefill_replay_buffer(rb, buffer(8, fill=11), chunk_size=3).extend(rows(50, 51))
    assert serials(rb) == [*range(3, 11), 50]


def test_prefill_takes_a_random_part_through_the_transform():
    dataset = buffer(64, fill=64, transform=lambda td: td.set("tag", td["serial"]))
    rb = prefill_replay_buffer(buffer(64), dataset, n_samples=20)
    assert serials(rb) == sorted(set(rb["tag"].tolist())) != list(range(20))


def test_prefill_lets_any_other_sampler_choose():
    rb = prefill_replay_buffer(buffer(), episodic(0, SliceSampler(slice_len=2)), n_samples=6)
    assert (rb["serial"].view(3, 2).diff() == 1).all()


@pytest.mark.parametrize("options", [{"mix": "exact"}, {"sample_from_all": True}], ids=str)
def test_prefill_from_an_ensemble(options):
    rb = prefill_replay_buffer(buffer(16), ReplayBufferEnsemble(*members(2), **options), 7, 4)
    assert sorted(number // 100 for number in serials(rb)) == [0] * 4 + [1] * 3


def environments(steps=6, capacity=8, **options):
    """Two environments whose rows are 100 * environment + time. Only the last four times fit."""
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(capacity, ndim=2), **options)
    for time in range(0, steps, 2):
        rb.extend(numbered(torch.arange(time, time + 2) + torch.tensor([[0], [100]])))
    return rb


@pytest.mark.parametrize("chunk_size", [1, 3, 1000])
@pytest.mark.parametrize(
    "sampler",
    [RandomSampler, lambda: PrioritizedSampler(8, alpha=1, beta=1)],
    ids=["uniform", "per"],
)
def test_prefill_copies_several_environments_once_and_in_time_order(sampler, chunk_size):
    source = environments(sampler=sampler)
    flat = prefill_replay_buffer(buffer(16), source, chunk_size=chunk_size)
    assert serials(flat) == [2, 3, 4, 5, 102, 103, 104, 105]
    wide = prefill_replay_buffer(environments(0, 16), source, chunk_size=chunk_size)
    assert serials(wide) == [[2, 3, 4, 5], [102, 103, 104, 105]]
    assert source.stats()["sample_calls"] == 0


def test_prefill_keeps_them_side_by_side_in_an_online_buffer():
    rb = OfflineToOnlineReplayBuffer(buffer(fill=1), online_buffer=environments(0, 16))
    assert prefill_replay_buffer(rb, environments()) is rb
    assert serials(rb.online_buffer) == [[2, 3, 4, 5], [102, 103, 104, 105]]


def test_prefill_of_some_of_their_steps():
    some = serials(prefill_replay_buffer(buffer(16), environments(), n_samples=5))
    assert some == sorted(set(some))
    assert len(some) == 5
    wide = prefill_replay_buffer(environments(0, 16), environments(), n_samples=5)
    assert serials(wide) == [[4, 5], [104, 105]]


def test_prefill_leaves_out_removed_rows():
    source = environments()
    source.remove(source["serial"] == 103)
    assert serials(prefill_replay_buffer(buffer(16), source)) == [2, 3, 4, 5, 102, 104, 105]
    with pytest.raises(ValueError, match="fill a flat buffer"):
        prefill_replay_buffer(environments(0, 16), source)
    wrapped = buffer(4, fill=4)
    wrapped.extend(rows(4, 6))
    odd = wrapped.subset(lambda rows: rows["serial"] % 2 == 1)
    assert serials(prefill_replay_buffer(buffer(), odd)) == [3, 5]
