import copy
import pickle
import runpy
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from tensorreplay.errors import SchemaError
from tensorreplay.integrations.sb3 import ReplayBuffer
from tests.examples.running import EXAMPLES

BOX, TWO = spaces.Box(-9, 9, (3,)), spaces.Discrete(2)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
MIXED = spaces.Dict(index=BOX, done=spaces.Discrete(5), image=IMAGE)
ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


class Noise(gym.Env):
    """Random observations and rewards. Episodes end both ways."""

    def __init__(self, observations=BOX, actions=TWO):
        self.observation_space, self.action_space = observations, actions
        observations.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.1).tolist()
        return self.observation_space.sample(), self.np_random.normal(), terminated, truncated, {}


def noise(count, *both):
    return make_vec_env(lambda: Noise(*both), count, seed=0)


def agent(env, algorithm=DQN, options=None, **settings):
    keyed = isinstance(env.observation_space, spaces.Dict)
    settings = {"buffer_size": 50, "learning_starts": 1000, "batch_size": 8, "seed": 0} | settings
    return algorithm(
        "MultiInputPolicy" if keyed else "MlpPolicy",
        env,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs=options,
        policy_kwargs={"net_arch": [8]},
        device="cpu",
        **settings,
    )


def with_twin(model, kind=None, **options):
    """Return one of SB3's buffers that gets every step of the model's."""
    ours, add = model.replay_buffer, model.replay_buffer.add
    keyed = isinstance(ours.observation_space, spaces.Dict)
    kind = kind or (buffers.DictReplayBuffer if keyed else buffers.ReplayBuffer)
    theirs = kind(50, ours.observation_space, ours.action_space, "cpu", ours.n_envs, **options)
    ours.add = lambda *step: (add(*step), theirs.add(*step))
    return theirs


def assert_same(ours, theirs, env=None):
    """Every stored array is equal, and so is every row of a sample."""
    for name in ("pos", "full", "buffer_size"):
        assert getattr(ours, name) == getattr(theirs, name)
    for name in ARRAYS:
        mine = copy.deepcopy(getattr(ours, name))  # Torch warns of read-only arrays.
        torch.testing.assert_close(mine, getattr(theirs, name), rtol=0, atol=0)
    sample = ours.buffer.sample(300)
    steps, envs = np.divmod(sample["index"].numpy(), ours.n_envs)
    with pytest.MonkeyPatch.context() as patch:  # Both draw those rows.
        patch.setattr(ours._plain, "sample", lambda *_: None)
        patch.setattr(ours.buffer, "sample", lambda size: sample)
        patch.setattr(np.random, "randint", lambda *_, **__: envs)
        got, wanted = ours.sample(300, env), theirs._get_samples(steps, env)
    assert type(got) is type(wanted)
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (BOX, TWO),
        (spaces.Box(-1, 1, (2, 3), np.float64), spaces.Box(-1, 1, (2, 2), np.float64)),
        (spaces.Discrete(7), spaces.MultiDiscrete([2, 3])),
        (spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)),
        (spaces.MultiBinary([2, 2]), spaces.Box(-1, 1, (1,))),
        (MIXED, TWO),
    ],
)
def test_same_as_sb3s_own_across_wraparound(observations, actions, count):
    env = noise(count, observations, actions)
    keyed = isinstance(observations, spaces.Dict)
    kinds = ReplayBuffer, buffers.DictReplayBuffer if keyed else buffers.ReplayBuffer
    pair = [kind(50, observations, actions, "cpu", count) for kind in kinds]
    obs = env.reset()
    for step in range(140):
        action = np.stack([actions.sample() for _ in range(count)])
        after, *outcome = env.step(action)
        for rb in pair:
            rb.add(obs, after, action, *outcome)
        obs, samples = after, []
        for rb in pair:
            np.random.seed(step)
            samples.append(rb.sample(3))
        assert type(samples[0]) is type(samples[1])
        torch.testing.assert_close(*samples, rtol=0, atol=0)
    assert_same(*pair)
    pair[0].reset()
    assert (pair[0].size(), pair[0].pos, pair[0].full) == (0, 0, False)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("normalised", [False, True])
