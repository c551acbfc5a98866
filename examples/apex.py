"""Ape-X on CartPole: actor processes fill one prioritized buffer, and a learner trains from it.

    python examples/apex.py [--ray] [--actors 2] [--seed 0] [--steps 100000]

The buffer is in shared memory, or with --ray in two shards on Ray. Exits with 0 once the greedy
policy's mean return over 100 fresh episodes reaches 195, and with 1 if the steps run out first.
"""

import argparse
import copy
import sys
from typing import Any

import gymnasium as gym
import torch
from dqn_cartpole import (
    ENVIRONMENT,
    TARGET_RETURN,
    TEST_EPISODES,
    greedy_action,
    mean_return,
    q_network,
    report,
    td_error,
)
from tensordict import TensorDict
from torch import multiprocessing, nn
from tqdm import tqdm

from tensorreplay import LazyTensorStorage, ShardedReplayBuffer, TensorDictPrioritizedReplayBuffer

CAPACITY = 100_000
SHARDS = 2
STEPS_PER_ROUND = 100
UPDATES_PER_ROUND = 50
WARMUP_ROUNDS = 10
ROUNDS_PER_CHECK = 5


def make_buffer(on_ray: bool) -> Any:
    settings = {"alpha": 0.6, "beta": 0.4, "batch_size": 128}
    if on_ray:
        return ShardedReplayBuffer(
            SHARDS,
            replay_buffer_cls=TensorDictPrioritizedReplayBuffer,
            storage=LazyTensorStorage(CAPACITY // SHARDS),
            prefetch=2,
            **settings,
        )
    storage = LazyTensorStorage(CAPACITY)
    return TensorDictPrioritizedReplayBuffer(storage=storage, shared=True, **settings)


def act(buffer: Any, published: nn.Module, learner: Any, epsilon: float, seed: int) -> None:
    """Take as many steps as the learner asks for, with its latest weights, until it asks for 0."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    network, env = q_network(), gym.make(ENVIRONMENT)
    observation = torch.tensor(env.reset(seed=seed)[0])
    while count := learner.recv():
        network.load_state_dict(published.state_dict())
        steps = []
        for _ in range(count):
            explores = torch.rand(()) < epsilon
            action = int(torch.randint(2, ())) if explores else greedy_action(network, observation)
            following, reward, terminated, truncated, _ = env.step(action)
            outcome = {"observation": following, "reward": float(reward), "terminated": terminated}
            steps.append(TensorDict(observation=observation, action=action, next=outcome))
            observation = torch.tensor(env.reset()[0] if terminated or truncated else following)
        batch = TensorDict.stack(steps)
        with torch.no_grad():  # New rows come with their own priorities.
            batch["td_error"] = td_error(network, network, batch).abs()
        buffer.extend(batch)
        learner.send(count)


def learn(buffer: Any, published: nn.Module, actors: list[Any], steps: int, seed: int) -> float:
    """Return the final mean return. In each round the actors write while the learner trains."""
    online, target = copy.deepcopy(published), copy.deepcopy(published)
    optimizer = torch.optim.Adam(online.parameters(), lr=1e-3, fused=True)
    test_env = gym.make(ENVIRONMENT)
    test_env.reset(seed=seed)
    share = max(1, STEPS_PER_ROUND // len(actors))
    rounds = -(-steps // (share * len(actors)))
    with tqdm(total=rounds * share * len(actors), unit="step") as progress:
        for number in range(1, rounds + 1):
            for actor in actors:
                actor.send(share)
            for _ in range(UPDATES_PER_ROUND if number > WARMUP_ROUNDS else 0):
                batch = buffer.sample()
                error = td_error(online, target, batch)
                optimizer.zero_grad()
                (batch["priority_weight"] * error.square()).mean().backward()
                optimizer.step()
                buffer.update_tensordict_priority(batch.set("td_error", error.detach().abs()))
            progress.update(sum(actor.recv() for actor in actors))
            published.load_state_dict(online.state_dict())
            target.load_state_dict(online.state_dict())

            if number > WARMUP_ROUNDS and number % ROUNDS_PER_CHECK == 0:
                # A cheap estimate decides whether the full test is worth running.
                score = mean_return(online, test_env, episodes=5)
                progress.set_postfix({"return": score}, refresh=False)
                if score >= TARGET_RETURN:
                    score = mean_return(online, test_env, TEST_EPISODES)
                    if score >= TARGET_RETURN:
                        return score
    return mean_return(online, test_env, TEST_EPISODES)


def train(on_ray: bool, actors: int, steps: int, seed: int) -> tuple[float, int]:
    """Return the final mean return, and the steps that the actors wrote."""
    torch.manual_seed(seed)
    published, buffer = q_network().share_memory(), make_buffer(on_ray)
    spawn, processes, pipes = multiprocessing.get_context("spawn"), [], []
    try:
        for number in range(actors):
            ours, theirs = spawn.Pipe()
            epsilon = 0.5 ** (1 + 2 * number / max(1, actors - 1))  # Each explores at its own rate.
            arguments = (buffer.client(), published, theirs, epsilon, seed * actors + number)
            processes.append(spawn.Process(target=act, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()  # So that we hear of it if the actor dies.
            pipes.append(ours)
        score = learn(buffer, published, pipes, steps, seed + 1_000)
        for pipe, process in zip(pipes, processes, strict=True):
            pipe.send(0)
            process.join()
        return score, buffer.write_count
    finally:
        buffer.shutdown()


def main() -> int:
    parser = argparse.ArgumentParser(description="Train Ape-X on CartPole.")
    parser.add_argument("--ray", action="store_true", help="keep the buffer in shards on Ray")
    parser.add_argument("--actors", type=int, default=2, help="how many actor processes to run")
    parser.add_argument("--seed", type=int, default=0, help="seeds the agent and the environments")
    parser.add_argument("--steps", type=int, default=100_000, help="environment steps to stop at")
    args = parser.parse_args()
    if args.steps < 1 or args.actors < 1:
        parser.error("--steps and --actors must be at least 1")

    torch.set_num_threads(1)  # The network is too small to gain from more.
    score, steps = train(args.ray, args.actors, args.steps, args.seed)
    return report(score, steps)


if __name__ == "__main__":
    sys.exit(main())
