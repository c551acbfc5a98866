"""Whole programs, beside the same program on Stable-Baselines3's own buffer.

The timed ones train a DQN on CartPole, environment and updates included. The memory rows fill
a DQN's buffer with real Breakout stacks, and fail unless those read back bit for bit.
"""

import copy
import random
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from benchmarks.breakout import breakout
from benchmarks.harness.memory import MEGABYTE, resident_bytes
from benchmarks.harness.rows import Call, Limit, Peer, Reading, Size, Workload
from benchmarks.peers.sb3 import NAME

OURS, THEIRS = "tensorreplay.integrations.sb3", "stable_baselines3.common.buffers"
BATCH_SIZE = 128
STEPS_A_CALL = 200
ATARI_STEPS, FEW_STEPS = 100_000, 40
STACK = (4, 84, 84)


def sb3_dqn(module: str, size: Size) -> Call:
    """SB3's defaults: an update every 4 steps."""
    from stable_baselines3 import DQN
    from stable_baselines3.common.logger import Logger

    warm_up = size.pick(10_000, small=10)
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=import_module(module).ReplayBuffer,
        batch_size=BATCH_SIZE,
        learning_starts=warm_up,
        exploration_initial_eps=0.05,
        device="cpu",
        seed=0,
    )
    model.set_logger(Logger(None, []))
    model.learn(warm_up)
    return partial(model.learn, size.pick(STEPS_A_CALL, small=8), reset_num_timesteps=False)


def cleanrl_dqn(module: str, size: Size) -> Call:
    """CleanRL's network and defaults: an update every 10 steps."""
    import gymnasium as gym
    from torch import nn

    torch.manual_seed(0)
    chance, mode = random.Random(0), gym.vector.AutoresetMode.SAME_STEP
    envs = gym.vector.SyncVectorEnv([partial(gym.make, "CartPole-v1")], autoreset_mode=mode)
    envs.action_space.seed(0)
    spaces = envs.single_observation_space, envs.single_action_space
    rb = import_module(module).ReplayBuffer(10_000, *spaces, "cpu", 1, False, False)
    layers = nn.Linear(4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2)
    network = nn.Sequential(*layers)
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 2.5e-4)
    obs, step = envs.reset(seed=0)[0], 0

    def update() -> None:
        data = rb.sample(BATCH_SIZE)
        with torch.no_grad():
            best = target(data.next_observations).max(1).values
            wanted = data.rewards.flatten() + 0.99 * best * (1 - data.dones.flatten())
        values = network(data.observations).gather(1, data.actions).squeeze()
        optimizer.zero_grad()
        nn.functional.mse_loss(wanted, values).backward()
        optimizer.step()

    def run(steps: int, learning: bool = True) -> None:
        nonlocal obs, step
        for _ in range(steps):
            if not learning or chance.random() < 0.05:
                actions = envs.action_space.sample()
            else:
                actions = network(torch.Tensor(obs)).argmax(1).numpy()
            next_obs, rewards, terminations, truncations, infos = envs.step(actions)
            final = infos["final_obs"][0][None] if truncations[0] else next_obs.copy()
            rb.add(obs, final, actions, rewards, terminations, infos)
            obs, step = next_obs, step + 1
            if learning and step % 10 == 0:
                update()
            if step % 500 == 0:
                target.load_state_dict(network.state_dict())

    run(size.pick(10_000, small=10), learning=False)
    return partial(run, size.pick(STEPS_A_CALL, small=10))


def played(steps: int, options: dict[str, Any]) -> Any:
    from gymnasium.spaces import Box, Discrete

    spaces = Box(0, 255, STACK, np.uint8), Discrete(4)
    rb = import_module(OURS).ReplayBuffer(steps, *spaces, "cpu", frame_stack=4, **options)
    keys = "pixels", ("next", "pixels"), "action", ("next", "reward"), ("next", "done")
    for chunk in breakout(steps):
        for step in zip(*(chunk[key].numpy()[:, None] for key in keys), strict=True):
            rb.add(*step, [{}])
    return rb


def atari_memory(options: dict[str, Any], share: int, size: Size) -> Reading:
    """At most 1/`share` of the two arrays of stacks that SB3 allocates by default."""
    steps, ceiling = size.pick(ATARI_STEPS, small=FEW_STEPS), ATARI_STEPS * 2 * np.prod(STACK)
    played(FEW_STEPS, options)
    next(breakout(steps))
    before = resident_bytes()
    buffer = played(steps, options).buffer
    used, start = max(resident_bytes() - before, buffer.storage.nbytes), 0
    for chunk in breakout(steps):
        stored, start = buffer[start : start + len(chunk)], start + len(chunk)
        for ours, given in (stored, chunk), (stored["next"], chunk["next"]):
            if not torch.equal(ours["observation"], given["pixels"]):
                raise AssertionError(f"the steps before {start} did not read back as written")
    return Reading(used / MEGABYTE, float(ceiling / share / MEGABYTE), "MB")


ROWS = [
    *(
        Workload(run.__name__, partial(run, OURS), [Peer(NAME, partial(run, THEIRS), 1, goal)])
        for run, goal in ((sb3_dqn, 1.1), (cleanrl_dqn, 1.15))
    ),
    Limit("sb3_atari_deduplicated", partial(atari_memory, {}, 6)),
    Limit("sb3_atari_compressed", partial(atari_memory, {"compress": True}, 30)),
]