def test_n_step_returns_are_sb3s(count, normalised):
    env = VecNormalize(noise(count), clip_reward=0.4) if normalised else noise(count)
    options = {"n_steps": 4, "gamma": 0.9}
    model = agent(env, options=options)
    theirs = with_twin(model, buffers.NStepReplayBuffer, **options)
    model.learn(130)
    assert_same(model.replay_buffer, theirs, model.get_vec_normalize_env())


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3, DDPG])
@pytest.mark.parametrize("observations", [BOX, spaces.Dict(a=BOX, b=BOX)])
def test_algorithms_train(algorithm, observations):
    env = VecNormalize(noise(2, observations, TWO if algorithm is DQN else BOX))
    model = agent(env, algorithm, learning_starts=52)
    theirs = with_twin(model)
    assert model.learn(64)._n_updates
    assert_same(model.replay_buffer, theirs, env)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("compress", [False, "lz4"])
@pytest.mark.parametrize("keyed", [False, True])
def test_stacked_frames_read_back_exactly(count, compress, keyed):
    env = VecFrameStack(noise(count, spaces.Dict(a=IMAGE, b=BOX) if keyed else IMAGE), 4)
    model = agent(env, options={"frame_stack": {"a": 4} if keyed else 4, "compress": compress})
    theirs = with_twin(model)
    with warnings.catch_warnings(action="error"):
        model.learn(40).learn(40)
    assert_same(model.replay_buffer, theirs)


def test_gymnasiums_stacks_are_stored_once_and_wrong_options_warn():
    def filled(**options):
        env = gym.wrappers.FrameStackObservation(Noise(spaces.Box(0, 1, (40, 40))), 4)
        return agent(env, options=options, buffer_size=400).learn(400).replay_buffer

    rb = filled(frame_stack=4)
    assert rb.buffer.storage.nbytes < 2 * rb.observations.nbytes / 5
    with pytest.warns(UserWarning, match="Check frame_stack and stack_dim"):
        assert np.array_equal(filled(frame_stack=2).actions, rb.actions)


def assert_true_chains(rb):
    """Check n-step samples against a walk from each observation to the row that continues it."""
    rows = rb.buffer[:]
    starts = {obs.numpy().tobytes(): at for at, obs in enumerate(rows["observation"])}
    after, sample = rows["next", "observation"], rb.sample(400)
    rewards, done = rows["next", "reward"].flatten().tolist(), rows["next", "done"].flatten()
    wanted = []
    for obs in sample.observations:
        chain = [starts[obs.numpy().tobytes()]]
        while len(chain) < 3 and not done[chain[-1]]:
            if (following := starts.get(after[chain[-1]].numpy().tobytes())) is None:
                break
            chain.append(following)
        total = sum(rewards[at] * 0.5**n for n, at in enumerate(chain))
        wanted.append((chain[-1], total, 0.5 ** len(chain)))
    last, totals, discounts = map(torch.tensor, zip(*wanted, strict=True))
    assert torch.equal(sample.next_observations, after[last])
    assert torch.equal(sample.dones, rows["next", "terminated"][last])
    torch.testing.assert_close(sample.rewards[:, 0], totals)
    torch.testing.assert_close(sample.discounts[:, 0], discounts)


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 3), (3, 1)])
@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_saving_and_resuming(tmp_path, before, after):
    wide, options = spaces.Box(-1, 1, (64,)), {"n_steps": 3, "gamma": 0.5}
    env, resumed_env = noise(before, wide), noise(after, wide)
    model = agent(env, options=options, optimize_memory_usage=True).learn(44).learn(12)
    assert_true_chains(model.replay_buffer)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")
    resumed = DQN.load(tmp_path / "model", resumed_env, learning_starts=0, seed=1)
    assert type(resumed.replay_buffer) is ReplayBuffer
    resumed.load_replay_buffer(tmp_path / "rows", truncate_last_traj=True)
    assert (resumed.replay_buffer.buffer[:] == model.replay_buffer.buffer[:]).all()
    resumed.learn(12).learn(12)
    assert resumed.replay_buffer.n_envs == after
    assert_true_chains(resumed.replay_buffer)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("timeouts", [False, True])
def test_cleanrls_time_limits_end_n_step_returns(count, timeouts):
    makers = [lambda: gym.make("CartPole-v1", max_episode_steps=14)] * count
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    both = envs.single_observation_space, envs.single_action_space
    rb = ReplayBuffer(100, *both, "cpu", count, False, timeouts, n_steps=3, gamma=0.5)
    obs, _ = envs.reset(seed=0)
    for _ in range(120):
        actions = envs.action_space.sample()
        after, rewards, terminations, truncations, infos = envs.step(actions)
        real = after.copy()
        for at in np.flatnonzero(truncations):
            real[at] = infos["final_obs"][at]
        rb.add(obs, real, actions, rewards, terminations, infos)
        obs = after
    assert_true_chains(rb)


