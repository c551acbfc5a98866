"""Train an emulator of a coarsely seen flame front in four ways, and compare their long rollouts.

    python examples/rollout_emulator.py [--updates 4800] [--seeds 3] [--sites 64] [--plot PATH]

The emulator sees some of the points of the Kuramoto-Sivashinsky equation. One-step training starts
from the truth, with or without noise. Replay also takes one step per update, but from a pool of the
emulator's own predictions. Backpropagation unrolls as far as replay's cap on leads.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from tqdm import trange

from tensorreplay import LazyTensorStorage, RolloutStateBuffer

WIDTH, POINTS = 64, 128
"""The ring's length, and the points that are simulated on it."""
RUNS, RUN_LENGTH = 16, 1_000
EPOCHS = 24
MAX_LEAD = {0: 3, 8: 5, 16: 7}
BATCH_SIZE = 16
SLOTS = 128
NOISE = {64: 0.03, 32: 0.1}
"""By the number of sites that the emulator sees: the least that was stable in pilot runs."""


def simulate(runs: int, length: int, sites: int, seed: int) -> torch.Tensor:
    """Return states of shape [runs, length, sites], one unit of time apart.

    In Fourier space the linear terms are exact, and Runge-Kutta integrates the other.
    """
    k, step, spin_up = 2 * np.pi * np.fft.rfftfreq(POINTS, WIDTH / POINTS), 1 / 4, 200
    half = np.exp(step / 2 * (k**2 - k**4))

    def slope(v: np.ndarray) -> np.ndarray:
        return -0.5j * k * np.fft.rfft(np.fft.irfft(v) ** 2)

    v, states = np.fft.rfft(np.random.default_rng(seed).normal(size=(runs, POINTS))), []
    v[:, 0] = 0  # The equation conserves the mean.
    for _ in range(spin_up + length):
        for _ in range(4):
            a = slope(v)
            b = slope(half * (v + step / 2 * a))
            c = slope(half * v + step / 2 * b)
            d = slope(half**2 * v + step * half * c)
            v = half**2 * v + step / 6 * (half**2 * a + 2 * half * (b + c) + d)
        states.append(np.fft.irfft(v)[:, :: POINTS // sites])
    return torch.from_numpy(np.stack(states[spin_up:], 1)).float()


class Emulator(nn.Module):
    """A convolution: one small network moves each site a step on, from its neighbours."""

    def __init__(self, sites: int, reach: int = 4, width: int = 32) -> None:
        super().__init__()
        self.neighbours = (torch.arange(sites)[:, None] + torch.arange(-reach, reach + 1)) % sites
        hidden = [nn.Linear(2 * reach + 1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()]
        self.network = nn.Sequential(*hidden, nn.Linear(width, 1))

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        return state + self.network(state[:, self.neighbours])[..., 0]


class Training:
    """Gives the loss of one step from the truth. Its subclasses give the other three."""

    noise, max_lead, pool_bytes = 0.0, 1, 0

    def __init__(self, model: Emulator, runs: torch.Tensor) -> None:
        self.model, self.truth = model, runs.flatten(0, 1)

    def seeds(self, count: int, generator: torch.Generator | None = None) -> TensorDict:
        """Return true states, each far enough from its run's end for the longest rollout."""
        run = torch.randint(RUNS, (count,), generator=generator)
        offset = torch.randint(RUN_LENGTH - max(MAX_LEAD.values()), (count,), generator=generator)
        start = run * RUN_LENGTH + offset
        return TensorDict(state=self.truth[start], start=start, batch_size=[count])

    def set_epoch(self, epoch: int) -> None:
        pass

    def loss(self) -> torch.Tensor:
        batch, errors = self.seeds(BATCH_SIZE), []
        state = batch["state"] + self.noise * torch.randn_like(batch["state"])
        for lead in range(1, self.max_lead + 1):
            state = self.model(state)
            errors.append(nn.functional.mse_loss(state, self.truth[batch["start"] + lead]))
        return torch.stack(errors).mean()


class Noisy(Training):
    def __init__(self, model: Emulator, runs: torch.Tensor) -> None:
        super().__init__(model, runs)
        self.noise = NOISE[runs.shape[-1]]


class Unrolled(Training):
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
        target = self.truth[plan["start"] + (plan["lead"] + 1) * plan["stride"]]
        prediction = self.model(plan["state"])
        self.pool.commit(plan, prediction)
        return nn.functional.mse_loss(prediction, target)


METHODS = {"one-step": Training, "noise": Noisy, "replay": Replay, "backpropagation": Unrolled}


def train(method: str, runs: torch.Tensor, updates: int, seed: int) -> Training:
    torch.manual_seed(seed)
    model = Emulator(runs.shape[-1])
    training = METHODS[method](model, runs)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for update in trange(updates, desc=method, leave=False, mininterval=1):
        training.set_epoch(update * EPOCHS // updates)
        optimizer.zero_grad()
        training.loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return training


def peak_bytes(training: Training) -> int:
    """The most that torch has allocated at once in a forward and backward pass, plus any pool."""
    training.model.zero_grad()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        training.loss().backward()
    recorded: Any = profile  # The profiler's stubs lack an event's size.
    events = [event for event in recorded.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(np.cumsum(changes).max()) + training.pool_bytes


def climate_error(states: torch.Tensor, truth: torch.Tensor) -> float:
    """The relative distance between two amplitude spectra, or NaN if there are no states."""
    if not len(states):
        return float("nan")
    ours, true = (torch.fft.rfft(x).abs().square().mean((0, 1)).sqrt() for x in (states, truth))
    return ((ours - true).norm() / true.norm()).item()


@torch.no_grad()
def evaluate(model: Emulator, tests: torch.Tensor, horizon: int) -> tuple[np.ndarray, str]:
    """Return the share of rollouts still within twice the truth's range by step, and a summary."""
    states = [tests[:, 0]]
    for _ in range(horizon):
        states.append(model(states[-1]))
    rollouts = torch.stack(states, 1)
    stable = (rollouts.abs() < 2 * tests.abs().max()).all(2).cummin(1).values
    shares = stable.float().mean(0).numpy()
    first, tenth = ((rollouts[:, at] - tests[:, at]).square().mean().sqrt() for at in (1, 10))
    climate = climate_error(rollouts[stable[:, -1], horizon // 2 :], tests)
    return shares, f"errors {first:.4f} {tenth:.3f}; {shares[-1]:.0%} stable; climate {climate:.2f}"


def draw(curves: dict[str, list[np.ndarray]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.4), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True)
    for axes, (method, shares) in zip(panels, curves.items(), strict=True):
        axes.plot(100 * np.transpose(shares), color="C0", alpha=0.6)
        axes.set(title=method, xlabel="rollout steps", ylim=(-3, 103))
    panels[0].set_ylabel("% stable, for each seed")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a Kuramoto-Sivashinsky emulator four ways.")
    parser.add_argument("--updates", type=int, default=4_800, help="for each method and seed")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs of each method")
    parser.add_argument("--sites", type=int, default=64, choices=NOISE, help="the points it sees")
    parser.add_argument("--horizon", type=int, default=1_000, help="the steps of a test rollout")
    parser.add_argument("--plot", type=Path, metavar="PATH", help="where to draw the stable shares")
    args = parser.parse_args()
    if args.updates < EPOCHS or args.seeds < 1 or args.horizon < 10:
        parser.error(f"--updates must be at least {EPOCHS}, --seeds 1 and --horizon 10")

    torch.set_num_threads(1)  # The network is too small to gain from more.
    runs = simulate(RUNS, RUN_LENGTH, args.sites, seed=0)
    tests = simulate(64, 200, args.sites, seed=2)
    unrelated = (tests - tests.roll(1, 0)).square().mean().sqrt()
    print(f"errors are after 1 and 10 steps; an unrelated true state has {unrelated:.2f}")
    print(f"the training data have a climate error of {climate_error(runs, tests):.2f}")
    curves: dict[str, list[np.ndarray]] = {method: [] for method in METHODS}
    for method in METHODS:
        for seed in range(args.seeds):
            training = train(method, runs, args.updates, seed)
            shares, summary = evaluate(training.model, tests, args.horizon)
            curves[method].append(shares)
            print(f"{method}, seed {seed}: {summary}; peak {peak_bytes(training) / 1e3:.0f} kB")
    if args.plot is not None:
        draw(curves, args.plot)


if __name__ == "__main__":
    main()
