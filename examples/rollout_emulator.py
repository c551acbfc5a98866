"""Train an emulator of Lorenz-96 in three ways, and compare their long rollouts and their memory.

    python examples/rollout_emulator.py [--updates 4800] [--seeds 3] [--plot PATH]

One-step training always starts from the truth. Replay also takes one step per update, but from
a pool of the emulator's own predictions. Backpropagation unrolls as far as replay's cap on leads.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from tqdm import trange

from tensorreplay import LazyTensorStorage, RolloutStateBuffer

SITES = 40
FORCINGS = torch.tensor([8.0, 10.0])
"""There is one dataset for each."""
TIME_STEP = 0.1
MEAN, SPREAD = 2.5, 4.0
RUNS, RUN_LENGTH = 8, 250
EPOCHS = 24
MAX_LEAD = {0: 3, 8: 5, 16: 7}
BATCH_SIZE = 16
SLOTS = 128
HORIZON = 50
REPORTED_STEPS = (1, 10, 20, HORIZON)


def simulate(runs: int, length: int, seed: int) -> torch.Tensor:
    """Return normalised states of shape [datasets, runs, length, sites], by Runge-Kutta."""
    forcing, step, spin_up = FORCINGS.numpy()[:, None, None], TIME_STEP / 4, 100

    def slope(x: np.ndarray) -> np.ndarray:
        return (np.roll(x, -1, -1) - np.roll(x, 2, -1)) * np.roll(x, 1, -1) - x + forcing

    x, states = np.random.default_rng(seed).normal(MEAN, 1, (len(FORCINGS), runs, SITES)), []
    for _ in range(spin_up + length):
        for _ in range(4):
            a = slope(x)
            b = slope(x + step / 2 * a)
            c = slope(x + step / 2 * b)
            x = x + step / 6 * (a + 2 * b + 2 * c + slope(x + step * c))
        states.append((x - MEAN) / SPREAD)
    return torch.from_numpy(np.stack(states[spin_up:], 2)).float()


class Emulator(nn.Module):
    """One small network moves each site a step on, from its neighbours and the forcing."""

    def __init__(self, reach: int = 4, width: int = 32) -> None:
        super().__init__()
        self.neighbours = (torch.arange(SITES)[:, None] + torch.arange(-reach, reach + 1)) % SITES
        hidden = [nn.Linear(2 * reach + 2, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()]
        self.network = nn.Sequential(*hidden, nn.Linear(width, 1))

    def forward(self, state: torch.Tensor, dataset: torch.Tensor) -> torch.Tensor:
        forcing = (FORCINGS - FORCINGS.mean())[dataset, None, None].expand(-1, SITES, 1)
        return state + self.network(torch.cat([state[:, self.neighbours], forcing], -1))[..., 0]


class Training:
    """Gives one of the three losses."""

    def __init__(self, model: Emulator, runs: torch.Tensor) -> None:
        self.model, self.truth, self.max_lead = model, runs.flatten(1, 2), 1
        self.pool_bytes = 0

    def seeds(self, count: int, generator: torch.Generator | None = None) -> TensorDict:
        """Return true states, each far enough from its run's end for the longest rollout."""
        dataset, run, offset = (
            torch.randint(high, (count,), generator=generator)
            for high in (len(FORCINGS), RUNS, RUN_LENGTH - max(MAX_LEAD.values()))
        )
        start = run * RUN_LENGTH + offset
        state = self.truth[dataset, start]
        return TensorDict(state=state, dataset=dataset, start=start, batch_size=[count])

    def set_epoch(self, epoch: int) -> None:
        pass

    def loss(self) -> torch.Tensor:
        batch, errors = self.seeds(BATCH_SIZE), []
        state, dataset = batch["state"], batch["dataset"]
        for lead in range(1, self.max_lead + 1):
            state = self.model(state, dataset)
            errors.append(nn.functional.mse_loss(state, self.truth[dataset, batch["start"] + lead]))
        return torch.stack(errors).mean()


class Backpropagation(Training):
    def set_epoch(self, epoch: int) -> None:
        self.max_lead = MAX_LEAD.get(epoch, self.max_lead)


