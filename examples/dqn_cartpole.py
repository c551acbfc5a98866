"""Train a double DQN on CartPole from a prioritized replay buffer.

    python examples/dqn_cartpole.py [--seed 0] [--steps 60000]

Exits with 0 once the greedy policy's mean return over 100 fresh episodes reaches 195,
and with 1 if the step budget runs out first.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Iterator

import gymnasium as gym
import torch
from tensordict import TensorDict
from torch import nn
from tqdm import tqdm

from tensorreplay import LazyTensorStorage, LinearScheduler, TensorDictPrioritizedReplayBuffer
from tensorreplay.integrations.gymnasium import record

ENVIRONMENT = "CartPole-v1"
TARGET_RETURN = 195
TEST_EPISODES = 100
DISCOUNT = 0.99
WARMUP_STEPS = 1_000
EXPLORATION_STEPS = 8_000
STEPS_PER_UPDATE = 2
STEPS_PER_TARGET_SYNC = 200
STEPS_PER_CHECK = 500


def q_network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )


@torch.no_grad()
def greedy_action(network: nn.Module, observation: torch.Tensor) -> int:
    return int(network(observation).argmax())


def explore(network: nn.Module, env: gym.Env, steps: int, seed: int) -> Iterator[int]:
    """Follow an epsilon-greedy policy, and yield the number of steps after each."""
    env.action_space.seed(seed)
    observation, _ = env.reset(seed=seed)
    for step in range(steps):
        epsilon = max(0.05, 1 - step / EXPLORATION_STEPS)
        if torch.rand(()) < epsilon:
            action = int(env.action_space.sample())
        else:
            action = greedy_action(network, torch.tensor(observation))
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            observation, _ = env.reset()
        yield step + 1


def td_error(online: nn.Module, target: nn.Module, batch: TensorDict) -> torch.Tensor:
    """The double DQN error: the online network picks the next action, the target values it."""
    following = batch["next"]
    with torch.no_grad():
        best = online(following["observation"]).argmax(-1, keepdim=True)
        value = target(following["observation"]).gather(-1, best)
        goal = following["reward"] + DISCOUNT * value * ~following["terminated"]
    return (online(batch["observation"]).gather(-1, batch["action"][:, None]) - goal).squeeze(-1)


def mean_return(network: nn.Module, env: gym.Env, episodes: int) -> float:
    returns = []
    for _ in range(episodes):
        observation, _ = env.reset()
        total, done = 0.0, False
        while not done:
            action = greedy_action(network, torch.tensor(observation))
            observation, reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            done = terminated or truncated
        returns.append(total)
    return statistics.fmean(returns)


def train(steps: int, seed: int) -> tuple[float, int]:
    """Return the final mean return over TEST_EPISODES episodes and the steps it took."""
    torch.manual_seed(seed)
    online = q_network()
    target = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), lr=1e-3, fused=True)
    test_env = gym.make(ENVIRONMENT)
    test_env.reset(seed=seed + 1)

    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=0.6, beta=0.4, storage=LazyTensorStorage(steps), batch_size=128
    )
    env = record(gym.make(ENVIRONMENT), buffer)  # Every step now lands in the buffer.
    updates = max(1, (steps - WARMUP_STEPS) // STEPS_PER_UPDATE)
    beta = LinearScheduler(buffer, "beta", final_value=1.0, num_steps=updates)

    score = 0.0
    with tqdm(total=steps, unit="step") as progress:
        for step in explore(online, env, steps, seed):
            progress.update()
            if step <= WARMUP_STEPS:
                continue

            if step % STEPS_PER_UPDATE == 0:
                batch = buffer.sample()
                error = td_error(online, target, batch)
                # The weights undo the bias of drawing surprising transitions more often.
                loss = (batch["priority_weight"] * error.square()).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                batch["td_error"] = error.detach().abs()
                buffer.update_tensordict_priority(batch)
                beta.step()
                progress.set_postfix({"return": score, "beta": buffer.sampler.beta}, refresh=False)

            if step % STEPS_PER_TARGET_SYNC == 0:
                target.load_state_dict(online.state_dict())

            if step % STEPS_PER_CHECK == 0:
                # A cheap estimate decides whether the full test is worth running.
                score = mean_return(online, test_env, episodes=5)
                if score >= TARGET_RETURN:
                    score = mean_return(online, test_env, TEST_EPISODES)
                    if score >= TARGET_RETURN:
                        return score, step
    return mean_return(online, test_env, TEST_EPISODES), steps


def report(score: float, steps: int) -> int:
    """Print the outcome, and return the exit code."""
    solved = score >= TARGET_RETURN
    print(
        f"{'Solved' if solved else 'Not solved'} after {steps} steps: "
        f"mean return {score:.1f} over {TEST_EPISODES} episodes (target {TARGET_RETURN})"
    )
    return 0 if solved else 1


def main() -> int:
    parser = argparse.ArgumentParser(description="Train a double DQN on CartPole.")
    parser.add_argument("--seed", type=int, default=0, help="seeds the agent and the environment")
    parser.add_argument("--steps", type=int, default=60_000, help="most environment steps to take")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    torch.set_num_threads(1)  # The network is too small to gain from more.
    score, steps = train(args.steps, args.seed)
    return report(score, steps)


if __name__ == "__main__":
    sys.exit(main())
