"""Sampling with the opt-in settings, beside TorchRL's defaults."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorreplay
from benchmarks.harness.rows import Call, Peer, SharedSetup, Size, Workload, on_torchrl
from benchmarks.usual import error_pool, prioritized_buffer, uniform_buffer
from benchmarks.workloads import flat

UPDATE_RATIO = 20
INTERLEAVED = {"interleave": True}


def sample_interleaved(size: Size) -> Call:
    return uniform_buffer(tensorreplay, size.rows(), **INTERLEAVED).sample


def sample_interleaved_out(size: Size) -> Call:
    buffer = uniform_buffer(tensorreplay, size.rows(), **INTERLEAVED)
    return partial(buffer.sample, out=buffer.sample())


def sample_and_update_interleaved_out(size: Size) -> Call:
    buffer, errors = prioritized_buffer(tensorreplay, size.rows(), **INTERLEAVED), error_pool()
    out = buffer.sample()
    return lambda: buffer.update_tensordict_priority(
        buffer.sample(out=out).set("td_error", next(errors))
    )


def sample_many_interleaved(size: Size) -> Call:
    buffer = uniform_buffer(tensorreplay, size.rows(), **INTERLEAVED)
    return partial(buffer.sample_many, UPDATE_RATIO)


def sample_in_a_loop(lib: Any, size: Size) -> Call:
    buffer = uniform_buffer(lib, size.rows())
    return lambda: [buffer.sample() for _ in range(UPDATE_RATIO)]


def row(ours: Callable[[Size], Call], theirs: SharedSetup) -> Workload:
    return Workload(ours.__name__, ours, [Peer("TorchRL", on_torchrl(theirs), goal=10)])


ROWS = [
    row(sample_interleaved, flat.sample),
    row(sample_interleaved_out, flat.sample),
    row(sample_many_interleaved, sample_in_a_loop),
    row(sample_and_update_interleaved_out, flat.sample_and_update),
]
