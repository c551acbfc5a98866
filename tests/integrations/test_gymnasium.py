"""The recorder, against what each environment itself saw happen."""

import multiprocessing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import tensorreplay as tr
from tensorreplay.integrations.gymnasium import record

pytestmark = pytest.mark.filterwarnings("error:::tests")
MODES = [mode.value for mode in AutoresetMode]
FLAGS = ("terminated", "truncated")


class Witness(gym.Wrapper):
    """Sits below every autoreset, and so sees only true transitions."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **options):
        self.before, info = self.env.reset(**options)
        self.episodes.append([])
        return self.before, info

    def step(self, action):
        outcome = self.env.step(action)
        self.episodes[-1].append(step_of(self.before, action, *outcome[:4]))
        self.before = outcome[0]
        return outcome


def step_of(before, action, after, reward, *flags):
    frames = (np.asarray(each).tobytes() for each in (before, after))
    return (*frames, int(action), float(reward), *map(bool, flags))


def steps_in(rows):
    keys = ["observation", "action", *(("next", k) for k in ("observation", "reward", *FLAGS))]
    columns = [rows[key].numpy() for key in keys]
    columns[3:] = [column[:, 0] for column in columns[3:]]
    return [step_of(*step) for step in zip(*columns, strict=True)]


def cartpole(stack=0):
    env = gym.make("CartPole-v1", max_episode_steps=17)
    return Witness(gym.wrappers.FrameStackObservation(env, stack) if stack else env)


def buffer(size=2000, parts=None, **options):
    return tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(size, **options), **parts or {})


def play(envs, steps, mode, seed=0):
    """Take random actions, with some resets that nobody announced."""
    random = np.random.default_rng(seed)
    envs.reset(seed=seed)
    for _ in range(steps):
        _, _, terminated, truncated, _ = envs.step(random.integers(2, size=envs.num_envs))
        mask = random.random(envs.num_envs) < 0.04
        mask |= (terminated | truncated) & (mode == "Disabled")
        if mask.any():
            envs.reset(options={"reset_mask": mask})


def recorded(rb, mode, count=3, stack=0, steps=80, seed=0):
    """Return the true episodes."""
    made = [lambda: cartpole(stack)] * count
    envs = gym.vector.SyncVectorEnv(made, copy=False, autoreset_mode=mode)
    play(record(envs, rb), steps, mode, seed)
    return [episode for env in envs.envs for episode in env.episodes if episode]


def stored_episodes(rb):
    return sorted(map(steps_in, tr.Episodes(rb)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("stack", [0, 4])
def test_a_vector_environment_leaves_its_true_episodes(mode, ndim, stack):
    rb = buffer(1500, ndim=ndim, deduplicate={"observation": stack} if stack else None)
    episodes = recorded(rb, mode, stack=stack)
    assert stored_episodes(rb) == sorted(episodes)
    assert len(rb) == sum(map(len, episodes))
    assert set(steps_in(rb.sample(2000))) <= {step for each in episodes for step in each}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ndim", [1, 2])
def test_n_step_returns_after_wraparound(mode, ndim):
    rb = buffer(99, {"views": [tr.NStep(3, 0.5)]}, ndim=ndim)
    wanted = {}
    for episode in recorded(rb, mode):
        for at, step in enumerate(episode):
            taken = episode[at : at + 3]
            discount = 0.0 if taken[-1][4] else 0.5 ** len(taken)
            wanted[step[0]] = taken[-1][1], 2 - 2 * 0.5 ** len(taken), discount
    batch = rb.sample(500)
    for step, discount in zip(steps_in(batch), batch["discount"].flatten().tolist(), strict=True):
        assert (step[1], step[3], discount) == wanted[step[0]]


def test_a_run_resumes_with_another_number_of_environments(tmp_path):
    env = cartpole(4)
    options = {
        "schema": tr.schema_from_spaces(env.observation_space, env.action_space),
        "deduplicate": {"observation": 4},
    }
    rb = buffer(parts={"sampler": tr.SliceSampler(slice_len=5)}, **options)
    episodes = recorded(rb, "NextStep", 3, 4)
    rb.dumps(tmp_path)
    rb = buffer(parts={"sampler": tr.SliceSampler(slice_len=5)}, **options)
    rb.loads(tmp_path)
    episodes += recorded(rb, "NextStep", 5, 4, seed=100)
    assert stored_episodes(rb) == sorted(episodes)
    slices = rb.sample(500).reshape(-1, 5)
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])


@pytest.mark.parametrize("autoreset", [False, True])
def test_single_environments_take_turns_in_one_buffer(autoreset):
    rb, witnesses = buffer(), [cartpole(), cartpole()]
    envs = [record(gym.wrappers.Autoreset(env) if autoreset else env, rb) for env in witnesses]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    for step in range(150):
        env = envs[step % 2]
        if (any(env.step(step // 6 % 2)[2:4]) and not autoreset) or step % 41 == 40:
            env.reset()
    episodes = [episode for env in witnesses for episode in env.episodes if episode]
    assert stored_episodes(rb) == sorted(episodes)


def test_actors_in_other_processes_keep_apart():
    rb = buffer(parts={"shared": True})
    env, turns = record(cartpole(), rb), multiprocessing.get_context("fork").Barrier(2)

    def act(seed):
        env.reset(seed=seed)
        for step in range(6):
            turns.wait(30)
            env.step(step % 2)

    actor = multiprocessing.get_context("fork").Process(target=act, args=(1,))
    actor.start(), act(2), actor.join()
    assert tr.Episodes(rb).lengths.tolist() == [6, 6]


class Counter(gym.Env):
    """Reuses its array, and has every kind of container."""

    observation_space = spaces.Dict(
        count=spaces.Box(0, 9, (1,)),
        pair=spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(2)]),
        goal=spaces.Text(9),
    )
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))])

    def __init__(self, length):
        self.length = length

    def observe(self):
        at = int(self.count[0])
        return {"goal": f"at{at}", "pair": (at, np.ones(2, np.int8)), "count": self.count}

    def reset(self, seed=None, options=None):
        self.count = np.zeros(1, np.float32)
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 0 if self.count < 2 else 0.5, self.count[0] == self.length, False, {}


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_dict_tuple_and_text_spaces(mode):
    rb, made = buffer(), [lambda: Counter(2), lambda: Counter(3)]
    env = gym.vector.SyncVectorEnv(made, autoreset_mode=mode) if mode else Counter(12)
    env = record(env, rb)
    env.reset()
    for _ in range(9):
        env.step(action := env.action_space.sample())
    for key, shift in (("observation", 0), (("next", "observation"), 1)):
        counts = (rb["observation", "count"][:, 0] + shift).int().tolist()
        assert rb[key]["count"][:, 0].tolist() == rb[key]["pair", "0"].tolist() == counts
        assert list(rb[key]["goal"]) == [f"at{count}" for count in counts]
    assert rb[-1]["action", "1"].tolist() == np.reshape(action[1], (-1, 2))[-1].tolist()
    assert rb["next", "reward"].max() == 0.5


@pytest.mark.parametrize("how", ["async", "vector_entry_point"])
def test_other_vector_environments(how):
    rb, envs = buffer(), gym.make_vec("CartPole-v1", 2, how)
    envs, ends = record(envs, rb), 0
    envs.reset(seed=0)
    for _ in range(40):
        ends += (done := envs.step(np.ones(2, np.int64))[2]).sum()
    envs.close()
    assert len(rb) == 80 - ends + done.sum()
    assert rb["next", "reward"].eq(1).all()  # A filler's is 0.


def test_a_lost_step_ends_the_chain():
    def refuse_third(rows):
        if next(calls) == 2:
            raise OSError("full")
        return rows

    rb, calls = buffer(), iter(range(9))
    env = record(cartpole(), rb.append_transform(refuse_third, invert=True))
    env.reset(seed=0), env.step(0), env.step(1)
    with pytest.raises(OSError, match="full"):
        env.step(0)
    env.step(1)
    assert tr.Episodes(rb).lengths.tolist() == [2, 1]


def test_refusals():
    rb = buffer()
    env = record(Counter(1), rb)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(action := env.action_space.sample())
    env.reset(), env.step(action)
    with pytest.raises(gym.error.ResetNeeded, match="autoreset="):
        env.step(action)
    assert len(rb) == 1
    with pytest.raises(ValueError, match="ndim=1"):
        record(Counter(1), buffer(ndim=2))
    env = Counter(1)
    env.observation_space = spaces.Sequence(spaces.Discrete(2))
    with pytest.raises(TypeError, match="no fixed shape"):
        record(env, rb)
    envs = gym.make_vec("CartPole-v1", 2, "vector_entry_point")
    envs.metadata = {}
    with pytest.raises(ValueError, match="autoreset="):
        record(envs, rb)
