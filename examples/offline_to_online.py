"""Learn MountainCar from half demonstrations and half experience, and from experience alone.

    python examples/offline_to_online.py [--seeds 3] [--steps 10000] [--figure returns.png]

The car is only rewarded for reaching the flag, which random exploration almost never does. Both
agents are the same double DQN with prioritized replay and n-step returns. One of them takes half of
every batch from the drives of a clumsy scripted driver, which are mapped from disk, less those that
never arrive. A tenth of all episodes is held out. Halfway, each run is saved, dropped and resumed.
"""

import argparse
import copy
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from tqdm import tqdm

import tensorreplay as tr

ENVIRONMENT = "MountainCar-v0"
MIXED, ALONE = "50/50 with demonstrations", "online only"
DEMONSTRATIONS = 40
LOST_EVERY = 5
DRIVER_SLIPS = 0.3
EXPLORATION = 0.1
BATCH_SIZE = 128
DISCOUNT = 0.99
N_STEPS = 3
STEPS_PER_UPDATE = 2
STEPS_PER_TARGET_SYNC = 40
TESTS = 10
TEST_EPISODES = 10

Policy = Callable[[np.ndarray], int]
Log = list[dict[str, float]]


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
                done=torch.tensor(terminated or truncated),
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

    def errors(self, batch: TensorDict) -> torch.Tensor:
        following = batch["next"]
        with torch.no_grad():
            best = self.network(following["observation"]).argmax(-1, keepdim=True)
            value = self.target(following["observation"]).gather(-1, best).squeeze(-1)
            goal = following["reward"] + batch["discount"] * value  # Both come from `NStep`.
        return self.network(batch["observation"]).gather(-1, batch["action"]).squeeze(-1) - goal

    def learn(self, batch: TensorDict) -> torch.Tensor:
        """Take one gradient step, and return the size of each row's error."""
        errors = self.errors(batch)
        self.optimizer.zero_grad()
        (batch["priority_weight"] * errors.square()).mean().backward()
        self.optimizer.step()
        return errors.detach().abs()

    def save(self, path: Path) -> None:
        torch.save({name: part.state_dict() for name, part in vars(self).items()}, path)

    def load(self, path: Path) -> None:
        for name, state in torch.load(path).items():
            getattr(self, name).load_state_dict(state)


def prioritized(capacity: int) -> tr.ReplayBuffer:
    storage = tr.LazyTensorStorage(capacity)
    return tr.TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, eps=1e-3, storage=storage)


def record(folder: Path, seed: int) -> None:
    """Save the demonstrations. In some of them the driver is lost, and acts at random."""
    good, lost, steps = drive(driver, DRIVER_SLIPS, seed), drive(driver, 1.0, seed), []
    for episode in range(1, DEMONSTRATIONS + 1):
        for step in good if episode % LOST_EVERY else lost:
            steps.append(step)
            if step["next", "done"]:
                break
    dataset = prioritized(len(steps))
    dataset.extend(torch.stack(steps))
    dataset.dumps(folder)


def build_replay(dataset: Path | None, capacity: int) -> list[tr.ReplayBufferEnsemble]:
    """Return the ensembles for training and for validation, which share rows and no episode."""
    members = {"online": prioritized(capacity)}
    if dataset is not None:
        demonstrations = tr.load(dataset, mmap=True)
        tr.Episodes(demonstrations).remove(lambda episode: not episode["next", "terminated"].any())
        members = {"demonstrations": demonstrations, **members}
    replay = tr.ReplayBufferEnsemble(
        *members.values(),
        names=list(members),
        mix="exact",
        on_short="skip",  # The first online episode may be a held-out one.
        dense="strict",
        views=[tr.NStep(N_STEPS, DISCOUNT)],
        count_draws=True,
        batch_size=BATCH_SIZE,
    )
    return replay.split_episodes([0.9, 0.1], seed=0)


def demonstration_error(agent: Agent, replay: tr.ReplayBufferEnsemble) -> float:
    """Return the mean size of the errors, from a draw that leaves training as it was."""
    batch = replay.evaluation_sample(1024, p={"demonstrations": 1})
    weights = batch["priority_weight"] ** (1 / replay.sampler.beta)  # Undoes priorities in full.
    return float((agent.errors(batch).detach().abs() * weights).sum() / weights.sum())


