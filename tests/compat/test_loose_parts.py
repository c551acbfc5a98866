"""Samplers and writers before they have a buffer, and the keys that slices fall back on."""

import copy
import pickle

import pytest
import torch
import torchrl.data
from tensordict import TensorDict

import tensorreplay as tr

both = pytest.mark.parametrize("lib", [tr, torchrl.data])
PRIORITIZED = {"max_capacity": 12, "alpha": 1.0, "beta": 0.5}
SAMPLERS = {
    "RandomSampler": {},
    "SamplerWithoutReplacement": {},
    "ConsumingSampler": {"max_sample_count": 2},
    "PrioritizedSampler": PRIORITIZED,
    "SliceSampler": {"slice_len": 2},
    "SliceSamplerWithoutReplacement": {"slice_len": 2},
    "PrioritizedSliceSampler": {"slice_len": 2, **PRIORITIZED},
    "StreamingSliceSampler": {"slice_len": 2},
    "StalenessAwareSampler": {"max_sample_count": 2},
    "PromptGroupSampler": {"num_groups": 2, "group_key": "episode"},
    "FIFOSampler": {},
    "PrioritizedMixInSampler": {"replay_ratio": 0.5, **PRIORITIZED},
    "SoftmaxSampler": {"rank_key": "x"},
}


def steps(count=8):
    x = torch.arange(count)
    return TensorDict(x=x, episode=x // 4, policy_version=x * 0, batch_size=[count])


def filled(sampler, data=None, lib=tr):
    rb = lib.TensorDictReplayBuffer(storage=lib.LazyTensorStorage(12), sampler=sampler)
    rb.extend(steps() if data is None else data)
    return rb


def stored(count, lib=tr):
    return filled(None, steps(count), lib).storage


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_state_passes_through_samplers_that_have_no_buffer(name, tmp_path):
    first, second, third, fourth = (getattr(tr, name)(**SAMPLERS[name]) for _ in range(4))
    rb = filled(first)
    if first.draws_by_priority:
        rb.update_priority(torch.arange(8), torch.arange(8.0))
    rb.sample(2)
    second._empty()
    second.mark_update(torch.arange(2))
    second.load_state_dict(first.state_dict())
    repr(second)
    pickle.loads(pickle.dumps(second)).dumps(tmp_path)
    third.loads(tmp_path)
    fourth.load_state_dict(copy.deepcopy(third).state_dict())
    other = tr.TensorDictReplayBuffer(storage=copy.deepcopy(rb.storage), sampler=fourth)
    if first.draws_by_priority:
        for each in (rb, other):
            each.update_priority(torch.tensor([1]), 9.0)
    for _ in range(3):
        assert other.sample(2)["x"].tolist() == rb.sample(2)["x"].tolist()
        assert len(other) == len(rb)


@pytest.mark.parametrize("name", ["ConsumingSampler", "FIFOSampler"])
@pytest.mark.parametrize("count", [3, 8, 11])
def test_rows_written_after_a_load_are_new(name, count):
    rb, sampler = filled(getattr(tr, name)()), getattr(tr, name)()
    rb.sample(5)
    sampler.load_state_dict(rb.sampler.state_dict())
    other = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(12), sampler=sampler)
    assert not len(other) and not other.can_sample(1)
    other.extend(steps(count))
    assert sorted(other.sample(12)["x"].tolist()) == list(range(count))


@both
@pytest.mark.parametrize("count", [4, 11])
def test_a_consuming_state_meets_more_rows_or_fewer(lib, count):
    rb, sampler = filled(lib.ConsumingSampler(), lib=lib), lib.ConsumingSampler()
    used = rb.sample(3)["x"].tolist()
    sampler.load_state_dict(rb.sampler.state_dict())
    drawn = sampler.sample(stored(count, lib), 12)[0].tolist()
    assert sorted(drawn) == [slot for slot in range(count) if slot not in used]


@both
@pytest.mark.parametrize("within", [False, True])
def test_priorities_without_a_storage(lib, within):
    first, second = (
        lib.PrioritizedSampler(40, 0.5, 1, eps=0, max_priority_within_buffer=within)
        for _ in range(2)
    )
    first.update_priority(torch.tensor([0, 1]), torch.tensor([100.0, 4.0]))
    first.update_priority(torch.tensor([0, 20]), torch.tensor([25.0, 1.0]))
    first.mark_update(torch.tensor([2]))
    second.load_state_dict(first.state_dict())
    for each in (first, second):
        assert each.default_priority == pytest.approx(25 if within else 100)
        masses = [each._sum_tree[slot] for slot in (0, 1, 2, 3, 20, 21)]
        assert masses == pytest.approx([5, 2, 5 if within else 10, 0, 1, 0])
        each._empty()
        assert each.default_priority == 1 and not each._sum_tree.query(0, 40)
        each.update_priority(1, 9.0)
        assert each._sum_tree.query(0, 40) == pytest.approx(3)


