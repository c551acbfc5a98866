"""Train one action-chunking policy on demonstrations from three unlike tasks.

    python examples/action_chunking.py [--seed 0] [--updates 4000] [--data FOLDER]

Scripted controllers demonstrate each task, and their episodes are stored as LeRobot folders. The
tasks differ in their keys' names, widths, scales and frame rates. One ensemble mixes them, and the
policy then plays each task, a few actions of every chunk at a time.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from lerobot_writer import write_lerobot
from mpe2 import simple_v3
from torch import nn
from tqdm import trange

import tensorreplay as tr

STATE, ACTION = ("observation", "state"), "action"
CHUNK, EXECUTED, WIDTH = 8, 3, 6
Policy = Callable[[np.ndarray], np.ndarray]
"""Takes an observation, and returns the actions to take next."""


class Reach(gym.Env):
    """PettingZoo's particle that goes to a landmark, as a Gymnasium environment."""

    def __init__(self) -> None:
        self.world = simple_v3.parallel_env(continuous_actions=True)
        self.action_space = self.world.action_space("agent_0")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        return tuple(each["agent_0"] for each in self.world.reset(seed=seed))

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        return tuple(each["agent_0"] for each in self.world.step({"agent_0": action}))


def swing_up(state: np.ndarray) -> np.ndarray:
    cos, sin, speed = state
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    return np.array([[-10 * sin - 2 * speed if cos > 0.85 else missing_energy * speed / 4]])


def climb(state: np.ndarray) -> np.ndarray:
    return np.tanh([[300 * state[1] - 0.5]])


def reach(state: np.ndarray) -> np.ndarray:
    x, y = 2 * state[2:] - 0.6 * state[:2]
    return np.array([[0, -x, x, -y, y]])


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    controller: Policy
    state_name: str
    fps: int


TASKS = {
    "swing up": Task(partial(gym.make, "Pendulum-v1"), swing_up, "observation.state", 20),
    "climb": Task(partial(gym.make, "MountainCarContinuous-v0"), climb, "observation.car", 30),
    "reach": Task(Reach, reach, "observation.environment_state", 10),
}


def play(env: gym.Env, policy: Policy, seed: int, shake: float = 0) -> tuple[Any, Any, float]:
    """Return an episode's states, actions and return. Shaken ones also show how to recover."""
    (state, _), space = env.reset(seed=seed), env.action_space
    assert isinstance(space, gym.spaces.Box)
    random, spread = np.random.default_rng(seed), shake * (space.high - space.low)
    states, actions, total = [], [], 0.0
    while True:
        for action in policy(state).clip(space.low, space.high).astype(np.float32):
            states.append(state)
            actions.append(action)
            taken = random.normal(action, spread).astype(np.float32).clip(space.low, space.high)
            state, reward, terminated, truncated, _ = env.step(taken)
            total += float(reward)
            if terminated or truncated:
                return np.array(states), np.array(actions), total


def demonstrations(folder: Path, name: str, episodes: int) -> tr.ReplayBuffer:
    task = TASKS[name]
    if not folder.exists():
        played = map(partial(play, task.make(), task.controller, shake=0.15), range(episodes))
        steps = [{task.state_name: states, ACTION: actions} for states, actions, _ in played]
        write_lerobot(folder, steps, task.fps, name)
    return tr.import_dataset(folder)


def mixture(data: Path, episodes: int) -> tr.ReplayBufferEnsemble:
    return tr.ReplayBufferEnsemble(
        *(demonstrations(data / name, name, episodes) for name in TASKS),
        names=list(TASKS),
        adapters=[tr.Adapter(rename={task.state_name: STATE}) for task in TASKS.values()],
        views=[tr.Windows({ACTION: range(CHUNK)}), tr.Normalize([STATE, ACTION])],
        pad_to={STATE: WIDTH, ACTION: WIDTH},
        mix="exact",
        batch_size=192,
    )


class Chunker(nn.Module):
    """Predicts the next actions from a normalised state and the task's number."""

    def __init__(self) -> None:
        super().__init__()
        self.state, self.task = nn.Linear(WIDTH, 256), nn.Embedding(len(TASKS), 256)
        layers = nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, CHUNK * WIDTH)
        self.head = nn.Sequential(*layers)

    def forward(self, state: torch.Tensor, task: torch.Tensor) -> torch.Tensor:
        return self.head(self.state(state) + self.task(task)).unflatten(-1, (CHUNK, WIDTH))


def train(mix: tr.ReplayBufferEnsemble, updates: int) -> Chunker:
    model = Chunker()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in trange(updates, unit="update", disable=None):
        batch = mix.sample()
        errors = (model(batch[STATE], batch["index", "buffer_ids"]) - batch[ACTION]).abs()
        real = batch["present", ACTION] & ~batch["action_is_pad"][..., None]
        optimizer.zero_grad()
        ((errors * real).sum() / real.sum()).backward()
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def act(model: Chunker, mix: tr.ReplayBufferEnsemble, name: str, state: np.ndarray) -> np.ndarray:
    task = torch.tensor(list(TASKS).index(name))
    chunk = model(mix.normalize(STATE, torch.from_numpy(state), name), task)
    return mix.invert(ACTION, chunk[:EXECUTED], name).numpy()


def main(arguments: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description="Train one chunking policy on three tasks.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=4000)
    parser.add_argument("--episodes", type=int, default=100, help="demonstrations of each task")
    parser.add_argument("--trials", type=int, default=30, help="episodes played of each task")
    parser.add_argument("--data", type=Path, help="keep the LeRobot folders here, and reuse them")
    options = parser.parse_args(arguments)
    torch.manual_seed(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        mix = mixture(options.data or Path(scratch), options.episodes)
    model, returns = train(mix, options.updates), {}
    seeds = range(1_000_000, 1_000_000 + options.trials)  # No demonstration starts from these.
    print(f"{'Mean return':12}{'untrained':>11}{'trained':>11}{'controller':>11}")
    for name, task in TASKS.items():
        learned = (partial(act, each, mix, name) for each in (Chunker(), model))
        env, policies = task.make(), (*learned, task.controller)
        returns[name] = [np.mean([play(env, p, seed)[2] for seed in seeds]) for p in policies]
        print(f"{name:12}" + "".join(f"{value:11.1f}" for value in returns[name]))
    return returns


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
