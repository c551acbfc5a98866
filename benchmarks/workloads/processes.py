"""Two writer processes and a sampling learner, around one buffer in shared memory."""

import weakref
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import torch
from torch import multiprocessing

from benchmarks.harness.rows import Call, Size, beside_torchrl
from benchmarks.usual import BATCH_SIZE, filled, steps

WRITERS = 2
CALLS_PER_ROUND = 200
ROWS_PER_WRITE = 64


def write(buffer: Any, learner: Connection, calls: int) -> None:
    torch.set_num_threads(1)
    batches = [steps(ROWS_PER_WRITE) for _ in range(calls)]
    while learner.recv():
        for batch in batches:
            buffer.extend(batch)
        learner.send(True)


def two_writers(lib: ModuleType, size: Size) -> Call:
    """In a round, each writer extends by 64 steps 200 times while the learner takes 200 samples."""
    calls = size.pick(CALLS_PER_ROUND, small=2)
    # TorchRL moves its rows to shared memory when a process is spawned. A fork starts sooner.
    context = multiprocessing.get_context("spawn" if size.full else "fork")
    usual = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(context.get_start_method(), force=True)  # For its locks.
    try:
        storage = lib.LazyTensorStorage(size.rows())
        buffer = lib.TensorDictReplayBuffer(storage=storage, batch_size=BATCH_SIZE, shared=True)
        filled(buffer, size.rows())
    finally:
        multiprocessing.set_start_method(usual, force=True)
    pipes, writers = [], []
    for _ in range(WRITERS):
        ours, theirs = context.Pipe()
        writers.append(context.Process(target=write, args=(buffer, theirs, calls), daemon=True))
        writers[-1].start()
        theirs.close()
        pipes.append(ours)

    def call() -> None:
        expected = buffer.write_count + WRITERS * calls * ROWS_PER_WRITE
        for pipe in pipes:
            pipe.send(True)
        for _ in range(calls):
            buffer.sample()
        for pipe in pipes:
            pipe.recv()
        assert buffer.write_count == expected

    def close() -> None:
        for writer in writers:
            writer.kill()
            writer.join()

    weakref.finalize(call, close)
    return call


ROWS = [beside_torchrl("two_writers_shared", two_writers, must_reach=5)]
