"""Learn MountainCar from half demonstrations and half experience, and from experience alone.

    python examples/offline_to_online.py [--seeds 3] [--steps 10000] [--figure returns.png]

The car is only rewarded for reaching the flag, which random exploration almost never does. Both
agents are the same double DQN with prioritized replay. One of them takes half of every batch from
the drives of a clumsy scripted driver, and its errors flow back to the priorities of both sources.
"""

import argparse
import copy
import itertools
import statistics
from collections.abc import Callable, Iterator

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from tqdm import tqdm

from tensorreplay import LazyTensorStorage, ReplayBufferEnsemble, TensorDictPrioritizedReplayBuffer

ENVIRONMENT = "MountainCar-v0"
MIXED, ALONE = "50/50 with demonstrations", "online only"
DEMONSTRATION_STEPS = 5_000
DRIVER_SLIPS = 0.3
EXPLORATION = 0.1
BATCH_SIZE = 128
DISCOUNT = 0.99
STEPS_PER_UPDATE = 2
STEPS_PER_TARGET_SYNC = 40
TESTS = 10
TEST_EPISODES = 10

Policy = Callable[[np.ndarray], int]


def environment(seed: int) -> gym.Env:
    """MountainCar, with position and velocity scaled to [-1, 1]."""
    env = gym.wrappers.RescaleObservation(gym.make(ENVIRONMENT), np.float32(-1), np.float32(1))
    env.reset(seed=seed)
    return env


def driver(observation: np.ndarray) -> int:
    """Accelerate in the direction of travel."""
    return 2 if observation[1] >= 0 else 0


def drive(policy: Policy, slips: float, seed: int) -> Iterator[TensorDict]:
    """Yield the transitions of `policy`, a share `slips` of whose actions are random."""
    env, random = environment(seed), np.random.default_rng(seed)
    observation, _ = env.reset()
    while True:
        action = int(random.integers(3)) if random.random() < slips else policy(observation)
        following, reward, terminated, truncated, _ = env.step(action)
        yield TensorDict(
            observation=torch.tensor(observation),
            action=torch.tensor([action]),
            next=TensorDict(
                observation=torch.tensor(following),
                reward=torch.tensor(float(reward)),
                terminated=torch.tensor(terminated),
            ),
        )
        observation = env.reset()[0] if terminated or truncated else following


def mean_return(policy: Policy, env: gym.Env) -> float:
    total = 0.0
    for _ in range(TEST_EPISODES):
        (observation, _), done = env.reset(), False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total += float(reward)
            done = terminated or truncated
    return total / TEST_EPISODES


class Agent:
    """A double DQN."""

    def __init__(self) -> None:
        self.network = nn.Sequential(
            nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
        )
        self.target = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=2e-3, fused=True)

    @torch.no_grad()
    def act(self, observation: np.ndarray) -> int:
        return int(self.network(torch.from_numpy(observation)).argmax())

    def learn(self, batch: TensorDict) -> torch.Tensor:
        """Take one gradient step, and return the size of each row's error."""
        following = batch["next"]
        with torch.no_grad():
            best = self.network(following["observation"]).argmax(-1, keepdim=True)
            value = self.target(following["observation"]).gather(-1, best).squeeze(-1)
            goal = following["reward"] + DISCOUNT * value * ~following["terminated"]
        error = self.network(batch["observation"]).gather(-1, batch["action"]).squeeze(-1) - goal
        self.optimizer.zero_grad()
        (batch["priority_weight"] * error.square()).mean().backward()
        self.optimizer.step()
        return error.detach().abs()


def prioritized(capacity: int) -> TensorDictPrioritizedReplayBuffer:
    storage = LazyTensorStorage(capacity)
    return TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, eps=1e-3, storage=storage)


def train(with_demonstrations: bool, steps: int, seed: int, progress: tqdm) -> list[float]:
    """Return the greedy policy's mean return after each tenth of the steps."""
    torch.manual_seed(seed)
    agent, test_env = Agent(), environment(seed + 1_000)
    replay = online = prioritized(steps)
    if with_demonstrations:
        demonstrations = prioritized(min(steps, DEMONSTRATION_STEPS))
        drives = drive(driver, DRIVER_SLIPS, seed + 2_000)
        for transition in itertools.islice(drives, demonstrations.storage.max_size):
            demonstrations.add(transition)
        replay = ReplayBufferEnsemble(
            demonstrations, online, names=["demonstrations", "online"], mix="exact", p=[0.5, 0.5]
        )

    returns = []
    experience = itertools.islice(drive(agent.act, EXPLORATION, seed), steps)
    for step, transition in enumerate(experience, start=1):
        online.add(transition)
        if step % STEPS_PER_UPDATE == 0:
            batch = replay.sample(BATCH_SIZE)
            batch["td_error"] = agent.learn(batch)
            replay.update_tensordict_priority(batch)  # Each error reaches its row in its member.
        if step % STEPS_PER_TARGET_SYNC == 0:
            agent.target.load_state_dict(agent.network.state_dict())
        if step % (steps // TESTS) == 0:
            returns.append(mean_return(agent.act, test_env))
        progress.update()

    if with_demonstrations:
        for name, stats in replay.member_stats().items():
            priorities = replay[name].sampler.priorities
            progress.write(
                f"seed {seed}, {name}: {stats['rows_sampled']} rows sampled, "
                f"priorities from {priorities.min():.2g} to {priorities.max():.2g}"
            )
    return returns


def plot(curves: dict[str, list[list[float]]], steps: int, path: str) -> None:
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    tested = np.arange(1, TESTS + 1) * (steps // TESTS)
    for name, runs in curves.items():
        (mean,) = axes.plot(tested, np.mean(runs, 0), linewidth=2.5, label=name)
        axes.plot(tested, np.transpose(runs), color=mean.get_color(), linewidth=1, alpha=0.35)
    axes.set(xlabel="environment steps", ylabel=f"mean return over {TEST_EPISODES} episodes")
    axes.set_title(f"{ENVIRONMENT}: each of {len(curves[MIXED])} seeds, and their mean")
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn MountainCar with and without demos.")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each agent")
    parser.add_argument("--steps", type=int, default=10_000, help="environment steps of each run")
    parser.add_argument("--figure", default="offline_to_online.png", help="where the plot goes")
    args = parser.parse_args()
    if args.seeds < 1 or args.steps < TESTS or args.steps % TESTS:
        parser.error(f"--seeds must be at least 1, and --steps a positive multiple of {TESTS}")

    torch.set_num_threads(1)  # The network is too small to gain from more.
    with tqdm(total=2 * args.seeds * args.steps, unit="step") as progress:
        curves = {
            name: [train(name == MIXED, args.steps, seed, progress) for seed in range(args.seeds)]
            for name in (MIXED, ALONE)
        }
    for name, runs in curves.items():
        finals = [run[-1] for run in runs]
        each = ", ".join(f"{final:.1f}" for final in finals)
        print(f"{name}: final return {statistics.fmean(finals):.1f} (by seed: {each})")
    plot(curves, args.steps, args.figure)
    print(f"Saved {args.figure}")


if __name__ == "__main__":
    main()