class Replay(Training):
    def __init__(self, model: Emulator, runs: torch.Tensor) -> None:
        super().__init__(model, runs)
        self.pool = RolloutStateBuffer(LazyTensorStorage(SLOTS), self.seeds, MAX_LEAD)
        self.pool.refresh()
        self.pool_bytes = self.pool.storage.nbytes

    def set_epoch(self, epoch: int) -> None:
        self.pool.set_epoch(epoch)

    def loss(self) -> torch.Tensor:
        plan = self.pool.plan(BATCH_SIZE)
        target = self.truth[plan["dataset"], plan["start"] + (plan["lead"] + 1) * plan["stride"]]
        prediction = self.model(plan["state"], plan["dataset"])
        self.pool.commit(plan, prediction)
        return nn.functional.mse_loss(prediction, target)


METHODS = {"one-step": Training, "replay": Replay, "backpropagation": Backpropagation}


class Result(NamedTuple):
    errors: np.ndarray
    """The root mean square error after each step of a rollout."""
    peak_bytes: int
    seconds: float


def peak_bytes(training: Training) -> int:
    """The most that torch has allocated at once in a forward and backward pass, plus any pool."""
    training.model.zero_grad()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        training.loss().backward()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(np.cumsum(changes).max()) + training.pool_bytes


@torch.no_grad()
def rollout_errors(model: Emulator, runs: torch.Tensor) -> np.ndarray:
    dataset = torch.arange(len(FORCINGS)).repeat_interleave(runs.shape[1])
    state, *targets = runs.flatten(0, 1).unbind(1)
    errors = []
    for target in targets:
        state = model(state, dataset)
        errors.append(SPREAD * (state - target).square().mean().sqrt().item())
    return np.array(errors)


def train(method: str, runs: torch.Tensor, tests: torch.Tensor, updates: int, seed: int) -> Result:
    torch.manual_seed(seed)
    model = Emulator()
    training = METHODS[method](model, runs)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    start = time.process_time()
    for update in trange(updates, desc=method, leave=False, mininterval=1):
        training.set_epoch(update * EPOCHS // updates)
        optimizer.zero_grad()
        training.loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    seconds = time.process_time() - start
    return Result(rollout_errors(model, tests), peak_bytes(training), seconds)


def draw(curves: dict[str, np.ndarray], unrelated: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes, steps = figure.subplots(), np.arange(1, HORIZON + 1)
    for number, (method, errors) in enumerate(curves.items()):
        axes.plot(steps, errors.T, color=f"C{number}", alpha=0.3, linewidth=0.8)
        axes.plot(steps, errors.mean(0), color=f"C{number}", linewidth=2, label=method)
    axes.axhline(unrelated, color="grey", linestyle="--", label="an unrelated true state")
    axes.set(xlabel="rollout steps", ylabel="root mean square error", ylim=(0, 1.3 * unrelated))
    axes.legend(title="training (mean and each seed)", loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a Lorenz-96 emulator in three ways.")
    parser.add_argument("--updates", type=int, default=4_800, help="for each method and seed")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs to average")
    parser.add_argument("--plot", type=Path, metavar="PATH", help="where to draw the errors")
    args = parser.parse_args()
    if args.updates < EPOCHS or args.seeds < 1:
        parser.error(f"--updates must be at least {EPOCHS}, one an epoch, and --seeds at least 1")

    torch.set_num_threads(1)  # The network is too small to gain from more.
    runs, tests = simulate(RUNS, RUN_LENGTH, seed=0), simulate(64, HORIZON + 1, seed=1)
    unrelated = SPREAD * (tests - tests.roll(1, 1)).square().mean().sqrt().item()
    print(f"errors after {REPORTED_STEPS} steps; an unrelated true state has {unrelated:.2f}")
    curves = {}
    for method in METHODS:
        results = [train(method, runs, tests, args.updates, seed) for seed in range(args.seeds)]
        errors, peaks, seconds = map(np.array, zip(*results, strict=True))
        curves[method] = errors
        shown = " ".join(f"{errors[:, step - 1].mean():.3f}" for step in REPORTED_STEPS)
        print(f"{method}: {shown}; peak {peaks.max() / 1e3:.0f} kB; {seconds.mean():.0f} s of CPU")
    if args.plot is not None:
        draw(curves, unrelated, args.plot)


if __name__ == "__main__":
    main()