def test_priorities_steer_draws_and_skip_overwritten_rows():
    model = agent(noise(1), options={"prioritized": True, "alpha": 1, "beta": 1}, buffer_size=4)
    rb = pickle.loads(pickle.dumps(model.learn(4).replay_buffer))
    sample = rb.sample(200)
    assert (len(sample), sample.weights.shape) == (6, (200, 1))
    rb.update_priorities(sample, -(sample.indices[:, None] + 1.0).requires_grad_())
    assert rb.buffer.sampler.priorities.tolist() == [1, 2, 3, 4]
    drawn = rb.sample(4000)
    torch.testing.assert_close(drawn.weights[:, 0], 1 / (drawn.indices + 1))
    assert drawn.indices.bincount().div(400).round().tolist() == [1, 2, 3, 4]
    rb.add(BOX.sample(), BOX.sample(), np.array(0), 0.0, False, [{}])
    rb.update_priorities(sample, np.full(200, 0.5))
    assert rb.buffer.sampler.priorities.tolist() == [4, 0.5, 0.5, 0.5]
    with pytest.warns(UserWarning, match="no call of update_priorities"):
        for _ in range(1000):
            rb.sample(1)


@pytest.mark.parametrize("count", [1, 2])
def test_a_seed_gives_the_run_that_sb3s_buffer_gives(count):
    settings = {"buffer_size": 150, "learning_starts": 20, "batch_size": 4, "seed": 0}
    weights = [
        DQN("MlpPolicy", VecNormalize(noise(count)), replay_buffer_class=kind, **settings)
        .learn(200)
        .policy.state_dict()
        for kind in (ReplayBuffer, None)
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_underlying_buffer_counts_and_survives_copies():
    rb = agent(noise(3)).learn(30).replay_buffer
    rb.sample(1)
    rb.add(BOX.sample(), BOX.sample(), np.array(0), 99.0, False, [{}])
    for each in (copy.deepcopy(rb), pickle.loads(pickle.dumps(rb)), rb):
        each.add(BOX.sample(), BOX.sample(), np.array(0), 100.0, False, [{}])
        assert {99, 100} < set(each.sample(2000).rewards.flatten().tolist())
    rb.buffer.remove(torch.arange(len(rb.buffer) - 1))
    assert rb.sample(20).rewards.unique().tolist() == [100]
    rb.reset()
    with pytest.raises(RuntimeError, match="empty"):
        rb.sample(1)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="needs gamma"):
        ReplayBuffer(9, BOX, TWO, n_steps=3)
    with pytest.raises(KeyError, match="pixels"):
        ReplayBuffer(9, MIXED, TWO, frame_stack={"pixels": 4})
    with pytest.raises(ValueError, match="4 frames"):
        ReplayBuffer(9, BOX, TWO, frame_stack=4)
    rb = ReplayBuffer(9, spaces.Box(0, 1, (2, 3)), TWO)
    with pytest.raises(SchemaError, match="shape"):
        rb.add(np.zeros((1, 3, 2)), np.zeros((1, 3, 2)), [0], [0], [False], [{}])
    assert (rb.size(), len(rb.rewards)) == (0, 0)
    rb.add(np.zeros((1, 2, 3)), np.zeros((1, 2, 3)), [0], [0], [False], [{}])
    with pytest.raises(TypeError, match="prioritized=True"):
        rb.update_priorities(rb.sample(1), [1.0])
    with pytest.raises(ValueError, match="read-only"):
        rb.rewards[0] = 1


def test_every_option_together_on_another_device():
    options = {"n_steps": 3, "gamma": 0.9, "frame_stack": 2, "compress": True, "prioritized": True}
    env = VecFrameStack(noise(2, spaces.Dict(a=IMAGE, b=BOX)), 2)
    env = VecNormalize(VecTransposeImage(env), norm_obs_keys=["b"])
    algorithm = runpy.run_path(str(EXAMPLES / "sb3_prioritized_dqn.py"))["PrioritizedDQN"]
    rb = agent(env, algorithm, options, learning_starts=60).learn(80).replay_buffer
    assert len(rb.buffer.sampler.priorities.unique()) > 5
    rb.device = torch.device("meta")
    sample = rb.sample(2, env)
    leaves = [*sample.observations.values(), *sample.next_observations.values(), sample.weights]
    assert all(leaf.is_meta for leaf in (*leaves, sample.actions, *sample[3:]))


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLES / "sb3_prioritized_dqn.py"))["main"](["--steps", "1001"])
    assert "after 1024 steps" in capsys.readouterr().out
