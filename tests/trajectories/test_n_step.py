import pytest
import torch
from torchrl.envs.transforms import MultiStepTransform
from torchrl.objectives.value import TD0Estimator

import tensorreplay as tr
from tests.helpers import assert_same, every_storage
from tests.trajectories.data import episodes, filled, in_order, interleaved


def all_rows(data, view, capacity=None, **kwargs):
    rb = filled(data, capacity, sampler=in_order(), views=[view], **kwargs)
    return rb.sample(len(rb))


def targets(batch):
    return (batch["next", "reward"] + batch["discount"] * 100).flatten().tolist()


@every_storage
@pytest.mark.parametrize(("truncated", "expected"), [(False, [1.5, 1]), (True, [26.5, 51])])
def test_termination_is_told_from_truncation(kind, truncated, expected):
    batch = all_rows(episodes(2, 2, truncated=truncated), tr.NStep(3, 0.5), kind=kind)
    assert targets(batch) == expected * 2
    assert batch["next", "serial"].tolist() == [2, 2, 4, 4]
    assert batch["steps_to_next_obs"].tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize(("truncated", "expected"), [(False, [1.5, 1]), (True, [26.5, 51])])
def test_torchrls_estimator_and_rows_without_terminated_agree(truncated, expected):
    data = episodes(2, truncated=truncated)
    assert targets(all_rows(data.exclude(("next", "terminated")), tr.NStep(3, 0.5))) == expected
    estimator = TD0Estimator(gamma=0.5, value_network=None)
    batch, value = all_rows(data, tr.NStep(3, 0.5)), torch.full((2, 1), 100.0)
    assert estimator.value_estimate(batch, next_value=value).flatten().tolist() == expected


def test_the_newest_rows_bootstrap_early_and_never_reach_the_oldest():
    batch = all_rows(episodes(9)[:6], tr.NStep(3, 0.5), 4)
    assert batch["serial"].tolist() == [4, 5, 2, 3]
    assert targets(batch) == [26.5, 51, 14.25, 14.25]


def test_interleaved_environments_need_no_option():
    batch = all_rows(interleaved(3, 2), tr.NStep(2, 0.5))
    following = dict(zip(batch["serial"].tolist(), batch["next", "serial"].tolist(), strict=True))
    assert following == {0: 2, 1: 3, 2: 3, 3: 5, 4: 5}


def test_n_and_gamma_change_for_rows_already_stored():
    view, data = tr.NStep(1, 0.5), episodes(4)
    rb = filled(data, sampler=in_order(), views=[view])
    assert targets(rb.sample(4)) == [51, 51, 51, 1]
    view.n, view.gamma = 10**9, 1.0
    assert targets(rb.sample(4)) == [4, 3, 2, 1]
    assert_same(rb[:], data)
    for name, value in (("n", 0), ("gamma", 1.5), ("gamma", float("nan"))):
        with pytest.raises(ValueError, match=name):
            setattr(view, name, value)


def test_rewards_of_several_agents_and_of_integers():
    data = episodes(3).set(("next", "agents", "reward"), torch.tensor([[1], [2]]).expand(3, 2, 1))
    batch = all_rows(data, tr.NStep(2, 0.5, reward_key=("next", "agents", "reward")))
    assert batch["next", "agents", "reward"][..., 0].tolist() == [[1.5, 3], [1.5, 3], [1, 2]]
    assert batch["discount"].shape == (3, 1, 1)


@pytest.mark.parametrize("layout", ["flat", "batch_time"])
def test_slices_of_n_step_rows_stop_at_a_flag_that_the_ids_miss(layout):
    data = episodes(3, 2).set("episode", torch.zeros(5))
    sampler = tr.PrioritizedSliceSampler(9, 1, 1, slice_len=5, output_layout=layout)
    batch = filled(data, sampler=sampler, views=[tr.NStep(2, 0.5)]).sample(5)
    assert targets(batch) == [26.5, 1.5, 1, 1.5, 1]
    for key in ("done", "terminated"):
        assert batch["next", key].flatten().tolist() == [False, True, True, True, True]


def test_a_missing_reward_lists_the_stored_keys():
    with pytest.raises(KeyError, match=r"rewrad.*stored keys"):
        all_rows(episodes(2), tr.NStep(2, 0.5, reward_key="rewrad"))


def test_rows_without_a_next_entry_name_their_next_state():
    data = episodes(3, truncated=True)
    flat = data.select("serial").update(data["next"].select("reward", "done", "truncated"))
    flat["following"] = data["next", "serial"]
    keys = {"reward_key": "reward", "done_key": "done"}
    with pytest.raises(KeyError, match="next_keys"):
        all_rows(flat, tr.NStep(2, 0.5, **keys))
    batch = all_rows(flat, tr.NStep(2, 0.5, next_keys=["following"], **keys))
    assert batch["following"].tolist() == [2, 3, 3]
    assert batch["done"].flatten().tolist() == [False, True, True]
    assert batch["discount"].flatten().tolist() == [0.25, 0.25, 0.5]


def test_stored_sums_are_not_summed_again():
    with pytest.raises(ValueError, match="sum again"):
        all_rows(episodes(5), tr.NStep(3, 0.5), transform=MultiStepTransform(3, 0.5))
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8), views=[tr.NStep(3, 0.5)])
    rb.append_transform(MultiStepTransform(3, 0.5)).extend(episodes(5))
    with pytest.raises(ValueError, match="sum again"):
        rb.sample(1)
