"""Expand one seed into many random numbers, with the SplitMix64 generator."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.arena import RandomStream
from tensorreplay.kernels.contract import SHUFFLE_ROUNDS, shuffle_radix
from tensorreplay.kernels.cpu.jit import helper, kernel


@helper(inline=True)
def random_bits(seed: int, position: int) -> Any:
    """Return the uint64 at `position` in the sequence of `seed`."""
    bits = np.uint64(seed) + np.uint64(position + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper(inline=True)
def random_fraction(seed: int, position: int) -> Any:
    """Return a float64 in [0, 1)."""
    return np.int64(random_bits(seed, position) >> np.uint64(11)) * 2.0**-53


@helper(inline=True)
def random_below(seed: int, position: int, high: int) -> int:
    """Return a uniform integer in [0, high)."""
    return min(int(random_fraction(seed, position) * high), high - 1)


@kernel(rows="out")
def _fill_uniform(out: np.ndarray, seed: int, high: int) -> None:
    for position in range(len(out)):
        out[position] = random_below(seed, position, high)


def uniform(stream: RandomStream, count: int, high: int, device: torch.device) -> torch.Tensor:
    out = np.empty(count, np.int64)
    _fill_uniform(out, stream.seed(), high)
    return torch.from_numpy(out)


@kernel
def _fill_shuffled(
    out: np.ndarray, work: np.ndarray, seed: int, size: int, start: int, radix: int
) -> None:
    high, low, waiting, count = work[0], work[1], work[2], len(out)
    for entry in range(count):
        high[entry], low[entry] = divmod(start + entry, radix)
        waiting[entry] = entry
    while count:
        for turn in range(SHUFFLE_ROUNDS):
            for entry in range(count):
                bits = np.int64(random_bits(seed, low[entry] * 8 + turn) >> np.uint64(32))
                mixed = high[entry] + (bits * radix >> 32)
                high[entry], low[entry] = low[entry], mixed - radix * (mixed >= radix)
        outside = 0
        for entry in range(count):
            out[waiting[entry]] = value = high[entry] * radix + low[entry]
            if value >= size:
                waiting[outside], high[outside], low[outside] = (
                    waiting[entry],
                    high[entry],
                    low[entry],
                )
                outside += 1
        count = outside


def shuffled(seed: int, size: int, start: int, end: int, device: torch.device) -> torch.Tensor:
    out = np.empty(end - start, np.int64)
    _fill_shuffled(out, np.empty((3, len(out)), np.int64), seed, size, start, shuffle_radix(size))
    return torch.from_numpy(out)
