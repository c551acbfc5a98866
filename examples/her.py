"""Train a DQN to flip bits into a goal pattern, with and without hindsight.

    python examples/her.py [--bits 16] [--updates 5000] [--seeds 0 1 2]

Only the goal itself is rewarded, and random flips all but never reach it. Both agents use the
same buffer, but one has `her_ratio=0`. Exits with 0 if, for every seed, the agent with hindsight
reaches at least 90% of fresh goals and the other at most 10%.
"""

import argparse
import copy
import sys

import torch
from tensordict import TensorDict
from torch import nn
from tqdm import trange

from tensorreplay import HERReplayBuffer, LazyTensorStorage

ENVIRONMENTS = 16
TEST_GOALS = 1_000
SOLVED, FAILED = 0.9, 0.1
DISCOUNT = 0.9
EPSILON = 0.2
UPDATES_PER_TARGET_SYNC = 50


def sparse_reward(steps: TensorDict) -> torch.Tensor:
    """1 where a step arrives at its goal, else 0. The buffer calls this on relabelled steps."""
    return (steps["next", "achieved_goal"] == steps["desired_goal"]).all(-1, keepdim=True).float()


class BitFlipping:
    """Environments that step together. Each starts anew at its goal or after `bits` flips."""

    def __init__(self, count: int, bits: int) -> None:
        self.count, self.bits = count, bits
        self.state, self.goal = self.patterns(), self.patterns()
        self.time = torch.zeros(count, 1)

    def patterns(self) -> torch.Tensor:
        return torch.rand(self.count, self.bits) < 0.5

    def step(self, action: torch.Tensor) -> TensorDict:
        after = self.state ^ (action == torch.arange(self.bits))
        step = TensorDict(
            achieved_goal=self.state,
            desired_goal=self.goal,
            action=action,
            next={"achieved_goal": after},
            batch_size=[self.count],
        )
        step["next", "reward"] = reward = sparse_reward(step)
        step["next", "done"] = done = (reward > 0) | (self.time + 1 == self.bits)
        self.state = torch.where(done, self.patterns(), after)
        self.goal = torch.where(done, self.patterns(), self.goal)
        self.time = (self.time + 1) * ~done
        return step


class QNetwork(nn.Module):
    def __init__(self, bits: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU(), nn.Linear(256, bits))

    def forward(self, state: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat([state, goal], -1) - 0.5)


@torch.no_grad()
def act(network: QNetwork, envs: BitFlipping, epsilon: float) -> TensorDict:
    """Take one epsilon-greedy step in every environment."""
    greedy = network(envs.state.float(), envs.goal.float()).argmax(-1, keepdim=True)
    explores = torch.rand(envs.count, 1) < epsilon
    return envs.step(torch.where(explores, torch.randint_like(greedy, envs.bits), greedy))


def td_loss(online: QNetwork, target: QNetwork, batch: TensorDict) -> torch.Tensor:
    goal, reward = batch["desired_goal"].float(), batch["next", "reward"]
    with torch.no_grad():
        value = target(batch["next", "achieved_goal"].float(), goal).amax(-1, keepdim=True)
        # The stored flags belong to the original goal, so the reward says where this one ends.
        wanted = reward + DISCOUNT * (1 - reward) * value.clamp(0, 1)
    estimate = online(batch["achieved_goal"].float(), goal).gather(-1, batch["action"])
    return nn.functional.mse_loss(estimate, wanted)


def success_rate(network: QNetwork, bits: int) -> float:
    """The share of fresh goals that the greedy policy reaches within the time limit."""
    envs = BitFlipping(TEST_GOALS, bits)
    rewards = torch.cat([act(network, envs, 0)["next", "reward"] for _ in range(bits)], -1)
    return rewards.amax(-1).mean().item()


def train(bits: int, updates: int, her_ratio: float, seed: int) -> float:
    """Return the success rate after `updates` updates, each after one step of all environments."""
    torch.manual_seed(seed)
    envs, online = BitFlipping(ENVIRONMENTS, bits), QNetwork(bits)
    target = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), lr=2e-3, fused=True)
    buffer = HERReplayBuffer(
        sparse_reward,
        her_ratio=her_ratio,
        strategy="future",
        storage=LazyTensorStorage(50_000, ndim=2, deduplicate="achieved_goal"),
        batch_size=256,
    )
    for update in trange(updates, desc=f"seed {seed}, her_ratio {her_ratio}", leave=False):
        buffer.add(act(online, envs, EPSILON))
        optimizer.zero_grad()
        td_loss(online, target, buffer.sample()).backward()
        optimizer.step()
        if update % UPDATES_PER_TARGET_SYNC == 0:
            target.load_state_dict(online.state_dict())
    return success_rate(online, bits)


def main() -> int:
    parser = argparse.ArgumentParser(description="Flip bits, with and without hindsight.")
    parser.add_argument("--bits", type=int, default=16, help="length of the patterns")
    parser.add_argument("--updates", type=int, default=5_000, help="updates of each agent")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one run each")
    args = parser.parse_args()
    if args.bits < 1 or args.updates < 1:
        parser.error("--bits and --updates must be at least 1")

    torch.set_num_threads(1)  # The network is too small to gain from more.
    shown = True
    for seed in args.seeds:
        hindsight, plain = (train(args.bits, args.updates, ratio, seed) for ratio in (0.8, 0))
        print(
            f"seed {seed}: {hindsight:.1%} of goals with hindsight, {plain:.1%} without", flush=True
        )
        shown &= hindsight >= SOLVED and plain <= FAILED
    return 0 if shown else 1


if __name__ == "__main__":
    sys.exit(main())