def test_rows_without_an_early_priority_get_the_default():
    sampler = tr.PrioritizedSampler(**PRIORITIZED)
    sampler.update_priority([0, 2], [3.0, 0.5])
    sampler.sample(stored(11), 2)
    assert sampler.priorities.tolist() == [3, 3, 0.5] + [3] * 8
    sampler.priority_index.check()


@both
def test_a_sampler_without_priorities_warns_of_an_update(lib):
    with pytest.warns(UserWarning, match="not prioritized"):
        lib.RandomSampler().update_priority(torch.arange(2), torch.ones(2))


@both
def test_a_writer_without_a_storage(lib, tmp_path):
    first, second = (lib.RoundRobinWriter(track_generations=True) for _ in range(2))
    assert first.generations_of(torch.arange(2)).tolist() == [-1, -1]
    first._cursor, first._write_count = 3, 23
    first.dumps(tmp_path)
    second.loads(tmp_path)
    assert (second._cursor, second._write_count) == (3, 23)
    second.register_storage(stored(8, lib))
    assert second.add(steps()[0]) == 3


@both
@pytest.mark.parametrize(
    ("keys", "stored_key", "found"),
    [
        ({"traj_key": "episode", "end_key": "over"}, "over", "episode"),
        ({"traj_key": "episode", "end_keys": ["lost", "over"]}, "over", "episode"),
        ({"end_keys": ["lost", "over"]}, "episode", "episode"),
        ({}, "episode", "episode"),
        ({}, ("collector", "traj_ids"), ("collector", "traj_ids")),
        ({}, ("next", "done"), None),
    ],
)
def test_the_key_that_slices_go_by(lib, keys, stored_key, found):
    data, flags = steps().select("x"), stored_key in ("over", ("next", "done"))
    data[stored_key] = data["x"][:, None] % 4 == 3 if flags else data["x"] // 4
    rb = filled(lib.SliceSampler(slice_len=4, **keys), data, lib)
    assert (rb.sample(80)["x"].view(-1, 4) % 4 == torch.arange(4)).all()
    assert rb.sampler.traj_key == found


@both
def test_traj_key_may_be_assigned(lib):
    rb = filled(lib.SliceSampler(slice_len=2), steps().set("pair", torch.arange(8) // 2), lib)
    rb.sample(2)
    rb.sampler.traj_key = "pair"
    assert (rb.sample(80)["x"].view(-1, 2) % 2 == torch.arange(2)).all()


@pytest.mark.parametrize("writer", [tr.ReservoirWriter, lambda: tr.TensorDictMaxValueWriter("x")])
def test_slices_warn_of_a_writer_that_parts_steps(writer):
    with pytest.warns(UserWarning, match="SliceSampler.*Writer does not keep"):
        tr.TensorDictReplayBuffer(
            storage=tr.LazyTensorStorage(8), writer=writer(), sampler=tr.SliceSampler(slice_len=3)
        )


@both
def test_epoch_arguments_need_replacement_false(lib):
    assert lib.SliceSampler(slice_len=2, replacement=False, drop_last=True).drop_last
    with pytest.raises(TypeError):
        lib.SliceSampler(slice_len=2, drop_last=True)


def test_rows_removed_before_a_resized_load_are_refilled_first(tmp_path):
    rb = filled(tr.ConsumingSampler())
    rb.remove([5])
    rb.dumps(tmp_path)
    other = tr.load(tmp_path, max_size=9)
    other.remove([3])
    assert other.extend(steps(3)).tolist() == [5, 3, 8]


@pytest.mark.parametrize("name", ["ConsumingSampler", "FIFOSampler"])
def test_an_emptied_buffer_loads_whole_or_in_parts(name, tmp_path):
    rb, sampler = filled(getattr(tr, name)()), getattr(tr, name)()
    rb.sample(2)
    rb.empty()
    rb.dumps(tmp_path)
    sampler.load_state_dict(rb.sampler.state_dict())
    tr.load(tmp_path).extend(steps())
    assert len(filled(sampler).sample(12)) == 8
