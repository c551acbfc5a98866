"""Measure what a call of a sharded, prioritized buffer costs its client and each shard.

    python -m benchmarks.shard_costs [--shards 1 2 4] [--calls 500]

The figures are processor time, of all threads, as all shards here share one machine's cores.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import psutil
import torch

import tensorreplay
from benchmarks.usual import ALPHA, BATCH_SIZE, BETA, batch_pool, filled
from benchmarks.workloads.remote import LOCAL_RAY

SHARD_ROWS = 250_000


def cost(call: Callable[[], object], calls: int, shards: list[psutil.Process]) -> str:
    """Return a call's microseconds in the client, and in all shards together."""

    def in_shards() -> float:
        return sum(sum(shard.cpu_times()[:2]) for shard in shards)

    for _ in range(calls // 10):
        call()
    client, served = time.process_time(), in_shards()
    for _ in range(calls):
        call()
    client, served = time.process_time() - client, in_shards() - served
    return f"{client / calls * 1e6:9,.0f} {served / calls * 1e6:9,.0f}"


def measure(count: int, calls: int, folder: str) -> None:
    with tensorreplay.ShardedReplayBuffer(
        count,
        replay_buffer_cls=tensorreplay.TensorDictPrioritizedReplayBuffer,
        alpha=ALPHA,
        beta=BETA,
        storage=tensorreplay.LazyTensorStorage(SHARD_ROWS),
        batch_size=BATCH_SIZE,
        prefetch=2,
        ray_init_config=LOCAL_RAY,
    ) as buffer:
        started = psutil.Process().children(recursive=True)
        shards = [each for each in started if "ray::Shard" in " ".join(each.cmdline())]
        assert len(shards) == count
        filled(buffer, SHARD_ROWS * count)
        pool, sample = batch_pool(64), buffer.sample().set("td_error", torch.rand(BATCH_SIZE))
        work = {
            "update": lambda: buffer.update_tensordict_priority(sample),
            "sample, prefetch=2": buffer.sample,
            "sample, no prefetch": lambda: buffer.sample(BATCH_SIZE + 1),
            "extend": lambda: buffer.extend(next(pool)),
        }
        for name, call in work.items():
            print(f"{count:6} {name:20} {cost(call, calls, shards)}", flush=True)
        print(f"{count:6} {'full save':20} {cost(lambda: buffer.dumps(folder), 1, shards)}")
        memory = statistics.fmean(shard.memory_full_info().uss for shard in shards)
        print(f"{count:6} {memory / 2**20:.0f} MiB of own memory a shard")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the costs of a sharded buffer.")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--calls", type=int, default=500)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"shards {'call':20} client us shards us")
    for count in args.shards:
        with tempfile.TemporaryDirectory() as folder:
            measure(count, args.calls, folder)


if __name__ == "__main__":
    main()
