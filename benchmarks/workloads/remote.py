"""Two writer processes and a sampling learner, around one buffer in a Ray actor."""

import weakref
from types import ModuleType
from typing import Any

import torch

from benchmarks.harness.rows import Call, Size, beside_torchrl
from benchmarks.usual import BATCH_SIZE, batch_pool, filled
from tensorreplay.remote import runtime

LOCAL_RAY = {
    "address": "local",
    "num_cpus": 0,
    "object_store_memory": 200 * 2**20,
    "log_to_driver": False,
}
WRITERS = 2
CALLS_PER_ROUND = 32
ROWS_PER_WRITE = 64


class Writer:
    def __init__(self, client: Any) -> None:
        torch.set_num_threads(1)
        self.client, self.pool = client, batch_pool(ROWS_PER_WRITE)

    def write(self, calls: int) -> None:
        for _ in range(calls):
            self.client.extend(next(self.pool))


def two_writers_on_ray(lib: ModuleType, size: Size) -> Call:
    """In a round, each writer extends by 64 steps 32 times while the learner takes 32 samples."""
    runtime.acquire(LOCAL_RAY)  # Neither library starts a Ray of its own, then.
    ray = runtime.import_ray()
    buffer = lib.RayReplayBuffer(
        replay_buffer_cls=lib.TensorDictReplayBuffer,
        storage=lib.LazyTensorStorage(size.rows()),
        batch_size=BATCH_SIZE,
        remote_config={"num_cpus": 0},
    )
    actor = ray.remote(num_cpus=0)(Writer)
    # Each writer takes seconds to start, so a small run has none.
    writers = [actor.remote(buffer.client()) for _ in range(size.pick(WRITERS, small=0))]
    filled(buffer, size.rows())

    def call() -> None:
        writing = [writer.write.remote(CALLS_PER_ROUND) for writer in writers]
        for _ in range(CALLS_PER_ROUND):
            buffer.sample()
        ray.get(writing)

    def close() -> None:
        buffer.close()
        runtime.release()

    weakref.finalize(call, close)
    return call


ROWS = [beside_torchrl("two_writers_on_ray", two_writers_on_ray, must_reach=2)]
