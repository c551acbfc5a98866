"""Sampling on a GPU, and feeding one. There are no rows without CUDA."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch

from benchmarks.harness.rows import Call, Size, beside_torchrl
from benchmarks.on_device import WORK


def finished(work: Callable[[ModuleType, Size, str], Call], lib: ModuleType, size: Size) -> Call:
    """Charge a call for the work that it queues on the device."""
    call = work(lib, size, "cuda")
    return lambda: (call(), torch.cuda.synchronize())


ROWS = [
    beside_torchrl(work.__name__, partial(finished, work), must_reach=1, goal=5)
    for work in WORK
    if torch.cuda.is_available()
]
