"""With `ndim=2`, `[env, time]` input is stored `[time, env]`."""

import pytest
import torch

import tensorreplay
from tensorreplay import (
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from tests.helpers import assert_frequencies, lazy_storages, numbered, prioritized, serials


def rollout(start, stop, envs=2):
    """`[env, time]` rows, numbered 100 * env + time."""
    return numbered(100 * torch.arange(envs)[:, None] + torch.arange(start, stop))


def grid(capacity=12, kind="LazyTensorStorage", **kwargs):
    return TensorDictReplayBuffer(storage=getattr(tensorreplay, kind)(capacity, ndim=2), **kwargs)


@lazy_storages
def test_layout(kind):
    rb = grid(kind=kind)
    index = rb.extend(rollout(0, 3))
    assert index.tolist() == [[time, env] for time in range(3) for env in range(2)]
    assert len(rb) == 6
    assert rb.write_count == 3, "write_count counts time steps"
    assert rb.dim_extend == 1
    assert rb.storage.shape == (3, 2)
    assert serials(rb.storage[:]) == [[0, 100], [1, 101], [2, 102]]


@lazy_storages
def test_reads_through_the_buffer_are_env_by_time(kind):
    rb = grid(kind=kind)
    rb.extend(rollout(0, 3))
    assert serials(rb[:]) == [[0, 1, 2], [100, 101, 102]]
    assert serials(rb[:, 1:]) == [[1, 2], [101, 102]]


@lazy_storages
def test_samples_are_transitions_with_a_time_and_an_env(kind):
    rb = grid(kind=kind)
    rb.extend(rollout(0, 3))
    sample = rb.sample(3000)
    assert sample.batch_size == (3000,)
    assert sample["index"].shape == (3000, 2)
    time, env = sample["index"].unbind(1)
    assert serials(sample) == (100 * env + time).tolist()
    assert_frequencies(2 * time + env, [1] * 6)


def test_time_wraps_around():
    rb = grid(8)
    rb.extend(rollout(0, 3))
    assert rb.extend(rollout(3, 6))[::2, 0].tolist() == [3, 0, 1]
    assert len(rb) == 8
    assert serials(rb.storage[:]) == [[4, 104], [5, 105], [2, 102], [3, 103]]


def test_the_capacity_is_rounded_up_to_whole_time_steps():
    rb = grid(7)
    rb.extend(rollout(0, 9))
    assert len(rb) == rb.storage.max_size == 8


def test_another_number_of_environments_is_refused():
    rb = grid()
    rb.extend(rollout(0, 2))
    with pytest.raises(RuntimeError):
        rb.extend(rollout(2, 4, envs=3))
    assert len(rb) == 4


def test_dim_extend_zero_stores_the_input_as_it_is():
    rb = grid(dim_extend=0)
    rb.extend(rollout(0, 3))
    assert serials(rb.storage[:]) == serials(rb[:]) == [[0, 1, 2], [100, 101, 102]]


def test_dim_extend_on_a_flat_storage():
    data = torch.arange(6).view(2, 3)
    rb = ReplayBuffer(storage=LazyTensorStorage(12), dim_extend=1)
    assert rb.extend(data).tolist() == [0, 1, 2]
    assert torch.equal(rb[:], data)
    assert torch.equal(rb.storage[:], data.t())


def test_a_negative_dim_extend_is_refused():
    with pytest.raises(ValueError, match="dim_extend"):
        ReplayBuffer(dim_extend=-1)


def test_info_of_a_plain_buffer_indexes_the_storage():
    rb = ReplayBuffer(storage=LazyTensorStorage(12, ndim=2))
    rb.extend(rollout(0, 3)["serial"])
    sample, info = rb.sample(16, return_info=True)
    time, env = info["index"]
    assert torch.equal(sample, 100 * env + time)
    assert torch.equal(rb.storage[info["index"]], sample)


def test_an_epoch_holds_each_transition_once():
    rb = grid(sampler=SamplerWithoutReplacement(), batch_size=4)
    rb.extend(rollout(0, 3))
    assert sorted(n for batch in rb for n in serials(batch)) == [0, 1, 2, 100, 101, 102]


def test_each_transition_has_its_own_priority():
    rb = prioritized(storage=LazyTensorStorage(12, ndim=2))
    rb.extend(rollout(0, 3))
    sample = rb.sample(200)
    time, env = sample["index"].unbind(1)
    rb.update_tensordict_priority(sample.set("td_error", 1.0 + 2 * time + env))
    time, env = rb.sample(5000)["index"].unbind(1)
    assert_frequencies(2 * time + env, [1, 2, 3, 4, 5, 6])


def test_a_late_update_is_dropped():
    rb = prioritized(storage=LazyTensorStorage(4, ndim=2))
    rb.extend(rollout(0, 2))
    sample = rb.sample(64)
    rb.extend(rollout(2, 3))
    rb.update_priority(sample, torch.full((64,), 5.0))
    assert rb.sampler.priorities.flatten().tolist() == [1, 1, 5, 5]
    assert rb.dropped_updates == (sample["index"][:, 0] == 0).sum()


@pytest.mark.filterwarnings("ignore:Using `add")
def test_add_writes_one_step_of_every_environment():
    rb = ReplayBuffer(storage=LazyTensorStorage(12, ndim=2))
    rb.extend(rollout(0, 2))
    assert rb.add(rollout(2, 3)[:, 0]).tolist() == [[2, 0], [2, 1]]
    assert serials(rb) == [[0, 1, 2], [100, 101, 102]]
