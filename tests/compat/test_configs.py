"""A config has lists where code has tuples, and Hydra hands them over in its own containers."""

import pytest
import torch

import tensorreplay as tr
from tests.checkpoint.kinds import plain, reached, steps

omegaconf = pytest.importorskip("omegaconf")
DONE, REWARD = ("next", "done"), ("next", "reward")
SLICES = {"slice_len": 2, "end_keys": [DONE], "truncated_key": ("next", "cut"), "span": (1, 1)}
PRIORITIES = {"max_capacity": 16, "alpha": 1.0, "beta": 1.0}
GOALS = {"achieved_goal_key": ("achieved_goal",), "reward_key": REWARD, "end_key": DONE}
FRAMES = {"obs": {"frames": 2, "next_key": ("next", "obs"), "end_key": DONE}}


def buffer(**parts):
    return tr.TensorDictReplayBuffer(**{"storage": tr.LazyTensorStorage(16), **parts})


def part(role, kind, *args):
    def make(**options):
        made = kind(*args, **options)
        return buffer(**{role: [made] if role == "views" else made})

    return make


def ensemble(**options):
    return tr.ReplayBufferEnsemble(buffer(), buffer(), **options)


CASES = [
    (buffer, {"priority_key": REWARD}),
    (part("storage", tr.LazyTensorStorage, 16), {"deduplicate": FRAMES, "compress": ["obs"]}),
    (part("storage", tr.LazyMemmapStorage, 16), {"deduplicate": ["obs"]}),
    (part("storage", tr.LazyTensorStorage, 16), {"dtypes": {"score": "float16"}}),
    (part("storage", tr.LazyTensorStorage, 16), {"compress": {"obs": "lz4"}}),
    (part("sampler", tr.SliceSampler), SLICES),
    (part("sampler", tr.SliceSampler), {"slice_len": 2, "traj_key": ("version",)}),
    (part("sampler", tr.SliceSamplerWithoutReplacement), {"slice_len": 2, "end_key": DONE}),
    (part("sampler", tr.StreamingSliceSampler), {"slice_len": 2, "end_key": DONE}),
    (part("sampler", tr.PrioritizedSliceSampler), SLICES | PRIORITIES),
    (part("sampler", tr.SoftmaxSampler), {"rank_key": REWARD}),
    (
        part("sampler", tr.StalenessAwareSampler),
        {"version_key": ("version",)},
    ),
    (
        part("sampler", tr.PromptGroupSampler),
        {"num_groups": 2, "group_key": ("prompt",), "reward_key": REWARD, "strategy": "reward"},
    ),
    (part("writer", tr.TensorDictMaxValueWriter), {"rank_key": REWARD, "mask_key": DONE}),
    (
        part("writer", tr.DiversityWriter),
        {"rank_key": REWARD, "state_key": ("next", "obs"), "cutoff": 1.0},
    ),
    (part("views", tr.NStep, 2, 0.5), {"reward_key": REWARD, "next_keys": [("obs",)]}),
    (part("views", tr.Hindsight, reached), GOALS),
    (part("sample_unit", tr.Sequence, 2), {"done_key": DONE}),
    (part("sample_unit", tr.SubgoalTriplet), {"done_key": DONE}),
    (ensemble, {"p": (1, 3), "names": ("a", "b"), "routing_key": ("prompt",), "mix": "exact"}),
    (ensemble, {"p": {"a": 1, "b": 3}, "names": ("a", "b"), "priority_key": REWARD}),
    (ensemble, {"schedule": [(0, (1, 0)), (2, (0, 1))], "mix": "exact"}),
]


def listed(value):
    if isinstance(value, dict):
        return {key: listed(each) for key, each in value.items()}
    return list(map(listed, value)) if isinstance(value, (list, tuple)) else value


def batches(rb, path):
    keys = "score", "version", "prompt", "desired_goal", ("next", "achieved_goal"), REWARD
    for each in rb.members.values() if isinstance(rb, tr.ReplayBufferEnsemble) else [rb]:
        each.extend(steps(0, 15, *keys))
    rb.sampler.consumer_version = 9
    rb.set_rng(torch.Generator().manual_seed(0))
    rb.dumps(path)
    needs = tr.checkpoint.contents(path).needs
    loaded = tr.load(path, **dict.fromkeys(needs, reached))
    return [plain(each.sample(4)) for each in (rb, loaded, rb, loaded)]


@pytest.mark.parametrize("as_config", [listed, omegaconf.OmegaConf.create])
@pytest.mark.parametrize(("make", "options"), CASES)
def test_a_config_gives_the_buffer_that_code_does(make, options, as_config, tmp_path):
    configured = make(**as_config(listed(options)))
    assert batches(configured, tmp_path / "config") == batches(make(**options), tmp_path / "code")


def test_multi_agent_and_rollout_settings(tmp_path):
    config = omegaconf.OmegaConf.create(
        {"group_map": {"pack": ["a", "b"]}, "policy_map": {"pack": "wolf"}, "shared_keys": ["sky"]}
    )
    keys = omegaconf.OmegaConf.create([["rnn", "h"]])
    policy = tr.PolicyReplayBuffer(4, unit="sequences", length=2, state_keys=keys)
    tr.MultiAgentReplayBuffer({"wolf": policy}, **config).dumps(tmp_path)
    assert tr.load(tmp_path)["wolf"].row_unit.state_keys == (("rnn", "h"),)
    caps = omegaconf.OmegaConf.create({0: 2, 3: 4})
    pool = tr.RolloutStateBuffer(seed_fn=lambda count, _: torch.zeros(count), max_lead=caps)
    pool.set_epoch(3)
    assert pool.max_lead == 4
