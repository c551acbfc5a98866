"""Sampling rows so large that copying them is all that should count."""

from types import ModuleType

import torch
from tensordict import TensorDict

from benchmarks.harness.rows import Call, Peer, Size, beside_torchrl
from benchmarks.peers import bare
from benchmarks.usual import steps, uniform_buffer

BATCH_SIZE = 32
FRAMES = (4, 84, 84)
# A million of these rows take 56 GB for each side. This many take 1.1 GB: still beyond any cache.
STORED_ROWS = 20_000


def atari_steps(count: int) -> TensorDict:
    rows = steps(count)
    for key in ("observation", ("next", "observation")):
        rows[key] = torch.randint(256, FRAMES, dtype=torch.uint8).repeat(count, 1, 1, 1)
    return rows


def sample(lib: ModuleType, size: Size) -> Call:
    return uniform_buffer(lib, size.rows(STORED_ROWS), atari_steps, BATCH_SIZE).sample


def bare_copy(size: Size) -> Call:
    return bare.sample(size.rows(STORED_ROWS), atari_steps, BATCH_SIZE)


ROWS = [beside_torchrl("sample", sample, must_reach=8, also=[Peer(bare.NAME, bare_copy, goal=1)])]