def train(with_demonstrations: bool, steps: int, seed: int, folder: Path, progress: tqdm) -> Log:
    """Return the greedy policy's mean return and the diagnostics, after each tenth of a run."""
    torch.manual_seed(seed)
    dataset = folder / "demonstrations" if with_demonstrations else None
    if dataset is not None:
        record(dataset, seed + 2_000)
    agent, (replay, held_out) = Agent(), build_replay(dataset, steps)

    log, test_env = [], environment(seed + 1_000)
    experience = drive(lambda observation: agent.act(observation), EXPLORATION, seed)
    for step, transition in enumerate(itertools.islice(experience, steps), start=1):
        replay["online"].add(transition)  # Its episode falls to one side or the other.
        if step % STEPS_PER_UPDATE == 0 and replay.can_sample():
            batch = replay.sample()
            batch["td_error"] = agent.learn(batch)
            replay.update_tensordict_priority(batch)  # Each error reaches its row in its member.
        if step % STEPS_PER_TARGET_SYNC == 0:
            agent.target.load_state_dict(agent.network.state_dict())
        if step % (steps // TESTS) == 0:
            log.append({"return": mean_return(agent.act, test_env), **replay.diagnostics()})
            if with_demonstrations:
                log[-1]["error/training"] = demonstration_error(agent, replay)
                log[-1]["error/held out"] = demonstration_error(agent, held_out)
        if step == steps // 2:
            agent.save(folder / "agent.pt")
            replay.dumps(folder / "replay")  # It refers to the mapped rows, and copies none.
            agent, (replay, held_out) = Agent(), build_replay(dataset, steps)
            agent.load(folder / "agent.pt")
            replay.loads(folder / "replay")
        progress.update()

    for name, member in replay.members.items() if with_demonstrations else ():
        stats, priorities = member.stats(), member.sampler.priorities[member.drawable_index()]
        removed = stats["storage_size"] - len(member) - len(held_out[name])
        spread = f"{priorities.min():.2g} to {priorities.max():.2g}" if len(member) else "- to -"
        progress.write(
            f"seed {seed}, {name}: {stats['samples_returned']} rows sampled, priorities from "
            f"{spread}; {len(member)} rows to train on, {len(held_out[name])} held out, "
            f"{removed} removed"
        )
    return log


def plot(logs: dict[str, list[Log]], steps: int, path: str) -> None:
    """Plot the returns of both agents, and what the one with demonstrations drew."""

    def of_members(key: str) -> dict[str, tuple[str, str]]:
        return {name: (MIXED, f"members/{name}/{key}") for name in ("demonstrations", "online")}

    panels = {
        f"Mean return over {TEST_EPISODES} episodes": {name: (name, "return") for name in logs},
        "Mean TD error on demonstrations": {
            side: (MIXED, f"error/{side}") for side in ("training", "held out")
        },
        "Replay ratio (rows drawn / written)": of_members("replay_ratio"),
        "Share of rows never drawn": of_members("never_drawn"),
        "Median age of drawn rows (newer rows)": of_members("age/p50"),
        "Effective sample size (rows)": of_members("effective_sample_size"),
    }
    figure, grid = plt.subplots(2, 3, figsize=(12, 6.5), sharex=True, layout="constrained")
    tested = np.arange(1, TESTS + 1) * (steps // TESTS)
    for axes, (title, lines) in zip(grid.flat, panels.items(), strict=True):
        for label, (agent, key) in lines.items():
            runs = [[entry.get(key, np.nan) for entry in log] for log in logs[agent]]
            (mean,) = axes.plot(tested, np.mean(runs, 0), linewidth=2.5, label=label)
            axes.plot(tested, np.transpose(runs), color=mean.get_color(), linewidth=1, alpha=0.35)
        axes.axvline(steps // 2, color="gray", linestyle=":")
        axes.set_title(title)
        axes.legend()
    figure.supxlabel("environment steps (dotted: saved and resumed)")
    figure.suptitle(f"{ENVIRONMENT}: each of {len(logs[MIXED])} seeds, and their mean")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn MountainCar with and without demos.")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each agent")
    parser.add_argument("--steps", type=int, default=10_000, help="environment steps of each run")
    parser.add_argument("--figure", default="offline_to_online.png", help="where the plot goes")
    args = parser.parse_args()
    if args.seeds < 1 or args.steps < TESTS or args.steps % TESTS:
        parser.error(f"--seeds must be at least 1, and --steps a positive multiple of {TESTS}")

    torch.set_num_threads(1)  # The network is too small to gain from more.
    logs: dict[str, list[Log]] = {MIXED: [], ALONE: []}
    with tqdm(total=2 * args.seeds * args.steps, unit="step") as progress:
        for name, seed in itertools.product(logs, range(args.seeds)):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                logs[name].append(train(name == MIXED, args.steps, seed, Path(folder), progress))
    for name, runs in logs.items():
        finals = [log[-1]["return"] for log in runs]
        each = ", ".join(f"{final:.1f}" for final in finals)
        print(f"{name}: final return {statistics.fmean(finals):.1f} (by seed: {each})")
    plot(logs, args.steps, args.figure)
    print(f"Saved {args.figure}")


if __name__ == "__main__":
    main()
