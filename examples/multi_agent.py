"""Q-learning on PettingZoo's speaker-listener task, from a multi-agent replay buffer.

    python examples/multi_agent.py [--mode independent|lockstep] [--steps 40000] [--plot PATH]

The speaker sees which landmark is the goal and can say one of 3 words. The listener hears the
word, sees the landmarks, and has 5 moves. Both are rewarded for the listener's nearness to the
goal. In independent mode each learns alone. In lockstep they learn the sum of their Q-values
(value decomposition), which needs both halves of each step.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from mpe2 import simple_speaker_listener_v4
from tensordict import TensorDict
from torch import nn
from tqdm import trange

from tensorreplay import MultiAgentReplayBuffer, PolicyReplayBuffer

POLICY_MAP = {"speaker_0": "speaker", "listener_0": "listener"}
MODES = ("independent", "lockstep")
DISCOUNT = 0.9
BATCH_SIZE = 128
LEARNING_STARTS = 1_000
STEPS_PER_UPDATE = 5
STEPS_PER_TARGET_SYNC = 250
TEST_SEED = 1_000_000

Policy = Callable[[str, np.ndarray], int]


def make_buffer(mode: str, steps: int) -> MultiAgentReplayBuffer:
    def ring() -> PolicyReplayBuffer:
        return PolicyReplayBuffer(
            steps, prioritized=True, anneal_steps=steps, learning_starts=LEARNING_STARTS
        )

    rings = ring() if mode == "lockstep" else {policy: ring() for policy in POLICY_MAP.values()}
    return MultiAgentReplayBuffer(rings, policy_map=POLICY_MAP)


def q_network(inputs: int, actions: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, actions)
    )


def td_error(online: nn.Module, target: nn.Module, steps: TensorDict) -> torch.Tensor:
    """One agent's error. Episodes only end at a time limit, so the next value always counts."""
    with torch.no_grad():
        value = target(steps["next", "observation"]).amax(-1)
    chosen = online(steps["observation"]).gather(-1, steps["action"][:, None]).squeeze(-1)
    return chosen - (steps["next", "reward"] + DISCOUNT * value)


class Learner:
    def __init__(self, env) -> None:
        self.online = nn.ModuleDict(
            {
                policy: q_network(env.observation_space(agent).shape[0], env.action_space(agent).n)
                for agent, policy in POLICY_MAP.items()
            }
        )
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=1e-3, fused=True)

    @torch.no_grad()
    def greedy(self, agent: str, observation: np.ndarray) -> int:
        return int(self.online[POLICY_MAP[agent]](torch.from_numpy(observation)).argmax())

    def update(self, buffer: MultiAgentReplayBuffer, mode: str) -> None:
        batch = buffer.sample(BATCH_SIZE)
        if mode == "lockstep":
            each = [
                td_error(self.online[policy], self.target[policy], batch[agent])
                for agent, policy in POLICY_MAP.items()
            ]
            errors = torch.stack(each).sum(0)
            loss = (batch["priority_weight"] * errors.square()).mean()
        else:
            errors = {p: td_error(self.online[p], self.target[p], batch[p]) for p in self.online}
            losses = [(batch[p, "priority_weight"] * errors[p].square()).mean() for p in errors]
            loss = torch.stack(losses).sum()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        buffer.update_priority(batch, errors)


def evaluate(policy: Policy, episodes: int) -> list[float]:
    """The listener's return in episodes that are the same for every policy."""
    env, returns = simple_speaker_listener_v4.parallel_env(), []
    for episode in range(episodes):
        observations, _ = env.reset(seed=TEST_SEED + episode)
        returns.append(0.0)
        while env.agents:
            actions = {agent: policy(agent, observations[agent]) for agent in env.agents}
            observations, rewards, *_ = env.step(actions)
            returns[-1] += rewards["listener_0"]
    return returns


def train(mode: str, steps: int, seed: int) -> tuple[Learner, MultiAgentReplayBuffer, list[float]]:
    """Return the learner, its buffer, and the return of each training episode."""
    torch.manual_seed(seed)
    random, env = np.random.default_rng(seed), simple_speaker_listener_v4.parallel_env()
    observations, _ = env.reset(seed=seed)
    learner, buffer, returns = Learner(env), make_buffer(mode, steps), [0.0]
    for step in trange(steps, desc=mode, leave=False, mininterval=1):
        epsilon = max(0.05, 1 - 2 * step / steps)
        actions = {
            agent: int(random.integers(env.action_space(agent).n))
            if random.random() < epsilon
            else learner.greedy(agent, observations[agent])
            for agent in env.agents
        }
        outcome = env.step(actions)
        buffer.add_pettingzoo(observations, actions, outcome)
        observations = outcome[0]
        returns[-1] += outcome[1]["listener_0"]
        if not env.agents:
            observations, _ = env.reset()
            returns.append(0.0)
        if step % STEPS_PER_UPDATE == 0 and buffer.can_sample(BATCH_SIZE):
            learner.update(buffer, mode)
        if step % STEPS_PER_TARGET_SYNC == 0:
            learner.target.load_state_dict(learner.online.state_dict())
    return learner, buffer, returns[:-1]


def report(name: str, returns: list[float]) -> None:
    spread = statistics.stdev(returns) / len(returns) ** 0.5
    print(f"{name}: return {statistics.fmean(returns):.1f} +- {spread:.1f}")


def draw(curves: dict[str, list[float]], baseline: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for mode, returns in curves.items():
        window = max(1, len(returns) // 16)
        means = np.convolve(returns, np.ones(window) / window, "valid")
        axes.plot(np.arange(len(means)) + window, means, label=mode)
    axes.axhline(baseline, color="grey", linestyle="--", label="random policy")
    axes.set(xlabel="training episodes", ylabel="return while exploring, moving mean")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description="Q-learning on the speaker-listener task.")
    parser.add_argument("--mode", choices=MODES, help="both, if left out")
    parser.add_argument("--steps", type=int, default=40_000, help="joint steps to train for")
    parser.add_argument("--episodes", type=int, default=200, help="test episodes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, metavar="PATH", help="where to draw the returns")
    args = parser.parse_args()
    if args.steps < 25 or args.episodes < 2:
        parser.error("--steps must be at least 25, one episode, and --episodes at least 2")

    torch.set_num_threads(1)  # The networks are too small to gain from more.
    random, env = np.random.default_rng(args.seed), simple_speaker_listener_v4.parallel_env()
    baseline = evaluate(
        lambda agent, _: int(random.integers(env.action_space(agent).n)), args.episodes
    )
    report("random", baseline)
    curves = {}
    for mode in [args.mode] if args.mode else MODES:
        learner, buffer, curves[mode] = train(mode, args.steps, args.seed)
        report(mode, evaluate(learner.greedy, args.episodes))
        for name, stats in buffer.stats().items():
            print(
                f"  {name}: {stats['added_rows']:,} rows added, {stats['sampled_rows']:,} sampled"
            )
    if args.plot is not None:
        draw(curves, statistics.fmean(baseline), args.plot)


if __name__ == "__main__":
    main()
