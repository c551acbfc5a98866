"""Train a GFlowNet on HyperGrid by trajectory balance, with plain, top-k or diversity replay.

    python examples/gflownet_hypergrid.py [--replay diversity] [--full]
    python examples/gflownet_hypergrid.py --sparse [--plot modes.png]

The first form is torchgfn's experiment on an 8 x 8 grid, shortened unless --full is given.
The second compares how many modes each kind of replay finds on a sparse 8 x 8 x 8 x 8 grid.
"""

import argparse
import math
import time
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from tqdm import trange

from tensorreplay import (
    DiversityWriter,
    LazyTensorStorage,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)

SIDE = 8
BATCH_SIZE = 16
CAPACITY = 1_000
WRITERS = {
    "plain": lambda: None,
    "top-k": lambda: TensorDictMaxValueWriter("log_reward"),
    "diversity": lambda: DiversityWriter("log_reward", "final", cutoff=0),
}
PUBLISHED = "published at 1,000,000: error 2.33e-4 and 1.73e-4, log Z error 1.13e-3 and 2.06e-3"


class HyperGrid:
    """A walk starts at the origin. Action d adds 1 to coordinate d, and the last action stops.

    Cells are numbered, and a stopped walk rests in one more state, `sink`.
    """

    def __init__(self, dims: int, base_reward: float) -> None:
        self.dims, self.sink, self.horizon = dims, SIDE**dims, dims * (SIDE - 1) + 1
        self.points = np.indices((SIDE,) * dims).reshape(dims, -1).T.copy()
        offset = np.abs(self.points / (SIDE - 1) - 0.5)
        self.is_mode = np.all((offset > 0.3) & (offset < 0.4), axis=1)
        self.reward = base_reward + 0.5 * (offset > 0.25).all(1) + 2 * self.is_mode
        self.log_reward = np.log(self.reward).astype(np.float32)

        can_move = self.points < SIDE - 1
        moved = np.arange(self.sink)[:, None] + SIDE ** np.arange(dims)[::-1]
        self.successor = np.full((self.sink + 1, dims + 1), self.sink)
        self.successor[:-1, :-1] = np.where(can_move, moved, self.sink)

        points = torch.from_numpy(self.points)
        self.features = nn.functional.one_hot(points, SIDE).flatten(1).float()
        # Added to logits, these rule out steps off the grid.
        self.forward_mask = nn.functional.pad(-1e9 * (points == SIDE - 1), (0, 1))
        self.backward_mask = -1e9 * (points == 0)


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class GFlowNet(nn.Module):
    def __init__(self, grid: HyperGrid, width: int) -> None:
        super().__init__()
        self.grid = grid
        self.forward_policy = mlp(grid.dims * SIDE, width, grid.dims + 1)
        self.backward_policy = mlp(grid.dims * SIDE, width, grid.dims)
        self.log_z = nn.Parameter(torch.zeros(()))

    @torch.no_grad()
    def generate(self, random: np.random.Generator) -> TensorDict:
        """Return a batch of walks, padded with the sink. One pass gives the whole policy."""
        grid = self.grid
        chances = (self.forward_policy(grid.features) + grid.forward_mask).softmax(1)
        thresholds = np.zeros((grid.sink + 1, grid.dims), np.float32)
        thresholds[:-1] = chances.numpy()[:, :-1].cumsum(1)
        states = np.full((grid.horizon, BATCH_SIZE), grid.sink)
        actions = np.full((grid.horizon, BATCH_SIZE), grid.dims)
        state = np.zeros(BATCH_SIZE, np.int64)
        for step, draws in enumerate(random.random((grid.horizon, BATCH_SIZE, 1))):
            states[step], actions[step] = state, (thresholds[state] <= draws).sum(1)
            state = grid.successor[state, actions[step]]
            if state.min() == grid.sink:
                break
        cell = np.where(states < grid.sink, states, 0).max(0)
        walks = {
            "states": states.T.copy(),
            "actions": actions.T.copy(),
            "cell": cell,
            "final": grid.points[cell],
            "log_reward": grid.log_reward[cell],
        }
        return TensorDict(walks, batch_size=[BATCH_SIZE])

    def loss(self, *batches: TensorDict) -> torch.Tensor:
        """Trajectory balance: Z P_F(walk) should equal R P_B(walk)."""
        grid = self.grid
        states, actions, log_reward = (
            np.concatenate([batch[key].numpy() for batch in batches])
            for key in ("states", "actions", "log_reward")
        )
        walk, step = (states < grid.sink).nonzero()
        cells, place = np.unique(states[walk, step], return_inverse=True)
        # How often each walk took each action out of, and into, each visited cell.
        left = np.zeros((len(states), len(cells), grid.dims + 1), np.float32)
        entered = np.zeros((len(states), len(cells), grid.dims), np.float32)
        left[walk, place, actions[walk, step]] = 1
        walk, step, place = (each[step > 0] for each in (walk, step, place))
        entered[walk, place, actions[walk, step - 1]] = 1

        cells = torch.from_numpy(cells)
        features = grid.features[cells]
        forward = (self.forward_policy(features) + grid.forward_mask[cells]).log_softmax(1)
        backward = (self.backward_policy(features) + grid.backward_mask[cells]).log_softmax(1)
        log_forward = torch.from_numpy(left).flatten(1) @ forward.flatten()
        log_backward = torch.from_numpy(entered).flatten(1) @ backward.flatten()
        gap = self.log_z + log_forward - log_backward - torch.from_numpy(log_reward)
        return gap.square().mean()


