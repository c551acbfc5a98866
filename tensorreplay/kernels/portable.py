"""The back end without Numba: plain torch for any device, and NumPy on the host."""

from __future__ import annotations

import numpy as np
import torch

from tensorreplay.arena import RandomStream
from tensorreplay.kernels import contract
from tensorreplay.kernels.mover import RowMover, check_slots
from tensorreplay.kernels.numpy_tree import PriorityTree
from tensorreplay.schema.transfers import send


def uniform(stream: RandomStream, count: int, high: int, device: torch.device) -> torch.Tensor:
    return torch.randint(high, (count,), generator=stream.generator_on(device), device=device)


def shuffled(seed: int, size: int, start: int, end: int, device: torch.device) -> torch.Tensor:
    # On the host, as the number of passes depends on the values.
    radix = contract.shuffle_radix(size)
    values = np.arange(start, end, dtype=np.uint64)
    waiting = np.arange(len(values))
    while len(waiting):
        high, low = np.divmod(values[waiting], radix)
        for turn in range(contract.SHUFFLE_ROUNDS):
            bits = seed + (low * 8 + turn + 1) * 0x9E3779B97F4A7C15
            bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
            bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
            high, low = low, (high + (((bits ^ (bits >> 31)) >> 32) * radix >> 32)) % radix
        values[waiting] = high * radix + low
        waiting = waiting[values[waiting] >= size]
    return send(values.astype(np.int64), device)


def mark_run(
    writes: np.ndarray, stamps: np.ndarray, log: np.ndarray, start: int, end: int, clock: int
) -> None:
    ticks = np.arange(clock, clock + end - start)
    writes[start:end] += 1
    stamps[start:end] = ticks + 1
    log[ticks[-len(log) :] % len(log)] = np.arange(start, end)[-len(log) :]


def generations(writes: np.ndarray, slots: torch.Tensor) -> torch.Tensor:
    check_slots(slots, len(writes))
    return torch.from_numpy(writes.take(slots.numpy()) - 1)


BACKEND = contract.Backend(RowMover, PriorityTree, uniform, shuffled, mark_run, generations)
