"""TorchRL's SAC on Pendulum. `--library` picks where the replay buffer comes from.

The collector, the networks and the loss are TorchRL's in both cases. The output is a Markdown
table of the return after training, the training time, and how much of that the buffer took.

    python examples/torchrl_sac.py --library tensorreplay torchrl --seeds 0 1 2
"""

import argparse
import contextlib
import importlib
import logging
import time

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

LIBRARIES = {"tensorreplay": "tensorreplay", "torchrl": "torchrl.data"}
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
BATCH, FRAMES_PER_BATCH, UPDATES_PER_BATCH, EPISODE = 256, 50, 25, 200


def make_buffer(library, capacity, prioritized):
    replay = importlib.import_module(LIBRARIES[library])  # The only line that differs.
    storage = replay.LazyTensorStorage(capacity)
    if prioritized:
        return replay.TensorDictPrioritizedReplayBuffer(
            alpha=0.6, beta=0.4, storage=storage, batch_size=BATCH
        )
    return replay.TensorDictReplayBuffer(storage=storage, batch_size=BATCH)


def make_agent(env):
    def network(inputs, outputs):
        return MLP(inputs, outputs, num_cells=[64, 64], activation_class=nn.ReLU)

    space = env.action_spec.space
    actor = ProbabilisticActor(
        TensorDictModule(
            nn.Sequential(network(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"]
        ),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": space.low, "high": space.high},
    )
    loss = SACLoss(actor, ValueOperator(network(4, 1), ["observation", "action"]), alpha_init=0.2)
    loss.make_value_estimator(gamma=0.98)
    return actor, loss


class Stopwatch:
    """Adds up the time of the blocks that it is run around."""

    def __init__(self, clock):
        self.clock, self.seconds = clock, 0.0

    @contextlib.contextmanager
    def running(self):
        start = self.clock()
        yield
        self.seconds += self.clock() - start


def evaluate(actor, episodes):
    env = GymEnv("Pendulum-v1")
    env.set_seed(1000)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        returns = [env.rollout(EPISODE, actor)["next", "reward"].sum() for _ in range(episodes)]
    return float(torch.stack(returns).mean())


def train(library, seed, options):
    torch.manual_seed(seed)
    env = GymEnv("Pendulum-v1")
    env.set_seed(seed)
    actor, loss = make_agent(env)
    target = SoftUpdate(loss, tau=0.02)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3, fused=True)
    collector = Collector(
        env,
        actor,
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=options.frames,
        init_random_frames=options.random_frames,
        auto_register_policy_transforms=False,
    )
    rb = make_buffer(library, options.frames, options.prioritized)

    whole, in_buffer = Stopwatch(CLOCKS[options.clock]), Stopwatch(CLOCKS[options.clock])
    with whole.running():
        for data in collector:
            with in_buffer.running():
                rb.extend(data)
            if len(rb) < options.random_frames:
                continue
            for _ in range(UPDATES_PER_BATCH):
                with in_buffer.running():
                    sample = rb.sample()
                losses = loss(sample)
                optimizer.zero_grad()
                (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
                optimizer.step()
                target.step()
                if options.prioritized:
                    with in_buffer.running():
                        rb.update_tensordict_priority(sample)
    collector.shutdown()
    return evaluate(actor, options.episodes), whole.seconds, in_buffer.seconds


def report(library, seed, score, whole, in_buffer):
    times = f"{whole:.1f} | {in_buffer:.2f} | {in_buffer / whole:.1%}"
    print(f"| {library} | {seed} | {score:.0f} | {times} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Train TorchRL's SAC on Pendulum.")
    parser.add_argument("--library", nargs="+", choices=LIBRARIES, default=["tensorreplay"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--frames", type=int, default=8000)
    parser.add_argument("--random-frames", type=int, default=1000)
    parser.add_argument("--episodes", type=int, default=10, help="to evaluate on")
    parser.add_argument("--prioritized", action="store_true")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.WARNING)  # Its notices would break the table.

    print(f"| Library | Seed | Return | Time, {options.clock} s | In the buffer, s | Share |")
    print("|---|---|---|---|---|---|")
    results = {library: [] for library in options.library}
    for seed in options.seeds:
        for library, runs in results.items():
            runs.append(train(library, seed, options))
            report(library, seed, *runs[-1])
    if len(options.seeds) > 1:
        for library, runs in results.items():
            report(library, "mean", *torch.tensor(runs).mean(0).tolist())


if __name__ == "__main__":
    main()