class Run(NamedTuple):
    cells: np.ndarray
    """Where each generated walk ended, in order."""
    log_z: np.ndarray
    """The estimate after each update."""


def train(grid: HyperGrid, replay: str, trajectories: int, width: int, seed: int) -> Run:
    torch.manual_seed(seed)
    random, model = np.random.default_rng(seed), GFlowNet(grid, width)
    policies = [*model.forward_policy.parameters(), *model.backward_policy.parameters()]
    groups = [{"params": policies, "lr": 1e-3}, {"params": [model.log_z], "lr": 0.1}]
    optimizer = torch.optim.Adam(groups, fused=True)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(CAPACITY), writer=WRITERS[replay](), batch_size=BATCH_SIZE
    )
    cells = np.empty((math.ceil(trajectories / BATCH_SIZE), BATCH_SIZE), np.int64)
    log_z = np.empty(len(cells))
    for step in trange(len(cells), desc=replay, leave=False, mininterval=1):
        fresh = model.generate(random)
        cells[step] = fresh["cell"].numpy()
        buffer.extend(fresh)
        loss = model.loss(fresh, buffer.sample())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log_z[step] = model.log_z.item()
    return Run(cells.reshape(-1), log_z)


def last_fifth(values: np.ndarray) -> np.ndarray:
    return values[-max(1, len(values) // 5) :]


def error(grid: HyperGrid, run: Run) -> float:
    """The mean absolute error per cell between the last fifth of the walks and R / Z."""
    last = last_fifth(run.cells)
    seen = np.bincount(last, minlength=grid.sink) / len(last)
    return float(np.abs(seen - grid.reward / grid.reward.sum()).mean())


def modes_found(grid: HyperGrid, run: Run) -> np.ndarray:
    """How many modes had been reached after each walk."""
    cells, first = np.unique(run.cells, return_index=True)
    return np.bincount(first[grid.is_mode[cells]], minlength=len(run.cells)).cumsum()


def published_experiment(replay: str, trajectories: int, seed: int) -> None:
    grid = HyperGrid(dims=2, base_reward=0.1)
    run, log_z = train(grid, replay, trajectories, 256, seed), math.log(grid.reward.sum())
    final, mean = run.log_z[-1], last_fifth(run.log_z).mean()
    print(f"{replay} replay, {len(run.cells):,} trajectories: error {error(grid, run):.2e}")
    print(f"log Z {final:.4f} (true {log_z:.4f}, error {abs(final - log_z):.2e})")
    print(f"mean log Z of the last fifth {mean:.4f} (error {abs(mean - log_z):.2e})")
    print(PUBLISHED)


def sparse_comparison(trajectories: int, seeds: range, plot: str | None) -> None:
    grid, curves = HyperGrid(dims=4, base_reward=1e-3), {}
    modes = int(grid.is_mode.sum())
    for replay in WRITERS:
        runs = [train(grid, replay, trajectories, 64, seed) for seed in seeds]
        curves[replay] = found = np.stack([modes_found(grid, run) for run in runs])
        needed = [int(each.argmax()) + 1 if each[-1] == modes else None for each in found]
        errors = ", ".join(f"{error(grid, run):.2e}" for run in runs)
        print(
            f"{replay}: {found[:, -1].tolist()} of {modes} modes, all by {needed}; error {errors}"
        )
    if plot is not None:
        draw(curves, plot)


def draw(curves: dict[str, np.ndarray], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for number, (replay, found) in enumerate(curves.items()):
        axes.plot(found.T, color=f"C{number}", alpha=0.3, linewidth=0.8)
        axes.plot(found.mean(0), color=f"C{number}", linewidth=2, label=replay)
    axes.set(xlabel="trajectories generated", ylabel="modes found")
    axes.legend(title="replay (mean and each seed)", loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a GFlowNet on HyperGrid with replay.")
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--replay", choices=WRITERS, default="diversity", help="the kind of buffer")
    task.add_argument("--sparse", action="store_true", help="compare all kinds, on a sparse grid")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--trajectories", type=int, default=24_000, help="how many to generate")
    length.add_argument("--full", action="store_true", help="generate the published 1,000,000")
    parser.add_argument("--seed", type=int, default=0, help="--sparse also runs the next two")
    parser.add_argument("--plot", metavar="PATH", help="with --sparse, where to draw the curves")
    args = parser.parse_args()
    if args.trajectories < 1:
        parser.error("--trajectories must be at least 1")
    if args.plot and not args.sparse:
        parser.error("--plot needs --sparse")

    torch.set_num_threads(1)  # The networks are too small to gain from more.
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay into slow denormals.
    trajectories, start = 1_000_000 if args.full else args.trajectories, time.process_time()
    if args.sparse:
        sparse_comparison(trajectories, range(args.seed, args.seed + 3), args.plot)
    else:
        published_experiment(args.replay, trajectories, args.seed)
    print(f"{time.process_time() - start:.0f} s of CPU time")


if __name__ == "__main__":
    main()
