"""A declared schema decides keys, shapes and dtypes, and not the first write."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.helpers import lazy_storages

SCHEMA = {"obs": np.zeros(2, np.float32), "reward": 0.0, "info": {"lives": 0, "note": ""}}
DEFAULTS = {("info", "lives"): -1, "info": {"note": "none"}}


def declared(kind="LazyTensorStorage", size=8, **options):
    storage = getattr(tr, kind)(size, schema=SCHEMA, defaults=DEFAULTS, **options)
    return tr.TensorDictReplayBuffer(storage=storage)


@lazy_storages
@pytest.mark.parametrize("wrap", [dict, TensorDict])
def test_the_first_write_decides_nothing(kind, wrap):
    rb = declared(kind)
    for _ in range(3):
        rb.add(wrap(obs=np.ones(2), reward=0))
        rb.add(wrap(obs=np.ones(2), reward=0.5, info={"lives": 3, "note": "hit"}))
    rb.add(wrap(obs=np.ones(2), reward=1, info={"lives": None}))
    rb.add(wrap(obs=np.ones(2), reward=1, info={}))
    assert rb["reward"].tolist() == [0, 0.5] * 3 + [1, 1] and rb["obs"].dtype is torch.float32
    assert rb["info", "lives"].tolist() == [-1, 3] * 3 + [-1, -1]
    assert list(rb["info", "note"]) == ["none", "hit"] * 3 + ["none"] * 2


def test_defaults_fill_batches_lanes_and_some_rows_of_a_list():
    lanes = declared(ndim=2)
    for _ in range(3):
        lanes.extend({"obs": np.ones((2, 1, 2)), "reward": np.zeros((2, 1))})
    assert lanes["info", "lives"].tolist() == [[-1] * 3] * 2
    rb = tr.ReplayBuffer(
        storage=tr.LazyTensorStorage(4, schema={"x": 0, "y": 0}, defaults={"y": 7})
    )
    rb.extend([{"x": 1}, {"x": 2, "y": 3}])
    assert rb[:]["y"].tolist() == [7, 3]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    "row, cause",
    [
        ({"reward": 0}, "'obs' is missing"),
        ({"obs": np.ones(3), "reward": 0}, "expected shape"),
        ({"obs": np.ones(2), "reward": "high"}, "'reward'"),
        ({"obs": np.ones(2), "reward": 0, "rewad": 1}, "'rewad' is not in the declared schema"),
        ({"obs": np.ones(2), "reward": 0, "info": {"lives": 0.5}}, "lose information"),
    ],
)
def test_what_does_not_fit_changes_nothing(row, cause, first):
    rb = declared()
    if not first:
        rb.add({"obs": np.ones(2), "reward": 0})
    with pytest.raises(tr.SchemaError, match=cause):
        rb.add(row)
    assert len(rb) == rb.storage.initialized == (not first)


@pytest.mark.parametrize(
    "options, error, cause",
    [
        ({"schema": gym.spaces.Discrete(2)}, TypeError, "schema_from_spaces"),
        ({"defaults": {"x": 0}}, ValueError, "pass schema"),
        ({"schema": {"x": 0}, "defaults": {"y": 0}}, tr.SchemaError, "'y' has a default"),
        ({"schema": {"x": 0}, "defaults": {"x": 0.5}}, tr.SchemaError, "lose information"),
    ],
)
def test_bad_declarations(options, error, cause):
    with pytest.raises(error, match=cause):
        tr.LazyTensorStorage(4, **options)


@pytest.mark.parametrize("written", [0, 3])
@pytest.mark.parametrize("way", ["load", "copy", "pickle", "resize"])
def test_the_declaration_outlives_saves_and_copies(way, written, tmp_path):
    rb = declared()
    for _ in range(written):
        rb.add({"obs": np.ones(2), "reward": 0})
    rb = {
        "load": lambda: rb.dumps(tmp_path) or tr.load(tmp_path),
        "copy": lambda: copy.deepcopy(rb),
        "pickle": lambda: pickle.loads(pickle.dumps(rb)),
        "resize": lambda: rb.resize(5) or rb,
    }[way]()
    rb.add({"obs": np.ones(2), "reward": 2})
    assert rb["reward"].dtype is torch.float32 and rb["info", "lives"][-1] == -1


def test_a_checkpoint_of_other_rows_is_refused(tmp_path):
    other = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8))
    other.add({**SCHEMA, "reward": 0}), other.dumps(tmp_path)
    rb = declared()
    with pytest.raises((tr.SchemaError, tr.CheckpointError), match="'reward' is declared as"):
        rb.loads(tmp_path)
    assert len(rb) == 0


def transition(observation, action, outcome):
    after, reward, terminated, truncated, _ = outcome
    flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
    following = {"observation": after, "reward": reward, **flags}
    return {"observation": observation, "action": action, "next": following}


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("envs", [None, 3])
def test_real_environments(name, envs):
    one = gym.make(name)
    schema = tr.schema_from_spaces(one.observation_space, one.action_space)
    env = gym.make_vec(name, envs, "sync") if envs else one
    storage = tr.LazyTensorStorage(600, schema=schema, ndim=2 if envs else 1)
    rb = tr.TensorDictReplayBuffer(storage=storage, views=[tr.NStep(3, 0.9)])
    observation, rewards = env.reset(seed=0)[0], []
    for _ in range(60):
        outcome = env.step(action := env.action_space.sample())
        rb.add(transition(observation, action, outcome))
        rewards.append(outcome[1])
        observation = env.reset()[0] if not envs and any(outcome[2:4]) else outcome[0]
    np.testing.assert_array_equal(storage[:]["next", "reward"][..., 0], np.float32(rewards))
    assert rb.sample(8)["next", "reward"].shape == (8, 1)


def test_spaces_of_every_fixed_kind():
    spaces = gym.spaces
    nested = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])])
    space = spaces.Dict(
        image=spaces.Box(0, 255, (2, 2), np.uint8), goal=spaces.Text(5), both=nested
    )
    schema = tr.schema_from_spaces(space, spaces.Discrete(2))
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(4, schema=schema))
    for _ in range(4):
        rb.add(transition(last := space.sample(), 1, (space.sample(), 0, False, False, {})))
    assert rb[3]["observation", "goal"] == last["goal"]
    assert rb[3]["observation", "both", "1"].tolist() == last["both"][1].tolist()
    with pytest.raises(tr.SchemaError, match="'action'"):
        tr.schema_from_spaces(space, spaces.Sequence(spaces.Discrete(2)))
