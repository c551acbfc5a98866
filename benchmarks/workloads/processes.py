"""Two writer processes and a sampling learner, around one buffer in shared memory."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDict
from torch import multiprocessing

import tensorreplay
from benchmarks.breakout import breakout
from benchmarks.harness.memory import MEGABYTE, shared_bytes
from benchmarks.harness.rows import (
    Call,
    Limit,
    Peer,
    Reading,
    Size,
    Workload,
    beside_torchrl,
    on_torchrl,
)
from benchmarks.usual import BATCH_SIZE, filled, steps

WRITERS = 2
CALLS_PER_ROUND = 200
ROWS_PER_WRITE = 64
PIXEL_ROWS, PIXEL_CALLS, PIXEL_BATCH_SIZE = 20_000, 60, 32
DEDUPLICATED = {"deduplicate": {"pixels": 4}}
Batches = Callable[[], list[TensorDict]]


def write(buffer: Any, learner: Connection, calls: int, make: Batches) -> None:
    torch.set_num_threads(1)
    batches = itertools.cycle(make())
    while learner.recv():
        for batch in itertools.islice(batches, calls):
            buffer.extend(batch)
        learner.send(True)


def start_method(size: Size) -> str:
    """TorchRL moves its rows to shared memory when a process is spawned. A fork starts sooner."""
    return "spawn" if size.full else "fork"


def shared_buffer(lib: ModuleType, size: Size, rows: int, batch_size: int, **options: Any) -> Any:
    usual = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(start_method(size), force=True)  # For TorchRL's locks.
    try:
        storage = lib.LazyTensorStorage(rows, **options)
        return lib.TensorDictReplayBuffer(storage=storage, batch_size=batch_size, shared=True)
    finally:
        multiprocessing.set_start_method(usual, force=True)


def rounds(buffer: Any, size: Size, calls: int, make: Batches) -> Call:
    """In a round, each writer extends `calls` times while the learner takes as many samples."""
    context, pipes, writers = multiprocessing.get_context(start_method(size)), [], []
    for _ in range(WRITERS):
        ours, theirs = context.Pipe()
        job = (buffer, theirs, calls, make)
        writers.append(context.Process(target=write, args=job, daemon=True))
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


def usual_batches(count: int) -> list[TensorDict]:
    return [steps(ROWS_PER_WRITE) for _ in range(count)]


def two_writers(lib: ModuleType, size: Size) -> Call:
    """In a round, each writer extends by 64 steps 200 times while the learner takes 200 samples."""
    calls = size.pick(CALLS_PER_ROUND, small=2)
    buffer = shared_buffer(lib, size, size.rows(), BATCH_SIZE)
    return rounds(filled(buffer, size.rows()), size, calls, partial(usual_batches, calls))


def pixel_batches(size: Size) -> list[TensorDict]:
    """Breakout steps whose last episode is cut off, so that they can be written again and again."""
    played = next(breakout(size.pick(15, small=1) * ROWS_PER_WRITE)).clone()
    played["next", "done"][-1] = played["next", "truncated"][-1] = True
    return list(played.split(ROWS_PER_WRITE))


def pixel_buffer(lib: ModuleType, size: Size, **options: Any) -> Any:
    rows = size.pick(PIXEL_ROWS, small=2 * ROWS_PER_WRITE)
    buffer = shared_buffer(lib, size, rows, PIXEL_BATCH_SIZE, **options)
    for batch in itertools.islice(itertools.cycle(pixel_batches(size)), -(-rows // ROWS_PER_WRITE)):
        buffer.extend(batch)
    return buffer


def two_pixel_writers(lib: ModuleType, size: Size, **options: Any) -> Call:
    """Each writer extends a full ring by 64 Breakout steps 60 times, beside 60 samples of 32."""
    calls = size.pick(PIXEL_CALLS, small=2)
    return rounds(pixel_buffer(lib, size, **options), size, calls, partial(pixel_batches, size))


def pixel_memory(size: Size) -> Reading:
    """All shared memory once two writers have gone round the ring, beside a plain one's rows."""
    before, buffer = shared_bytes(), pixel_buffer(tensorreplay, size, **DEDUPLICATED)
    calls = 1 + len(buffer) // ROWS_PER_WRITE
    rounds(buffer, size, calls, partial(pixel_batches, size))()
    plain = len(buffer) * pixel_batches(size)[0][0].bytes()
    return Reading((shared_bytes() - before) / MEGABYTE, plain / 6 / MEGABYTE, "MB")


ROWS = [
    beside_torchrl("two_writers_shared", two_writers, must_reach=5),
    Workload(
        "two_writers_deduplicated",
        partial(two_pixel_writers, tensorreplay, **DEDUPLICATED),
        [Peer("TorchRL", on_torchrl(two_pixel_writers), must_reach=2)],
    ),
    Limit("memory_shared_deduplicated", pixel_memory),
]
