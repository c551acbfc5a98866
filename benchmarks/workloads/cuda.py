"""Sampling on a GPU, and feeding one. There are no rows without CUDA."""

from types import ModuleType

import torch

import tensorreplay
from benchmarks.harness.rows import Call, Peer, Size, Workload, on_tensorreplay, on_torchrl
from benchmarks.usual import BATCH_SIZE, prioritized_buffer, uniform_buffer


def finished(call: Call) -> Call:
    """Charge a call for the work that it queues on the device."""
    return lambda: (call(), torch.cuda.synchronize())


def sample(lib: ModuleType, size: Size) -> Call:
    return finished(uniform_buffer(lib, size.rows(), device="cuda").sample)


def sample_and_update(lib: ModuleType, size: Size) -> Call:
    buffer = prioritized_buffer(lib, size.rows(), device="cuda")
    errors = torch.rand(BATCH_SIZE, device="cuda")
    return finished(
        lambda: buffer.update_tensordict_priority(buffer.sample().set("td_error", errors))
    )


def feed(lib: ModuleType, size: Size) -> Call:
    move = lib.ToDevice("cuda") if lib is tensorreplay else lambda batch: batch.to("cuda")
    return finished(uniform_buffer(lib, size.rows()).append_transform(move).sample)


ROWS = [
    Workload(setup.__name__, on_tensorreplay(setup), [Peer("TorchRL", on_torchrl(setup))])
    for setup in (sample, sample_and_update, feed)
    if torch.cuda.is_available()
]
