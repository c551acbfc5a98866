"""Measure what a sharded, prioritized buffer costs its client and each shard, and scale that up.

    python -m benchmarks.shard_costs [--shards 1 2 4] [--calls 1000] [--write]

The figures are processor time, of all threads, as all shards here share one machine's cores.
With --write they replace those in docs/results.md.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

import tensorreplay
from benchmarks.harness.machine import machine
from benchmarks.harness.page import fill
from benchmarks.harness.tables import duration, number, table
from benchmarks.usual import ALPHA, BATCH_SIZE, BETA, batch_pool, filled
from benchmarks.workloads.remote import LOCAL_RAY, ROWS_PER_WRITE
from tensorreplay.remote import runtime

PAGE = Path(__file__).resolve().parents[1] / "docs" / "results.md"
SHARD_ROWS = 250_000
ESTIMATED_SHARDS = 64
SAMPLE, UPDATE = "`sample`, `prefetch=2`", "`update_tensordict_priority`"
EXTEND = f"`extend` by {ROWS_PER_WRITE} steps"


class Cost(NamedTuple):
    """A call's seconds in the client, and in all shards together."""

    client: float
    shards: float


class Measured(NamedTuple):
    costs: dict[str, Cost]
    save_seconds: float
    shard_bytes: float


def cost(call: Callable[[], object], calls: int, shards: list[psutil.Process]) -> Cost:
    def in_shards() -> float:
        return sum(sum(shard.cpu_times()[:2]) for shard in shards)

    for _ in range(calls // 10):
        call()
    client, served = time.process_time(), in_shards()
    for _ in range(calls):
        call()
    return Cost((time.process_time() - client) / calls, (in_shards() - served) / calls)


def measure(count: int, calls: int) -> Measured:
    earlier = set(psutil.Process().children(recursive=True))
    with tensorreplay.ShardedReplayBuffer(
        count,
        replay_buffer_cls=tensorreplay.TensorDictPrioritizedReplayBuffer,
        alpha=ALPHA,
        beta=BETA,
        storage=tensorreplay.LazyTensorStorage(SHARD_ROWS),
        batch_size=BATCH_SIZE,
        prefetch=2,
    ) as buffer:
        started = set(psutil.Process().children(recursive=True)) - earlier
        shards = [each for each in started if "ray::Shard" in " ".join(each.cmdline())]
        assert len(shards) == count
        filled(buffer, SHARD_ROWS * count)
        pool = batch_pool(ROWS_PER_WRITE)
        sample = buffer.sample().set("td_error", torch.rand(BATCH_SIZE))
        work = {
            SAMPLE: buffer.sample,
            "`sample`, no prefetch": lambda: buffer.sample(BATCH_SIZE - 1),
            UPDATE: lambda: buffer.update_tensordict_priority(sample),
            EXTEND: lambda: buffer.extend(next(pool)),
        }
        costs = {name: cost(call, calls, shards) for name, call in work.items()}
        memory = statistics.fmean(shard.memory_full_info().uss for shard in shards)
        with tempfile.TemporaryDirectory() as folder:
            save = cost(lambda: buffer.dumps(folder), 1, shards)
    return Measured(costs, save.shards / count, memory)


def costs_text(found: dict[int, Measured]) -> str:
    header = ["Call: client / all shards", *(f"{count} shard(s)" for count in found)]
    rows = [
        [name, *(" / ".join(map(duration, each.costs[name])) for each in found.values())]
        for name in next(iter(found.values())).costs
    ]
    rows.append(["A full save, per shard", *(duration(m.save_seconds) for m in found.values())])
    memory = (f"{number(each.shard_bytes / 2**20)} MiB" for each in found.values())
    rows.append(["Own memory, per shard", *memory])
    about = machine()
    return (
        f"{table(header, rows, 1)}\n\nMeasured on {about['Cores']} cores of {about['Processor']}, "
        f"with Python {about['Python']}, torch {about['torch']} and Ray {about['ray']}."
    )


def estimates_text(found: dict[int, Measured]) -> str:
    counts, shards = list(found), ESTIMATED_SHARDS
    steps = [each.costs[SAMPLE].client + each.costs[UPDATE].client for each in found.values()]
    slope, base = statistics.linear_regression(counts, steps)
    most = found[max(counts)]
    served = (most.costs[SAMPLE].shards + most.costs[UPDATE].shards) / max(counts)
    write = most.costs[EXTEND]
    rows = [
        (
            "Steps a second of one learner",
            f"1 / ({duration(base)} + {shards} x {duration(slope)})",
            1 / (base + shards * slope),
        ),
        ("Steps a second of all learners", f"1 / {duration(served)}", 1 / served),
        (
            "Rows a second from one writer",
            f"{ROWS_PER_WRITE} / ({duration(write.client)} + {duration(write.shards)})",
            ROWS_PER_WRITE / sum(write),
        ),
        (
            "Rows a second from all writers",
            f"{shards} x {ROWS_PER_WRITE} / {duration(write.shards)}",
            shards * ROWS_PER_WRITE / write.shards,
        ),
    ]
    cells = [[name, how, f"{float(f'{value:.2g}'):,.0f}"] for name, how, value in rows]
    return table([f"Limit at {shards} shards", "From the costs", "Estimate"], cells, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the costs of a sharded buffer.")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--calls", type=int, default=1000, help="how often to make each call")
    parser.add_argument("--write", action="store_true", help="update docs/results.md")
    args = parser.parse_args()
    if len(set(args.shards)) < 2 or min(args.shards) < 1 or args.calls < 100:
        parser.error("an estimate needs two or more numbers of shards, and at least 100 calls")
    torch.set_num_threads(1)
    runtime.acquire(LOCAL_RAY)
    try:
        found = {count: measure(count, args.calls) for count in sorted(set(args.shards))}
    finally:
        runtime.release()
    sections = {"costs": costs_text(found), "estimates": estimates_text(found)}
    print(*sections.values(), sep="\n\n")
    if args.write:
        PAGE.write_text(fill(PAGE.read_text(encoding="utf-8"), sections), encoding="utf-8")


if __name__ == "__main__":
    main()
